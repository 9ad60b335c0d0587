"""oneDNN's verbose log: one record, without values, for each primitive that was executed."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run, damaged_lines
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.source import Tensor

DESCRIPTION = "a oneDNN verbose log"

_LINE = re.compile(r"(?:mkl|one)?dnnl?_verbose,(?:v\d+,)?(?:[\d.]+,)?(?:primitive,)?(.*)", re.IGNORECASE)
_USUAL = ["primitive", "implementation", "prop_kind", "memory_descriptors"]
_TENSOR = re.compile(r"(\w+?)[_:]([a-z]+\d+(?:_e\dm\d)?|e8m0|undef):\w*:(\w+):(\w*):(?:([\dx*]*):)?.*")
_FIRST_GENERATION_TENSOR = re.compile(r"(\w+):(?:([a-z]+\d+)_)?(\w+)")


def recognises(path: Path) -> bool:
    return path.is_file() and "_verbose," in (head := head_text(path)) and bool(_LINE.search(head))


def _tensors(text: str) -> dict[str, tuple[str, str]]:
    """Each argument's type and layout. An argument such as `src` may occur several times."""
    found: dict[str, tuple[str, str]] = {}
    for word in text.split():
        if match := _TENSOR.fullmatch(word):
            name, dtype, layout = match[1], match[2], ":".join(filter(None, (match[4] or match[3], match[5])))
        elif match := _FIRST_GENERATION_TENSOR.fullmatch(word):
            name, dtype, layout = match[1], match[2] or "", match[3]
        else:
            name, dtype, layout = "tensor", "", word
        if dtype != "undef" and layout != "undef":
            found[f"{name}#{len(found)}" if name in found else name] = dtype, layout
    return found


def _primitive(seq: int, cells: list[str], template: list[str]) -> Record | None:
    """None for a line that is not whole."""
    has_engine = bool(re.fullmatch(r"(cpu|gpu)(:\d+)?", cells[0]))
    cells = cells[has_engine:]
    if len(cells) < max(len(template), 7) or not re.fullmatch(r"\d+(\.\d*)?(e[-+]?\d+)?", cells[-1]):
        return None
    fields = dict(zip(template or _USUAL, cells))
    op, tensors = fields["primitive"], _tensors(fields["memory_descriptors"])
    record = Record(seq, op, op, implementation=fields["implementation"])
    record.phase = "backward" if "backward" in fields["prop_kind"] else "forward"
    record.layout = " ".join(":".join(filter(None, (name, *each))) for name, each in tensors.items())
    record.extra = {"problem": cells[-2], "attributes": " ".join(" ".join(cells[4:-2]).split())}
    return record


def _no_values(record: Record) -> Tensor:
    raise DbgextError("a oneDNN log holds no values", "record them with `dbgext run`")


def read(path: Path, hints: Hints) -> Run:
    records: list[Record] = []
    template: list[str] = []
    damaged = []
    environment: dict[str, Any] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        operation, _, rest = (match[1].strip() if (match := _LINE.search(line)) else "").partition(",")
        if operation == "exec" or operation.startswith("exec:ext"):
            record = _primitive(len(records), [cell.strip() for cell in rest.split(",")], template)
            records += [record] if record else []
            damaged += [] if record else [number]
        elif operation == "info":
            if found := re.match(r"(?:prim_)?template:.*?\bengine,(primitive,.*)", rest):
                template = found[1].split(",") if set(_USUAL) <= set(found[1].split(",")) else []
            elif found := re.search(r"DNNL? v([\d.]+)", rest):
                environment["libraries"] = {"oneDNN": {"version": found[1]}}
                template = []
            elif found := re.match(r"cpu,isa:(.*)", rest):
                environment["cpu"] = found[1]
            elif found := re.match(r"cpu,.*nthr:(\d{1,9})", rest):
                environment["threads"] = int(found[1])
    gaps = damaged_lines(path, damaged)
    if not records:
        raise DbgextError(gaps[0] if gaps else f"{path} shows no executed primitive", "set ONEDNN_VERBOSE=1")
    return Dump(path, records, _no_values, {"environment": environment}, gaps, tool="onednn")
