"""What `check` found, as text and as JSON."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from dbgext.check.replay.result import INCONCLUSIVE, SOUND, Check, Fault, Loss, Nonfinite, Onset
from dbgext.check.training.finding import Finding
from dbgext.report.source import stack_lines, stack_of
from dbgext.runs.nonfinite import LABELS
from dbgext.runs.record import Record
from dbgext.support.errors import printable
from dbgext.support.wording import MOST_LISTED, aligned, counted, finite, first_few
from dbgext.tensor.view import shape_text

_WIDEST = 60
_HARDLY_ANY = 0.1  # of the operators; constants and the like need no inputs


def _percent(share: float) -> str:
    """Rounded down, so that only all is 100%."""
    return f"{math.floor(share * 1000) / 10:g}%"


def coverage(check: Check) -> str:
    total = counted(check.checked + check.skipped, "computing operator")
    return f"{check.checked:,} of {total} checked ({_percent(check.share)})"


def _when(check: Check, record: Record, rank: int | None) -> str:
    part = "" if rank is None else f", {check.part_kinds[rank]} {rank}"
    return f"step {record.step}{part}"


def _beginning(onset: Onset) -> str:
    return f"{'came in with' if onset.record.role == 'input' else 'began at'} {onset.record.title}"


def nonfinite_text(check: Check, found: Nonfinite) -> str:
    onset, before = found.onset, found.inf_before
    text = f"the result {found.result.title} holds {LABELS[onset.kind]}, which {_beginning(onset)}"
    text += f", {_when(check, onset.record, found.rank)}"
    return f"{text}; that read an Inf, which {_beginning(before)}" if before else text


def finding_text(check: Check, found: Finding) -> str:
    part = f", {check.part_kinds[found.rank]} {found.rank}" if found.rank in check.part_kinds else ""
    return f"{found.text} (step {found.step}{part * (found.kind != 'ranks_differ')})"


def _leading_finding(check: Check) -> Finding | None:
    """Return the finding that is the answer, unless a wrong operator is earlier or surer."""
    found = next(iter(check.findings), None)
    if found and found.is_certain:
        return None if check.faults and check.faults[0].record.step < found.step else found
    return None if check.faults or check.nonfinite else found


def _first_fault_text(check: Check) -> str:
    first = check.faults[0]
    return f"the first wrong operator is {first.record.title}, {_when(check, first.record, first.rank)}"


def answer(check: Check) -> str:
    """Return the main reason for the verdict."""
    if lead := _leading_finding(check):
        return finding_text(check, lead)
    if check.faults:
        return _first_fault_text(check)
    if check.nonfinite:
        return nonfinite_text(check, check.nonfinite[0])
    if check.updates and check.share < _HARDLY_ANY:
        return f"no finding in {counted(check.updates, 'update')}, but its operators could not be recomputed"
    if check.gaps:
        return "no checked operator on the way to the results is wrong, but the run is incomplete"
    if check.unchecked:
        return f"{counted(check.unchecked, 'operator')} on the way to the results could not be checked"
    return "no operator on the way to the results is wrong beyond rounding"


def headline(check: Check) -> str:
    return f"{check.verdict}: {answer(check)}" + (f"; {coverage(check)}" if check.verdict == SOUND else "")


def fault_facts(fault: Fault) -> list[tuple[str, str]]:
    worst = f"{fault.actual:.9g} at {shape_text(fault.index)}, where the exact result is {fault.exact:.9g}"
    error = f"{fault.error:.3g}" if math.isfinite(fault.error) else "not finite"
    return [
        ("cause", fault.cause),
        *(("", line) for line in fault.evidence),
        ("worst", worst),
        ("error", f"{error}, where rounding explains {fault.bound:.3g}"),
        ("wrong", f"{fault.wrong:,} of {counted(fault.judged, 'element')}"),
        ("relative L2", f"{fault.relative_l2:.2g}"),
    ]


def place(record: Record) -> str:
    return record.called_from or record.source or record.forward_source or "-"


def fault_row(check: Check, fault: Fault) -> list[str]:
    record = fault.record
    when = _when(check, record, fault.rank)
    return [record.title, when, fault.cause, f"{fault.relative_l2:.2g}", place(record)]


def loss_text(loss: Loss) -> str:
    calls = f" ({counted(loss.calls, 'call')})" if loss.calls > 1 else ""
    return f"{loss.record.title} loses {loss.digits:.1f} of {loss.available:.1f} digits{calls}"


def caveats(check: Check) -> Iterator[str]:
    """Yield what was not checked, and how to see it."""
    yield from (f"the run is incomplete: {gap}" for gap in check.gaps)
    for skip in check.skips:
        ops = first_few([f"{op} x{count}" if count > 1 else op for op, count in skip.ops.items()])
        yield f"skipped {skip.count:,} ({ops}): {skip.why}"


def _indented_stack(record: Record, is_coloured: bool) -> Iterator[str]:
    return (f"  {line}" for line in stack_lines(stack_of(record), is_coloured))


def _finding_stack(found: Finding, is_coloured: bool) -> Iterator[str]:
    return _indented_stack(found.record or Record(0, found.name, "", source=found.source), is_coloured)


def _fault_table(check: Check, title: str, faults: Sequence[Fault]) -> Iterator[str]:
    if faults:
        yield f"\n{title}:"
        rows = [fault_row(check, each) for each in faults[:MOST_LISTED]]
        yield from (f"  {line}" for line in aligned(rows, _WIDEST))
        yield from ["  ... --json and --html list all"] * (len(faults) > MOST_LISTED)


def _lines(check: Check, is_coloured: bool) -> Iterator[str]:
    yield printable(headline(check))
    lead = _leading_finding(check)
    yield from _finding_stack(lead, is_coloured) if lead else ()
    if check.faults:
        first, *others = check.faults
        yield from [printable(_first_fault_text(check))] * bool(lead)
        yield from _indented_stack(first.record, is_coloured)
        yield from (f"  {line}" for line in aligned(fault_facts(first), _WIDEST))
        title = f"{counted(len(others), 'more operator')} wrong, each for its own inputs"
        yield from _fault_table(check, title, others)
        yield ""
    for found in [each for each in check.findings if each is not lead][:MOST_LISTED]:
        yield printable(finding_text(check, found))
        yield from _finding_stack(found, is_coloured)
    if check.nonfinite:
        if check.faults or lead:
            yield printable(nonfinite_text(check, check.nonfinite[0]))
        yield from _indented_stack(check.nonfinite[0].onset.record, is_coloured)
    elif (
        check.verdict == INCONCLUSIVE
        and check.share >= _HARDLY_ANY * bool(check.updates)
        and not (check.gaps or lead)
    ):
        yield from _indented_stack(check.skips[0].first, is_coloured)
    if check.verdict != SOUND:
        yield coverage(check)
    yield from map(printable, caveats(check))
    title = f"{counted(len(check.remarks), 'operator')} wrong, but on the way to no result"
    yield from _fault_table(check, title, check.remarks)
    if check.losses:
        yield "\nno fault, but here the program's own formula subtracts nearly equal rounded values:"
    for loss in check.losses[:MOST_LISTED]:
        yield f"  {printable(loss_text(loss))}"
        yield from _indented_stack(loss.record, is_coloured)
    if check.faults:
        yield printable(f"for a bug report: dbgext export {shlex.quote(str(check.path))} -o case")


def check_text(check: Check, is_coloured: bool) -> str:
    return "\n".join(_lines(check, is_coloured))


def _identity(record: Record) -> dict[str, Any]:
    return {
        key: getattr(record, key) for key in ("op", "name", "source", "called_from", "seq", "step", "dtype")
    }


def _number(value: complex) -> float | str | None:
    return str(value) if isinstance(value, complex) else finite(value)


def _fault_data(fault: Fault) -> dict[str, Any]:
    return {
        **_identity(fault.record),
        "rank": fault.rank,
        "error": finite(fault.error),
        "bound": finite(fault.bound),
        "index": fault.index,
        "actual": _number(fault.actual),
        "exact": _number(fault.exact),
        "wrong": fault.wrong,
        "elements": fault.judged,
        "relative_l2": finite(fault.relative_l2),
        "cause": fault.cause,
        "evidence": fault.evidence,
    }


def _finding_data(found: Finding) -> dict[str, Any]:
    fields = {key: getattr(found, key) for key in ("kind", "name", "source", "step", "rank", "text")}
    return {**fields, "certain": found.is_certain, "seq": found.record and found.record.seq}


def _nonfinite_data(check: Check, found: Nonfinite) -> dict[str, Any]:
    return {
        "kind": "nonfinite",
        **_identity(found.onset.record),
        "rank": found.rank,
        "value": found.onset.kind,
        "result": _identity(found.result),
        "text": nonfinite_text(check, found),
    }


def check_json(check: Check) -> str:
    faults = list(map(_fault_data, check.faults))
    data = {
        "verdict": check.verdict,
        "first": faults[0] if faults else None,
        "checked": check.checked,
        "skipped": check.skipped,
        "share": check.share,
        "updates": check.updates,
        "run": str(check.path),
        "faults": faults,
        "remarks": list(map(_fault_data, check.remarks)),
        "findings": [
            *map(_finding_data, check.findings),
            *(_nonfinite_data(check, each) for each in check.nonfinite),
        ],
        "skips": [
            {
                "reason": each.reason.value,
                "why": each.why,
                "count": each.count,
                "ops": each.ops,
                "needed": each.is_needed,
            }
            for each in check.skips
        ],
        "sampled": [],  # kept for the programs that read it; no operator is checked in part
        "losses": [
            {
                **_identity(each.record),
                "digits": each.digits,
                "available": each.available,
                "calls": each.calls,
            }
            for each in check.losses
        ],
        "incomplete": check.gaps,
    }
    return json.dumps(data, indent=1, allow_nan=False)
