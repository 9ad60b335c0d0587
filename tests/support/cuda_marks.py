"""Marks a run on the CPU as the recorder marks one on a CUDA device."""

import json

from dbgext import open_run
from dbgext.capture.calls import Call, Operand, Origin
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.precision import Kernel, Setting, describe, settings_in
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

DEFAULTS = Setting.CONVOLUTION_TF32 | Setting.CUDNN | Setting.FLOAT16_REDUCTION | Setting.BFLOAT16_REDUCTION
_NESTED = {Kind.MATMUL: Kernel.PRODUCT, Kind.ATTENTION: Kernel.EFFICIENT_ATTENTION}
_DESCRIPTION = ("hash", "min", "max", "mean", "norm", "projections", "rounded_to", "rounding_error", "file")


def operands(tensors):
    return [Operand(0, TensorView(8, (), DTYPES[each.dtype])) for each in tensors if each.dtype]


def _rewrite(path, change):
    lines = [json.loads(each) for each in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(change(each)) + "\n" for each in lines))


def mark(folder, settings=DEFAULTS):
    run, marks = open_run(folder), {}
    records, trained_from = {each.seq: each for each in run}, run.updates[0].start if run.updates else None
    for operator in run.graph:
        made = operands(records[seq] for seq in operator.outputs)
        call = Call(operator.op, 0, Origin(), outputs=made.copy, arguments=operator.arguments)
        nested = 0 if "backward" in operator.op else _NESTED.get(operator.kind, 0)
        describe(call, operands(operator.inputs), settings | nested, 90, {})
        fields = {name: getattr(call, name) for name in ("implementation", "rounds_to", "summation")}
        marks.update((seq, {key: each for key, each in fields.items() if each}) for seq in operator.outputs)

    def forget_trained_weights(line):
        for given in line.get("inputs", ()) if trained_from else ():
            if given.get("is_weight") and (given["from"] or 0) >= trained_from:
                for key in _DESCRIPTION:
                    given.pop(key, None)
        return line

    _rewrite(
        folder / "manifest.jsonl", lambda line: {**line, "device": "cuda:0", **marks.get(line["seq"], {})}
    )
    _rewrite(folder / "operators.jsonl", forget_trained_weights)
    info = {**json.loads((folder / "run.json").read_text()), "precision": settings_in(settings, {})}
    (folder / "run.json").write_text(json.dumps(info))
