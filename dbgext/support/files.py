"""Writing files so that a failure leaves the earlier contents in place."""

from __future__ import annotations

import binascii
import contextlib
import errno
import json
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dbgext.support.errors import DbgextError
from dbgext.support.reading import MAX_DATA_BYTES, PathLike, read_bytes


class DiskFull(DbgextError):
    def __init__(self, path: PathLike) -> None:
        super().__init__(f"no space left to write {path}", "free some space or choose another folder")


def write_error(path: PathLike, error: OSError) -> DbgextError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFull(path)
    return DbgextError(f"cannot write {path}: {error.strerror}", "choose another path")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[int]:
    """Yield a descriptor whose contents become `path` only if the block succeeds."""
    target = os.path.realpath(path) if os.path.islink(path) else os.fspath(path)
    with contextlib.suppress(OSError):
        if not stat.S_ISREG(os.stat(target).st_mode):
            raise DbgextError(f"{path} is not a regular file", "give the name of a file")
    partial = os.path.join(os.path.dirname(target), f".dbgext-{os.urandom(6).hex()}.partial")
    try:
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
        os.replace(partial, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError):
            raise write_error(path, error) from None
        raise


def write_at(descriptor: int, data: bytes | memoryview, position: int) -> None:
    written = os.pwrite(descriptor, data, position)
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], position + written)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as descriptor:
        write_at(descriptor, text.encode("utf-8", "backslashreplace"), 0)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dbgext"


def _checksum(data: bytes) -> bytes:
    return binascii.crc32(data, 1).to_bytes(4, "little")  # from 1, so that a file of zeros fails


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, kept in the cache folder. A cache that is damaged or read-only only costs time."""
    path = cache_folder() / name
    with contextlib.suppress(OSError, DbgextError):
        kept = read_bytes(path, MAX_DATA_BYTES)
        if _checksum(data := kept[4:]) == kept[:4]:
            return data
    data = make()
    with contextlib.suppress(OSError, DbgextError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as descriptor:
            write_at(descriptor, _checksum(data) + data, 0)
    return data


def cached_json(name: str, make: Callable[[], Any]) -> Any:
    return json.loads(cached(name, lambda: json.dumps(make()).encode()))
