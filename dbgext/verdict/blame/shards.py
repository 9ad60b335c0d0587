"""Why a product of shards is wrong."""

from __future__ import annotations

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.blame.suspects import Suspect
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.regions import Region
from dbgext.verdict.pairing.shards import reduction_of
from dbgext.verdict.result import Reason
from dbgext.verdict.side import MOVING, Side, size_of, walk

_PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
_KEEP_A_SUM_PARTIAL = MOVING | {Kind.ELEMENTWISE}
_MOST_VISITED = 64


def _operand_size(side: Side, record: Record) -> int:
    return sum(sorted(map(size_of, side.given(record)))[-2:])  # a bias may be on one side only


def _reduction_after(side: Side, product: Record) -> Record | None:
    ends, _ = walk(
        product, side.children, lambda each: side.kind(each) not in _KEEP_A_SUM_PARTIAL, _MOST_VISITED
    )
    return next((each for each in ends if reduction_of(side, each)), None)


def suspect_a_shard(judged: Judged, region: Region, ours: Side, theirs: Side) -> Suspect | None:
    """For a new error whose region has one product on each side, if the rank's has smaller operands."""
    products = [
        [each for each in records if side.kind(each) in _PRODUCTS]
        for side, records in ((ours, region.ours), (theirs, region.theirs))
    ]
    if list(map(len, products)) != [1, 1]:
        return None
    (product,), (whole,) = products
    if _operand_size(ours, product) >= _operand_size(theirs, whole):
        return None
    suspect = Suspect(judged, culprit=None if product is judged.ours else product)
    if size_of(product) != size_of(whole):
        text = "this is the rank's own shard; check its part of the weights, which is not compared"
        return suspect._replace(remarks=(text,))
    collective = _reduction_after(ours, product)
    if collective is None:
        text = "it sums over this rank's shard alone, and no all_reduce adds the other ranks' terms"
        return suspect._replace(reason=Reason("missing", text, "all_reduce"))
    if (name := reduction_of(ours, collective)) != "sum":
        text = f"its reduce_op is {name}, but the ranks' terms of '{product.name}' need a sum"
        reason = Reason("argument", text, "reduce_op", name, "sum")
        return Suspect(judged, reason=reason, culprit=None if collective is judged.ours else collective)
    text = "only the sum over the ranks was compared, so any rank's term or part of the weights may be wrong"
    return suspect._replace(remarks=(text,))
