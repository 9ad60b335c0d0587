"""Paddle's losses, and the gradients and optimisers of a training step, under their current names.

A kernel's parameters are named after the operator's tensors and attributes, and `shapes` has those of its
outputs by slot. A kernel returns its only output, or a list by slot.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.operators.kernels import rows
from dbgext.operators.kernels.pointwise import erf, sigmoid
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

Shapes = dict[int, tuple[int, ...]]
_LOWEST_LOG = -100  # in a binary cross entropy, by design
_LEAST_VARIANCE = 1e-12  # in its gradient
_GELU_CUBIC = 0.044715


def _classes(label: Array, like: Array, axis: int, ignore_index: int) -> Array:
    """Return labels that are numbers of classes as weights for each class."""
    numbers = np.expand_dims(np.arange(like.shape[axis]), [*range(1, like.ndim - axis % like.ndim)])
    label = label if label.ndim == like.ndim else np.expand_dims(label, axis)
    return np.asarray((label == numbers) & (label != ignore_index))


def _cross_entropy(
    input: Array, label: Array, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> list[Array]:
    logs = rows.log_softmax(input, axis) if use_softmax else np.log(input)
    weights = label if soft_label else _classes(label, input, axis, ignore_index)
    return [np.exp(logs), -np.where(weights != 0, logs * weights, 0).sum(axis, keepdims=True)]


def _cross_entropy_grad(
    label: Array,
    softmax: Array,
    loss_grad: Array,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> Array:
    weights = label if soft_label else _classes(label, softmax, axis, ignore_index)
    if not use_softmax:
        return np.where(weights != 0, -loss_grad * weights / softmax, 0)
    return np.asarray(loss_grad * (softmax * weights.sum(axis, keepdims=True) - weights))


def _class_weights(input: Array, label: Array, ignore_index: int, weight: Array | None) -> Array:
    return rows.affine(
        1.0 * _classes(label, input, 1, ignore_index), rows.per_channel(weight, input.ndim), None
    )


def _nll(input: Array, label: Array, ignore_index: int, reduction: str, weight: Array | None = None) -> Array:
    weights = _class_weights(input, label, ignore_index, weight)
    losses: Array = -np.where(weights != 0, input * weights, 0).sum(1)
    return (
        losses if reduction == "none" else losses.sum() / (weights.sum() or 1 if reduction == "mean" else 1)
    )


def _nll_grad(
    input: Array,
    label: Array,
    out_grad: Array,
    ignore_index: int,
    reduction: str,
    weight: Array | None = None,
) -> Array:
    weights = _class_weights(input, label, ignore_index, weight)
    gradient = np.expand_dims(out_grad, 1) if reduction == "none" else out_grad
    return np.asarray(-weights * gradient / (weights.sum() if reduction == "mean" else 1))


def _binary_cross_entropy(input: Array, label: Array) -> Array:
    return np.asarray(
        -label * np.log(input).clip(_LOWEST_LOG) - (1 - label) * np.log1p(-input).clip(_LOWEST_LOG)
    )


def _share_of_each(label: Array, normalize: bool, ignore_index: int) -> Array:
    counts = label != ignore_index
    return np.asarray(counts / (max(counts.sum(), 1) if normalize else 1))


def _with_logits(x: Array, label: Array, normalize: bool, ignore_index: int, pos_weight: Any = 1) -> Array:
    """Paddle's `pos_weight` here is already mixed with the label."""
    losses = (1 - label) * x + pos_weight * np.logaddexp(0, -x)
    return np.asarray(losses * _share_of_each(label, normalize, ignore_index))


def _with_logits_grad(
    x: Array, label: Array, out_grad: Array, normalize: bool, ignore_index: int, pos_weight: Any = 1
) -> Array:
    slopes = 1 - label - pos_weight * sigmoid(-x)
    return np.asarray(out_grad * slopes * _share_of_each(label, normalize, ignore_index))


def _kl_divergence(x: Array, label: Array, log_target: bool) -> Array:
    return np.where(
        log_target, np.exp(label) * (label - x), np.where(label > 0, label * (np.log(label) - x), 0)
    )


def _kl_divergence_grad(label: Array, out_grad: Array, log_target: bool) -> Array:
    return np.asarray(-out_grad * (np.exp(label) if log_target else label.clip(0)))


def _huber(input: Array, label: Array, delta: float) -> Array:
    distance = np.abs(label - input)
    return np.asarray(np.where(distance <= delta, distance**2 / 2, delta * (distance - delta / 2)))


def _label_smooth(label: Array, epsilon: float, prior_dist: Array | None = None) -> Array:
    prior = 1 / label.shape[-1] if prior_dist is None else prior_dist
    return np.asarray((1 - epsilon) * label + epsilon * prior)


def _unbroadcast(gradients: list[Array], shapes: Shapes) -> list[Array | None]:
    """Return each gradient summed over the axes along which its operand was repeated."""
    found: list[Array | None] = [None] * len(gradients)
    for slot, shape in shapes.items():
        gradient = gradients[slot].sum(tuple(range(gradients[slot].ndim - len(shape))))
        found[slot] = gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    return found


def _matmul_grad(
    x: Array, y: Array, out_grad: Array, shapes: Shapes, transpose_x: bool, transpose_y: bool
) -> list[Array | None]:
    if min(x.ndim, y.ndim) < 2:
        raise unknown("replay does not know the gradient of a product with a vector")

    def turned(values: Array, is_turned: bool) -> Array:
        return values.swapaxes(-1, -2) if is_turned else values

    if y.ndim == 2 and not transpose_x:  # one product for the whole batch
        of_y = x.reshape(-1, x.shape[-1]).T @ out_grad.reshape(-1, out_grad.shape[-1])
    else:
        of_y = turned(x, not transpose_x) @ out_grad
    of_x = out_grad @ turned(y, not transpose_y)
    return _unbroadcast([turned(of_x, transpose_x), turned(of_y, transpose_y)], shapes)


def _linear_grad(
    input: Array, weight: Array, out_grad: Array, shapes: Shapes, transpose_weight: bool
) -> list[Array | None]:
    factors = _matmul_grad(
        input, weight, out_grad, {0: input.shape, 1: weight.shape}, False, transpose_weight
    )
    return [*factors, out_grad.reshape(-1, out_grad.shape[-1]).sum(0)]


def _sum_grad(out_grad: Array, shapes: Shapes, axis: Any = ()) -> Array:
    shape = shapes[0]
    axes = [each % len(shape) for each in np.reshape(axis, -1) if shape] or range(len(shape))
    return np.broadcast_to(
        out_grad.reshape([1 if n in axes else size for n, size in enumerate(shape)]), shape
    )


def _mean_grad(out_grad: Array, shapes: Shapes, axis: Any = ()) -> Array:
    return _sum_grad(out_grad, shapes, axis) * (out_grad.size / math.prod(shapes[0]))


def _gelu_grad(x: Array, out_grad: Array, approximate: bool) -> Array:
    if not approximate:
        return np.asarray(
            out_grad * ((1 + erf(x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(math.tau))
        )
    root = math.sqrt(2 / math.pi)
    gate = np.tanh(root * (x + _GELU_CUBIC * x**3))
    return np.asarray(out_grad * (1 + gate + x * (1 - gate**2) * root * (1 + 3 * _GELU_CUBIC * x * x)) / 2)


def _silu_grad(x: Array, out_grad: Array) -> Array:
    gate = sigmoid(x)
    return np.asarray(out_grad * gate * (1 + x * (1 - gate)))


def _layer_norm_grad(
    x: Array, out_grad: Array, epsilon: float, begin_norm_axis: int, scale: Array | None = None
) -> list[Array]:
    width = math.prod(x.shape[begin_norm_axis:])
    lines, gradient = x.reshape(-1, width), out_grad.reshape(-1, width)
    normal = rows.standardized(lines, [1], epsilon)
    scaled = gradient if scale is None else gradient * scale.reshape(-1)
    centred = scaled - scaled.mean(1, keepdims=True) - normal * (scaled * normal).mean(1, keepdims=True)
    of_x = centred / np.sqrt(lines.var(1, keepdims=True) + epsilon)
    return [of_x.reshape(x.shape), (gradient * normal).sum(0), gradient.sum(0)]


def _embedding_grad(x: Array, out_grad: Array, shapes: Shapes, padding_idx: int) -> Array:
    table = np.zeros(shapes[0])
    np.add.at(table, x[x != padding_idx], out_grad[x != padding_idx])
    return table


def _momentum(
    param: Array, grad: Array, velocity: Array, learning_rate: Array, mu: float, use_nesterov: bool,
    regularization_method: str, regularization_coeff: float, rescale_grad: float,
) -> list[Array]:  # fmt: skip
    grad = grad * rescale_grad + param * regularization_coeff * (regularization_method == "l2_decay")
    velocity = velocity * mu + grad
    return [param - learning_rate * (grad + mu * velocity if use_nesterov else velocity), velocity]


def _adam(
    param: Array, grad: Array, learning_rate: Array, moment1: Array, moment2: Array, beta1_pow: Array,
    beta2_pow: Array, beta1: float, beta2: float, epsilon: float, moment2_max: Array | None = None,
    lr_ratio: float = 1, coeff: float = 0, with_decay: bool = False,
) -> list[Array | None]:  # fmt: skip
    first, second = beta1 * moment1 + (1 - beta1) * grad, beta2 * moment2 + (1 - beta2) * grad**2
    largest, rate = second if moment2_max is None else np.fmax(second, moment2_max), learning_rate * lr_ratio
    step = rate * first / (1 - beta1_pow) / (np.sqrt(largest / (1 - beta2_pow)) + epsilon)
    return [
        param * (1 - rate * coeff * with_decay) - step,
        first,
        second,
        largest,
        beta1_pow * beta1,
        beta2_pow * beta2,
    ]


_KERNELS: dict[str, Callable[..., Any]] = {
    "cross_entropy_with_softmax": _cross_entropy,
    "cross_entropy_with_softmax_grad": _cross_entropy_grad,
    "nll_loss": _nll,
    "nll_loss_grad": _nll_grad,
    "bce_loss": _binary_cross_entropy,
    "bce_loss_grad": lambda input, label, out_grad: (
        out_grad * (input - label) / (input * (1 - input)).clip(_LEAST_VARIANCE)
    ),
    "sigmoid_cross_entropy_with_logits": _with_logits,
    "sigmoid_cross_entropy_with_logits_grad": _with_logits_grad,
    "kldiv_loss": _kl_divergence,
    "kldiv_loss_grad": _kl_divergence_grad,
    "huber_loss": _huber,
    "huber_loss_grad": lambda residual, out_grad, delta: [
        sign * out_grad * residual.clip(-delta, delta) for sign in (-1, 1)
    ],
    "log_loss": lambda input, label, epsilon: (
        -label * np.log(input + epsilon) - (1 - label) * np.log(1 - input + epsilon)
    ),
    "log_loss_grad": lambda input, label, out_grad, epsilon: (
        out_grad * ((1 - label) / (1 - input + epsilon) - label / (input + epsilon))
    ),
    # What Paddle's Python builds its losses from.
    "label_smooth": _label_smooth,
    "one_hot": lambda x, shapes: 1.0 * (x[..., None] == np.arange(shapes[0][-1])),
    "gather_nd": lambda x, index: x[tuple(np.moveaxis(index, -1, 0))],
    "div_scale": lambda x, scale: x / scale,
    # Gradients.
    "accumulate_grad": lambda x, y: x + y,
    "matmul_grad": _matmul_grad,
    "linear_v2_grad": _linear_grad,
    "layer_norm_grad": _layer_norm_grad,
    "embedding_grad": _embedding_grad,
    "add_grad": lambda out_grad, shapes: _unbroadcast([out_grad, out_grad], shapes),
    "subtract_grad": lambda out_grad, shapes: _unbroadcast([out_grad, -out_grad], shapes),
    "multiply_grad": lambda x, y, out_grad, shapes: _unbroadcast([out_grad * y, out_grad * x], shapes),
    "divide_grad": lambda y, out, out_grad, shapes: _unbroadcast([out_grad / y, -out_grad * out / y], shapes),
    "sum_grad": _sum_grad,
    "mean_grad": _mean_grad,
    "mean_all_grad": _mean_grad,
    "relu_grad": lambda out, out_grad: np.where(out > 0, out_grad, 0),
    "sigmoid_grad": lambda out, out_grad: out_grad * out * (1 - out),
    "tanh_grad": lambda out, out_grad: out_grad * (1 - out * out),
    "gelu_grad": _gelu_grad,
    "silu_grad": _silu_grad,
    "square_grad": lambda x, out_grad: 2 * x * out_grad,
    "abs_grad": lambda x, out_grad: np.sign(x) * out_grad,
    "softmax_grad": lambda out, out_grad, axis: out * (out_grad - (out * out_grad).sum(axis, keepdims=True)),
    "log_softmax_grad": lambda out, out_grad, axis: (
        out_grad - np.exp(out) * out_grad.sum(axis, keepdims=True)
    ),
    # Optimisers.
    "sgd": lambda param, learning_rate, grad: param - learning_rate * grad,
    "momentum": _momentum,
    "adam": _adam,
    "adamw": _adam,
}
_NOT_ROUNDED = frozenset(["beta1_pow", "beta2_pow"])  # subtracting them from 1 is exact
# What Paddle's kernels are given and ours do without: tensors of the forward pass, and choices of a method.
_NOT_NEEDED = """x y out weight bias mean variance total_weight axis keepdim reduce_all reduction num_classes
    numeric_stable_mode lazy_mode min_row_size_to_use_multithread multi_precision use_global_beta_pow
    amsgrad"""


def _attributes(case: Case) -> dict[str, Any]:
    """Return them as the kernel took them: 1 - beta2 would magnify the rounding of beta2."""
    narrow = float if case.outputs[0].dtype == "float64" else np.float32
    return {n: float(narrow(each)) if isinstance(each, float) else each for n, each in case.arguments.items()}


def _kind(case: Case) -> Kind:
    """The gradient of an operand that was broadcast is a sum."""
    kind, gradient = case.operator.kind, case.inputs.get("out_grad")
    is_smaller = gradient and any(each.shape != gradient.shape for each in case.outputs)
    return Kind.REDUCTION if kind is Kind.ELEMENTWISE and is_smaller else kind


def computation(case: Case) -> Computation:
    """Raises Skipped for an operator that has no kernel here."""
    name = case.op.rpartition(".")[2].rstrip("_")
    if name not in _KERNELS:
        raise unknown()
    kernel, shapes = _KERNELS[name], {each.slot: each.shape or () for each in case.outputs}
    parameters, known = inspect.signature(kernel).parameters, {**_attributes(case), "shapes": shapes}
    required = {each.name for each in parameters.values() if each.default is each.empty}
    is_legacy = case.operator.kind is Kind.ELEMENTWISE and known.get("axis", -1) != -1
    is_reduced = name.startswith("kldiv") and known.get("reduction") != "none"  # Python reduces it afterwards
    if is_legacy or is_reduced or not required <= {*known, *case.inputs}:
        raise unknown()

    def compute(values: Values) -> list[Array | None]:
        result = kernel(**{n: each for n, each in {**known, **values}.items() if n in parameters})
        return result if isinstance(result, list) else [result]

    knows = {*parameters, *_NOT_NEEDED.split()}
    return Computation(compute, _kind(case), name.endswith("_grad"), knows, fixed=_NOT_ROUNDED)
