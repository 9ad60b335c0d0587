"""Reading files that may be anything: a FIFO, a device, or far larger than their kind ever is."""

from __future__ import annotations

import io
import json
import os
import stat
from typing import BinaryIO, Union

from dbgext.support.errors import DbgextError

PathLike = Union[str, "os.PathLike[str]"]

MAX_SETTINGS_BYTES = 64 << 20  # run.json, mappings, scales and the like
MAX_DATA_BYTES = 1 << 30  # other files that are read whole: numbers as text, logs and graphs


def open_input(path: PathLike, may_be_pipe: bool = False) -> BinaryIO:
    """Never waits for a FIFO's writer. A pipe, such as the shell's `<(...)`, can be read only once."""
    try:
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or (may_be_pipe and stat.S_ISFIFO(mode))):
            raise DbgextError(f"{path} is not a regular file", "check the path")
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise DbgextError(f"cannot read {path}: {error.strerror}", "check the path") from None
    os.set_blocking(descriptor, True)
    return open(descriptor, "rb")


def read_bytes(path: PathLike, limit: int, may_be_pipe: bool = False) -> bytes:
    with open_input(path, may_be_pipe) as file:
        found = os.fstat(file.fileno())
        size = found.st_size if stat.S_ISREG(found.st_mode) else limit
        if size <= limit and len(data := file.read(size + 1)) <= limit:
            return data
    raise DbgextError(f"{path} is above the limit of {limit >> 20:,} MiB", "check that it is the right file")


def decoded(data: bytes) -> str:
    """Return UTF-8 or UTF-16 text with plain line ends. Any other byte becomes an escape, as in `\\xfc`."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "backslashreplace").read()


def read_text(path: PathLike, limit: int = MAX_DATA_BYTES) -> str:
    return decoded(read_bytes(path, limit))


def read_settings(path: PathLike) -> str:
    """A small text file, such as people write."""
    if "\0" in (text := decoded(read_bytes(path, MAX_SETTINGS_BYTES, may_be_pipe=True))):
        raise DbgextError(f"{path} is not text", "check that it is the right file")
    return text
