"""Aftermath: what becomes of the value that the NaN scan has found."""

from __future__ import annotations

from dbgext.capture.calls import Call, Forward
from dbgext.capture.held import Input
from dbgext.runs.kinds import Kind
from dbgext.runs.nonfinite import Finding, describe_record
from dbgext.runs.record import Record

_WHILE_IT_SHOWS = 32  # operators of the forward pass
_AT_MOST = 10_000  # once it is hidden, the backward pass may be far off
_STORES_A_GRADIENT = "AccumulateGrad"


def _takes_values_on(call: Call, outputs: list[Record]) -> bool:
    """A test such as isnan, a view of a part, or zeros_like does not stand in for what it read."""
    are_floats = bool(outputs) and all("float" in (each.dtype or "") for each in outputs)
    return are_floats and call.kind not in (Kind.VIEW, Kind.CONSTANT)


class Aftermath:
    """Follows the edges from a record, and fills in the fate of its finding."""

    def __init__(self, finding: Finding, record: Record) -> None:
        self._finding = finding
        self._carriers = {record.seq}
        self._unread = {record.seq}  # carriers that nothing has taken further yet
        self._in_backward: set[int] = {record.seq} if record.phase == "backward" else set()
        self._spoiled: set[Forward] = set()  # their gradients may go wrong with no edge from here
        self._note_operator(record)
        self._first_in_backward = record if self._in_backward else None
        self._erased_by: Record | None = None
        self._hidden_by: Record | None = None
        self._phase = record.phase
        self._operators = self._while_shown = 0
        self.is_settled = False

    def _note_operator(self, record: Record) -> None:
        self._spoiled.add(
            Forward(f"{record.scope}/{record.op}" if record.scope else record.op, record.source)
        )

    def operator_left(self, call: Call, inputs: list[Input], outputs: list[Record]) -> None:
        phase, was_backward = call.origin.phase, self._phase == "backward"
        self._phase = phase
        if was_backward and phase != "backward":
            self.conclude(backward_is_over=True)
            return
        self._follow(call, inputs, outputs)
        self._operators += 1
        self._while_shown += bool(self._unread) and phase != "backward"
        if call.origin.scope == _STORES_A_GRADIENT and any(each.seq in self._carriers for each in outputs):
            self.conclude(backward_is_over=True)
        elif self._while_shown >= _WHILE_IT_SHOWS or self._operators >= _AT_MOST:
            self.conclude(backward_is_over=False)

    def _follow(self, call: Call, inputs: list[Input], outputs: list[Record]) -> None:
        taken = [each for each in inputs if self._carriers.intersection(each.producers)]
        read = {seq for each in taken if each.statistics.nan or each.statistics.inf for seq in each.producers}
        bad = [each for each in outputs if each.nan or each.inf]
        if bad and (read or call.origin.forward in self._spoiled):
            self._carried(call, read, bad)
        elif read and not bad and _takes_values_on(call, outputs):
            self._unread -= read
            if not self._unread and not (self._erased_by and call.origin.phase == "backward"):
                self._erased_by = outputs[0]

    def _carried(self, call: Call, read: set[int], bad: list[Record]) -> None:
        seqs = [each.seq for each in bad]
        self._carriers.update(seqs)
        if call.origin.phase == "backward":
            if self._first_in_backward is None and not call.is_view:
                self._first_in_backward, self._hidden_by = bad[0], self._erased_by
            elif self._first_in_backward is None:  # a saved value, which the pass has yet to use
                return
            self._in_backward.update(seqs)
        else:
            self._note_operator(bad[0])
            self._erased_by, seqs = None, seqs[:1]  # further outputs are saved for the backward pass
        self._unread = (self._unread - read).union(seqs)

    def conclude(self, backward_is_over: bool) -> None:
        """What the backward pass has left unread at its end is a gradient."""
        finding, first = self._finding, self._first_in_backward
        self.is_settled = True
        if first and backward_is_over and self._unread & self._in_backward:
            of = f", the gradient of {first.forward}" if first.forward else ""
            at = first.forward_source or first.source
            finding.gradient = first.name + of + (f" at {at}" if at else "")
            finding.hidden_by = describe_record(self._hidden_by) if self._hidden_by else None
        elif self._erased_by and not self._unread:
            finding.erased_by = describe_record(self._erased_by)
