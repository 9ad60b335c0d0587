"""What the user says about the scales, types and channels."""

from __future__ import annotations

import fnmatch
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dbgext.analyses.quant.scheme import CODE_RANGES, Scheme
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.reading import PathLike, read_settings
from dbgext.verdict.pairing.mapping import Rule

_MOST_CHANNELS = 1 << 18
_FORM = 'write {"conv1*": 0.02, "fc": {"scale": 0.1, "zero_point": 128, "type": "uint8"}}'


class Given(NamedTuple):
    scales: tuple[float, ...]
    zero_point: int = 0
    code_type: str | None = None


def checked_given(origin: str, scale: Any, zero_point: Any = 0, code_type: Any = None) -> Given:
    scales = scale if isinstance(scale, list) else [scale]
    if quoted := [each for each in (*scales, zero_point) if isinstance(each, str)]:
        raise DbgextError(
            f'{origin}: "{quoted[0][:30]}" is text, not a number', "give a number, without quotes"
        )
    if not scales or not all(type(each) in (int, float) and 0 < each < 1e300 for each in scales):
        raise DbgextError(
            f"{origin}: a scale must be a positive number", "value = (code - zero point) * scale"
        )
    if type(zero_point) not in (int, float) or zero_point % 1:
        raise DbgextError(f"{origin}: the zero point must be an integer", "give the code that stands for 0")
    if code_type not in (None, *CODE_RANGES):
        raise DbgextError(f"{origin}: unknown type {code_type!r}", f"use one of {', '.join(CODE_RANGES)}")
    return Given(tuple(map(float, scales)), int(zero_point), code_type)


def read_scales(path: PathLike) -> dict[str, Given]:
    try:
        entries = json.loads(read_settings(path))
    except (ValueError, RecursionError) as error:
        raise DbgextError(f"{path} is not valid JSON: {error}", _FORM) from None
    if not (isinstance(entries, dict) and entries):
        raise DbgextError(f"{path} names no tensors", _FORM)
    scales = {}
    for name, entry in entries.items():
        origin, keys = f"'{name}' in {path}", entry if isinstance(entry, dict) else {"scale": entry}
        if unknown := keys.keys() - {"scale", "zero_point", "type"}:
            raise DbgextError(f"{origin}: unknown key '{min(unknown)}'", _FORM)
        scales[name] = checked_given(origin, keys.get("scale"), keys.get("zero_point", 0), keys.get("type"))
    return scales


@dataclass
class Settings:
    scales: Mapping[str, Given] = field(default_factory=dict)  # by name or glob
    code_type: str | None = None
    axis: int | None = None
    rules: Sequence[Rule] = ()
    used: set[str] = field(default_factory=set)  # the keys of `scales` that have matched

    def channel_axis(self, record: Record, shape: tuple[int, ...], is_weight: bool) -> int | None:
        """By default a weight's first axis, a sequence's last, and otherwise the second."""
        rank, axis = len(shape), self.axis
        if axis is not None:
            return axis % rank if -rank <= axis < rank else None
        axis = 0 if is_weight or "weight" in record.name else 2 if rank == 3 else 1
        return axis if rank > 1 and 1 < shape[axis] < min(math.prod(shape), _MOST_CHANNELS) else None

    def _key_for(self, names: Sequence[str]) -> str | None:
        matching = [name for name in names if name in self.scales]
        matching += [key for key in self.scales if any(fnmatch.fnmatchcase(name, key) for name in names)]
        self.used.update(matching)
        return matching[0] if matching else None

    def scheme_for(
        self, names: Sequence[str], shape: tuple[int, ...], axis: int | None, stored_as: str | None = None
    ) -> Scheme | None:
        key = self._key_for(names)
        if key is None:
            return None
        scales, zero_point, code_type = self.scales[key]
        code_type = stored_as or code_type or self.code_type or ("uint8" if zero_point > 0 else "int8")
        low, high = CODE_RANGES[code_type]
        if not low <= zero_point <= high:
            raise DbgextError(
                f"the zero point {zero_point} of '{names[0]}' is no {code_type} code", f"use {low} to {high}"
            )
        if len(scales) == 1:
            return Scheme.per_tensor(code_type, scales[0], zero_point)
        fitting = [each for each, size in enumerate(shape) if size == len(scales)]
        if axis not in fitting and (len(fitting) != 1 or self.axis is not None):
            raise DbgextError(
                f"'{names[0]}' has the shape {list(shape)}, but {len(scales)} scales",
                "give one for each channel, and the channels' axis with --axis",
            )
        return Scheme(code_type, np.array(scales), zero_point, axis if axis in fitting else fitting[0])
