"""Why a product of shards is wrong."""

from __future__ import annotations

from collections.abc import Iterator

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.noise import PRODUCTS
from dbgext.verdict.pairing.shards import are_sharded, reduction_of
from dbgext.verdict.result import Reason
from dbgext.verdict.side import MOVING, Side, size_of, walk

_LINEAR = MOVING | {Kind.ELEMENTWISE}  # a partial sum stays one through these
_MOST_SEEN = 64


def _operand_size(side: Side, record: Record) -> int:
    return sum(sorted(map(size_of, side.given(record)))[-2:])  # a bias may be on one side only


def _reduction_after(side: Side, product: Record) -> Record | None:
    ends, _ = walk(product, side.children, lambda each: side.kind(each) not in _LINEAR, _MOST_SEEN)
    return next((each for each in ends if reduction_of(side, each)), None)


def partial_product(inquiry: Inquiry) -> Iterator[Finding]:
    """A stretch with one product on each side, of which the rank's has the smaller operands."""
    ours, theirs = inquiry.ours, inquiry.theirs
    halves = inquiry.stretch[:2]
    products = [[each for each in half.records if half.side.kind(each) in PRODUCTS] for half in halves]
    if not are_sharded(ours, theirs) or list(map(len, products)) != [1, 1]:
        return
    (product,), (whole,) = products
    if _operand_size(ours, product) >= _operand_size(theirs, whole):
        return
    if size_of(product) != size_of(whole):
        text = "this is the rank's own shard; check its part of the weights, which is not compared"
        yield Finding(None, product, (text,))
    elif (collective := _reduction_after(ours, product)) is None:
        text = "it sums over this rank's shard alone, and no all_reduce adds the other ranks' terms"
        yield Finding(Reason("missing", text, "all_reduce"), product)
    elif (name := reduction_of(ours, collective)) != "sum":
        text = f"its reduce_op is {name}, but the ranks' terms of '{product.name}' need a sum"
        yield Finding(Reason("argument", text, "reduce_op", name, "sum"), collective)
    else:
        text = "only the sum over the ranks was compared, so any rank's term or weights may be wrong"
        yield Finding(None, product, (text,))
