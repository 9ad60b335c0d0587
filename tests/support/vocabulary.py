"""Holds the vocabulary's kernels against what a real library computed."""

import collections

import numpy as np

from dbgext.operators.functions import UNREAD_ROLES
from dbgext.operators.kernels import evaluate
from dbgext.support.errors import DbgextError

NOT_COMPUTED = ("allocation", "random")
ORDERS = {"sort": 1, "argsort": 0, "topk": 1}  # the slot that has the indices
# Of the largest value; 1e-5 for other types.
TOLERANCES = {"float8_e4m3fn": 0.07, "int8": 0.05, "bfloat16": 0.03, "float16": 0.005}
FLOAT32_ROUNDINGS = 2.0**-19  # sixteen of them


def moved(operator, values):
    """Return the values with random errors, whose effect shows what rounding may do where terms cancel."""
    random = np.random.default_rng(0)
    return [
        each * (1 + FLOAT32_ROUNDINGS * random.standard_normal(each.shape))
        if each is not None and (each.dtype.kind == "f" or given.role == "positions")
        else each
        for given, each in zip(operator.inputs, values)
    ]


def largest(values):
    """Return the largest size, masks aside."""
    sizes = np.abs(np.asarray(values, float))
    return sizes[sizes < 1e30].max(initial=0)


def mismatch(run, records, operator):
    """Return why `evaluate` does not give the operator's recorded outputs, or None if it does."""
    inputs = [None if each.role in UNREAD_ROLES else records[each.record] for each in operator.inputs]
    outputs = [records[seq] for seq in operator.outputs]
    if any(each and each.file is None for each in (*inputs, *outputs[:1])):
        return None
    values, shapes = [each and run.load(each) for each in inputs], [each.shape for each in outputs]
    try:
        results = evaluate(operator, values, shapes)
    except DbgextError as error:
        return str(error)
    types = {name for each in (*inputs, *outputs) if each for name in (each.dtype, each.rounds_to)}
    tolerance = next((size for name, size in TOLERANCES.items() if name in types), 1e-5)
    for record in outputs:
        if record.slot and (record.slot >= len(results) or results[record.slot] is None):
            continue
        ours, theirs = results[record.slot], run.load(record)
        if ORDERS.get(operator.function) == record.slot and ours.shape == theirs.shape != ():
            ours, theirs = (  # of equal values, any may come first
                np.take_along_axis(values[0], each, operator.normalized["axis"]) for each in (ours, theirs)
            )
        is_float = theirs.dtype.kind == "f"
        if ours.shape != theirs.shape or (ours.dtype.kind == "f" and not is_float):
            return f"output {record.slot} is {ours.dtype} {ours.shape}, and not {theirs.dtype} {theirs.shape}"
        with np.errstate(invalid="ignore"):
            if np.allclose(ours, theirs, 0, tolerance * largest(theirs) * is_float, equal_nan=True):
                continue
            movement = largest(evaluate(operator, moved(operator, values), shapes)[record.slot] * 1.0 - ours)
            if not (is_float and np.allclose(ours, theirs, tolerance, movement, equal_nan=True)):
                return f"output {record.slot} is off by {np.abs(ours.astype(float) - theirs).max()}"
    return None


def survey(run):
    """Return the mismatches, the count of each function, and that of each operator which has none."""
    records = {each.seq: each for each in run}
    operators = [each for each in run.graph if each.outputs and each.kind not in NOT_COMPUTED]
    reasons = ((each, mismatch(run, records, each)) for each in operators if each.function)
    return (
        [f"{each.op} as {each.function} {each.normalized}: {reason}" for each, reason in reasons if reason],
        collections.Counter(each.function for each in operators if each.function),
        collections.Counter(each.op for each in operators if not each.function),
    )
