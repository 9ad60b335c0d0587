"""Ledger: which parts of the reference's tensors an engine has been found to make, and how far it has got."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping

from dbgext.runs.record import Record
from dbgext.verdict.engines.parts import Part, Parts, Span
from dbgext.verdict.side import Side


class Ledger:
    """Keeps sets of tokens, by the reference's seq."""

    def __init__(self, theirs: Side, parts: Parts, left_out: Mapping[int, str]) -> None:
        self._theirs, self._parts, self._left_out = theirs, parts, left_out
        self._taken: dict[int, dict[tuple[float, float], int]] = collections.defaultdict(dict)  # by columns
        self._passed: dict[int, int] = collections.defaultdict(int)

    def take(self, part: Part) -> None:
        taken = self._taken[part.record.seq]
        taken[part.columns] = taken.get(part.columns, 0) | part.span.tokens

    def is_free(self, part: Part) -> bool:
        (start, stop), taken = part.columns, self._taken[part.record.seq].items()
        is_taken = any(low < stop and start < high and bits & part.span.tokens for (low, high), bits in taken)
        return not is_taken and part.record.seq not in self._left_out

    def get_to(self, part: Part, is_past_it: bool = False) -> None:
        """Note that the engine has got past all that a part is computed from."""
        pending = [part.record] if is_past_it else list(self._theirs.parents(part.record))
        for record in pending:
            if record.step == part.span.step and self.is_ahead(record, part.span):
                self._passed[record.seq] |= part.span.tokens
                pending += self._theirs.parents(record)

    def is_ahead(self, record: Record, span: Span) -> bool:
        return bool(span.tokens & ~self._passed[record.seq])

    def rewind(self) -> None:
        self._passed.clear()

    def open_parts(self, size: int, span: Span) -> Iterator[list[Part]]:
        """Yield, for each tensor that the engine has yet to get to, its free parts with some tokens."""
        for record in (each for each in self._parts.holding(size, span.step) if self.is_ahead(each, span)):
            if found := list(filter(self.is_free, self._parts.within(record, size, span))):
                yield found
