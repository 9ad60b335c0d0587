"""What the name of a MindSpore dump file says."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from dbgext.runs.parsing.text import MAX_LINE, csv_rows, integers_in

# Up to 1.2. The operator's name has dots and underscores of its own, so the rest is anchored at the right.
_RAW = re.compile(
    r"(?P<node>.+)_(?P<role>input|output)_(?P<slot>\d{1,9})_shape(?P<shape>(?:_\d+)*)_+(?:scalar_)?"
    r"(?:kNumberType)?(?P<dtype>[a-z]+\d*)_(?P<format>\w+)\.bin",
    re.IGNORECASE,
)
_NPY = re.compile(
    r"(?P<op>[^.]+)\.(?P<node>.+)\.\d+\.\d+\.(?P<time>\d+)\.(?P<role>input|output)\.(?P<slot>\d{1,9})"
    r"(?:\.(?P<format>\w+))?(?:\.(?P<dtype>\w+))?\.npy",
    re.IGNORECASE,
)
_SHORTENED = re.compile(r"\d+\.(npy|bin)", re.IGNORECASE)


class DumpName(NamedTuple):
    node: str  # the scoped name; from 1.3 on, "_" stands for "/" and "."
    op: str
    role: str
    slot: int
    format: str | None
    dtype: str | None
    shape: tuple[int, ...] | None
    time: int | None


def flattened(node: str) -> str:
    """The same for an operator's name in a graph and in every generation of file name."""
    return re.sub(r"--|[/.\\ ]", "_", node).lower()


def parse_name(name: str) -> DumpName | None:
    if len(name) > MAX_LINE:
        return None
    if match := _RAW.fullmatch(name):
        node = match["node"].replace("--", "/")
        op = found[1] if (found := re.search(r"(?:^|/)([^/]+)-op\d+$", node)) else "Parameter"
        shape = integers_in(match["shape"])
        role, slot = match["role"].lower(), int(match["slot"])
        return DumpName(node, op, role, slot, match["format"], match["dtype"], shape, None)
    if match := _NPY.fullmatch(name):
        layout, sizes = match["format"], None
        if layout and re.fullmatch(r"\d+(x\d+)*", layout):  # a converted asynchronous dump
            sizes = integers_in(layout)
            layout = None
        role, slot = match["role"].lower(), int(match["slot"])
        return DumpName(
            match["node"], match["op"], role, slot, layout, match["dtype"], sizes, int(match["time"])
        )
    return None


def is_shortened(file: Path) -> bool:
    return bool(_SHORTENED.fullmatch(file.name))


def mapping_in(folder: Path) -> Path | None:
    return next(folder.glob("[Mm][Aa][Pp][Pp][Ii][Nn][Gg].[Cc][Ss][Vv]"), None)


def original_names(folder: Path) -> dict[str, str]:
    """By the digits that replaced them, for names that were too long for the file system."""
    mapping = mapping_in(folder)
    rows = csv_rows(mapping, lambda cells: len(cells) > 1 and any(map(parse_name, cells))) if mapping else []
    names = {}
    for row in rows:
        short = next((cell for cell in row if re.fullmatch(r"\d+(\.\w{3})?", cell)), None)
        if short and (name := next((cell for cell in row if parse_name(cell)), None)):
            names[short.partition(".")[0]] = name
    return names
