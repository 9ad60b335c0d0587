"""Holds the vocabulary's kernels against what a real library computed."""

import collections

import numpy as np

from dbgext.operators.functions import UNREAD_ROLES
from dbgext.operators.kernels import evaluate
from dbgext.support.errors import DbgextError

NOT_COMPUTED = ("allocation", "random")
ORDERS = ("sort", "argsort", "topk")
TOLERANCES = {"int8": 0.05, "bfloat16": 0.03, "float16": 0.005}  # of the largest value; 1e-5 for other types


def mismatch(run, records, operator):
    """Why `evaluate` does not give the operator's recorded outputs, or None if it does."""
    inputs = [None if each.role in UNREAD_ROLES else records[each.record] for each in operator.inputs]
    outputs = [records[seq] for seq in operator.outputs]
    if any(each and each.file is None for each in (*inputs, *outputs[:1])):
        return None
    try:
        results = evaluate(
            operator, [each and run.load(each) for each in inputs], [each.shape for each in outputs]
        )
    except DbgextError as error:
        return str(error)
    types = {name for each in (*inputs, *outputs) if each for name in (each.dtype, each.rounds_to)}
    tolerance = next((size for name, size in TOLERANCES.items() if name in types), 1e-5)
    for record in outputs:
        if record.slot and (record.slot >= len(results) or results[record.slot] is None):
            continue
        ours, theirs = results[record.slot], run.load(record)
        if operator.function in ORDERS and theirs.dtype.kind == "i" and ours.shape == theirs.shape:
            values = run.load(inputs[0])  # of equal ones, any may come first
            ours, theirs = (
                np.take_along_axis(values, each, operator.normalized["axis"]) for each in (ours, theirs)
            )
        if ours.shape != theirs.shape or (ours.dtype.kind == "f") != (theirs.dtype.kind == "f"):
            return f"output {record.slot} is {ours.dtype} {ours.shape}, and not {theirs.dtype} {theirs.shape}"
        sizes = np.abs(theirs.astype(float))
        allowed = tolerance * sizes[sizes < 1e30].max(initial=0) if theirs.dtype.kind == "f" else 0
        if not np.allclose(ours, theirs, tolerance * bool(allowed) or 1e-7, allowed, equal_nan=True):
            return f"output {record.slot} is off by {np.abs(ours.astype(float) - theirs).max()}"
    return None


def survey(run):
    """The mismatches, the count of each function, and that of each operator which has none."""
    records = {each.seq: each for each in run}
    operators = [each for each in run.graph if each.outputs and each.kind not in NOT_COMPUTED]
    reasons = ((each, mismatch(run, records, each)) for each in operators if each.function)
    return (
        [f"{each.op} as {each.function} {each.normalized}: {reason}" for each, reason in reasons if reason],
        collections.Counter(each.function for each in operators if each.function),
        collections.Counter(each.op for each in operators if not each.function),
    )
