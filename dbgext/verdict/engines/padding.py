"""Taking the padding off an engine's result, as where its vocabulary is rounded up."""

from __future__ import annotations

from dataclasses import replace

from dbgext.runs.graph import WRITE
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.verdict.engines.finals import finals_of
from dbgext.verdict.families import kind_by_name
from dbgext.verdict.side import Side, size_of

_ALIGNMENT = 128  # a row is padded by less than this, or than its own length


def _rows(ours: Record, final: Record, widths: set[int]) -> int | None:
    """Return how many of a result's rows a tensor holds, if each is a little too long."""
    size, width, shape = size_of(ours), (final.shape or (1,))[-1], ours.shape or ()
    counts = [size // shape[-1]] if len(shape) > 1 else range(min(size, size_of(final)) // width, 0, -1)
    fitting = (each for each in counts if size % each == 0 and size // each not in widths)
    return next((each for each in fitting if 0 < size // each - width < max(width, _ALIGNMENT)), None)


def without_padding(ours: Side, theirs: Side) -> tuple[Run, list[str]]:
    """Return the engine's run, with the results of its last product cut to the reference's width."""
    run, made = ours.run, [each for each in ours.subjects if each.has_values and size_of(each) > 0]
    products = [
        each for each in made if kind_by_name(each.op) in (Kind.MATMUL, Kind.OTHER) and each.op != WRITE
    ]
    final = max(map(theirs.record, finals_of(theirs)), key=size_of, default=None)
    if not (products and final and size_of(final) > 1):
        return run, []
    last, width = products[-1], (final.shape or (1,))[-1]
    widths = {each for one in theirs.subjects for each in (size_of(one), *(one.shape or ())[-1:])}
    rows = None if size_of(last) in widths or size_of(last) % width == 0 else _rows(last, final, widths)
    if rows is None:
        return run, []
    padded = size_of(last) // rows
    alike = (each for each in made if each.op == WRITE or (each.op, each.source) == (last.op, last.source))
    cut = {each.seq: each for each in alike if size_of(each) % padded == 0 and each.file}

    def opener(record: Record) -> Tensor:
        tensor = run.opener(cut.get(record.seq, record))
        if record.seq not in cut:
            return tensor
        return ArrayTensor(tensor.read().reshape(-1, padded)[:, :width], tensor.dtype)

    records = [
        replace(each.unmeasured(), shape=(size_of(each) // padded, width)) if each.seq in cut else each
        for each in run
    ]
    remark = f"the rows of '{last.name}' have {padded:,} elements, and only the first {width:,} were compared"
    return replace(run, records=records, opener=opener), [remark]
