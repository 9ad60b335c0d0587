"""Pairing what has no twin by its place in the graph: operators that read the same tensors."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.pairing.layers import Layers
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import RELATED, TWIN, UNLIKE, Likeness, Prober, are_copies
from dbgext.verdict.pairing.windows import Offsets, merged_windows
from dbgext.verdict.side import MOVING, Side, dtype_of, share_a_runtime, size_of, walk

_MOST_UNPAIRED = 48  # operators that one fused kernel may stand for, views included
_MOST_AHEAD = 12
_EQUAL = TWIN / 50  # no other candidate could be nearer
_REACH = 48  # records around the latest pair, among which one with no inputs is looked for
# Several operators of such a kind often read one tensor, so the kind alone does not pair them.
_VARIED = frozenset({Kind.ELEMENTWISE, Kind.REDUCTION, Kind.MATMUL, Kind.OTHER})
_PRODUCTS = {Kind.MATMUL: 1, Kind.CONVOLUTION: 1, Kind.ATTENTION: 2}  # how many each holds
_FAR_NEARER = 4
_MOST_MERGED = 2  # products that a converter may have folded into another, as an adapter's


class _Option(NamedTuple):
    score: float
    link: Link
    likeness: Likeness


def _is_a_softmax(side: Side, record: Record) -> bool:
    """It may be written out, as exponentials over their sum."""
    terms = map(side.original, side.parents(record) if side.function(record) == "div" else ())
    return side.kind(record) is Kind.SOFTMAX or [side.function(each) for each in terms] == ["exp", "sum"]


def _biased_product(side: Side, record: Record) -> Record | None:
    """Return the product to which it adds a weight, if it is all that reads that product."""
    sources = side.parents(record) if side.function(record) == "add" else ()
    sources = [each for each in sources if size_of(each) == size_of(record)]
    product = side.original(sources[0]) if len(sources) == 1 else None
    has_a_bias = any(each.is_weight for each in side.given(record))
    is_its_own = product and side.kind(product) in _PRODUCTS and len(side.children(product)) == 1
    return product if has_a_bias and is_its_own else None


def _ends_an_attention(side: Side, record: Record) -> bool:
    """Whether it multiplies a softmax by other computed values."""
    sources = side.parents(record) if side.kind(record) is Kind.MATMUL else ()
    return len(sources) > 1 and any(_is_a_softmax(side, side.original(each)) for each in sources)


def _is_assembled(side: Side, record: Record, paired: Collection[int]) -> bool:
    """Whether it joins pieces that have no pairs, and so is the first whole result of their work."""
    pieces = side.parents(record) if side.kind(record) is Kind.REARRANGE else ()
    return len(pieces) > 1 and not any(
        one.seq in paired or side.original(one).seq in paired for one in pieces
    )


def _ends_its_line(side: Side, record: Record) -> bool:
    users, _ = walk(record, side.children, lambda each: side.kind(each) is not Kind.VIEW, _MOST_AHEAD)
    fusible = (each for each in users if side.kind(each) not in _PRODUCTS)  # those are calls of libraries
    goes_on = any((each.source, each.shape) == (record.source, record.shape) for each in fusible)
    return side.kind(record) is Kind.COMPILED or not (goes_on or side.kind(record) is Kind.VIEW)


def _readers(side: Side, record: Record) -> list[Record]:
    """Return the operators that compute with a tensor, past those that only move it."""
    return walk(record, side.children, lambda each: not side.moves(each), _MOST_AHEAD)[0]


def _reads_later(side: Side, record: Record, other: Side, whole: Record) -> bool:
    """Return whether a weight of `whole` comes in only after `record`, as a bias that is added afterwards."""

    def weights(of: Side, *records: Record) -> set[str]:
        return {each.hash for one in records for each in of.outside(one) if each.hash and each.is_weight}

    if side.kind(record) not in _PRODUCTS or len(other.given(whole)) <= len(side.given(record)):
        return False
    readers = [each for each in _readers(side, record) if side.kind(each) not in _PRODUCTS]  # the next layer
    return bool((weights(other, whole) - weights(side, record)) & weights(side, *readers))


def _activated_by(side: Side, record: Record, other: Side, whole: Record) -> list[Record]:
    """Return the operators that may begin an activation of `record`, if only `whole` has one fused in."""
    if not other.fuses_an_activation(whole) or side.fuses_an_activation(record):
        return []
    pointwise = (
        each for each in _readers(side, record) if side.kind(each) in (Kind.ACTIVATION, Kind.ELEMENTWISE)
    )
    return [each for each in pointwise if len(side.parents(each)) == 1]


def _products_before(side: Side, end: Record, paired: Collection[int]) -> int:
    _, between = walk(end, side.parents, lambda each: each.seq in paired, _MOST_UNPAIRED)
    return sum(_PRODUCTS.get(side.kind(each), 0) for each in (end, *between))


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
        self._layers = Layers(ours, theirs, (), ())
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
        if not self._is_one_runtime:
            self._layers = Layers(self._ours, self._theirs, ours, theirs)
        seqs, latest = [each.seq for each in theirs], -1
        for record in ours:
            advance()
            if record.seq not in self._partners:
                middle = bisect.bisect(seqs, latest)
                later, earlier = theirs[middle : middle + _REACH], theirs[max(middle - _REACH, 0) : middle]
                candidates = self._candidates(record, [*later, *earlier])
                if link := self._in_line(record, candidates) or self._best_link(record, candidates):
                    self._add(link)
            latest = self._partners[record.seq].seq if record.seq in self._partners else latest
        return [link._replace(is_firm=True) if self._is_namesake(link) else link for link in self._links]

    def _is_namesake(self, link: Link) -> bool:
        """Whether it is the same operator, in the same place, reading the same tensors."""
        ours, theirs = link.ours, link.theirs
        if not self._is_one_runtime or (ours.op, ours.name) != (theirs.op, theirs.name):
            return False
        if ours.shape != theirs.shape and not self._ours.parents(ours):  # only its readers tell what it is
            readers = self._ours.children(ours), self._theirs.children(theirs)
            if {each.op for each in readers[0]} != {each.op for each in readers[1]}:
                return False
        return not (link.is_part or self._offsets) and self._reads_the_same(ours, theirs)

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

        def children(one: Record) -> list[Record]:
            return [each for each in theirs.children(one) if each.seq in self._offered]

        def is_end(one: Record) -> bool:
            return one.seq in taken and not theirs.moves(one)

        anchors, _ = walk(record, self._ours.parents, lambda each: each.seq in self._partners, _MOST_UNPAIRED)
        found: dict[int, Record] = {}
        for anchor in anchors:
            start = theirs.original(self._partners[anchor.seq])
            found.update((each.seq, each) for each in walk(start, children, is_end, _MOST_UNPAIRED)[1])
        if not anchors or self._is_one_runtime or record.op == "input":
            needs_no_name = record.op == "input" or not (anchors or self._offsets)
            akin = (each for each in nearby if each.op == record.op)
            found.update((each.seq, each) for each in akin if needs_no_name or each.name == record.name)
        if self._is_one_runtime and record.scope and _is_assembled(self._ours, record, self._partners):
            found.update((each.seq, each) for each in nearby if each.scope == record.scope)
        return [each for each in found.values() if each.seq not in taken]

    def _in_line(self, record: Record, candidates: Sequence[Record]) -> Link | None:
        """Return the link to the same operator in the same place, if that needs no search."""
        same = [each for each in candidates if self._is_namesake(Link(record, each))]
        if same and self._ours.moves(record) and same[0].shape == record.shape:
            return Link(record, same[0])
        in_line = [each for each in candidates if (each.name, each.source) == (record.name, record.source)]
        direct = [each for each in in_line if self._reads_the_same(record, each)]
        is_known = self._offsets and self._is_one_runtime and record.scope and self._ours.computes(record)
        for option in filter(None, (self._option(record, each) for each in same or in_line)):
            is_equal = option.likeness.distance <= _EQUAL and option.likeness.is_telling
            if is_equal or (is_known and direct == [option.link.theirs]):
                return option.link
        return None

    def _best_link(self, record: Record, candidates: Sequence[Record]) -> Link | None:
        ours, kind = self._ours, self._ours.kind(record)
        readers, ahead = walk(record, ours.children, lambda each: each.seq in self._partners, _MOST_AHEAD)
        # A further output may only hand on a weight.
        partners = [(each, self._partners[each.seq]) for each in readers if not each.slot]
        is_held = any(self._theirs.kind(other) is kind is not ours.kind(one) for one, other in partners)
        if kind in _PRODUCTS and is_held:
            return None  # the reference's product holds this one and what follows, such as its bias
        last = max((other.seq for _, other in partners), default=math.inf)  # its own partner comes earlier
        options = [*filter(None, (self._option(record, each) for each in candidates if each.seq < last))]
        products = (each for each in candidates if self._theirs.kind(each) in _PRODUCTS)
        if any(_reads_later(ours, record, self._theirs, each) for each in products):
            options = [each for each in options if each.likeness.distance <= _EQUAL]  # not a later product
        if link := self._by_layer(record, options):
            return link
        ahead = [each for each in ahead if each.seq in self._wanted and not ours.moves(each)]
        for option in sorted(options, key=lambda each: -each.score):
            if not any(self._is_better(later, option) for later in ahead):
                return option.link
        return next(filter(None, (self._by_line(record, each) for each in candidates)), None)

    def _by_layer(self, record: Record, options: Sequence[_Option]) -> Link | None:
        """A layer's result stands for the same layer's, however wrong it is, unless another is far nearer."""
        other, theirs = self._layers.ends.get(record.seq), self._theirs
        if other and (later := _activated_by(theirs, other, self._ours, record)):
            other = later[0] if [*map(theirs.kind, later)] == [Kind.ACTIVATION] else None
        if not other or other.seq in self._taken or size_of(other) != size_of(record):
            return None
        likeness = self._prober.whole(record, other)
        bar = max(TWIN, min(RELATED, likeness.distance / _FAR_NEARER))
        if likeness.distance <= TWIN or any(each.likeness.distance <= bar for each in options):
            return None
        return Link(record, other, likeness.arrangement, likeness.is_mostly_equal)

    def _by_line(self, ours: Record, theirs: Record) -> Link | None:
        """A generated kernel's result stands for the last operator of its line, however wrong it is."""
        is_generated = Kind.COMPILED in (self._ours.kind(ours), self._theirs.kind(theirs))
        own, other = ((each.source, size_of(each), each.dtype, each.phase) for each in (ours, theirs))
        is_alike = is_generated and ours.source and own == other
        if is_alike and _ends_its_line(self._ours, ours) and _ends_its_line(self._theirs, theirs):
            return Link(ours, theirs, self._prober.whole(ours, theirs).arrangement, is_firm=False)
        return None

    def _is_better(self, later: Record, option: _Option) -> bool:
        """Whether an operator further on has the better claim, as a bias's add has after its matmul."""
        if option.likeness.distance <= _EQUAL and option.link.ours.op == option.link.theirs.op:
            return False
        rival = self._option(later, option.link.theirs)
        if rival is None or are_copies(later, option.link.ours):
            return False
        distance, own = rival.likeness.distance, option.likeness.distance
        is_nearer = rival.likeness.is_telling and distance < min(RELATED, 0.8 * own)
        return is_nearer or (rival.score > option.score and distance <= own)

    def _likeness(self, ours: Record, theirs: Record) -> Likeness | None:
        """None where the sizes rule a pair out."""
        if size_of(ours) == size_of(theirs):
            return self._prober.whole(ours, theirs)
        is_same_op = ours.op == theirs.op
        is_fused = not self._is_one_runtime and self._ours.kind(ours) == self._theirs.kind(theirs)
        if not (self._offsets or is_fused) or (self._is_one_runtime and not is_same_op):
            return None
        likeness = self._prober.part(ours, theirs, self._offsets, self._is_one_runtime)
        if likeness is not UNLIKE and likeness.distance > _EQUAL:
            options = merged_windows(ours.shape or (), theirs.shape or (), self._offsets)
            merged = self._prober.among(ours, theirs, options)
            likeness = merged if merged.distance < min(RELATED, likeness.distance / 1.5) else likeness
        return None if likeness is UNLIKE else likeness

    def _kind(self, side: Side, record: Record, paired: Collection[int]) -> Kind:
        """What a tensor stands for in a run that fuses or splits its operators otherwise."""
        if _ends_an_attention(side, record):
            return Kind.ATTENTION
        if not self._is_one_runtime and _is_a_softmax(side, record):
            return Kind.SOFTMAX
        product = None if self._is_one_runtime else _biased_product(side, record)
        if product and product.seq not in paired:
            return side.kind(product)
        if not self._is_one_runtime and side.moves(record) and side.parents(record):
            whole = side.original(side.parents(record)[0])
            is_slice = size_of(record) < size_of(whole) and whole.seq not in paired
            if is_slice and side.kind(whole) is Kind.MATMUL:  # such as a third of QKV
                return Kind.MATMUL
        return Kind.OTHER if _is_assembled(side, record, paired) else side.kind(record)

    def _option(self, ours: Record, theirs: Record) -> _Option | None:
        our_kind = self._kind(self._ours, ours, self._partners)
        their_kind = self._kind(self._theirs, theirs, self._taken)
        if self._ours.kind(ours) is self._theirs.kind(theirs) is Kind.REARRANGE:
            our_kind = their_kind = Kind.REARRANGE
        elif their_kind is Kind.ACTIVATION and self._ours.fuses_an_activation(ours):
            our_kind = their_kind
        elif our_kind is Kind.ACTIVATION and self._theirs.fuses_an_activation(theirs):
            their_kind = our_kind
        is_same_op = (ours.op, ours.slot) == (theirs.op, theirs.slot)
        moves = our_kind in MOVING, their_kind in MOVING
        is_float = bool(dtype_of(ours).eps)
        if is_float != bool(dtype_of(theirs).eps) and not (is_same_op and self._is_one_runtime):
            return None
        are_like_moves = all(moves) and squeezed(ours.shape or ()) == squeezed(theirs.shape or ())
        if any(moves) and not (is_same_op or are_like_moves):
            return None
        likeness = self._likeness(ours, theirs)
        if likeness is None:
            link = Link(ours, theirs, None)
            return _Option(0, link, UNLIKE) if self._is_namesake(link) else None
        is_a_rotation = {our_kind, their_kind} in ({Kind.ROPE, Kind.ELEMENTWISE}, {Kind.ROPE, Kind.OTHER})
        if likeness.distance > TWIN and is_a_rotation:
            # Slow angles make every term of a written-out rotation resemble the whole.
            side, term = (self._ours, ours) if their_kind is Kind.ROPE else (self._theirs, theirs)
            if all(side.kind(each) is Kind.ELEMENTWISE for each in side.children(term)):
                return None
        if likeness.distance > TWIN and self._lies_elsewhere(ours, theirs):
            return None
        if likeness.distance > _EQUAL and self._layers.is_unfinished(ours, theirs):
            return None
        sides = (self._ours, ours), (self._theirs, theirs)
        if likeness.distance > _EQUAL and any(
            _reads_later(*one, *other) or _activated_by(*one, *other) for one, other in (sides, sides[::-1])
        ):
            return None
        is_same_name = is_same_op and ours.name == theirs.name
        is_related = likeness.distance < RELATED and likeness.is_telling
        is_direct = self._reads_the_same(ours, theirs)
        if not (is_related or (likeness.distance == 0 and our_kind == their_kind)):
            if ours.op == "input":
                is_plausible = is_same_name
            elif self._is_one_runtime:
                is_in_place = is_same_name and (ours.source == theirs.source or not any(moves))
                are_attentions = our_kind is their_kind is Kind.ATTENTION and not is_same_op
                is_plausible = are_attentions or (is_same_op and (is_in_place or is_direct))
            else:
                is_told = likeness.is_telling or (is_direct and our_kind not in _VARIED)
                is_plausible = (
                    (our_kind == their_kind or is_a_rotation) and is_float and not any(moves) and is_told
                )
            is_placed = not likeness.arrangement.is_part or (bool(self._offsets) and is_float)
            if not (is_plausible and is_placed):
                return None
        score: float = 2 * is_same_op + 2 * is_same_name + (our_kind == their_kind) + is_direct
        if likeness.distance < RELATED:
            digits = min(-math.log10(likeness.distance + 1e-9), 3)
            score += (1.5 + 3 * digits) / (1 if likeness.is_telling else 4)
        is_one_quantity = likeness.is_mostly_equal and not likeness.arrangement.is_part
        return _Option(score, Link(ours, theirs, likeness.arrangement, is_one_quantity), likeness)

    def _lies_elsewhere(self, ours: Record, theirs: Record) -> bool:
        """Return whether the reference does far more than we do to get from the paired tensors to it."""
        source, original = self._ours.original(ours), self._theirs.original
        if source is not ours and source.seq in self._partners and not self._reads_the_same(ours, theirs):
            return original(theirs) is not original(self._partners[source.seq])  # a view does nothing
        own = _products_before(self._ours, ours, self._partners)
        return _products_before(self._theirs, theirs, self._taken) > own + _MOST_MERGED
