"""MindSpore's dumps: one file, one iteration, or any folder above that."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.files import describe_files, files_at, raw_tensor
from dbgext.runs.record import Record, slot_suffix
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.dtypes import DTYPES, dtype_named
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text
from dbgext.vendors.mindspore.graph import Node, beside, graphs_in, read_nodes
from dbgext.vendors.mindspore.layouts import in_logical_order
from dbgext.vendors.mindspore.names import (
    DumpName,
    flattened,
    is_shortened,
    mapping_in,
    original_names,
    parse_name,
)

DESCRIPTION = "a MindSpore dump"

_CANDIDATE = r"put[._]\d|^\d+\.(npy|bin)$"
_SCOPE = re.compile(r'(?<![^\s,;"])[^\s,;"]+-op\d+')
_ITERATIONS = (
    "[0-9]*", "[0-9]*/[0-9]*", "*/[0-9]*/[0-9]*",
    "iteration_*", "device_*/iteration_*", "*/device_*/iteration_*",
)  # fmt: skip

_Item = TypeVar("_Item")


class _File(NamedTuple):
    path: Path
    name: DumpName


def _holds_dumps(path: Path) -> bool:
    files = files_at(path, _CANDIDATE)
    if any(parse_name(file.name) for file in files):
        return True
    mapping = mapping_in(files[0].parent) if any(map(is_shortened, files)) else None
    return bool(mapping and re.search(r"[._](in|out)put[._]\d", read_text(mapping), re.IGNORECASE))


def _iteration_folders(path: Path) -> Iterator[Path]:
    if _holds_dumps(path):
        yield path
    elif path.is_dir() and any(entry.is_dir() for entry in list(os.scandir(path))):
        for pattern in _ITERATIONS:
            for folder in sorted(path.glob(pattern)):
                is_rank = folder.relative_to(path).parts[0].startswith("rank_")
                if folder.is_dir() and not is_rank and _holds_dumps(folder):
                    yield folder


def recognises(path: Path) -> bool:
    return any(_iteration_folders(path))


def _files(path: Path, gaps: list[Gap]) -> list[_File]:
    files, found = files_at(path, _CANDIDATE), []
    originals = original_names(files[0].parent) if any(map(is_shortened, files)) else {}
    for file in files:
        if name := parse_name(originals.get(file.stem, file.name) if is_shortened(file) else file.name):
            found.append(_File(file, name))
        elif is_shortened(file):
            gaps.append(Gap(f"mapping.csv does not name {file}", GapCode.DAMAGED))
    return found


def _graph_id(folder: Path) -> str | None:
    return name if (name := folder.resolve().parent.name).isdecimal() else None


def _of_graph(files: list[Path], graph: str | None) -> list[Path]:
    """Operators are numbered within their graph, so the other graphs' files would mislead."""
    if graph is None or not any(file.name.startswith("ms_") for file in files):
        return files
    return [file for file in files if file.stem.endswith(f"_graph_{graph}")]


def _with_short_names(by_scope: dict[str, _Item]) -> dict[str, _Item]:
    """Some releases leave the scope out of a file's name, which is enough where the rest is unique."""
    shorts = {scope: scope.rpartition("_")[2] for scope in by_scope}
    counts = collections.Counter(shorts.values())
    return {**{short: by_scope[scope] for scope, short in shorts.items() if counts[short] == 1}, **by_scope}


def _execution_order(folder: Path) -> dict[str, tuple[int, str]]:
    orders = beside(folder, "execution_order")
    files = _of_graph(sorted(orders.glob("ms_execution_order_graph_*")) if orders else [], _graph_id(folder))
    scopes = [scope for file in files for scope in _SCOPE.findall(read_text(file))]
    return _with_short_names({flattened(scope): (place, scope) for place, scope in enumerate(scopes)})


def nodes_for(folder: Path, graph_path: Path | None) -> list[Node]:
    """The operators of the graph whose tensors the folder holds."""
    root = graph_path or beside(folder, "graphs")
    graphs = graphs_in(root) if root else []
    if graph_path and not graphs:
        raise DbgextError(
            f"{graph_path} has no trace_code_graph file", "save graphs with MS_DEV_SAVE_GRAPHS=2"
        )
    return [node for graph in _of_graph(graphs, _graph_id(folder)) for node in read_nodes(graph)]


def _in_order(files: list[_File], order: dict[str, tuple[int, str]]) -> list[_File]:
    by_time = sorted(files, key=lambda file: file.name.time or file.path.stat().st_mtime_ns)
    if len({file.name[:4] for file in files}) < len(files):  # a loop, which only the times can unroll
        return by_time
    first: dict[str, int] = {}
    for place, file in enumerate(by_time):
        first.setdefault(file.name.node, order.get(flattened(file.name.node), (len(order) + place,))[0])
    return sorted(files, key=lambda file: (first[file.name.node], file.name.role, file.name.slot))


def _stored(file: _File) -> Tensor:
    name = file.name
    if file.path.suffix.lower() == ".npy":
        tensor = open_npy(file.path, DTYPES.get((name.dtype or "").lower()))
        if name.shape not in (None, tensor.shape):
            raise DbgextError(f"{file.path} has shape {shape_text(tensor.shape)}, which its name contradicts")
        return tensor
    try:
        dtype = dtype_named(name.dtype or "")
    except DbgextError:
        raise DbgextError(f"{file.path} has the unknown type {name.dtype}") from None
    is_scalar = name.shape == (0,) and file.path.stat().st_size == dtype.size
    return raw_tensor(file.path, () if is_scalar else name.shape or (), dtype)


class _Reader:
    def __init__(self, path: Path, hints: Hints) -> None:
        self._hints = hints
        self._root = path if path.is_dir() else path.parent
        self._run = Dump(path, [], self._open, {"order": "file"}, tool="mindspore")
        self._sources: list[tuple[_File, Node | None]] = []
        self._graphs: dict[Path, tuple[dict[str, tuple[int, str]], dict[str, Node | None]]] = {}
        self._calls = -1

    def _open(self, record: Record) -> Tensor:
        file, node = self._sources[record.seq]
        logical = node.shape_of(record.role, record.slot) if node else None
        tensor, blocks = in_logical_order(_stored(file), file.name.format or "", logical)
        if blocks:
            self._run.padding[record.seq] = blocks
        return tensor

    def _graph_of(self, folder: Path) -> tuple[dict[str, tuple[int, str]], dict[str, Node | None]]:
        if folder.parent not in self._graphs:
            nodes: dict[str, Node | None] = {}
            for node in nodes_for(folder, self._hints.graph_path):
                known = nodes.setdefault(key := flattened(node.scope), node)
                # One name in two graphs: no line rather than a wrong one.
                if known and known.stack != node.stack:
                    nodes[key] = None
            self._graphs[folder.parent] = _execution_order(folder), _with_short_names(nodes)
        return self._graphs[folder.parent]

    def _add_iteration(self, files: list[_File], step: int) -> None:
        run, (order, nodes) = self._run, self._graph_of(files[0].path.parent)
        if not order and files[0].name.time is None:
            run.info["order"] = "time"
        calls: dict[tuple[str, int], int] = {}
        seen: collections.Counter[tuple[str, str, int]] = collections.Counter()
        for file in _in_order(files, order):
            name, node = file.name, nodes.get(flattened(file.name.node))
            scope = node.scope if node else order.get(flattened(name.node), (0, name.node))[1]
            suffix = slot_suffix(name.role, name.slot)
            record = Record(len(run.records), scope + suffix, name.op, name.role, name.slot, step)
            seen[scope, name.role, name.slot] += 1
            if (call := (scope, seen[scope, name.role, name.slot])) not in calls:
                self._calls = calls[call] = self._calls + 1
            record.call, record.scope = calls[call], scope.rpartition("/")[0] or None
            record.file, record.layout = str(file.path.relative_to(self._root)), name.format
            record.phase = "backward" if scope.startswith("Gradients") else "forward"
            if node:
                record.source, run.stacks[record.seq] = node.source, node.stack
            run.records.append(record)
            self._sources.append((file, node))

    def read(self, folders: list[Path]) -> Run:
        run, iterations = self._run, []
        for folder in folders:
            if files := _files(folder, run.gaps):
                number = re.fullmatch(r"(?:iteration_)?([0-9]+)", folder.name) if folder != run.path else None
                start = min(file.name.time or 0 for file in files)
                iterations.append((start, int(number[1]) if number else 0, files))
        # Each graph counts its own iterations, so between graphs only the times give the order.
        has_one_graph = len({folder.parent for folder in folders}) == 1
        for _, step, files in sorted(iterations, key=lambda each: each[1:2] if has_one_graph else each[:2]):
            self._add_iteration(files, step)
        run.gaps += describe_files(run.records, self._open)
        if run.padding:
            run.info["notes"] = ["blocked axes include their padding, since no graph gave the true shapes"]
        return run


def read(path: Path, hints: Hints) -> Run:
    devices: dict[int, list[Path]] = collections.defaultdict(list)
    for folder in _iteration_folders(path):
        device = re.fullmatch(r"device_([0-9]+)", folder.parent.name)
        devices[int(device[1]) if device else 0].append(folder)
    ranks = {device: _Reader(path, hints).read(folders) for device, folders in sorted(devices.items())}
    return ranks[min(ranks)] if len(ranks) == 1 else Run.of_ranks(path, ranks)
