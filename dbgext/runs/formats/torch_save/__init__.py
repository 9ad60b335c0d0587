"""The files of torch.save and torch.jit.save. PyTorch is not needed, and nothing in a file is run."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import IO

from dbgext.runs.checkpoints import INCIDENTAL, Found, run_of_tensors
from dbgext.runs.dump import Hints
from dbgext.runs.formats.torch_save.containers import OLD_MAGIC, Saved, pickle_in, read_archive, read_row
from dbgext.runs.formats.torch_save.inert import Inert
from dbgext.runs.formats.torch_save.tensors import tensor_of
from dbgext.runs.formats.torch_save.walk import Leaf, leaves
from dbgext.runs.parsing.files import head_bytes
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import open_input
from dbgext.tensor.memory import FileMemory, Memory
from dbgext.tensor.source import ArrayTensor

DESCRIPTION = "a file of torch.save"


def recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    if not (head := head_bytes(path, 32)).startswith(b"PK\3\4"):
        return OLD_MAGIC in head
    try:
        with zipfile.ZipFile(path) as archive:
            return pickle_in(archive) is not None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def _found(path: Path, saved: Saved, leaf: Leaf, name: str) -> Found:
    try:
        return tensor_of(saved, leaf.value) if isinstance(leaf.value, Inert) else ArrayTensor(leaf.value)
    except DbgextError as error:
        return DbgextError(f"cannot read '{name}' in {path}: {error.cause}", error.hint)


def read_stream(path: Path, stream: IO[bytes], memory: Memory) -> Run:
    """`stream` and `memory` hold the same bytes."""
    tensors: dict[str, Found] = {}
    incidental = set()
    try:
        parts = (read_archive if memory.read(0, 2) == b"PK" else read_row)(path, stream, memory)
        for saved, prefix in zip(parts, ("", "constant.")):
            for leaf in leaves(saved.root):
                name = prefix + leaf.name or path.stem
                name += f"#{len(tensors)}" * (name in tensors)
                tensors[name] = _found(path, saved, leaf, name)
                incidental.update([name] * leaf.is_incidental)
    except DbgextError:
        raise
    except Exception:  # pickle and zipfile let any error through
        raise DbgextError(f"{path} is damaged", "copy it or write it again") from None
    run = run_of_tensors(path, tensors, "file", "torch")
    for record in run:
        record.extra.update({INCIDENTAL: True} if record.name in incidental else {})
    return run


def read(path: Path, hints: Hints) -> Run:
    with open_input(path) as stream:
        return read_stream(path, stream, FileMemory(path))
