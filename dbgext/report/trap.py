"""Floating-point traps as text."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Iterator

from dbgext.capture.traps import Site, Trap, TrapCount
from dbgext.report.source import highlighted, place_of
from dbgext.support.errors import printable

_MAX_CALLERS, _MAX_ALIKE = 6, 3
_UNIMPORTANT = ("outside", "harmless", "spare", "ignored")
_SECTIONS = {
    "guilty": "in operators whose output has NaN or Inf",
    "loading": "while the model loaded",
    "unjudged": "not judged, since no output was checked",
    "outside": "outside any operator",
    "harmless": "harmless: the operator's output was sound",
    "spare": "harmless: in lanes of a vector that nothing was seen to use",
    "ignored": "ignored",
}


def _source_lines(source: str | None, in_colour: bool) -> list[str]:
    """Of any file, as the debugger's own `list` would: the place comes from the user's program."""
    file, line = place_of(source) or ("", 0)
    code = printable(linecache.getline(file, line).strip()[:160])
    language = "a.py" if file.endswith(".py") else "a.cc"
    return [f"  {line} | {highlighted(code, language) if in_colour else code}"] if code else []


def trap_text(trap: Trap, in_colour: bool = False) -> str:
    culprit, instruction = trap.sites[trap.culprit], printable(trap.instruction.text)
    inside = f" (in {printable(str(trap.sites[0]))})" if trap.culprit else ""
    lines = [
        f"{trap.exception} in {printable(str(culprit))} (thread {trap.thread})",
        *_source_lines(culprit.place.source, in_colour),
        f"  {trap.pc:#x}: {highlighted(instruction, 'a.s') if in_colour else instruction}{inside}",
        *(f"  {line}" for line in trap.lane_lines() or ["its operands could not be decoded"]),
        *(printable(f"  from {site}") for site in trap.sites[trap.culprit + 1 :][:_MAX_CALLERS]),
    ]
    if trap.operator or trap.user_line:
        parts = [trap.operator and f"in operator {trap.operator}", trap.user_line and f"at {trap.user_line}"]
        lines += [printable(f"  {' '.join(filter(None, parts))}"), *_source_lines(trap.user_line, in_colour)]
    if trap.is_late:
        lines.append("  An x87 trap arrives late: the instruction above raised it, not the one that stopped.")
    if trap.can_resume:
        lines.append("  `fpe-trap skip` or `continue` goes on with the IEEE result.")
    else:
        lines.append("  This instruction cannot be repeated exactly, so `continue` delivers SIGFPE.")
    return "\n".join(lines)


def _rows(counts: list[TrapCount], most_alike: int) -> Iterator[str]:
    """An unrolled loop traps at a dozen instructions of one function."""
    alike: Counter[Site] = Counter()
    for each in counts:
        trap, count = each.first, f"{each.count}{'+' if each.was_muted else ''}"
        site = trap.sites[trap.culprit]
        alike[site] += 1
        if alike[site] <= most_alike:
            context = "".join(f", {part}" for part in (trap.operator, trap.user_line) if part)
            yield f"  {count:>7}  {trap.pc:#x}  {trap}{context}"
    yield from (
        f"{'':11}and {n - most_alike} more sites in {site}" for site, n in alike.items() if n > most_alike
    )


def table_text(counts: list[TrapCount]) -> str:
    lines = [f"{sum(each.count for each in counts)} traps at {len({each.first.pc for each in counts})} sites"]
    for verdict, heading in _SECTIONS.items():
        chosen = sorted((each for each in counts if each.verdict == verdict), key=lambda each: -each.count)
        lines += [f"  {heading}:"] if chosen else []
        lines += map(printable, _rows(chosen, _MAX_ALIKE if verdict in _UNIMPORTANT else len(chosen)))
    if any(each.was_muted for each in counts):
        lines.append("  + a hot site: its thread was muted for a while, so there were more")
    return "\n".join(lines)


class TrapReporter:
    def __init__(
        self, write: Callable[[str], None], in_colour: bool = False, shows_empty_table: bool = True
    ) -> None:
        self._write = write
        self._shows_empty_table = shows_empty_table
        self._in_colour = in_colour

    def say(self, text: str) -> None:
        self._write(f"fpe-trap: {text}")

    def trap(self, trap: Trap) -> None:
        self.say(trap_text(trap, self._in_colour))

    def table(self, counts: list[TrapCount]) -> None:
        if counts or self._shows_empty_table:
            self.say(table_text(counts))
