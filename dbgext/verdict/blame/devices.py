"""Remarks on the rounding that a GPU's kernels add, where a pair that passed shows it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.precision import ATOMIC, TF32, TFLOAT32
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.verdict.blame.budget import Budget
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.replaying import Edit, Evaluation, load
from dbgext.verdict.blame.stretches import Half
from dbgext.verdict.measuring import FLOAT32, MARGIN
from dbgext.verdict.side import Side

_DROPPED_BITS = 13


def _in_tf32(values: Array, is_truncated: bool) -> Array:
    bits = values.astype(np.float32).view(np.uint32) + np.uint32(
        0 if is_truncated else 1 << _DROPPED_BITS - 1
    )
    return np.asarray((bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32), np.float64)


def _has_used_tf32(side: Side, record: Record) -> bool:
    """Return whether a product is much nearer to that of its rounded factors than to the exact one."""
    half = Half(side, [], [record], [])
    with contextlib.suppress(DbgextError, ValueError), np.errstate(all="ignore"):
        exact, made = Evaluation(half, {}), load(side, record)
        factors = (each for each in side.given(record) if each.role in ("input", "weight"))
        given = {(record.seq, each.slot): exact.input(record, each) for each in factors}
        for is_truncated in (False, True):
            edit = Edit(
                inputs={key: _in_tf32(each, is_truncated) for key, each in given.items() if each is not None}
            )
            left = np.linalg.norm(made - Evaluation(half, {}, edit).result())
            if MARGIN * left < np.linalg.norm(made - exact.result()):
                return True
    return False


def library_of(record: Record) -> str:
    """Return who made a record, such as "cuDNN". Of several kernels the one that rounds comes first."""
    return (record.implementation or record.op).partition(",")[0]


def error_text(error: float) -> str:
    """Return a text such as "3e-4"."""
    return f"{error:.0e}".replace("e-0", "e-")


def grown_text(error: float, place: str) -> str:
    """Return why a comparison is inconclusive in which only the growth of TF32's rounding shows."""
    return (
        f"no operator shows a fault, but {place} is off by {error:.2g}, which may be TF32's rounding, "
        "magnified; record with NVIDIA_TF32_OVERRIDE=0"
    )


def _is_beyond_float32(judged: Judged) -> bool:
    wide, allowed = rounding_of(FLOAT32), judged.allowed
    is_new = judged.measured.error > wide.fresh.level + wide.growth * allowed.error_before
    return is_new and judged.same and not judged.excuse and allowed.dtype is TFLOAT32


def _on_tf32(budget: Budget) -> Iterator[str]:
    for judged in filter(_is_beyond_float32, budget.judged):
        halves = budget.stretches.of(judged.measured.link)[:2]
        marked = [(half.side, each) for half in halves for each in half.records if each.rounds_to == TF32]
        proven = next((each for each in marked if _has_used_tf32(*each)), None)
        for side, record in [proven] if proven else marked[:1]:
            where = "" if side is budget.ours else " in the reference"
            subject = f"{library_of(record)} {'used' if proven else 'may use'} TF32{where}"
            yield f"{subject}, which explains {error_text(judged.measured.error)} at '{judged.ours.name}'"
            return


def _on_atomics(budget: Budget) -> Iterator[str]:
    """Only between two runs of one kernel is the order of a sum the whole story."""
    first = next((each for each in budget.judged if each.measured.error), None)
    ways = {(each.op, each.rounds_to, each.summation) for each in (first.ours, first.theirs)} if first else ()
    if first and first.same and first.ours.summation == ATOMIC and len(ways) == 1:
        size = error_text(first.measured.error)
        yield f"'{first.ours.name}' may add by atomics, in an order that varies, which explains {size}"


def remarks_on_devices(budget: Budget) -> list[str]:
    return [*_on_tf32(budget), *_on_atomics(budget)]
