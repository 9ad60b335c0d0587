"""What is known about where a dump file or an operator came from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dbgext.api.opening import open_run
from dbgext.report.source import stack_of
from dbgext.runs.dump import SourceLine
from dbgext.runs.folder import is_run_folder, read_run_folder
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import shape_text
from dbgext.vendors.mindspore import nodes_for
from dbgext.vendors.mindspore.graph import Node, graphs_in, read_nodes
from dbgext.vendors.mindspore.names import DumpName, flattened, is_shortened, original_names, parse_name


class Answer(NamedTuple):
    title: str
    stack: Sequence[SourceLine] = ()
    facts: Sequence[str] = ()


def _recorded(record: Record) -> Answer:
    facts = [f"scope {record.scope}"] if record.scope else []
    facts += [record.unseen_write] if record.unseen_write else []
    facts += [f"{record.device}, stream {record.stream}"] if record.stream is not None else []
    facts += [f"called from {record.extra['caller']}"] if "caller" in record.extra else []
    facts += [f"{record.dtype} {shape_text(record.shape)}"] if record.shape is not None else []
    facts += [] if record.source else ["no source line was recorded; build the program with -g"]
    return Answer(f"{record.seq} {record.name} ({record.op}), step {record.step}", stack_of(record), facts)


def _in_run(folder: Path, what: str) -> list[Answer]:
    records = read_run_folder(folder).records
    found = [
        record
        for record in records
        if what in (record.file, record.name, record.name_with_variable, str(record.seq))
    ]
    firsts = {
        (record.name, record.source): record
        for record in reversed(found or [r for r in records if r.op == what])
    }
    ordered = sorted(firsts.values(), key=lambda record: record.seq)
    return [*map(_recorded, ordered)] or [Answer(f"{folder} has no tensor or operator '{what}'")]


def _matching(nodes: list[Node], name: str) -> list[Node]:
    """Recent releases number each type of operator apart, so a short name may fit several."""
    wanted = flattened(name)
    whole = [node for node in nodes if flattened(node.scope) == wanted]
    if whole or "/" in name or re.match(r"(default|gradients)_", wanted):
        return whole
    return [node for node in nodes if re.search(rf"[_-]{re.escape(wanted)}$", flattened(node.scope))]


def _answers(nodes: list[Node]) -> list[Answer]:
    distinct = {(node.scope, tuple(node.stack)): node for node in nodes}
    has_several_graphs = len({node.graph for node in distinct.values()}) > 1
    return [
        Answer(
            f"{node.scope} in {node.graph.name}" if has_several_graphs else node.scope,
            node.stack,
            [] if node.stack else ["the graph gives it no source line"],
        )
        for node in distinct.values()
    ]


def _from_name_alone(file: Path, name: DumpName, reason: str) -> Answer:
    shape, dtype = name.shape, name.dtype
    if shape is None:
        with contextlib.suppress(DbgextError):
            record = open_run(file).records[0]
            shape, dtype = record.shape, dtype or record.dtype
    tensor = " ".join(filter(None, (dtype, None if shape is None else shape_text(shape), name.format)))
    facts = [f"scope {' > '.join(name.node.split('/'))}", f"{name.role} {name.slot} of {name.op}: {tensor}"]
    return Answer(f"{name.node}: {reason}", facts=facts)


def _of_dump(file: Path, name: DumpName, graph_path: Path | None) -> list[Answer]:
    nodes = nodes_for(file.parent, graph_path)
    found = _answers(_matching(nodes, name.node))
    if any(answer.stack for answer in found):
        return found
    reason = "the graph has no source line for it" if nodes else "no graph was found; give --graph-path"
    return [_from_name_alone(file, name, reason)]


def look_up(what: str, graph_path: Path | None) -> list[Answer]:
    file = Path(what)
    if file.is_file() and is_run_folder(file.parent):
        return _in_run(file.parent, file.name)
    root = graph_path or Path()
    if is_run_folder(root):
        return _in_run(root, what)
    original = original_names(file.parent).get(file.stem) if is_shortened(file) else None
    if name := parse_name(original or file.name):
        return _of_dump(file, name, graph_path or (root if not file.exists() and graphs_in(root) else None))
    if file.exists():
        raise DbgextError(f"{what} is no tensor of a recorded run or a MindSpore dump", "give one such file")
    if file.suffix.lower() in (".npy", ".bin"):
        raise DbgextError(f"{what} does not exist", "check the path")
    if not (graphs := graphs_in(root)):
        raise DbgextError(
            f"{root.resolve()} is no run, and has no trace_code_graph file",
            "name such a folder with --graph-path",
        )
    nodes = [node for graph in graphs for node in read_nodes(graph)]
    found = _matching(nodes, f"op{what}" if what.isdecimal() else what)
    return _answers(found) or [Answer(f"no operator '{what}' in {', '.join(map(str, graphs))}")]
