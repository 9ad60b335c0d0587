"""What a primitive does, and with what arguments, read from its descriptor.

The descriptor is private. Its class tells the kind, the library's own getters give offsets away, and the
fields in between are checked before they are believed.
"""

from __future__ import annotations

import contextlib
import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.native.process import Module
from dbgext.native.rtti import first_bases, member_getters
from dbgext.native.stl import map_items, vector_items
from dbgext.runtimes.onednn import MAX_RANK, descriptor_rank
from dbgext.runtimes.onednn.enums import MATH_MODES, PROPAGATIONS, VERSION_2, VERSION_3, argument_name
from dbgext.support.errors import DbgextError

# The fields of each operation's descriptor after its kind. A number stands for that many memory descriptors.
_CONVOLUTION = "prop_kind alg_kind 8 strides dilations padding_l padding_r"
_POOLING = "prop_kind alg_kind 4 strides kernel padding_l padding_r"
_FIELDS = {
    "convolution": _CONVOLUTION,
    "deconvolution": _CONVOLUTION,
    "pooling_v2": f"{_POOLING} accumulator dilations",
    "inner_product": "prop_kind",
    "prelu": "prop_kind",
    "rnn": "prop_kind",
    "binary": "alg_kind",
    "resampling": "prop_kind alg_kind",
    "reduction": "alg_kind 2 p eps",
    "layer_normalization": "prop_kind 5 epsilon flags",
    "group_normalization": "prop_kind 5 groups epsilon flags",
    "softmax_v2": "prop_kind 2 axis alg_kind",
}
_FIELDS_BY_VERSION = {
    2: {
        **_FIELDS,
        "pooling": _POOLING,
        "eltwise": "prop_kind alg_kind 2 alpha beta",
        "softmax": "prop_kind 2 axis",
        "logsoftmax": "prop_kind 2 axis",
        "lrn": "prop_kind alg_kind 2 local_size alpha beta k",
        "batch_normalization": "prop_kind 5 epsilon flags",
        "shuffle": "prop_kind 1 axis group_size",
    },
    3: {
        **_FIELDS,
        "pooling": _FIELDS["pooling_v2"],
        "eltwise": "prop_kind alg_kind 4 alpha beta",
        "softmax": _FIELDS["softmax_v2"],
        "lrn": "prop_kind alg_kind 4 local_size alpha beta k",
        "batch_normalization": "prop_kind 7 epsilon flags",
        "shuffle": "prop_kind 2 axis group_size",
    },
}
_CODES = {
    **dict.fromkeys(("alpha", "beta", "k", "p", "eps", "epsilon"), "f"),
    **dict.fromkeys(("groups", "local_size", "group_size"), "q"),
    **dict.fromkeys(("strides", "dilations", "kernel", "padding_l", "padding_r"), f"{MAX_RANK}q"),
}
_IMPLIED = {"softmax": "softmax_accurate", "logsoftmax": "softmax_log"}
_ATTRIBUTES = 16  # in a primitive's descriptor
_FIRST_MEMBER = 8  # after the flag that oneDNN's classes begin with
# Version 2 may hold scales and zero points in the attributes, where version 3 always passes tensors.
_OUTPUT_SCALES, _INPUT_SCALES, _ZERO_POINTS_BEFORE_MATH_MODE = 8, 112, 28
_INLINE_SCALES, _GIVEN_LATER = 16, -(1 << 31)


class Primitive(NamedTuple):
    name: str | None
    arguments: dict[str, Any]
    is_complete: bool  # whether all arguments could be read


def _unsupported() -> DbgextError:
    return DbgextError("this oneDNN's descriptors have an unknown layout")


class Primitives:
    """Reads those of one library."""

    def __init__(self, process: Debuggee, module: Module) -> None:
        self._process, self._memory, self._module = process, process.memory, module
        self.version = VERSION_2 if module.find("dnnl_primitive_attr_set_output_scales") else VERSION_3
        self._names: dict[int, str | None] = {}  # by vtable
        self._numbers: dict[tuple[str, str], int | None] = {}

    def _code(self, function: str) -> Iterator[str]:
        for symbol in self._module.matching(function)[:1]:
            pc = symbol.address
            while pc < symbol.address + symbol.size:
                text, length = self._process.host.instruction(pc)
                yield text
                pc += length

    def _number_in(self, function: str, instruction: str) -> int | None:
        """The constant in the first instruction of this form in an exported function."""
        if (function, instruction) not in self._numbers:
            found = next(filter(None, (re.match(instruction, text) for text in self._code(function))), None)
            self._numbers[function, instruction] = int(found[1], 0) if found else None
        return self._numbers[function, instruction]

    def _post_op_size(self) -> int:
        """A vector's length is its bytes, shifted and then multiplied by the inverse of the rest."""
        shift = self._number_in("dnnl_post_ops_len", r"s[ah]r\w*\s+\$(\w+)")
        inverse = self._number_in("dnnl_post_ops_len", r"(?:imul|movabs)\w*\s+\$(-?\w+)") or 1
        if shift is None or inverse % 2 == 0:
            raise _unsupported()
        return pow(inverse, -1, 1 << 32) << shift

    def _named(self, names: dict[int, str], number: int) -> str:
        if number not in names:
            raise _unsupported()
        return names[number]

    def _post_op(self, entry: int) -> dict[str, Any]:
        kind = self._named(self.version.primitives, self._memory.integer(entry, 4))
        if kind == "sum":
            scale, zero_point, data_type = self._memory.unpack("fii", entry + 8)
            return {
                "kind": kind,
                "scale": scale,
                "zero_point": zero_point,
                **({"data_type": data_type} if data_type else {}),
            }
        if kind not in ("eltwise", "binary"):
            return {"kind": kind}
        algorithm, scale, alpha, beta = self._memory.unpack("ifff", entry + 8)
        numbers = {"alpha": alpha, "beta": beta, "scale": scale} if kind == "eltwise" else {}
        return {"kind": kind, "alg_kind": self._named(self.version.algorithms, algorithm), **numbers}

    def _scales(self, name: str, address: int) -> dict[str, Any]:
        count, mask, data = self._memory.unpack("qi4xQ", address + _FIRST_MEMBER)
        if not 0 < count <= 1 << 20 or (count < _INLINE_SCALES and data != address + 32):
            raise _unsupported()
        values = list(self._memory.unpack(f"{count}f", data))
        found: dict[str, Any] = {f"{name}.mask": mask} if mask else {}
        return found if values == [1] or math.isnan(values[0]) else {name: values, **found}

    def _attributes(self, attributes: int) -> dict[str, Any]:
        memory, found = self._memory, dict[str, Any]()
        post_ops = self._number_in(
            "dnnl_primitive_attr_get_post_ops", r"(?:add\w*\s+\$|lea\w*\s+)(\w+)\W+%rdi"
        )
        if post_ops is None:
            raise _unsupported()
        if entries := vector_items(memory, attributes + post_ops + _FIRST_MEMBER, self._post_op_size()):
            found["post_ops"] = list(map(self._post_op, entries))
        math_mode = self._number_in("dnnl_primitive_attr_get_fpmath_mode", r"mov\w*\s+(\w+)\(%rdi\)")
        if math_mode and (mode := memory.integer(attributes + math_mode, 4)):
            found["fpmath_mode"] = self._named(MATH_MODES, mode)
        if self.version is VERSION_2:
            found.update(self._scales("output_scales", attributes + _OUTPUT_SCALES))
            for item in map_items(memory, attributes + _INPUT_SCALES):
                found.update(
                    self._scales(f"scales.{argument_name(VERSION_2, memory.integer(item, 4))}", item + 8)
                )
            if math_mode is None:
                raise _unsupported()
            points = memory.unpack("3i", attributes + math_mode - _ZERO_POINTS_BEFORE_MATH_MODE)
            for name, point in zip(("src", "weights", "dst"), points):
                found.update({f"zero_points.{name}": point} if point not in (0, _GIVEN_LATER) else {})
        return found

    def _operation(self, descriptor: int, name: str) -> tuple[int, str]:
        """Where the operation's kind is, from the virtual op_desc(), and that kind."""
        for offset in member_getters(self._memory, descriptor):
            place = descriptor + offset
            place += 8 if self._process.class_at(place) else 0  # later releases give it a vtable
            kind = self.version.primitives.get(self._memory.integer(place, 4), "")
            if name in kind:
                return place, kind
        raise _unsupported()

    def _fields(self, descriptor: int, name: str, descriptor_size: int) -> dict[str, Any]:
        layouts, version = _FIELDS_BY_VERSION[self.version.major], self.version
        if name not in layouts:
            return {}
        place, kind = self._operation(descriptor, name)
        place, rank, found = place + 4, 0, dict[str, Any]()
        for field in layouts[kind].split():
            code = "q" if field.isdigit() else _CODES.get(field, "i")
            place += -place % struct.calcsize(code[-1])
            if field.isdigit():
                ranks = [
                    descriptor_rank(self._memory, place + n * descriptor_size) for n in range(int(field))
                ]
                rank = max(ranks[:2])  # of the source or of its gradient
                if not rank or not all(0 <= each <= MAX_RANK for each in ranks):
                    raise _unsupported()
                place += int(field) * descriptor_size
                continue
            values, place = self._memory.unpack(code, place), place + struct.calcsize(code)
            found[field] = list(values[: rank - 2]) if len(values) > 1 else values[0]
        found.pop("accumulator", None)
        for field, names in (("prop_kind", PROPAGATIONS), ("alg_kind", version.algorithms)):
            if field in found:
                found[field] = self._named(names, found[field])
        if "flags" in found:
            found["flags"] = [
                self._named(version.flags, 1 << n) for n in range(32) if found["flags"] >> n & 1
            ]
        if name == "softmax":
            found.setdefault("alg_kind", _IMPLIED.get(kind))
        return found

    def read(self, implementation: int, descriptor_size: int | None) -> Primitive:
        """`implementation` is a primitive_t, and `descriptor_size` that of a memory descriptor."""
        places = self._memory.unpack("3Q", implementation + 8)
        descriptor = next((each for each in places if "pd_t" in (self._process.class_at(each) or "")), None)
        if descriptor is None:
            return Primitive(None, {}, False)
        vtable = self._memory.pointer(descriptor)
        if vtable not in self._names:
            bases = (
                re.fullmatch(r"dnnl::impl::(\w+)_pd_t", each)
                for each in first_bases(self._memory, descriptor)
            )
            known = self.version.primitives.values()
            self._names[vtable] = next((each[1] for each in bases if each and each[1] in known), None)
        name, arguments = self._names[vtable], {}
        with contextlib.suppress(DbgextError):
            if name and descriptor_size:
                arguments.update(self._fields(descriptor, name, descriptor_size))
                arguments.update(self._attributes(descriptor + _ATTRIBUTES))
                return Primitive(name, arguments, True)
        return Primitive(name, arguments, False)
