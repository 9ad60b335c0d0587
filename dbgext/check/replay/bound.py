"""Bound: how far rounding alone can take an operator's output from the exact result.

An element y may be off by `relative * |y| + absolute + sensitive * s`, where s is how far y moves when each
input moves at random by its own size, scaled down to first order. So a sum whose terms cancel may have a
large relative error. Operands and a few intermediate results may be rounded to the operator's narrowest
type, but a sum's error may grow with its length only at the precision of the accumulator.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from dbgext.check.replay.case import Case, Computation
from dbgext.check.replay.sample import dtype_of
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.precision import CUDNN, rounded_to, summing_error
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS, DType

# All in units of a type's epsilon, which is twice the error of one rounding.
_NARROW_RESULT = 2  # four roundings of the result, as in an operator that is made of others
_NARROW_OPERANDS = 3  # ten standard deviations of the effect of rounding each operand
_WIDE_RESULT = 8  # vectorised elementary functions are good to a few units
_WIDE_OPERANDS = 16
_SLOPE_ERROR = 32  # in a slope near 0 that is built on 1 - tanh(x)^2
_GATE_IS_CLOSED = 6  # this far below 0
_PEAK_OF_A_SUM = 4  # its largest error over its typical one
_ONE_ROUNDING = 0.51
_MOST_GROWTH = 1024  # a longer sum is expected to be done in blocks
_MOST_GROWTH_IN_A_NORM = 256

_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]
_SMALLEST_STEP = 2.0**-40  # well above float64's own rounding
_ABOVE_ANY_VALUE = 1e30  # only masks are this large
_FINEST_CODE_ERROR = 1e-3  # float32's error in scaling a value to an 8-bit code
# Their small outputs are differences of large intermediate values, so those set the error.
_JUDGED_BY_TYPICAL_SIZE = (
    Kind.NORMALIZATION, Kind.ATTENTION, Kind.RECURRENT, Kind.RESAMPLING, Kind.DEQUANTIZE, Kind.CONSTANT,
    Kind.ROPE, Kind.MODULE, Kind.OTHER,
)  # fmt: skip
_BUILT_ON_EXP = (Kind.ACTIVATION, Kind.LOSS, Kind.SOFTMAX)


def float_range(dtype: DType) -> tuple[float, float]:
    """The size below which a value may become zero, and the largest value."""
    if dtype.name.startswith("float8") or dtype.name == "bfloat16":
        import ml_dtypes

        narrow = ml_dtypes.finfo(getattr(ml_dtypes, dtype.name))  # type: ignore[no-untyped-call]
        return float(narrow.tiny), float(narrow.max)
    info = np.finfo(np.float16 if dtype.name == "complex32" else dtype.stored)
    return float(info.smallest_subnormal if info.bits == 16 else info.tiny), float(info.max)


def typical_size(values: Array) -> float:
    """The root mean square of an even sample, without masks and non-finite values."""
    sizes = np.abs(values.reshape(-1)[:: values.size >> 16 | 1].astype(np.result_type(values, np.float64)))
    sizes = sizes[sizes < _ABOVE_ANY_VALUE]
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0


def narrowest_type(case: Case, computation: Computation, output: Record) -> DType:
    types = [dtype_of(output)]
    if not computation.only_moves_values:
        types += map(dtype_of, case.outputs)
        given = (dtype_of(each.record) for each in case.inputs.values())
        # A product takes factors of 8 bits as they are.
        types += (each for each in given if not (computation.kind is Kind.MATMUL and "float8" in each.name))
    if computation.quantises:  # blocks of int8 have float16 scales
        types.append(DTYPES["float16"])
    types += filter(None, [rounded_to(output), DTYPES.get(computation.rounds_to or "")])
    return max((each for each in types if each.eps), key=lambda each: each.eps, default=_FLOAT32)


def _terms_of_function(operator: Operator) -> int | None:
    """How many terms its function sums for one element. None if it has no function that says so."""
    shapes, arguments = {each.role: each.shape or (1,) for each in operator.inputs}, operator.normalized
    if operator.function == "matmul" and not arguments.keys() & {"weight_shape", "rows_first"}:
        return shapes["weight"][-2:][-1 if "weight" in arguments.get("transposed", ()) else 0]
    if operator.function == "convolution":
        return math.prod(shapes["weight"][-1 - len(arguments["stride"]) :])
    if operator.function == "attention":
        return max(shapes["key"][-2:])  # over the tokens, and over the width
    if operator.kind is Kind.REDUCTION and "input" in shapes and "table" not in shapes:
        axes = [arguments["axis"]] if "axis" in arguments else arguments.get("axes")
        return None if axes is None else math.prod(shapes["input"][axis] for axis in axes)
    return None


def terms_summed(case: Case, computation: Computation, output: Record) -> float:
    """About how many terms go into one element of the output. Without a function, the sizes must tell."""
    with contextlib.suppress(LookupError, TypeError):  # the arguments come from a file
        if terms := _terms_of_function(case.operator):
            return terms
    shapes = [given.shape for given in case.inputs.values()]
    sizes = sorted((math.prod(shape) for shape in shapes), reverse=True) or [1]
    made, kind = max(math.prod(output.shape or ()), 1), computation.kind
    longest = max((size for shape in shapes for size in shape), default=1)
    if kind in (Kind.MATMUL, Kind.CONVOLUTION) and len(sizes) > 1:
        return math.sqrt(sizes[0] * sizes[1] / made) * (3 if kind is Kind.CONVOLUTION else 1)
    if kind in (Kind.REDUCTION, Kind.ATTENTION, Kind.RECURRENT, Kind.ROPE, Kind.MODULE, Kind.OTHER):
        return max(sizes[0] / made, longest)
    return 1 if kind in (Kind.ELEMENTWISE, Kind.ACTIVATION) else max(sizes[0] / made, 1)


def _growth(terms: float) -> float:
    """Between the square root, for errors of either sign, and the count, for errors of one sign."""
    return float(min(terms**0.75, _MOST_GROWTH)) if terms > 1 else 0.0


def _growth_of_shared_factor(case: Case, kind: Kind) -> float:
    """A norm or a softmax divides every element by one long sum."""
    shape = max((given.shape for given in case.inputs.values()), key=math.prod, default=())
    if kind is Kind.NORMALIZATION:
        return min(math.sqrt(math.prod(shape)), _MOST_GROWTH_IN_A_NORM)
    return _growth(max(shape, default=1)) if kind in (Kind.SOFTMAX, Kind.LOSS) else 0.0


def _effect_of_positions(case: Case) -> float:
    """A pixel's position is a rounded float too, and its neighbours may differ by the whole range."""
    records = [given.record for given in case.inputs.values()]
    longest = max((size for each in (*records, *case.outputs) for size in (each.shape or ())[2:]), default=0)
    return longest * max((each.max or 0) - (each.min or 0) for each in (*records[:1], *case.outputs))


def _largest_gradient(case: Case) -> float:
    gradients = (given.record for name, given in case.inputs.items() if "grad" in name)
    return max((abs(end or 0) for each in gradients for end in (each.min, each.max)), default=0)


def _is_logarithm(softmax: Operator) -> bool:
    return "log" in (softmax.function or softmax.op).lower()


def _gated_size(case: Case) -> float:
    """A formula such as x * (1 + erf(x)) magnifies the error of its nearly closed gate by x."""
    lowest = min((given.record.min or 0 for given in case.inputs.values()), default=0)
    return min(max(-lowest, 1), _GATE_IS_CLOSED)


@dataclass(frozen=True)
class Bound:
    relative: float
    absolute: float
    sensitive: float  # 0 if the inputs need not be moved
    step: float  # how far to move the inputs, relative to their size
    largest: float  # anything above it may be an infinity

    @staticmethod
    def of(case: Case, computation: Computation, output: Record, exact: Array) -> Bound:
        dtype, kind = dtype_of(output), computation.kind
        narrowest = narrowest_type(case, computation, output)
        smallest, largest = float_range(dtype) if dtype.eps else (0.0, math.inf)
        decodes = any(dtype_of(given.record) in GGML_BLOCKS for given in case.inputs.values())
        if computation.only_moves_values and not decodes:
            return Bound(_ONE_ROUNDING * dtype.eps, smallest, 0, 0, largest)
        wide = (_FLOAT64 if narrowest.eps == _FLOAT64.eps else _FLOAT32).eps
        narrow = narrowest.eps if narrowest.eps > wide else 0.0
        terms = terms_summed(case, computation, output)
        summing = wide * _growth(terms) + _PEAK_OF_A_SUM * summing_error(case.operator, output)
        if computation.accumulator:
            summing += DTYPES[computation.accumulator].eps * math.sqrt(terms)
        step = max(narrowest.eps, _SMALLEST_STEP)
        sensitive = narrow * _NARROW_OPERANDS + wide * _WIDE_OPERANDS + summing
        if exact.dtype.kind not in "fc":
            return Bound(0, int(kind is Kind.RESAMPLING), sensitive, step, largest)  # pixels are rounded
        in_wide = wide * (_WIDE_RESULT + _growth_of_shared_factor(case, kind)) + summing
        relative = narrow * _NARROW_RESULT + in_wide
        absolute = smallest if dtype.eps else 0.5 + _FINEST_CODE_ERROR  # an integer output is rounded
        if kind is Kind.RESAMPLING:
            absolute += wide * _effect_of_positions(case)
        if output.implementation == CUDNN:  # a transform spreads each element's error over its neighbours
            absolute += in_wide * typical_size(exact)
        if kind is Kind.ACTIVATION and computation.is_backward:
            absolute += wide * _SLOPE_ERROR * _largest_gradient(case)
        if kind in _JUDGED_BY_TYPICAL_SIZE or decodes or (computation.is_backward and kind in _BUILT_ON_EXP):
            absolute += relative * typical_size(exact)
        elif kind in _BUILT_ON_EXP and (kind is not Kind.SOFTMAX or _is_logarithm(case.operator)):
            # Their formulas add 1 to small numbers, as in 1 + erf(x). A softmax's sum may be kept narrow.
            absolute += in_wide * _gated_size(case) if kind is Kind.ACTIVATION else in_wide + narrow
        return Bound(relative, absolute, sensitive, step, largest)
