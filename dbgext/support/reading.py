"""Reading files that may be anything: a FIFO, a device, or far larger than their kind ever is."""

from __future__ import annotations

import codecs
import os
import re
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


def _other_encoding(data: bytes) -> str:
    """Of text that is not UTF-8."""
    from charset_normalizer import from_bytes

    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Chinese has runs of high bytes. In a short file, the library takes a lone "ü" for half a character.
    is_possible = re.search(rb"[\x80-\xff]{2}", data)
    best = from_bytes(data, cp_isolation=["gb18030", "cp1252"]).best() if is_possible else None
    return best.encoding if best else "cp1252"


def decoded(data: bytes) -> str:
    """Text as Windows, editors and spreadsheets may have saved it again."""
    try:  # left to the library, a short UTF-8 text such as "µs °C" comes back as Chinese
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode(_other_encoding(data), "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a")


def read_text(path: PathLike, limit: int = MAX_DATA_BYTES) -> str:
    return decoded(read_bytes(path, limit))


def read_settings(path: PathLike) -> str:
    """A small text file, such as people write."""
    if "\0" in (text := decoded(read_bytes(path, MAX_SETTINGS_BYTES, may_be_pipe=True))):
        raise DbgextError(f"{path} is not text", "check that it is the right file")
    return text
