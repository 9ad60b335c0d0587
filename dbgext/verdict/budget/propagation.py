"""How much each kind of operator can magnify the error of its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dbgext.runs.kinds import Kind
from dbgext.verdict.budget.noise import FEW, Noise

_PRODUCTS = frozenset({Kind.MATMUL, Kind.CONVOLUTION})
_UNKNOWN = frozenset({Kind.OTHER, Kind.COMPILED, Kind.MODULE, Kind.RECURRENT})  # may hold any of the others
_KEEP_ABSOLUTE_ERROR = _UNKNOWN | {
    Kind.VIEW, Kind.COPY, Kind.CAST, Kind.REARRANGE, Kind.GATHER, Kind.ACTIVATION, Kind.POOLING,
    Kind.RESAMPLING, Kind.REDUCTION, Kind.COLLECTIVE, Kind.ROPE, Kind.DECISION,
}  # fmt: skip
_RESCALE = _PRODUCTS | {
    Kind.NORMALIZATION,
    Kind.ATTENTION,
    Kind.SOFTMAX,
}  # so absolute errors do not carry over
_EXPONENTIATE = frozenset({Kind.SOFTMAX, Kind.LOSS})
_REMOVE_THE_MEAN = _UNKNOWN | {Kind.NORMALIZATION, Kind.ELEMENTWISE, Kind.REDUCTION, Kind.DEQUANTIZE}
# Each exponentiates, or divides by a deviation that is small in some channels.
TOUCHY = _UNKNOWN | {Kind.NORMALIZATION, Kind.SOFTMAX}

_COMPARABLE = 4  # only terms within this factor of each other can cancel
_MOST_LUCK = 64  # how far a lone sum may come out below its usual size


class Term(NamedTuple):
    """A relative error that the operator's conditioning explains, before any margin."""

    level: float
    why: str


def _is_bias(given: Noise, inputs: Sequence[Noise], result: Noise) -> bool:
    """A third, much smaller operand is added on, so only its absolute error counts."""
    return (
        len(inputs) > 2 and given.size * 2 <= result.size and given.size == min(each.size for each in inputs)
    )


def _may_cancel(inputs: Sequence[Noise], result: Noise) -> bool:
    """Whether an elementwise result looks like a sum of its inputs, rather than their product."""
    scales = sorted(each.scale for each in inputs)
    if len(scales) < 2 or scales[-1] > _COMPARABLE * scales[-2]:
        return False
    return not (scales[-1] * scales[-2] / _COMPARABLE < result.scale < scales[-1] * scales[-2] * _COMPARABLE)


def _terms_summed(given: Noise, result: Noise) -> float:
    """How many elements were added for each result. A mean keeps its input's mean, and counts as one."""
    is_mean = given.mean != 0 and math.isclose(given.mean, result.mean, rel_tol=0.01)
    return 1 if is_mean else max(given.size / result.size, 1)


def _of_attention(inputs: Sequence[Noise], result: Noise, eps: float) -> Iterator[Term]:
    """The two loudest inputs are taken for Q and K, and the quietest for V."""
    ordered = sorted((each for each in inputs if each.scale), key=lambda each: each.scale)
    if len(ordered) > 1:
        level = max(eps / 4, *(each.level for each in ordered[-2:]))
        scores = min(ordered[-1].scale * ordered[-2].scale / 2, _MOST_LUCK)
        yield Term(level * scores, "its softmax turns the scores' absolute error into relative error")
        values = max(ordered[0].level, eps / 4) * ordered[0].scale
        yield Term(values / result.scale, "it averages values that are larger than its result")


def terms(
    kinds: frozenset[Kind],
    inputs: Sequence[Noise],
    result: Noise,
    eps: float,
    is_bounded: bool,
    is_sum: bool,
) -> Iterator[Term]:
    """For the operators of some kinds that lead from the inputs to the result.

    `eps` is that of the type that they add in, whose rounding even equal inputs meet. `is_bounded` says
    that the result could be a sine or an exponential, and `is_sum` that it may be a sum whatever its kinds.
    """
    may_cancel = Kind.ELEMENTWISE in kinds and _may_cancel(inputs, result)
    is_product, is_layer = not _PRODUCTS.isdisjoint(kinds), Kind.NORMALIZATION in kinds
    keeps = not _KEEP_ABSOLUTE_ERROR.isdisjoint(kinds) and _RESCALE.isdisjoint(kinds)
    keeps |= not _UNKNOWN.isdisjoint(kinds)
    for given in inputs:
        absolute = max(given.absolute, eps * given.scale / 4)
        kept = absolute / result.scale
        if (is_product or is_layer) and _is_bias(given, inputs, result):
            yield Term(given.absolute / result.scale, "its bias carries an error")
            continue
        if given.size * 2 <= result.size and kinds <= {Kind.ELEMENTWISE, Kind.VIEW} and given.level > 0.1:
            yield Term(given.absolute / result.scale, "it adds a tensor that holds only rounding")
            continue
        yield Term(given.level, "its input carries an error")
        if may_cancel or (keeps and given.scale and given.absolute):
            yield Term(kept, "its result is smaller than its input, whose absolute error stays")
        if (is_sum or Kind.REDUCTION in kinds) and given.size > result.size:
            yield Term(kept * math.sqrt(_terms_summed(given, result)), "it is a sum whose terms cancel")
        if result.size < FEW <= given.size:
            yield Term(min(kept, _MOST_LUCK * absolute / (given.scale or 1)), "it has few elements")
        if given.offset > result.offset and not _REMOVE_THE_MEAN.isdisjoint(kinds):
            relative = absolute / given.scale * given.offset / result.offset
            yield Term(relative, "it removes a large mean, whose rounding stays")
        if not _EXPONENTIATE.isdisjoint(kinds) or (
            is_bounded and not is_product and given.size == result.size
        ):
            yield Term(absolute / 2, "it turns absolute error into relative error")
        if Kind.ROPE in kinds and given.size * FEW <= result.size:
            yield Term(eps * given.largest, "its angles grow with the position")
    if is_product and len(inputs) > 1:
        first, second = sorted(inputs, key=lambda each: each.size)[-2:]
        length = math.sqrt(first.size * second.size / result.size)  # exact for two matrices
        spill = max(first.level, second.level, eps / 4) * first.scale * second.scale * math.sqrt(length)
        # A trained weight has a few strong directions, and a row's error along them is one draw, not a mean.
        luck = 1 + 1 / math.sqrt(max(first.size / length, 1))
        yield Term(luck * spill / result.scale / 2, "its products cancel, and their errors do not")
    if Kind.ATTENTION in kinds:
        yield from _of_attention([each for each in inputs if each.is_float], result, eps)
