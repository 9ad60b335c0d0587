"""A run's operators under their modules, each with the worst that was found in it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dbgext.report.pages.marks import Mark
from dbgext.runs.record import Record
from dbgext.verdict.result import ORIGIN

_DEEPEST = 12
_MOST_CHILDREN = 200
_MOST_LINES = 3000
_OUTSIDE = "outside any module/"
_PART = re.compile(r"(?<=[./])(?=[^./])")


@dataclass(eq=False)
class Module:
    """A module or, with no children, all calls of one operator in it."""

    name: str
    worst: Mark
    count: int = 0
    origins: int = 0
    is_open: bool = False
    children: dict[str, Module] = field(default_factory=dict)
    left_out: int = 0  # children

    def add(self, mark: Mark, is_first: bool) -> None:
        self.count += 1
        self.origins += mark.status == ORIGIN
        self.is_open |= is_first
        gravest = max(self.worst, mark, key=lambda each: each.severity)
        largest = max(self.worst, mark, key=lambda each: (each.error, each.severity))
        self.worst = largest._replace(status=gravest.status)


def is_in_a_module(record: Record) -> bool:
    """A graph runtime gives a node its own name as its scope, which may or may not be a path."""
    return bool(record.scope) and (record.scope != record.name or bool(_PART.search(record.name)))


def _path(name: str, scope: str | None, has_scopes: bool) -> list[str]:
    """Each module's part keeps its separator. In a dump with no scopes, the names stand in for them."""
    if name == scope or not has_scopes:
        return _PART.split(name, _DEEPEST)
    if not scope:
        return [_OUTSIDE, name]
    return [*_PART.split(f"{scope}.", _DEEPEST), name.removeprefix(f"{scope}/")]


def _tidy(root: Module) -> None:
    """Joins chains of only children. Of a huge tree it keeps the top levels, and the worst of each."""
    queue, room = collections.deque([root]), _MOST_LINES
    while queue:
        module = queue.popleft()
        while module is not root and len(module.children) == 1:
            (child,) = module.children.values()
            if not child.children:
                break
            module.name, module.children = module.name + child.name, child.children
        module.name = module.name.strip("./") or module.name
        most = _MOST_CHILDREN if module.is_open else max(min(room, _MOST_CHILDREN), 0)
        ranked = sorted(module.children.values(), key=lambda each: (each.is_open, each.worst.severity))
        kept = set(ranked[::-1][:most])
        module.left_out, room = len(ranked) - len(kept), room - len(kept)
        module.children = {name: each for name, each in module.children.items() if each in kept}
        queue += module.children.values()


def module_tree(marked: Iterable[tuple[Record, Mark]], first: Record | None) -> Module | None:
    """Open down to `first`. None if the names have no structure."""
    calls: dict[tuple[str, str | None, str], list[tuple[Mark, bool]]] = collections.defaultdict(list)
    has_scopes = False
    for record, mark in marked:
        calls[record.name, record.scope, record.op].append((mark, record is first))
        has_scopes |= bool(record.scope or record.phase)  # a recorder gives a scope wherever there is one
    root = Module("", Mark(""), is_open=True)
    for (name, scope, op), marks in calls.items():
        *parts, leaf = _path(name, scope, has_scopes)
        module = root
        for part in [*parts, leaf if op in name else f"{leaf} ({op})"]:
            module = module.children.setdefault(part, Module(part, marks[0][0]))
            for mark, is_first in marks:
                module.add(mark, is_first)
    if not any(each.children for name, each in root.children.items() if name != _OUTSIDE):
        return None
    _tidy(root)
    return root
