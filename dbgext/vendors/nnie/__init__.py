"""HiSilicon NNIE: the text dumps of Caffe, of nnie_mapper and of the board or simulator."""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.parsing.files import describe_files, files_at, natural_key
from dbgext.runs.parsing.numbers import decimals, hex_words
from dbgext.runs.record import Record, slot_suffix
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_settings, read_text
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import checked_shape
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.tensor.view import shape_text

DESCRIPTION = "an NNIE dump"

_ONE = 4096  # fixed point with twelve bits of fraction
_NAME = re.compile(
    r"(?P<layer>.+)_(?P<role>input|output)(?P<slot>[0-9]+)(?P<shape>(?:_[0-9]+)*)_+"
    r"(?P<kind>caffe\.linear\.float|(?:quant|inst|func)\.linear\.hex|anti_quant(?:\.linear)?\.float)",
    re.IGNORECASE,
)
_NOT_ACTIVATIONS = re.compile(
    r"(\.nonlinear\.hex|_bias\.hex|_weight\.hex|_weight-anti\.float)$", re.IGNORECASE
)
_PROTOTXT_TOKEN = re.compile(r"""#.*|\b(\w+)\s*:\s*["']?([^"'\s{}]+)["']?|\b(\w+)\s*(?::\s*)?\{|\}""")


class _File(NamedTuple):
    path: Path
    layer: str
    role: str
    slot: int
    shape: tuple[int, ...] | None
    kind: str


def _dumps(path: Path) -> list[_File]:
    found = []
    for file in files_at(path, r"\.(hex|float)$"):
        if match := _NAME.fullmatch(file.name):
            kind = match["kind"].lower()
            shape = tuple(map(int, match["shape"].split("_")[1:]))
            role, slot = match["role"].lower(), int(match["slot"])
            found.append(_File(file, match["layer"], role, slot, shape or None, kind))
    return found


def _is_other_mapper_file(path: Path) -> bool:
    return path.is_file() and bool(_NOT_ACTIVATIONS.search(path.name))


def recognises(path: Path) -> bool:
    return bool(_dumps(path)) or _is_other_mapper_file(path) or path.name.lower().endswith(".linear.hex")


def _values(path: Path) -> Array:
    text = read_text(path)
    values = hex_words(path, text) / _ONE if path.suffix.lower() == ".hex" else decimals(path, text)
    if not values.size:
        raise DbgextError(f"{path} is empty", "write it again")
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    if (is_lost := np.isinf(narrow) & np.isfinite(values)).any():
        raise DbgextError(f"{path} holds {values[is_lost][0]:g}, which float32 cannot hold", "write it again")
    return narrow


def _places_in(prototxt: Path) -> dict[str, tuple[int, str]]:
    """The place and type of each layer, and of the last layer to write each blob, as files spell them."""
    layers: list[list[tuple[str, str]]] = []
    places: dict[str, tuple[int, str]] = {}
    blocks: list[str] = []
    for token in _PROTOTXT_TOKEN.finditer(read_settings(prototxt)):
        key, value, block = (token[1] or "").lower(), token[2], token[3]
        if block:
            blocks.append(block.lower())
            layers += [[]] if blocks in (["layer"], ["layers"]) else []
        elif token[0] == "}":
            del blocks[-1:]
        elif key == "input" and not blocks:
            places[value.replace("/", "_")] = (-1, "input")
        elif key and blocks in (["layer"], ["layers"]):
            layers[-1].append((key, value.replace("/", "_")))
    if not layers or blocks:
        raise DbgextError(f"{prototxt} is not a whole Caffe prototxt", "give the model's deploy file")
    for wanted in ("top", "name"):
        for place, fields in enumerate(layers):
            kind = dict(fields).get("type", "")
            kind = "input" if kind.lower() == "input" else kind
            places.update((value, (place, kind)) for key, value in fields if key == wanted)
    return places


def _ordered(files: list[_File], places: dict[str, tuple[int, str]]) -> tuple[list[_File], str]:
    if all(file.kind.startswith(("inst", "func")) for file in files):  # numbered by segment and layer
        return sorted(files, key=lambda file: natural_key(file.path.name)), "number"
    started: dict[str, tuple[int, int]] = {}
    for number, file in enumerate(files):
        time = file.path.stat().st_mtime_ns, number
        started[file.layer] = min(time, started.get(file.layer, time))

    def key(file: _File) -> tuple[float, tuple[int, int], str, int]:
        return places.get(file.layer, (math.inf, ""))[0], started[file.layer], file.role, file.slot

    return sorted(files, key=key), "file" if places else "time"


def read(path: Path, hints: Hints) -> Run:
    if _is_other_mapper_file(path):
        raise DbgextError(
            f"{path} holds the mapper's internal codes or parameters, whose scale is not saved",
            "give a .linear.hex or .float file",
        )
    places = _places_in(hints.prototxt) if hints.prototxt else {}
    renamed = [_File(path, path.name.partition(".")[0], "output", 0, None, "inst.linear.hex")]
    files, order = _ordered(_dumps(path) or renamed, places)
    unplaced = list(dict.fromkeys(file.layer for file in files if file.layer not in places))
    if order == "file" and not any(file.layer in places for file in files):
        raise DbgextError(f"{hints.prototxt} names no layer of {path}", "give the prototxt of this model")
    values_of = functools.lru_cache(maxsize=4)(_values)
    calls: dict[str, int] = {}
    records = []
    for seq, file in enumerate(files):
        name = file.layer + slot_suffix(file.role, file.slot)
        op = places.get(file.layer, (0, ""))[1] or file.layer
        record = Record(seq, name, op, file.role, file.slot, file=file.path.name)
        record.call = calls.setdefault(file.layer, len(calls))
        records.append(record)
    shapeless = set()

    def opener(record: Record) -> Tensor:
        file = files[record.seq]
        values = values_of(file.path)
        # The mapper names an input after the layer's output shape.
        if file.shape is None or (file.role == "input" and math.prod(file.shape) != values.size):
            shapeless.add(record.seq)
            return ArrayTensor(values, DTYPES["float32"])
        if math.prod(file.shape) != values.size:
            raise DbgextError(
                f"{file.path} holds {values.size:,} values, but its name says {shape_text(file.shape)}",
                "it was cut short, or dumped with a batch of more than 1",
            )
        return ArrayTensor(values.reshape(checked_shape(file.path, file.shape)), DTYPES["float32"])

    gaps = describe_files(records, opener)
    notes = [f"the prototxt lacks {', '.join(unplaced[:5])}, so they come last"]
    info = {"order": order, "notes": notes if order == "file" and unplaced else []}
    quantised = {seq for seq, file in enumerate(files) if not file.kind.startswith("caffe")}
    return Dump(path, records, opener, info, gaps, tool="nnie", shapeless=shapeless, quantised=quantised)
