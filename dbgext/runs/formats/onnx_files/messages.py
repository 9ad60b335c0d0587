"""Parsing ONNX's messages with the onnx package, while their tensors' bytes stay in the file."""

from __future__ import annotations

import importlib
import mmap
import sys
from pathlib import Path
from typing import Any

from dbgext.support.errors import DbgextError
from dbgext.support.reading import open_input
from dbgext.support.this_python import is_in_a_debugger, setup_command

IN_PLACE = "\0"  # the location of external data that lies in the message's own file

_RAW_DATA, _EXTERNAL_DATA = 9, 13
# The fields that lead to a tensor, by their numbers.
_WAYS = {
    "ModelProto": {7: "GraphProto"},
    "GraphProto": {1: "NodeProto", 5: "TensorProto"},
    "NodeProto": {5: "AttributeProto"},
    "AttributeProto": {5: "TensorProto", 6: "GraphProto"},
}


def library() -> Any:
    try:
        return importlib.import_module("onnx")
    except ImportError:
        command = (
            f"{setup_command()} --onnx" if is_in_a_debugger() else f"{sys.executable} -m pip install onnx"
        )
        raise DbgextError(
            "reading ONNX's files needs the onnx package", f"run `{command}` in a shell"
        ) from None


def _number_at(data: mmap.mmap, place: int) -> tuple[int, int]:
    number = 0
    for length in range(10):
        number |= (data[place + length] & 127) << 7 * length
        if data[place + length] < 128:
            return number, place + length + 1
    raise ValueError


def _field(number: int, contents: bytes) -> bytes:
    length = bytes(len(contents) >> shift & 127 | (128 if shift < 28 else 0) for shift in range(0, 35, 7))
    return bytes([number << 3 | 2]) + length + contents


def _without_values(data: mmap.mmap, place: int, end: int, kind: str) -> bytes:
    """Return a message in which each tensor's raw data has become a reference to where it lies."""
    kept = []
    while (start := place) < end:
        tag, place = _number_at(data, place)
        number, wire = tag >> 3, tag & 7
        value, body = _number_at(data, place) if wire in (0, 2) else (0, place)
        place = body + {0: 0, 1: 8, 2: value, 5: 4}[wire]
        if place > end:
            raise ValueError
        if wire == 2 and number in _WAYS.get(kind, ()):
            kept.append(_field(number, _without_values(data, body, place, _WAYS[kind][number])))
        elif (wire, number, kind) == (2, _RAW_DATA, "TensorProto"):
            for key, text in (("location", IN_PLACE), ("offset", str(body)), ("length", str(value))):
                kept.append(_field(_EXTERNAL_DATA, _field(1, key.encode()) + _field(2, text.encode())))
        else:
            kept.append(data[start:place])
    return b"".join(kept)


def parse(path: Path, kind: str) -> Any | None:
    """Return the file's message, or None if it is not one of that kind."""
    message = getattr(library(), kind)()
    with open_input(path) as file:
        try:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                message.ParseFromString(_without_values(data, 0, len(data), kind))
        except Exception:  # protobuf has errors of its own
            return None
    return message
