"""The arithmetic that converters do ahead of time, done on the other checkpoint too."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbgext.numerics.derived import Mapped
from dbgext.runs.checkpoints import FORMAT
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.verdict.checkpoints.weights import Weight

_FLOAT32 = DTYPES["float32"]
_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6)  # a checkpoint does not have it
_NEAR = 0.02
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2]}  # where ONNX has each of PyTorch's
_RECURRENT_NAMES = {"b": ["weight_ih"], "c": ["weight_hh"], "d": ["bias_ih", "bias_hh"]}  # by ONNX's input


class _BatchNorm(NamedTuple):
    weight: Weight
    bias: Weight
    running_mean: Weight
    running_var: Weight

    def factors(self, epsilon: float) -> Array:
        return np.asarray(_values(self.weight) / np.sqrt(_values(self.running_var) + epsilon))


def _values(weight: Weight) -> Array:
    return weight.stored().read().astype(np.float64)


def _batch_norms(side: Sequence[Weight]) -> Iterator[_BatchNorm]:
    by_name = {each.name: each for each in side}
    for prefix in (name.removesuffix("running_var") for name in by_name if name.endswith("running_var")):
        parts = [by_name[prefix + each] for each in _BatchNorm._fields if prefix + each in by_name]
        if len(parts) == 4 and all(each.shape == (parts[0].size,) for each in parts):
            yield _BatchNorm(*parts)


def _scaled_rows(tensor: Tensor, factors: Array) -> Tensor:
    column = factors.reshape(-1, *[1] * (len(tensor.shape) - 1))
    return Mapped(tensor, lambda values, box: values * column[box[0]], _FLOAT32)


def _fold_batch_norms(side: list[Weight], other: Sequence[Weight]) -> int:
    """Fold each into the layer whose rows then have the norms of one of the other side's."""
    norms = list(_batch_norms(side))
    vectors = [sum(len(each.shape) == 1 and not each.is_incidental for each in one) for one in (side, other)]
    if not norms or vectors[1] > vectors[0] - 3 or any(_batch_norms(other)):
        return 0

    @functools.cache
    def row_norms(weight: Weight) -> Array:
        return np.asarray(np.linalg.norm(_values(weight).reshape(weight.shape[0], -1), axis=1))

    fits = []
    for norm in norms:
        layers = [each for each in side if len(each.shape) > 1 and each.shape[0] == norm.bias.size]
        for factors in map(norm.factors, _EPSILONS):
            for layer, folded in ((one, each) for one in layers for each in other if each.shape == one.shape):
                gap = np.linalg.norm(row_norms(layer) * np.abs(factors) - row_norms(folded))
                fits.append((float(gap / np.linalg.norm(row_norms(folded))), norm, layer, factors))
    by_name, done = {each.name: each for each in side}, set[Weight]()
    for _, norm, layer, factors in sorted(
        (each for each in fits if each[0] < _NEAR), key=lambda each: each[0]
    ):
        if done.isdisjoint((norm.bias, layer)):
            done.update((norm.bias, layer))
            own_bias = by_name.get(layer.name.removesuffix("weight") + "bias")
            shift = (_values(own_bias) if own_bias else 0) - _values(norm.running_mean)
            bias = own_bias or norm.bias
            bias.derived = ArrayTensor(_values(norm.bias) + shift * factors, _FLOAT32)
            layer.derived = _scaled_rows(layer.stored(), factors)
            side[:] = [each for each in side if each is bias or each not in norm]
    return len(done) // 2


def _recurrent_parts(weight: Weight, kind: str, slot: str, prefix: str, layer: int) -> Iterator[Weight]:
    gates, values = _GATES[kind], weight.stored().read()
    for direction, stack in zip(("", "_reverse"), values):
        for name, rows in zip(_RECURRENT_NAMES[slot], np.split(stack, len(_RECURRENT_NAMES[slot]))):
            ordered = rows.reshape(len(gates), -1)[gates].reshape(rows.shape)
            place = f"{prefix}{name}_l{layer}{direction}"
            record = replace(weight.record, name=place, scope=None, op=place, shape=rows.shape)
            yield Weight(weight.run, record, ArrayTensor(ordered, weight.dtype))


def _split_recurrent(side: list[Weight], other: Sequence[Weight]) -> bool:
    """Store the weights of ONNX's LSTM and GRU as PyTorch does, if the other side is PyTorch's."""
    if not any(re.search(r"weight_hh_l[0-9]", each.name) for each in other):
        return False
    layers, found = Counter[tuple[str, str]](), list[Weight]()
    for weight in side:
        read = re.fullmatch(r"(.*?)(LSTM|GRU)(?:_[0-9]+)?:([bcd])", weight.place)
        blocks = len(_GATES[read[2]]) * len(_RECURRENT_NAMES[read[3]]) if read else 0
        if not (read and weight.size and weight.shape[1:]) or weight.shape[1] % blocks or weight.is_quantised:
            found.append(weight)
            continue
        prefix, kind, slot = read.groups()
        found += _recurrent_parts(weight, kind, slot, prefix, layers[prefix, slot])
        layers[prefix, slot] += 1
    side[:] = found
    return bool(layers)


def fold_like(side: list[Weight], other: Sequence[Weight]) -> Iterator[str]:
    """Change one side's weights as the other's converter has, and yield a note on each change."""
    if count := _fold_batch_norms(side, other):
        yield f"one file has {counted(count, 'batch norm')} folded into the layer before each"
    if _split_recurrent(side, other):
        yield "ONNX joins the directions of an LSTM or a GRU, and has its gates in another order"
    is_gemma = bool(other) and other[0].run.info.get("architecture") in ("gemma", "gemma2", "gemma3")
    if is_gemma and side and side[0].run.info.get(FORMAT) != "gguf":
        for weight in (each for each in side if each.name.endswith("norm.weight")):
            weight.derived = Mapped(weight.stored(), lambda values, _: values.astype("f4") + 1, _FLOAT32)
        yield "a GGUF file of Gemma has 1 added to each norm's weight"
