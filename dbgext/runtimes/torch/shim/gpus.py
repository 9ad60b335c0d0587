"""Gpus: compiles the meter for the shim, and says how each operator ran on a GPU."""

from __future__ import annotations

from pathlib import Path

from dbgext.capture.calls import Call, Operand
from dbgext.capture.environment import variables_of
from dbgext.capture.sources.cuda.compile import meter_image
from dbgext.capture.sources.shim.wire import COMPILE_METER
from dbgext.capture.sources.shim.writer import Writer
from dbgext.runs.precision import TF32
from dbgext.runtimes.torch import precision
from dbgext.runtimes.torch.shim.reports import Report
from dbgext.support.errors import DbgextError

_FAILED = 1 << 32  # see `meter_image` in connection.h
_REPLAYS = "the operators in a CUDA graph's replays have sketches, but no values and no hash"


class Gpus:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._variables: dict[str, str] = {}
        self._bits: int | None = None
        self._must_tell_of_replays = writer.has_values

    def compile_meter(self, start: int) -> int:
        """Write the meter, or why there is none, into the shim's buffer. The reply has its length."""
        process, failure = self._writer.process, 0
        architecture, address, capacity = COMPILE_METER.read(self._writer.channel.queue, start)
        process.refresh_modules()
        self._variables = variables_of(process)
        try:
            image = meter_image(architecture, [Path(each.path) for each in process.modules])
            if len(image) > capacity:
                raise DbgextError("its code is too large")
        except DbgextError as error:
            image, failure = error.cause.encode(), _FAILED
        process.write(address, image)
        return failure | len(image)

    def describe(self, call: Call, inputs: list[Operand], report: Report, uses_dot: bool) -> None:
        """Say what a call that has returned may round to."""
        if report.precision != self._bits:
            self._bits, info = report.precision, self._writer.recorder.recording.info
            info["precision"] = precision.settings_in(report.precision, self._variables)
        if report.is_replayed and self._must_tell_of_replays:
            self._must_tell_of_replays = False
            self._writer.remark(_REPLAYS)
        may_round = uses_dot and self._variables.get("TRITON_F32_DEFAULT", "tf32") == "tf32"
        has_float32 = any(each.view and each.view.dtype.name == "float32" for each in inputs)
        if may_round and has_float32 and report.architecture >= precision.FIRST_WITH_TF32:
            call.implementation, call.rounds_to = "Triton", TF32
        precision.describe(call, inputs, report.precision, report.architecture, self._variables)
