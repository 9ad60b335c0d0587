"""Operators that drop values at random, replayed with the mask that they drew."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from dbgext.check.replay.case import Case, Computation, Given, Reason, Skipped, Split, Values
from dbgext.operators.kernels.rows import softmax
from dbgext.runs.aten_kinds import DROPOUTS, base_name
from dbgext.runs.graph import Graph
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array

_ATTENTION = "scaled_dot_product_attention"
_PADDLE = ("dropout", "pd_op.dropout", "dropout_grad", "pd_op.dropout_grad")
# The parts of PyTorch's and Paddle's dropouts, and of an attention.
_DROPOUT_PARTS = "input self x out_grad mask made p train is_test mode seed fix_seed seed_tensor"
_ATTENTION_PARTS = "query key value attn_mask kept dropout_p is_causal scale enable_gqa"
_SELU_SATURATION = 1.7580993408473766  # SELU's alpha times its scale
_LEAST_CHANCE = 1e-12  # of a share of dropped values that is still put down to luck
_TRANSFORMS = ("dropout", "rrelu", "gumbel_softmax")


def draws(operator: Operator) -> bool:
    """Return whether an operator's output is new random data, and not its input with some noise."""
    return operator.kind is Kind.RANDOM and not any(each in operator.op.lower() for each in _TRANSFORMS)


def _check_rate(dropped: int, count: int, rate: float) -> None:
    """Raise Skipped if chance cannot explain how many were dropped, by Chernoff's bound."""
    share = dropped / count if count else rate
    shares = ((share, rate), (1 - share, 1 - rate))
    divergence = sum(seen * math.log(seen / due) if due > 0 else math.inf for seen, due in shares if seen)
    if count * divergence > -math.log(_LEAST_CHANCE):
        raise Skipped(
            Reason.RANDOM,
            f"it dropped {share:.0%} of its values at a rate of {rate:.3g}, which chance cannot explain",
            "look at its output with `dbgext show`",
        )


def _dropout(case: Case, source: str, rate: float, scale: float, shift: float, dropped: float) -> Computation:
    """Each value is `scale * x + shift` or `dropped`, and the mask says whichever the output is nearer."""
    by_feature = "feature" in case.op

    def compute(values: Values) -> list[Array]:
        def total(each: Array) -> Array:
            return each.sum(tuple(range(2, each.ndim)), keepdims=True) if by_feature else each

        kept, made = values[source] * scale + shift, values["made"]
        to_kept, to_dropped = total(np.abs(made - kept)), total(np.abs(made - dropped))
        is_dropped = to_dropped < to_kept
        _check_rate(int(is_dropped.sum()), int((is_dropped | (to_kept < to_dropped)).sum()), rate)
        return [np.where(is_dropped, dropped, np.where(np.isfinite(kept), kept, np.nan))]

    split = Split(dict.fromkeys((source, "made"), 0), 0) if by_feature else None
    kind = Kind.OTHER if shift else Kind.ELEMENTWISE
    return Computation(compute, kind, knows=_DROPOUT_PARTS.split(), split=split, fixed=frozenset(["made"]))


def _torch_dropout(case: Case, rate: float) -> Computation:
    source = "input" if "input" in case.inputs else "self"
    if rate == 1:
        return _dropout(case, source, 0, 0, 0, 0)
    if "alpha" not in case.op:
        return _dropout(case, source, rate, 1 / (1 - rate), 0, 0)
    scale = ((_SELU_SATURATION**2 * rate + 1) * (1 - rate)) ** -0.5
    size = _SELU_SATURATION * scale
    return _dropout(case, source, rate, scale, size * rate, size * (rate - 1))


def _paddle_dropout(case: Case, rate: float) -> Computation:
    is_scaled = case.arguments["mode"] == "upscale_in_train" and rate < 1
    return _dropout(case, "x" if "x" in case.inputs else "out_grad", rate, 1 / (1 - rate * is_scaled), 0, 0)


def _attention(case: Case, rate: float) -> Computation:
    def compute(values: Values) -> list[Array]:
        query, key, value, mask = values["query"], values["key"], values["value"], values.get("attn_mask")
        if case.arguments.get("enable_gqa"):
            key, value = (np.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scale = case.arguments.get("scale")
        scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
        if case.arguments.get("is_causal"):
            mask = np.tri(*scores.shape[-2:], dtype=bool)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        return [softmax(scores) * (values["kept"] != 0) / (1 - rate) @ value]

    doubt = Skipped(
        Reason.RANDOM,
        "its output is not what the dropout mask of its backward pass gives",
        "check it with a dropout rate of 0",
    )
    return Computation(
        compute, Kind.ATTENTION, knows=_ATTENTION_PARTS.split(), fixed=frozenset(["kept"]), doubt=doubt
    )


def saved_masks(graph: Graph, records: Mapping[int, Record]) -> dict[int, Record]:
    """Return the dropout mask of each attention, by its `call`, where a backward pass shows it.

    PyTorch on the CPU multiplies the gradient by the mask, and does so for the latest attention first.
    """
    waiting, masks = [], {}
    for operator in graph:
        if operator.op == _ATTENTION and operator.arguments.get("dropout_p"):
            waiting.append(operator.call)
        elif waiting and operator.op == "mul.Tensor" and operator.outputs and operator.inputs:
            saved = operator.inputs[-1]
            if (records[operator.outputs[0]].forward or "").endswith(_ATTENTION) and saved.record is not None:
                masks[waiting.pop()] = records[saved.record]
    return masks


def given_its_mask(case: Case, saved_mask: Record | None) -> tuple[Case, Computation] | None:
    """Return the case with its mask as a further input, and its computation. None if it drops nothing."""
    arguments, made = case.arguments, case.outputs[0]
    rate = arguments.get("dropout_p" if case.op == _ATTENTION else "p")
    build: Callable[[Case, float], Computation]
    if not isinstance(rate, (int, float)) or not 0 < rate <= 1:
        return None
    if case.op == _ATTENTION and saved_mask and saved_mask.file:
        build, more = _attention, {"kept": Given(saved_mask, None, None)}
    elif case.op in _PADDLE and "mode" in arguments and arguments.get("is_test") is False:
        build, more = _paddle_dropout, {"made": Given(made, None, None)}
    elif case.operator.kind is Kind.RANDOM and base_name(case.op) in DROPOUTS and arguments.get("train"):
        build, more = _torch_dropout, {"made": Given(made, None, None)}
    else:
        return None
    case.require_known(computation := build(case, rate))
    return replace(case, inputs={**case.inputs, **more}), computation
