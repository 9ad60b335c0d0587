"""Scanner: finds the first operator that makes a NaN or an Inf, and says where that came from."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from dbgext.record.activity import Running
from dbgext.record.calls import Call, Operand
from dbgext.record.traps import TrapCount
from dbgext.runs.nonfinite import LABELS, Finding, describe_record
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.npy import stored_bytes
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor

if TYPE_CHECKING:
    from dbgext.tensor.stats import Statistics

_COPY_BYTES = 32 << 20  # larger inputs are measured on entry instead
_OPERATORS_FOLLOWED = 8  # to see whether a NaN is erased
_MAX_TRACKED = 4096
_FLOAT16_MAX = 65504
_MAX_WARNINGS = 5
# An infinity that one of these writes was asked for, as in an attention mask.
_WRITES_A_CONSTANT = re.compile(
    r"(\w+_op\.)?(new_)?(full|fill|masked_fill|where|scalar_tensor|lift_fresh|assign|set_value|index_put|"
    r"constant_pad|pad|diag_mask)",
    re.IGNORECASE,
)
_BRINGS_DATA_IN = re.compile(r"lift_fresh|set_\.")
_WRITES_ONLY_A_PART = re.compile(r"_?(index_put|index_copy|scatter|masked_fill|masked_scatter)\w*_($|\.)")


@dataclass
class Input:
    """As it was on entry."""

    operand: Operand
    tensor: Tensor
    is_a_copy: bool
    is_saved: bool = False

    @cached_property
    def statistics(self) -> Statistics:
        from dbgext.tensor.stats import statistics_of

        return statistics_of(self.tensor)

    @property
    def address(self) -> int:
        return self.operand.view.address if self.operand.view else 0

    def still_there(self) -> Tensor | None:
        try:
            unchanged = (
                self.is_a_copy or Input(self.operand, self.tensor, False).statistics == self.statistics
            )
        except DbgextError:
            return None
        return self.tensor if unchanged else None


def hold_inputs(operands: list[Operand], saved: set[int], memory: Memory) -> list[Input]:
    """An operator may overwrite or free its inputs."""
    held = []
    for operand in operands:
        if operand.view is not None:
            tensor = ViewTensor(operand.view, operand.memory or memory)
            is_small = stored_bytes(tensor) <= _COPY_BYTES
            values = ArrayTensor(tensor.read(), tensor.dtype) if is_small else tensor
            held.append(Input(operand, values, is_small, operand.slot in saved))
            if not is_small:
                _ = held[-1].statistics
    return held


class Scanner:
    def __init__(self, kinds: tuple[str, ...], say: Callable[[str], None]) -> None:
        """With no kinds, only an operator that trapped can be a finding."""
        self._kinds = kinds
        self._say = say
        self._inf_makers: dict[int, tuple[Record, bool]] = {}  # by address; True if it was asked for
        self._warned: set[str] = set()
        self.finding: Finding | None = None
        self._followed = 0

    @property
    def is_settled(self) -> bool:
        """Whether going on would add nothing to the finding."""
        finding = self.finding
        return finding is not None and bool(finding.erased_by or self._followed >= _OPERATORS_FOLLOWED)

    def stray_trap(self, tally: TrapCount, has_operators: bool) -> bool:
        """No output shows a NaN that is folded into the weights, or made in a program with no operators."""
        trap = tally.first
        from_finite = any(all(map(math.isfinite, lane.operands)) for lane in trap.lanes)
        makes_nan = "invalid" in trap.kinds and from_finite and not trap.lanes[0].formula.startswith("int(")
        is_loading = tally.verdict == "loading"
        if self.finding or not (makes_nan if is_loading else not has_operators):
            return False
        kind = "nan" if "invalid" in trap.kinds else "inf"
        source = trap.user_line or trap.sites[trap.culprit].place.source
        self.finding = Finding(kind, "loading" if is_loading else "trap", source=source, details=[str(trap)])
        return True

    def model_input(self, record: Record, tensor: Tensor) -> bool:
        kind = next((kind for kind in self._kinds if _count(record, kind, masks=False)), None)
        if self.finding or kind is None:
            return False
        self.finding = Finding.at(record, kind, "input")
        self.finding.details.append(_where(tensor, kind))
        return True

    def _warn_of_float16(self, record: Record) -> None:
        ends = [abs(end) for end in (record.min, record.max) if end is not None and end != -_FLOAT16_MAX]
        is_close = record.dtype == "float16" and max(ends, default=0) > _FLOAT16_MAX / 2
        if is_close and record.name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(record.name)
            self._say(f"{describe_record(record)} reaches {max(ends):g}, close to float16's limit of 65504")

    def _inf_maker(self, call: Call, inputs: list[Input], record: Record) -> tuple[Record, bool]:
        with_inf = [each for each in inputs if each.statistics.inf and not each.operand.uninitialized]
        known = [self._inf_makers[each.address] for each in with_inf if each.address in self._inf_makers]
        only_masks = bool(with_inf) and all(
            each.statistics.inf == each.statistics.negative_inf for each in with_inf
        )
        if known:
            return min(known, key=lambda maker: maker[1])
        return record, only_masks or bool(_WRITES_A_CONSTANT.match(call.op))

    def _bad_kind(self, running: Running, inputs: list[Input], record: Record, address: int) -> str | None:
        call, kinds = running.call, self._kinds or (("nan", "inf") if running.traps else ())
        maker = self._inf_maker(call, inputs, record) if record.inf else None
        self._inf_makers.pop(address, None)
        if maker:
            self._inf_makers[address] = maker
            if len(self._inf_makers) > _MAX_TRACKED:
                del self._inf_makers[next(iter(self._inf_makers))]
        keeps_garbage = inputs and inputs[0].operand.uninitialized and _WRITES_ONLY_A_PART.match(call.op)
        if keeps_garbage or (call.is_view and not _BRINGS_DATA_IN.match(call.op)):
            return None
        if record.nan and "nan" in kinds:
            return "nan"
        return "inf" if maker and not maker[1] and "inf" in kinds else None

    def operator_left(
        self, running: Running, inputs: list[Input], outputs: list[tuple[Record, ViewTensor]]
    ) -> Record | None:
        """The output that has become the finding, if any. Also gives each of its traps a verdict."""
        makers = {each.address: self._inf_makers.get(each.address) for each in inputs}
        bad = []
        for record, tensor in outputs:
            self._warn_of_float16(record)
            if kind := self._bad_kind(running, inputs, record, tensor.view.address):
                bad.append((record, tensor, kind))
        unsound = any(
            record.nan or (record.inf and not self._inf_makers.get(tensor.view.address, (record, True))[1])
            for record, tensor in outputs
        )
        for tally in running.traps:
            tally.verdict = "guilty" if unsound else "harmless" if outputs else "unjudged"
        if self.finding is not None:
            self._follow(self.finding, inputs, [record for record, _ in outputs])
        if self.finding is not None or not bad:
            return None
        record, tensor, kind = bad[0]
        self.finding = _explain(running, inputs, makers, record, kind)
        self.finding.details.insert(0, f"{record.dtype} {list(tensor.shape)}: {_where(tensor, kind)}")
        return record

    def _follow(self, finding: Finding, inputs: list[Input], outputs: list[Record]) -> None:
        self._followed += 1
        if finding.erased_by or finding.op is None or self._followed > _OPERATORS_FOLLOWED or not outputs:
            return
        took_it = any(
            getattr(each.statistics, finding.kind) for each in inputs if not each.operand.uninitialized
        )
        is_float = all("float" in (record.dtype or "") for record in outputs)
        if took_it and is_float and not any(record.nan or record.inf for record in outputs):
            finding.erased_by = describe_record(outputs[0])
            self._say(f"the {LABELS[finding.kind]} was erased by {finding.erased_by}")


def _count(record: Record, kind: str, masks: bool) -> int:
    return (
        (record.nan or 0) if kind == "nan" else (record.inf or 0) - (0 if masks else record.negative_inf or 0)
    )


def _where(tensor: Tensor, kind: str) -> str:
    from dbgext.tensor.nonfinite import where_they_lie

    return where_they_lie(tensor, kind)


def _explain(
    running: Running,
    inputs: list[Input],
    inf_makers: dict[int, tuple[Record, bool] | None],
    record: Record,
    kind: str,
) -> Finding:
    written = [each for each in inputs if not each.operand.uninitialized]
    carriers = [each for each in written if getattr(each.statistics, kind)]
    came_in = bool(_BRINGS_DATA_IN.match(running.call.op)) or bool(carriers)
    finding = Finding.at(
        record, kind, "weights" if came_in else "made" if inputs or not running.inputs else "unknown"
    )
    for each in inputs:
        found, label = each.statistics, f"input {each.operand.slot}"
        label += f" ({each.operand.name})" if each.operand.name else ""
        maker = inf_makers.get(each.address)
        if each.operand.uninitialized:
            text = "was allocated but never written"
        elif each in carriers:
            text = f"already had {getattr(found, kind)} {LABELS[kind]}"
        elif found.inf:
            text = f"had {found.inf} Inf"
            text += (
                f", {'a mask from' if maker[1] else 'made by'} {describe_record(maker[0])}" if maker else ""
            )
        else:
            text = f"was finite, from {found.min:.6g} to {found.max:.6g}" if found.finite else "had no values"
        finding.details.append(f"{label} {text}")
    finding.details += list(
        {each.first.pc: f"trap: {each.first}" for each in reversed(running.traps)}.values()
    )[::-1][:3]
    return finding
