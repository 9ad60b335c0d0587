"""Small NumPy programs that write runs with a graph."""

import contextlib
from typing import NamedTuple

import numpy as np

from dbgext import RunWriter


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


class Value(NamedTuple):
    values: np.ndarray
    record: object


class Program:
    """Each operator computes in `working` and rounds to `dtype`, so two programs differ by real rounding."""

    def __init__(self, writer, dtype, working):
        self.writer, self.dtype, self.working, self.step = writer, dtype, working, 0

    def _rounded(self, values):
        return np.asarray(values).astype(self.dtype) if np.asarray(values).dtype.kind == "f" else values

    def input(self, values):
        values = self._rounded(values)
        return Value(values, self.writer.add("input", values, op="input", role="input", step=self.step))

    def __call__(self, name, kind, function, *operands, is_output=False, **arguments):
        """`name` is scope/op. An operand that is a plain array is a weight."""
        arrays = [each.values if isinstance(each, Value) else self._rounded(each) for each in operands]
        wide = [each if each.dtype.kind in "iub" else each.astype(self.working) for each in arrays]
        values = self._rounded(function(*wide, **arguments))
        inputs = [each.record if isinstance(each, Value) else array for each, array in zip(operands, arrays)]
        scope, _, op = name.rpartition("/")
        options = {"op": op, "scope": scope or None, "step": self.step, "is_step_output": is_output}
        return Value(
            values, self.writer.add(name, values, inputs=inputs, arguments=arguments, kind=kind, **options)
        )

    def linear(self, scope, x, weight, op="linear", **options):
        return self(f"{scope}/{op}", "matmul", np.matmul, x, weight, **options)

    def norm(self, scope, x, op="layer_norm", eps=1e-5):
        def layer_norm(x, eps):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)

        return self(f"{scope}/{op}", "normalization", layer_norm, x, eps=eps)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@contextlib.contextmanager
def program(path, runtime="one", dtype="f4", working="f4", **options):
    with RunWriter(path, info={"runtimes": [runtime], **options.pop("info", {})}, **options) as writer:
        yield Program(writer, dtype, working)
