"""Polygraphy's saved outputs and inputs: JSON that holds each array's file in base64.

Polygraphy's own loader decodes all of them at once, and needs PyTorch for some.
"""

from __future__ import annotations

import base64
import binascii
import io
import json
import mmap
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.formats import torch_save
from dbgext.runs.parsing.files import describe_files, head_bytes
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import decoded, open_input
from dbgext.tensor.memory import BufferMemory, FileMemory, Memory
from dbgext.tensor.npy import read_npy_header
from dbgext.tensor.source import Tensor, ViewTensor

DESCRIPTION = "Polygraphy's outputs"

_PAYLOAD = rb'"(array|tensor)"\s*:\s*"(?=k05VTVBZ|UEsDB)'  # the magic numbers of .npy and of zip
_RUNNER_SUFFIX = r"-N[0-9]+-[0-9/]+-[0-9:]+$"  # its number, and when it was made
_HEADER_BYTES = 4096


def recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    head = head_text(path, _HEADER_BYTES)
    return head.lstrip().startswith(("{", "[")) and re.search(_PAYLOAD, head.encode()) is not None


class _Base64Memory(Memory):
    """The bytes that a stretch of another memory spells."""

    def __init__(self, text: Memory, start: int, stop: int) -> None:
        self._text, self._start = text, start
        self.size = (stop - start) // 4 * 3 - text.read(stop - 2, 2).count(b"=")

    def read_into(self, address: int, buffer: memoryview) -> None:
        first, last = address // 3, -(-(address + len(buffer)) // 3)
        try:
            data = base64.b64decode(
                self._text.read(self._start + 4 * first, 4 * (last - first)), validate=True
            )
            buffer[:] = data[address % 3 : address % 3 + len(buffer)]
        except (binascii.Error, ValueError):
            raise DbgextError("an array of Polygraphy's is damaged", "save the outputs again") from None


def _outline(path: Path) -> Any:
    """Return the JSON with the place of each array in the file where its text was."""
    pieces, done = [], 0
    with open_input(path) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        while (found := re.compile(_PAYLOAD).search(data, done)) and (
            end := data.find(b'"', found.end())
        ) > 0:
            pieces += [data[done : found.end() - 1], b"[%d, %d]" % (found.end(), end)]
            done = end + 1
        return json.loads(decoded(b"".join(pieces) + data[done:]))


def _iterations(outline: Any) -> Iterator[tuple[str | None, int, dict[str, Any]]]:
    """Yield the runner, the iteration's number and its arrays."""
    if isinstance(outline, list):  # of --save-inputs
        yield from ((None, step, arrays) for step, arrays in enumerate(outline))
    elif "lst" not in outline:
        yield None, 0, outline.get("outputs", outline)
    else:
        names = [re.sub(_RUNNER_SUFFIX, "", name) for name, _ in outline["lst"]]
        for number, (name, (_, results)) in enumerate(zip(names, outline["lst"])):
            runner = None if len(names) == 1 else name if names.count(name) == 1 else f"{name}-{number}"
            yield from ((runner, step, each["outputs"]) for step, each in enumerate(results))


def read(path: Path, hints: Hints) -> Run:
    if b"\0" in head_bytes(path, 4):
        raise DbgextError(f"{path} was saved again as UTF-16", "use the file as Polygraphy wrote it")
    records, text = list[Record](), FileMemory(path)
    payloads: list[tuple[bool, _Base64Memory]] = []
    try:
        for runner, step, arrays in _iterations(_outline(path)):
            for name, holder in arrays.items():
                values, title = holder.get("values", holder), f"{runner}/{name}" if runner else name
                start, stop = values.get("array") or values["tensor"]
                payloads.append(("tensor" in values, _Base64Memory(text, start, stop)))
                records.append(Record(len(records), title, name, step=step, file=title, scope=runner))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise DbgextError(
            f"{path} is not a whole file of Polygraphy's", "it may be cut short, so save the outputs again"
        ) from None

    def opener(record: Record) -> Tensor:
        is_torch, memory = payloads[record.seq]
        if is_torch:
            data = memory.read(0, memory.size)
            saved = torch_save.read_stream(path, io.BytesIO(data), BufferMemory(data))
            return saved.tensor(saved.find(path.stem))
        head, label = (
            io.BytesIO(memory.read(0, min(memory.size, _HEADER_BYTES))),
            f"'{record.name}' in {path}",
        )
        view, is_native = read_npy_header(head, memory.size, label, hints.dtype)
        if not is_native:
            raise DbgextError(f"{label} is big-endian", "save it with numpy.save")
        return ViewTensor(view, memory)

    return Dump(path, records, opener, {"order": "file"}, describe_files(records, opener), tool="polygraphy")


def two_runners(run: Run) -> tuple[Run, Run]:
    """Return a run for each runner of a file that has two."""
    runners = list(dict.fromkeys(record.scope for record in run))
    if len(runners) != 2:
        raise DbgextError(f"{run.path} does not hold exactly two runners", "give two files, with one in each")
    first, second = (
        replace(
            run,
            path=Path(f"{run.path}:{runner}"),
            records=[replace(each, name=each.op, scope=None) for each in run if each.scope == runner],
        )
        for runner in runners
    )
    return first, second
