"""A near tie that rounding tips can send the runs different ways, as to another expert or another token."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.record import Record
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.budget.noise import CODES
from dbgext.verdict.pairing.regions import Regions
from dbgext.verdict.side import Side

AFTER_A_FORK = "it follows a choice that rounding tipped the other way"


def _is_tipped(judged: Judged) -> bool:
    is_choice = not judged.measured.dtype.eps and judged.ours.dtype not in ("bool", *CODES)
    return is_choice and judged.same and judged.excuse is not None


def _is_derailed(judged: Judged) -> bool:
    is_float = judged.measured.dtype.eps > 0
    return not judged.same or (is_float and judged.measured.error > rounding_of(judged.allowed.dtype).ceiling)


def _fork(pairs: Sequence[Judged], regions: Regions) -> Record | None:
    """The first tipped choice with a reader that goes far off, unless something else went wrong before."""
    roots: dict[int, Record] = {}
    for judged in pairs:
        if not (_is_tipped(judged) or _is_derailed(judged)):
            continue
        anchors = regions.of(judged.measured.link).anchors if roots else ()
        root = next((roots[each.seq] for each in anchors if each.seq in roots), None)
        if _is_tipped(judged):
            roots[judged.ours.seq] = root or judged.ours
        elif root or not judged.same:
            return root
    return None


def past_a_fork(pairs: Sequence[Judged], ours: Side, regions: Regions) -> tuple[Sequence[Judged], str | None]:
    """The pairs, of which those after a fork are excused, and the doubt that this leaves."""
    fork = _fork(pairs, regions) if ours.has_graph else None
    if fork is None:
        return pairs, None
    after = {fork.seq}
    for record in ours.subjects:
        if record.step > fork.step or any(each.seq in after for each in ours.parents(record)):
            after.add(record.seq)
    after.remove(fork.seq)
    doubt = (
        f"rounding tipped a near tie in '{fork.name}', and the runs go different ways from there; "
        "compare in a wider type, or on another input"
    )
    return [each.excused(AFTER_A_FORK) if each.ours.seq in after else each for each in pairs], doubt
