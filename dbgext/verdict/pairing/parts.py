"""Noticing that one run's input is a part of the other's: some tokens of a text, or a sample of a batch."""

from __future__ import annotations

from dbgext.runs.record import Record
from dbgext.verdict.pairing.arrangement import Arrangement, Cut, Shape
from dbgext.verdict.pairing.links import Link, Placement
from dbgext.verdict.pairing.probing import Prober, are_copies
from dbgext.verdict.pairing.windows import Offsets, windows
from dbgext.verdict.side import Side, dtype_of, share_a_runtime, size_of

_EQUAL = 0.01  # an input may have been rounded to a narrow type
_ANYWHERE: Offsets = (((0, 0), 0),)  # lets several axes be cut, at any place
_MOST_STEPS_TRIED = 4
_MOST_WARM_UPS = 64


def main_inputs(side: Side) -> dict[int, Record]:
    """The first input of each step."""
    inputs: dict[int, Record] = {}
    for record in side.subjects:
        if record.op == "input" and (record.has_values or record.sketch):
            inputs.setdefault(record.step, record)
    return inputs


def keep_in_step(ours: Side, theirs: Side) -> bool:
    """Return whether each step stands for the other run's of the same number, though several may be alike."""
    if ours.steps.keys() != theirs.steps.keys():
        return False
    if len(ours.steps) == 1 or share_a_runtime(ours, theirs):
        return True
    own, other = main_inputs(ours), main_inputs(theirs)
    return all(step in own and step in other and are_copies(own[step], other[step]) for step in ours.steps)


def _cut_of(arrangement: Arrangement) -> Cut:
    return arrangement.our_cut or arrangement.their_cut


def _offsets(cut: Cut, shape: Shape) -> Offsets:
    spans = [(stop - start, size, start) for (start, stop), size in zip(cut or (), shape)]
    return tuple(((length, size), start) for length, size, start in spans if length < size)


def _place(prober: Prober, ours: Record, theirs: Record, before: Placement | None) -> Placement | None:
    """Tokens repeat, so of several places the one straight after the step before wins."""
    if bool(dtype_of(ours).eps) != bool(dtype_of(theirs).eps) or min(size_of(ours), size_of(theirs)) <= 0:
        return None
    if not (ours.has_values and theirs.has_values):
        return None
    options = windows(ours.shape or (), theirs.shape or (), _ANYWHERE, True)
    options = tuple(each for each in options if not each.axes)
    last = (_cut_of(before.link.arrangement or Arrangement()) if before else None) or ()
    following = tuple(
        each for each in options if any(now[0] == then[1] for now, then in zip(_cut_of(each) or (), last))
    )
    for candidates in (following, options):
        likeness = prober.among(ours, theirs, candidates)
        if likeness.distance <= (_EQUAL if dtype_of(ours).eps else 0):
            whole = ours if likeness.arrangement.our_cut else theirs
            offsets = _offsets(_cut_of(likeness.arrangement), whole.shape or ())
            return Placement(ours.step, theirs.step, Link(ours, theirs, likeness.arrangement), offsets)
    return None


def find_placements(prober: Prober, ours: Side, theirs: Side) -> tuple[Placement, ...]:
    """For each step of the run that has more of them, where its input lies in the other's, or the reverse."""
    sides = main_inputs(ours), main_inputs(theirs)
    is_ours_longer = len(sides[0]) >= len(sides[1])
    seekers, offers = sides if is_ours_longer else sides[::-1]
    sizes = {size_of(each) for each in offers.values()}
    placements: list[Placement] = []
    for step, seeker in seekers.items():
        namesake = offers.get(step)
        if size_of(namesake or seeker) == size_of(seeker) and size_of(seeker) in sizes:
            continue
        for offer in [*filter(None, [namesake]), *list(offers.values())[:_MOST_STEPS_TRIED]]:
            pair = (seeker, offer) if is_ours_longer else (offer, seeker)
            before = placements[-1] if placements else None
            if size_of(seeker) != size_of(offer) and (placement := _place(prober, *pair, before)):
                placements.append(placement)
                break
    return tuple(placements)


def first_step_in_parts(ours: Side, theirs: Side) -> int | None:
    """Return the first step whose input may be a part of the other run's, or the reverse."""
    own, other = main_inputs(ours), main_inputs(theirs)
    sizes = set(map(size_of, other.values())), set(map(size_of, own.values()))
    lone = (
        step for side, known in zip((own, other), sizes) for step in side if size_of(side[step]) not in known
    )
    return min(lone, default=None) if own and other else None


def warm_up_steps(ours: Side, theirs: Side) -> set[int]:
    """Return the actual run's first steps, if its inputs line up with the reference's only after those.

    A program warms up on its first input before it captures a CUDA graph, so those steps have twins too.
    """
    own, other = main_inputs(ours), main_inputs(theirs)
    given, wanted = ([each.checksum for each in side.values()] for side in (own, other))

    def matches(start: int) -> int:
        return sum(bool(one) and one == twin for one, twin in zip(given[start:], wanted))

    spare = range(min(len(given) - len(wanted), _MOST_WARM_UPS) + 1)
    starts = (each for each in spare if set(given[:each]) <= set(given[each : each + _MOST_WARM_UPS]))
    return set(list(own)[: max(starts, key=matches, default=0)])
