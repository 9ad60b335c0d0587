"""A cheap test of every element of a huge product.

A product is linear in the columns of its second factor, so a weighted sum of some columns of the output is
the product with the same sum of the factor's columns. That takes a fraction of the arithmetic of a replay.
"""

from __future__ import annotations

import numpy as np

from dbgext.check.replay.bound import Bound
from dbgext.check.replay.sample import Sample, dtype_of
from dbgext.check.replay.trial import evaluate
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

# One for each column of a sum. They all differ, so that neither swapped columns nor equal errors cancel. With
# more of them, the roundings of the columns could add up to more than one element's bound.
_WEIGHTS = np.array([1.0, -1.1, 1.2, -1.3, 1.4, -1.5, 1.6, -1.7])


def _summed(values: Array, axis: int, weights: Array) -> Array:
    """Return the weighted sum of as many equal pieces of an axis as there are `_WEIGHTS`."""
    columns, width = np.moveaxis(values, axis, -1), -(-len(weights) // len(_WEIGHTS))
    total = columns[..., :width] * weights[:width]
    for start in range(width, len(weights), width):
        piece = columns[..., start : start + width] * weights[start : start + width]
        total[..., : piece.shape[-1]] += piece
    return np.moveaxis(total, -1, axis)


def passes_checksums(sample: Sample) -> bool:
    """Return whether a band of a product is right, with each sum held to the bound of a single element.

    False proves nothing, and means that the band must be replayed. Raises Skipped if the product fails.
    """
    computation, split, record = sample.computation, sample.split, sample.case.outputs[0]
    is_plain = computation.kind is Kind.MATMUL and computation.is_linear_in_each and not computation.quantises
    if not (split and is_plain and len(sample.case.outputs) == 1 and dtype_of(record).kind == "float"):
        return False
    actual, inputs = sample.output(record), sample.inputs()
    squares = np.square(actual, dtype=np.float64)
    length = actual.shape[split.output]
    # Each column counts alike, however small it is beside the others.
    sizes = np.sqrt(np.moveaxis(squares, split.output, -1).reshape(-1, length).mean(0))
    weights = _WEIGHTS.repeat(-(-length // len(_WEIGHTS)))[:length] / sizes
    inputs.update({name: _summed(inputs[name], axis, weights) for name, axis in split.inputs.items()})
    exact, sums = np.asarray(evaluate(computation.compute, inputs)[0]), _summed(actual, split.output, weights)
    if exact.size != sums.size:
        return False
    bound = Bound.of(sample.case, computation, record, exact)
    typical = np.sqrt(_summed(squares, split.output, weights**2) / len(_WEIGHTS))
    errors = np.abs(sums - exact.reshape(sums.shape))
    return bool((errors <= (bound.relative + bound.sensitive) * typical).all() and np.isfinite(typical).all())
