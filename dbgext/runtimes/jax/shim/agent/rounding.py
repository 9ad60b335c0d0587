"""Whether rounding explains the gap between a compiled function's results and the shadow's.

A compiler may fuse, reorder and widen, so no fixed bound fits every program. The shadow runs again with noise
of the size of rounding at each operator. The gap is a fault only if it is far beyond what all such runs show.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import dtypes

from .shadow import Shadow
from .sites import Site
from .values import Value, is_tensor, on_host

_NOISES = (1, 2, 2, 4, 4, 4, 4, 4, 4, 4)  # in epsilons; a tie that rounding has tipped shows in only some
_MARGIN = 3
_PLAIN_EPSILONS, _LARGEST_PLAIN = 64, 0.03  # a smaller relative gap needs no trial
_TFLOAT32_EPS = 2.0**-10
_PRODUCTS = ("dot_general", "conv_general_dilated")
_EXACT = """reshape broadcast_in_dim squeeze transpose slice dynamic_slice dynamic_update_slice gather scatter
    concatenate stack unstack split tile pad rev copy stop_gradient select_n neg abs sign floor ceil round
    max min clamp reduce_max reduce_min reduce_window_max reduce_window_min sort top_k iota
    bitcast_convert_type"""


class Gap(NamedTuple):
    """Both are relative L2 errors, or for integers the share that differs."""

    error: float
    allowed: float | None  # None if it was not judged


class _Unjudged(Exception):
    pass


def _eps(array: Any) -> float:
    dtype = jax.typeof(array).dtype
    return float(dtypes.finfo(dtype).eps) if dtypes.issubdtype(dtype, np.inexact) else 0.0


def _wide(array: Any) -> Any:
    host = on_host(array)
    return host if host.dtype.kind in "fc" and host.itemsize > 2 else host.astype(np.float32)


def distance(array: Any, shadow: Any) -> float:
    """Return how far an array is from the shadow's, where that is finite."""
    if not is_tensor(shadow) or on_host(array).tobytes() == on_host(shadow).tobytes():
        return 0.0
    if not _eps(shadow):
        return float(np.mean(on_host(array) != on_host(shadow)))
    ours, theirs = (each.astype(np.result_type(each, np.float64)) for each in map(_wide, (array, shadow)))
    is_finite = np.isfinite(theirs)
    ours, theirs = ours[is_finite], theirs[is_finite]
    if not np.isfinite(ours).all():
        return math.inf
    error = np.linalg.norm(ours - theirs)
    return float(error and error / (np.linalg.norm(theirs) or np.linalg.norm(ours)))


class _NoisyShadow(Shadow):
    def __init__(self, noise: float, seed: int, most: int) -> None:
        super().__init__()
        self._noise, self._random, self._most = noise, np.random.default_rng(seed), most

    def _shaken(self, array: Any, eps: float) -> Any:
        if not (is_tensor(array) and _eps(array)):
            return array
        values = _wide(array)
        shifts = self._random.random(values.shape, np.float32) * 2 - 1
        shaken = (values + values * (shifts * (eps * self._noise))).astype(jax.typeof(array).dtype)
        return np.where(np.isfinite(shaken), shaken, on_host(array))

    def compute(self, eqn: Any, arrays: Sequence[Any]) -> list[Any]:
        if self.count > self._most:  # the noise keeps a loop from ending
            raise _Unjudged
        name = eqn.primitive.name
        types = [each.aval.dtype for each in eqn.outvars if hasattr(each.aval, "dtype")]
        epsilons = [float(dtypes.finfo(each).eps) for each in types if dtypes.issubdtype(each, np.inexact)]
        if name in _EXACT.split() or not epsilons:
            return super().compute(eqn, arrays)
        eps = max(epsilons)
        if (
            name in _PRODUCTS
            and jax.default_backend() != "cpu"
            and "HIGHEST" not in str(eqn.params["precision"])
        ):
            eps = max(eps, _TFLOAT32_EPS * (types[0] != np.float64))
        made = super().compute(eqn, [self._shaken(each, eps) for each in arrays])
        floats = [[_wide(each) for each in some if is_tensor(each) and _eps(each)] for some in (arrays, made)]
        if any(np.isinf(each).any() for each in floats[1]) and all(
            np.isfinite(each).all() for each in floats[0]
        ):
            raise _Unjudged  # a compiler may rightly avoid an overflow
        of_sums = math.sqrt(_terms(eqn)) * min(eps, float(np.finfo(np.float32).eps))
        return [self._shaken(each, max(eps, of_sums)) for each in made]


def _terms(eqn: Any) -> int:
    """Return about how many terms go into each element of a result."""
    shape, name = eqn.invars[0].aval.shape if eqn.invars else (), eqn.primitive.name
    if name == "dot_general":
        return math.prod(shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return math.prod(
            eqn.invars[1].aval.shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:]
        )
    if name.startswith("cum"):
        return int(shape[eqn.params["axis"]])
    return math.prod(shape[axis] for axis in eqn.params.get("axes", ()))


def judge(
    jaxpr: Any, inputs: Sequence[Value], shadow: Shadow, expected: Sequence[Value], real: Sequence[Any]
) -> list[Gap]:
    """Return the gap of each real result. `shadow` has computed `expected` from `inputs`."""
    errors = [distance(one, other.array) for one, other in zip(real, expected)]
    allowed = [min(_PLAIN_EPSILONS * _eps(each), _LARGEST_PLAIN) if is_tensor(each) else 0.0 for each in real]
    for seed, noise in enumerate(_NOISES):
        doubtful = [place for place, error in enumerate(errors) if error > allowed[place]]
        if not doubtful:
            break
        try:
            if shadow.has_opaque_parts:  # no noise reaches their insides
                raise _Unjudged
            noisy = _NoisyShadow(noise, seed, 2 * shadow.count + 100).run(jaxpr, inputs, Site())
        except _Unjudged:
            return [Gap(error, None if error > most else most) for error, most in zip(errors, allowed)]
        for place in doubtful:
            spread = distance(noisy[place].array, expected[place].array)
            allowed[place] = max(allowed[place], _MARGIN * spread)
    return [*map(Gap, errors, allowed)]
