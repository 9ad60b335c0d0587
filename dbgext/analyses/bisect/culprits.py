"""Finding a minimal set of candidates that makes a program bad, in few trials."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

GOOD, BAD, SKIP = "good", "bad", "skip"
FOUND, NONE, FLAKY, INCONCLUSIVE = "found", "none", "flaky", "inconclusive"

Subset = tuple[str, ...]  # always in the order of the candidates, since that of passes matters

# A verdict that is a coin toss survives all these repeats once in 32 searches or less.
_BAD_REPEATS, _GOOD_REPEATS = 3, 2


@dataclass
class Finding:
    verdict: str
    culprits: Subset = ()
    shown_by: Subset = ()  # the enabled candidates of the trial that the verdict rests on
    problem: str = ""  # why there is no answer
    notes: list[str] = field(default_factory=list)


class _Flaky(Exception):
    def __init__(self, subset: Subset) -> None:
        self.subset = subset


class _Search:
    def __init__(self, candidates: Sequence[str], judge: Callable[[Subset], str]) -> None:
        self._all = tuple(candidates)
        self._judge = judge
        self._known: dict[Subset, str] = {}

    def _ordered(self, names: Iterable[str]) -> Subset:
        return tuple(filter(set(names).__contains__, self._all))

    def _verdict(self, names: Iterable[str]) -> str:
        subset = self._ordered(names)
        if subset not in self._known:
            self._known[subset] = self._judge(subset)
        return self._known[subset]

    def _repeat(self, subset: Subset, times: int) -> None:
        if any(self._judge(subset) != self._known[subset] for _ in range(times)):
            raise _Flaky(subset)

    def _narrow(self, held: Subset, pool: Subset) -> tuple[int, int]:
        """Beside `held`, `pool[:high]` is bad and `pool[:low]` is not. Lengths between them skip."""
        low, high = 0, len(pool)
        while True:
            middle = (low + high) // 2
            for length in sorted(range(low + 1, high), key=lambda each: abs(each - middle)):
                verdict = self._verdict(held + pool[:length])
                if verdict != SKIP:
                    low, high = (low, length) if verdict == BAD else (length, high)
                    break
            else:
                return low, high

    def _gather(self) -> Subset:
        """Each binary search finds the last candidate that is needed, so k culprits cost k searches."""
        held: Subset = ()
        pool = self._all
        while self._verdict(held) != BAD:
            low, high = self._narrow(held, pool)
            held, pool = pool[low:high] + held, pool[:low]
        return held

    def _prune(self, held: Subset) -> Subset:
        """Skips, and candidates that hide each other's faults, can leave some in that are not needed."""
        while spare := next((name for name in held if self._verdict(_without(held, name)) == BAD), None):
            held = _without(held, spare)
        return held

    def _check_ends(self) -> Finding | None:
        if (verdict := self._verdict(())) != GOOD:
            self._repeat((), 1)
            state = "is bad" if verdict == BAD else "cannot be judged"
            return Finding(INCONCLUSIVE, problem=f"the program {state} with no candidate enabled")
        if (verdict := self._verdict(self._all)) == SKIP:
            problem = "the program cannot be judged with every candidate enabled"
            return Finding(INCONCLUSIVE, shown_by=self._all, problem=problem)
        if verdict == GOOD:
            self._repeat(self._all, _GOOD_REPEATS)
            return Finding(NONE, shown_by=self._all)
        return None

    def find(self) -> Finding:
        if ending := self._check_ends():
            return ending
        held = self._prune(self._gather())
        # The trial that shows each to be needed: the others without it or, if that skips, all but it.
        without = {
            name: _without(self._all if self._verdict(_without(held, name)) == SKIP else held, name)
            for name in held
        }
        culprits = tuple(name for name in held if self._verdict(without[name]) == GOOD)
        if not culprits or any(self._verdict(subset) == SKIP for subset in without.values()):
            problem = f"skipped trials leave the fault somewhere among {', '.join(held)}"
            return Finding(INCONCLUSIVE, shown_by=held, problem=problem)
        self._repeat(held, _BAD_REPEATS)
        for name in culprits:
            self._repeat(without[name], _GOOD_REPEATS)
        finding = Finding(FOUND, culprits, held)
        if bystanders := _without(held, *culprits):
            finding.notes.append(f"{', '.join(bystanders)} stayed enabled, since smaller trials were skipped")
        if self._verdict(rest := _without(self._all, *culprits)) == BAD:
            self._repeat(rest, 1)
            finding.notes.append("the other candidates are bad too: search them for a second fault")
        return finding


def _without(subset: Subset, *names: str) -> Subset:
    return tuple(name for name in subset if name not in names)


def find_culprits(candidates: Sequence[str], judge: Callable[[Subset], str]) -> Finding:
    """`judge` runs the program with those candidates enabled, and gives GOOD, BAD or SKIP."""
    try:
        return _Search(candidates, judge).find()
    except _Flaky as flaky:
        return Finding(FLAKY, shown_by=flaky.subset, problem="the same trial gave two verdicts")
