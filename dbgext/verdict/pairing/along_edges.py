"""Pairing what has no twin by its place in the graph: operators that read the same tensors."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import RELATED, TWIN, UNLIKE, Likeness, Prober, are_copies
from dbgext.verdict.pairing.shards import are_sharded, merged_shards
from dbgext.verdict.pairing.windows import Offsets
from dbgext.verdict.side import MOVING, Side, dtype_of, share_a_runtime, size_of, walk

_MOST_UNPAIRED = 48  # operators that one fused kernel may stand for, views included
_MOST_AHEAD = 12
_SOURCE_REACH = 48  # records around the latest pair, among which one with no inputs is looked for
_SAME_WEIGHTS = 0.01  # their norms, which no layout changes
# Several operators of such a kind often read one tensor, so the kind alone does not pair them.
_VARIED = frozenset({Kind.ELEMENTWISE, Kind.REDUCTION, Kind.MATMUL, Kind.OTHER})
_FUSIBLE = frozenset(Kind) - {Kind.MATMUL, Kind.CONVOLUTION, Kind.ATTENTION}  # a compiler calls libraries


class _Option(NamedTuple):
    score: float
    link: Link
    likeness: Likeness


def _ends_an_attention(side: Side, record: Record) -> bool:
    """Whether it multiplies a softmax by other computed values."""
    sources = side.parents(record) if side.kind(record) is Kind.MATMUL else ()
    return len(sources) > 1 and any(side.kind(side.original(each)) is Kind.SOFTMAX for each in sources)


def _ends_a_formula(side: Side, record: Record) -> bool:
    return any(side.kind(each) is not Kind.ELEMENTWISE for each in side.children(record))


class EdgePairer:
    """Extends some links over the rest of two lists of records."""

    def __init__(
        self, prober: Prober, ours: Side, theirs: Side, links: Iterable[Link], offsets: Offsets = ()
    ) -> None:
        """With `offsets`, one side's tensors are parts of the other's."""
        self._prober = prober
        self._ours, self._theirs = ours, theirs
        self._offsets = offsets
        self._is_one_runtime = share_a_runtime(ours, theirs)
        self._links: list[Link] = []
        self._partners: dict[int, Record] = {}
        self._taken: set[int] = set()
        self._wanted: Collection[int] = ()
        self._offered: Collection[int] = ()
        for link in links:
            self._add(link)

    def _add(self, link: Link) -> None:
        self._links.append(link)
        self._partners[link.ours.seq] = link.theirs
        self._taken.add(link.theirs.seq)

    def pair(
        self, ours: Sequence[Record], theirs: Sequence[Record], advance: Callable[[], None]
    ) -> list[Link]:
        """All links, old and new."""
        self._wanted, self._offered = {each.seq for each in ours}, {each.seq for each in theirs}
        seqs, latest = [each.seq for each in theirs], -1
        for record in ours:
            advance()
            if record.seq not in self._partners:
                middle = bisect.bisect(seqs, latest)
                nearby = [
                    *theirs[middle : middle + _SOURCE_REACH],
                    *theirs[max(middle - _SOURCE_REACH, 0) : middle],
                ]
                if link := self._best_link(record, nearby):
                    self._add(link)
            latest = self._partners[record.seq].seq if record.seq in self._partners else latest
        return [link._replace(is_firm=True) if self._is_namesake(link) else link for link in self._links]

    def _is_namesake(self, link: Link) -> bool:
        """Whether it is the same operator, in the same place, reading the same tensors."""
        ours, theirs = link.ours, link.theirs
        if not self._is_one_runtime or (ours.op, ours.name, ours.slot) != (
            theirs.op,
            theirs.name,
            theirs.slot,
        ):
            return False
        if ours.shape != theirs.shape and not self._ours.parents(ours):  # only its readers tell what it is
            readers = self._ours.children(ours), self._theirs.children(theirs)
            if {each.op for each in readers[0]} != {each.op for each in readers[1]}:
                return False
        is_whole = not (link.arrangement and link.arrangement.is_part)
        return is_whole and not self._offsets and self._reads_the_same(ours, theirs)

    def _reads_the_same(self, ours: Record, theirs: Record) -> bool:
        original = self._theirs.original
        partners = [
            self._partners.get(each.seq) or self._partners.get(self._ours.original(each).seq)
            for each in self._ours.parents(ours)
        ]
        wanted = {original(each).seq for each in self._theirs.parents(theirs)}
        return {each and original(each).seq for each in partners} == wanted

    def _candidates(self, record: Record, nearby: Sequence[Record]) -> list[Record]:
        """The reference's unpaired tensors that come from the partners of this one's paired inputs."""
        theirs, taken = self._theirs, self._taken
        anchors, _ = walk(record, self._ours.parents, lambda each: each.seq in self._partners, _MOST_UNPAIRED)
        found: dict[int, Record] = {}
        for anchor in anchors:
            start = theirs.original(self._partners[anchor.seq])
            _, after = walk(
                start,
                self._offered_children,
                lambda each: each.seq in taken and not theirs.moves(each),
                _MOST_UNPAIRED,
            )
            found.update((each.seq, each) for each in after)
        if not anchors or self._is_one_runtime or record.op == "input":
            needs_no_name = record.op == "input" or not (anchors or self._offsets)
            found.update(
                (each.seq, each)
                for each in nearby
                if each.op == record.op and (needs_no_name or each.name == record.name)
            )
        if self._is_one_runtime and record.scope and self._is_assembled(self._ours, record, self._partners):
            found.update((each.seq, each) for each in nearby if each.scope == record.scope)
        return [each for each in found.values() if each.seq not in taken]

    def _offered_children(self, record: Record) -> list[Record]:
        return [each for each in self._theirs.children(record) if each.seq in self._offered]

    def _best_link(self, record: Record, nearby: Sequence[Record]) -> Link | None:
        candidates = self._candidates(record, nearby)
        same = [each for each in candidates if self._is_namesake(Link(record, each))]
        if same and self._ours.moves(record) and same[0].shape == record.shape:
            return Link(record, same[0])
        options = [option for each in candidates if (option := self._option(record, each))]
        _, ahead = walk(record, self._ours.children, lambda each: each.seq in self._partners, _MOST_AHEAD)
        ahead = [each for each in ahead if each.seq in self._wanted and not self._ours.moves(each)]
        for option in sorted(options, key=lambda each: -each.score):
            if not any(self._is_better(later, option) for later in ahead):
                return option.link
        if Kind.COMPILED in (self._ours.kind(record), *map(self._theirs.kind, candidates)) and (
            on_its_line := [each for each in candidates if each.source and each.source == record.source]
        ):
            return self._by_line(record, on_its_line)
        return self._last_resort(record, candidates, ahead)

    def _by_line(self, record: Record, candidates: Sequence[Record]) -> Link | None:
        """A generated kernel's result stands for the last operator of its line, however wrong it is."""

        def ends_its_line(side: Side, one: Record) -> bool:
            users, _ = walk(one, side.children, lambda each: side.kind(each) is not Kind.VIEW, _MOST_AHEAD)
            return side.kind(one) is Kind.COMPILED or not (
                side.kind(one) is Kind.VIEW
                or any(
                    (each.source, each.shape, side.kind(each) in _FUSIBLE) == (one.source, one.shape, True)
                    for each in users
                )
            )

        for other in candidates if ends_its_line(self._ours, record) else ():
            is_generated = Kind.COMPILED in (self._ours.kind(record), self._theirs.kind(other))
            is_alike = (size_of(other), other.dtype) == (size_of(record), record.dtype)
            if is_generated and is_alike and ends_its_line(self._theirs, other):
                return Link(record, other, self._prober.whole(record, other).arrangement, is_firm=False)
        return None

    def _is_better(self, later: Record, option: _Option) -> bool:
        """Whether an operator further on has the better claim, as a bias's add has after its matmul."""
        if option.likeness.distance <= TWIN / 50 and option.link.ours.op == option.link.theirs.op:
            return False
        rival = self._option(later, option.link.theirs)
        if rival is None or are_copies(later, option.link.ours):
            return False
        is_nearer = rival.likeness.is_telling and rival.likeness.distance < min(
            RELATED, 0.8 * option.likeness.distance
        )
        return is_nearer or (
            rival.score > option.score and rival.likeness.distance <= option.likeness.distance
        )

    def _likeness(self, ours: Record, theirs: Record) -> Likeness | None:
        """None where the sizes rule a pair out."""
        if size_of(ours) == size_of(theirs):
            return self._prober.whole(ours, theirs)
        is_same_op = ours.op == theirs.op
        is_fused = not self._is_one_runtime and self._ours.kind(ours) == self._theirs.kind(theirs)
        if not (self._offsets or is_fused) or (self._is_one_runtime and not is_same_op):
            return None
        likeness = self._prober.part(ours, theirs, self._offsets, self._is_one_runtime)
        if likeness is not UNLIKE and likeness.distance > TWIN / 50 and are_sharded(self._ours, self._theirs):
            options = merged_shards(self._ours, self._theirs, ours.shape or (), theirs.shape or ())
            merged = self._prober.among(ours, theirs, options)
            likeness = merged if merged.distance < min(RELATED, likeness.distance / 1.5) else likeness
        return None if likeness is UNLIKE else likeness

    def _is_assembled(self, side: Side, record: Record, paired: Collection[int]) -> bool:
        """Whether it joins pieces that have no pairs, and so is the first whole result of their work."""
        pieces = side.parents(record) if side.kind(record) is Kind.REARRANGE else ()
        return len(pieces) > 1 and not any(
            each.seq in paired or side.original(each).seq in paired for each in pieces
        )

    def _kind(self, side: Side, record: Record, paired: Collection[int]) -> Kind:
        """What a tensor stands for in a run that fuses or splits its operators otherwise."""
        if not self._is_one_runtime and _ends_an_attention(side, record):
            return Kind.ATTENTION
        if not self._is_one_runtime and side.moves(record) and side.parents(record):
            whole = side.original(side.parents(record)[0])
            is_slice = size_of(record) < size_of(whole) and whole.seq not in paired
            if is_slice and side.kind(whole) is Kind.MATMUL:  # such as a third of QKV
                return Kind.MATMUL
        return Kind.OTHER if self._is_assembled(side, record, paired) else side.kind(record)

    def _option(self, ours: Record, theirs: Record) -> _Option | None:
        our_kind = self._kind(self._ours, ours, self._partners)
        their_kind = self._kind(self._theirs, theirs, self._taken)
        if self._ours.kind(ours) is self._theirs.kind(theirs) is Kind.REARRANGE:
            our_kind = their_kind = Kind.REARRANGE
        is_same_op = (ours.op, ours.slot) == (theirs.op, theirs.slot)
        moves = our_kind in MOVING, their_kind in MOVING
        is_float = bool(dtype_of(ours).eps)
        if is_float != bool(dtype_of(theirs).eps) and not (is_same_op and self._is_one_runtime):
            return None
        if (
            any(moves)
            and not is_same_op
            and not (all(moves) and squeezed(ours.shape or ()) == squeezed(theirs.shape or ()))
        ):
            return None
        likeness = self._likeness(ours, theirs)
        if likeness is None:
            link = Link(ours, theirs, None)
            return _Option(0, link, UNLIKE) if self._is_namesake(link) else None
        if likeness.distance > TWIN and {our_kind, their_kind} == {Kind.ROPE, Kind.ELEMENTWISE}:
            # Slow angles make every term of a written-out rotation resemble the whole.
            written_out = (self._ours, ours) if their_kind is Kind.ROPE else (self._theirs, theirs)
            if not _ends_a_formula(*written_out):
                return None
        is_same_name = is_same_op and ours.name == theirs.name
        is_related = likeness.distance < RELATED and likeness.is_telling
        is_direct = self._reads_the_same(ours, theirs)
        has_same_weights = self._have_same_weights(ours, theirs)
        if not (is_related or (likeness.distance == 0 and our_kind == their_kind)):
            if ours.op == "input":
                is_spoken_for = self._theirs.original(theirs).seq in self._taken
                is_plausible = is_same_name or (self._are_used_alike(ours, theirs) and not is_spoken_for)
            elif self._is_one_runtime:
                is_plausible = is_same_op and (is_same_name or is_direct)
            else:
                is_told = likeness.is_telling or (is_direct and (has_same_weights or our_kind not in _VARIED))
                is_plausible = our_kind == their_kind and is_float and not any(moves) and is_told
            is_placed = not likeness.arrangement.is_part or (bool(self._offsets) and is_float)
            if not (is_plausible and is_placed):
                return None
        score = (
            2 * is_same_op + 2 * is_same_name + (our_kind == their_kind) + is_direct + 1.5 * has_same_weights
        )
        if likeness.distance < RELATED:
            score += (1.5 + 3 * min(-math.log10(likeness.distance + 1e-9), 3)) / (
                1 if likeness.is_telling else 4
            )
        is_one_quantity = likeness.is_mostly_equal and not likeness.arrangement.is_part
        return _Option(score, Link(ours, theirs, likeness.arrangement, is_one_quantity), likeness)

    def _have_same_weights(self, ours: Record, theirs: Record) -> bool:
        return any(
            one.norm
            and other.norm
            and size_of(one) > 1
            and math.isclose(one.norm, other.norm, rel_tol=_SAME_WEIGHTS)
            for one in self._ours.outside(ours)
            for other in self._theirs.outside(theirs)
        )

    def _are_used_alike(self, ours: Record, theirs: Record) -> bool:
        """Two inputs are one quantity if the same kind of operator reads both first."""

        def first_use(side: Side, record: Record) -> Kind | None:
            users, _ = walk(record, side.children, lambda each: not side.moves(each), _MOST_AHEAD)
            return side.kind(min(users, key=lambda each: each.seq)) if users else None

        return first_use(self._ours, ours) == first_use(self._theirs, theirs)

    def _last_resort(
        self, record: Record, candidates: Sequence[Record], ahead: Sequence[Record]
    ) -> Link | None:
        """A fused kernel that is badly wrong resembles nothing, and the other side may lack its kind."""
        ours, theirs = self._ours, self._theirs
        if self._is_one_runtime or ours.moves(record) or not dtype_of(record).eps or not ours.parents(record):
            return None
        found, _ = walk(record, ours.children, lambda each: each.seq in self._partners, _MOST_UNPAIRED)
        if found:  # the error will show there, if there is one
            return None
        coming = {ours.kind(each) for each in ahead}
        for other in candidates:
            is_fit = size_of(other) == size_of(record) and dtype_of(other).eps
            is_written_out = theirs.kind(other) is Kind.ELEMENTWISE or self._is_assembled(
                theirs, other, self._taken
            )
            if (
                is_fit
                and is_written_out
                and _ends_a_formula(theirs, other)
                and ours.kind(record) not in coming
            ):
                return Link(record, other, self._prober.whole(record, other).arrangement, is_firm=False)
        return None
