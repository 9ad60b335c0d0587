"""What the weights that agree show of the converter, and what their agreement leaves open."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from dbgext.verdict.checkpoints.conventions import manner_of
from dbgext.verdict.checkpoints.forms import squeezed
from dbgext.verdict.checkpoints.names import layer_of
from dbgext.verdict.checkpoints.pairing import Pairing
from dbgext.verdict.checkpoints.weights import Match


def _manner(match: Match) -> str:
    if match.form.part:
        done = "fused" if match.formed is match.ours else "split"
        return f"{done}{' and transposed' * match.form.is_permuted} in the actual file"
    return manner_of(match) or "reshaped" * (squeezed(match.ours.shape) != squeezed(match.theirs.shape))


def notes_on_forms(matches: Sequence[Match], pairing: Pairing) -> Iterator[str]:
    by_manner, shared = defaultdict(list), set(pairing.shared)
    for match in matches:
        by_manner[
            "equal to another, and stored once in one file" if match in shared else _manner(match)
        ].append(match)
    for manner, (first, *others) in by_manner.items():
        if manner:
            example = f"{first.plain.name} as {first.form.part}" if first.form.part else first.theirs.name
            count = (
                f"{len(others) + 1:,} weights are {manner}, such as" if others else f"1 weight is {manner}:"
            )
            yield f"{count} {first.ours.name + ' for ' if first in shared else ''}{example}"


def note_on_types(inexact: Iterable[Match]) -> Iterator[str]:
    def coarsest(match: Match) -> str:
        weight = max((match.ours, match.theirs), key=lambda each: (each.is_quantised, each.dtype.eps))
        return "codes with a scale" if weight.is_quantised and weight.dtype.group == 1 else weight.dtype.name

    if types := Counter(map(coarsest, inexact)):
        yield "within the rounding of " + ", ".join(f"{name} ({count:,})" for name, count in types.items())


def swapped_layers(sources: Iterable[Match], shift: int) -> Iterator[str]:
    """Each source pairs one of our weights with the reference's whose values it wrongly holds."""
    moves = Counter((layer_of(each.ours, -shift), layer_of(each.theirs)) for each in sources)
    for (first, second), count in moves.items():
        if first is not None and second is not None and first < second and moves[second, first] == count > 1:
            yield f"{count} weights each of the reference's layers {first} and {second} are swapped"
