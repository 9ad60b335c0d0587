"""The operators around one operator, laid out from top to bottom."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.report.pages.marks import NO_MARK, Mark
from dbgext.runs.record import Record
from dbgext.tensor.view import shape_text
from dbgext.verdict.side import Side, walk

_HOPS_UP, _HOPS_DOWN = 4, 3
_MOST_EACH_WAY, _MOST_OF_ONE, _MOST_VIEWS = 7, 4, 50
_MOST_IN_A_ROW = 3
# Heights are in pixels. Widths are in percent, so that the drawing fits a phone.
_NODE_HEIGHT, _ROW_HEIGHT = 46, 74
_WIDEST, _LANE, _GAP = 56.0, 2.0, 2.0

Step = Callable[[Record], Sequence[Record]]


@dataclass(eq=False)
class Node:
    """An operator or, with no record, the place where a long edge passes a row."""

    record: Record | None
    row: int
    parents: list[Node] = field(default_factory=list)
    mark: Mark = NO_MARK
    is_centre: bool = False
    x: float = 50.0
    width: float = _LANE

    @property
    def top(self) -> int:
        return self.row * _ROW_HEIGHT

    @property
    def shape(self) -> str:
        return shape_text(self.record.shape) if self.record and self.record.shape is not None else ""

    @property
    def place(self) -> str:
        """What its name says besides the operator."""
        if self.record is None or self.record.name == self.record.op:
            return ""
        return self.record.name.rpartition(f"/{self.record.op}")[0] or self.record.name


class Edge(NamedTuple):
    path: str
    status: str  # of the tensor that it carries


class Drawing(NamedTuple):
    nodes: list[Node]
    edges: list[Edge]
    height: int
    has_edges: bool  # or else the lines only show the order of execution


def _steps(side: Side, centre: Record, marks: Mapping[int, Mark]) -> tuple[Step, Step]:
    """To a record's parents and to its children, looking through views that tell nothing new."""
    if not side.has_graph:
        order = [each for each in side.subjects if each.seq != centre.seq]
        order = sorted([*order, centre], key=lambda each: each.seq)
        places = {each.seq: place for place, each in enumerate(order)}
        return (
            lambda record: order[max(places[record.seq] - 1, 0) : places[record.seq]],
            lambda record: order[places[record.seq] + 1 : places[record.seq] + 2],
        )

    def is_shown(record: Record) -> bool:
        if record.seq == centre.seq or record.op == "input" or not side.moves(record):
            return True
        before = {marks.get(each.seq, NO_MARK).status for each in side.parents(record)}
        return record.seq in marks and marks[record.seq].status not in before

    return (
        lambda record: walk(record, side.parents, is_shown, _MOST_VIEWS)[0],
        lambda record: walk(record, side.children, is_shown, _MOST_VIEWS)[0],
    )


def _reached(centre: Record, step: Step, hops: int) -> dict[int, Record]:
    found: dict[int, Record] = {}
    front = [centre]
    for _ in range(hops):
        nearest = (
            sorted(step(record), key=lambda each: abs(each.seq - centre.seq))[:_MOST_OF_ONE]
            for record in front
        )
        fresh = {each.seq: each for some in nearest for each in some if each.seq not in found}
        front = list(fresh.values())[: _MOST_EACH_WAY - len(found)]
        found.update({each.seq: each for each in front})
    return found


def _in_rows(records: Sequence[Record], parents_of: Step) -> list[Node]:
    """Each node lies below its parents, and as near to its children as there is room for."""
    nodes: dict[int, Node] = {}
    filled: collections.Counter[int] = collections.Counter()
    for record in records:
        parents = [nodes[each.seq] for each in parents_of(record) if each.seq in nodes]
        row = max((each.row + 1 for each in parents), default=0)
        while filled[row] == _MOST_IN_A_ROW:
            row += 1
        filled[row] += 1
        nodes[record.seq] = Node(record, row, parents)
    for node in reversed(nodes.values()):
        below = min((each.row for each in nodes.values() if node in each.parents), default=0)
        row = next((at for at in range(below - 1, node.row, -1) if filled[at] < _MOST_IN_A_ROW), node.row)
        filled.update({row: 1})
        filled.subtract({node.row: 1})
        node.row = row
    used = sorted({node.row for node in nodes.values()})
    for node in nodes.values():
        node.row = used.index(node.row)
    return list(nodes.values())


def _lanes(nodes: Sequence[Node]) -> list[Node]:
    """Makes every edge join neighbouring rows."""
    lanes: dict[tuple[Node, int], Node] = {}
    for node in nodes:
        for place, source in enumerate(node.parents):
            above = source
            for row in range(source.row + 1, node.row):
                above = lanes.setdefault((source, row), Node(None, row, [above], source.mark))
            node.parents[place] = above
    return list(lanes.values())


def _spread(row: list[Node], wanted: Mapping[Node, float]) -> None:
    """Each as near to where it is wanted as the others and the margins let it be."""
    row.sort(key=wanted.__getitem__)
    left = 0.0
    for node in row:
        node.x = max(wanted[node], left + node.width / 2)
        left = node.x + node.width / 2 + _GAP
    shift = statistics.fmean(node.x - wanted[node] for node in row)
    right = 100.0
    for node in reversed(row):
        node.x = min(node.x - shift, right - node.width / 2)
        right = node.x - node.width / 2 - _GAP
    left = 0.0
    for node in row:
        node.x = max(node.x, left + node.width / 2)
        left = node.x + node.width / 2 + _GAP


def _place(nodes: Sequence[Node]) -> None:
    rows = [[node for node in nodes if node.row == at] for at in range(max(node.row for node in nodes) + 1)]
    for row in rows:
        boxes = [node for node in row if node.record]
        room = 100 - _GAP * (len(row) - 1) - _LANE * (len(row) - len(boxes))
        for node in boxes:
            node.width = min(_WIDEST, room / len(boxes))
    children = {node: [each for each in nodes if node in each.parents] for node in nodes}
    parents = {node: node.parents for node in nodes}
    for order, near in ((rows, parents), (rows[::-1], children), (rows, parents)):
        for row in order:
            _spread(row, {node: statistics.fmean(each.x for each in near[node] or [node]) for node in row})


def _edge(parent: Node, node: Node) -> Edge:
    start, end = parent.top + _NODE_HEIGHT, node.top
    # Where the two overlap the line runs nearly straight down, which keeps lines apart.
    leaves = (
        min(max(node.x, parent.x - parent.width / 4), parent.x + parent.width / 4)
        if parent.record
        else parent.x
    )
    enters = min(max(leaves, node.x - node.width / 4), node.x + node.width / 4) if node.record else node.x
    middle = (start + end) // 2
    path = f"M{leaves:.1f} {start}C{leaves:.1f} {middle} {enters:.1f} {middle} {enters:.1f} {end}"
    return Edge(path + ("" if node.record else f"v{_NODE_HEIGHT}"), parent.mark.status)


def graph_around(side: Side, centre: Record, marks: Mapping[int, Mark]) -> Drawing | None:
    """None if the operator has no neighbour. `marks` is by seq."""
    up, down = _steps(side, centre, marks)
    records = {**_reached(centre, up, _HOPS_UP), **_reached(centre, down, _HOPS_DOWN), centre.seq: centre}
    if len(records) == 1:
        return None
    nodes = _in_rows([records[seq] for seq in sorted(records)], up)
    for seq, node in zip(sorted(records), nodes):
        node.mark, node.is_centre = marks.get(seq, NO_MARK), seq == centre.seq
    nodes += _lanes(nodes)
    _place(nodes)
    return Drawing(
        [node for node in nodes if node.record],
        [_edge(parent, node) for node in nodes for parent in node.parents],
        max(node.top for node in nodes) + _NODE_HEIGHT,
        side.has_graph,
    )
