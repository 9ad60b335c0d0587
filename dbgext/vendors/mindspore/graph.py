"""The operators of MindSpore's IR files, each with the lines of source that made it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from dbgext.runs.dump import SourceLine
from dbgext.runs.parsing.files import natural_key
from dbgext.runs.parsing.text import MAX_LINE, integers_in
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text

Shape = tuple[int, ...]

_NODE = re.compile(r"%\d+(?:\(.*?\))?\s*=|Return\(|\}$", re.IGNORECASE)
_SCOPE = re.compile(
    r"(?::(?:\s*full_?name_with_scope:)?|#\s*full_?name.with.scope:)\s*\(([^<].*-op\d+)\)$", re.IGNORECASE
)
_LOCATION = re.compile(
    r"#\s*(?:-\s*)?In file (?P<file>.+?)"
    r"(?:\((?P<old>\d{1,9})\)|:(?P<line>\d{1,9})(?P<span>~\d+)?(?P<columns>,\s*\d+~\d+)?)"
    r"(?:/(?P<code>.*?)/(?:<~~.*)?)?$",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r":\s*\((.*)\)$")
_SHAPE = re.compile(r"Tensor\[\w+\]\]?(?:, \(([-\d, ]*)\)|x(?:\[const vector\])?\[([-\d, ]*)\])")
_FRAMEWORK = re.compile(
    r"-packages[/\\]|(?:^|[/\\])mindspore[/\\](?:ops|nn|mint|common|train|_extends|numpy|scipy|parallel|boost)[/\\]"
)


@dataclass
class Node:
    graph: Path
    scope: str = ""
    stack: list[SourceLine] = field(default_factory=list)  # outermost call first
    shapes: dict[str, list[Shape | None]] = field(default_factory=dict)  # logical ones, by role and slot

    @property
    def source(self) -> str | None:
        """The user's innermost line."""
        lines = [line for line in self.stack if line.is_users] or self.stack
        return lines[-1].place if lines else None

    def shape_of(self, role: str, slot: int) -> Shape | None:
        shapes = self.shapes.get(role, [])
        return shapes[slot] if slot < len(shapes) else None


def _shapes(types: str) -> list[Shape | None]:
    found = (_SHAPE.search(each) for each in re.split(r">,\s*<", types))
    return [match and integers_in(match[1] or match[2] or "") for match in found]


def _add_location(node: Node, found: re.Match[str]) -> None:
    code, file = (found["code"] or "").strip(), found["file"]
    line = SourceLine(file, int(found["old"] or found["line"]), code, not _FRAMEWORK.search(file))
    # Recent releases also list each enclosing function's heading, and a line once for each of its parts.
    if not (found["span"] and code.startswith(("def ", "@"))) and line not in node.stack[-1:]:
        node.stack.append(line)


def read_nodes(graph: Path) -> list[Node]:
    nodes, node, has_columns = [], Node(graph), False
    for line in map(str.strip, read_text(graph).split("\n")):
        if _NODE.match(line):
            node = Node(graph)
        elif found := _LOCATION.match(line if len(line) <= MAX_LINE else f"{line[:MAX_LINE]}/"):
            _add_location(node, found)
            has_columns |= bool(found["columns"])
        elif (found := _SCOPE.match(line)) and not node.scope:
            node.scope = found[1]
            nodes.append(node)
        elif not node.shapes and ") -> (" in line and (found := _SIGNATURE.match(line)):
            inputs, _, outputs = found[1].rpartition(") -> (")
            node.shapes = {"input": _shapes(inputs), "output": _shapes(outputs)}
    if not has_columns:  # such releases list the innermost call first
        for node in nodes:
            node.stack.reverse()
    return nodes


def graphs_in(path: Path) -> list[Path]:
    """The final graphs. The other IR files show earlier stages, whose operators are numbered differently."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DbgextError(f"{path} does not exist", "check --graph-path")
    for pattern in ("*", "graphs/*", "rank_0/*", "rank_0/graphs/*"):
        files = [file for file in path.glob(pattern) if file.is_file() and not file.name.startswith(".")]
        final = [file for file in files if "trace_code_graph" in file.name and file.suffix != ".pb"]
        if final:
            return sorted(final, key=lambda file: natural_key(file.name))
    others = [file for file in path.iterdir() if file.suffix.lower() == ".ir"]
    return others if len(others) == 1 else []


def beside(dump: Path, name: str) -> Path | None:
    """A folder such as `graphs`, which lies up to three levels above the tensors."""
    folder = dump.resolve() if dump.is_dir() else dump.resolve().parent
    return next((each / name for each in [folder, *folder.parents][:4] if (each / name).is_dir()), None)
