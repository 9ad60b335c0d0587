"""An operation's attributes, from following its `visit_attributes` on paper with a made-up visitor."""

from __future__ import annotations

import contextlib
import re
import struct
from typing import Any

from dbgext.debugger.footprints.numbers import Number
from dbgext.native.rtti import bases_of
from dbgext.native.stl import map_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.openvino.library import Library, Unrecognised
from dbgext.runtimes.openvino.paper import Paper

_SLOTS = 48
_NUMBERS = {
    "bool": "?", "float": "f", "double": "d", "int": "i", "unsigned int": "I", "long": "q",
    "unsigned long": "Q",
}  # fmt: skip
_LISTS = {"ov::Strides": "Q", "ov::Shape": "Q", "ov::AxisVector": "Q", "ov::CoordinateDiff": "q"}
# These are part of the public ABI. Any other enumeration is given by its number.
_ENUMERATIONS = {
    "AutoBroadcastSpec": "none numpy pdpd",
    "CoordinateTransformMode": "half_pixel pytorch_half_pixel asymmetric tf_half_pixel_for_nn align_corners",
    "GeluApproximationMode": "tanh erf",
    "InterpolateMode": "nearest linear linear_onnx cubic bilinear_pillow bicubic_pillow",
    "MVNEpsMode": "inside_sqrt outside_sqrt",
    "NearestMode": "round_prefer_floor round_prefer_ceil floor ceil simple",
    "PadMode": "constant edge reflect symmetric",
    "PadType": "explicit same_lower same_upper valid",
    "RecurrentSequenceDirection": "forward reverse bidirectional",
    "RoundingType": "floor ceil ceil_torch",
    "ShapeCalcMode": "sizes scales",
    "TopKMode": "max min",
    "TopKSortType": "none index value",
}
_LONGEST_LIST = 256


class _Done(Exception):
    """The last attribute that was wanted has been seen."""


def _slot_of(library: Library, table: str, function: str) -> int:
    functions = library.memory.unpack(f"{_SLOTS}Q", library.export(table) + 16)
    if (address := library.export(function)) not in functions:
        raise Unrecognised(f"slot for {function}")
    return functions.index(address)


class _Visit:
    def __init__(self, library: Library, last: str | None) -> None:
        self._library, self._last = library, last
        self.paper = paper = Paper(library.process)
        self._names: list[str] = []
        self.found: dict[str, Any] = {}
        table = [paper.function(self._on_adapter)] * _SLOTS
        for name, stand_in in (
            ("15start_structure", self._start),
            ("21get_name_with_context", self._some_string),
            ("16finish_structure", self._some_string),
        ):
            slot = _slot_of(library, "_ZTVN2ov16AttributeVisitorE", rf"_ZN2ov16AttributeVisitor{name}\w+")
            table[slot] = paper.function(stand_in)
        self.visitor = paper.made_up(paper.made_up(*table))

    def _start(self, paper: Paper) -> Number:
        self._names.append(paper.text(paper.load(paper.argument(1))))
        return None

    def _some_string(self, paper: Paper) -> Number:
        paper.store(paper.argument(0), paper.made_up(0, 0, 0, 0) + 24)
        return paper.argument(0)

    def _on_adapter(self, paper: Paper) -> Number:
        adapter, name = paper.argument(2), self._names[-1]
        type_info = self._library.memory.pointer(paper.load(adapter) - 8)
        classes = [each for each, _ in bases_of(self._library.memory, type_info, 0)]
        held = re.fullmatch(r"ov::AttributeAdapter<(.*?) ?>", classes[0])
        is_enumeration = any("EnumAttributeAdapterBase" in each for each in classes)
        value = self._value(held[1], paper.load(adapter + 8), is_enumeration) if held else UNREADABLE
        self.found[name] = UNREADABLE if name in self.found else value
        if name == self._last:
            raise _Done
        return None

    def _number(self, code: str, address: int) -> Any:
        size = struct.calcsize(code)
        return struct.unpack(code, self.paper.load(address, size).to_bytes(size, "little"))[0]

    def _value(self, held: str, address: int, is_enumeration: bool) -> Any:
        """`address` may be that of a copy, which is only on paper."""
        if held in _NUMBERS:
            return self._number(_NUMBERS[held], address)
        names = _ENUMERATIONS.get(re.sub(r"^ov::op::(util::InterpolateBase::)?", "", held), "").split()
        if names or is_enumeration:
            number = self._number("i", address)
            return dict(enumerate(names)).get(number, number)
        if held == "ov::element::Type":
            return self._library.element_name(self._number("i", address))
        if held == "ov::AxisSet":
            return [self._number("Q", each) for each in map_items(self._library.memory, address)]
        if re.match(r"std::(string|(__cxx11::)?basic_string<char)", held):
            return self.paper.text(self.paper.load(address))
        item = re.match(r"std::vector<([\w ]+),", held)
        if code := _LISTS.get(held) or (item and item[1] != "bool" and _NUMBERS.get(item[1])):
            items = range(self.paper.load(address), self.paper.load(address + 8), struct.calcsize(code))
            return [self._number(code, each) for each in items] if len(items) <= _LONGEST_LIST else UNREADABLE
        return UNREADABLE


def attributes_of(library: Library, operation: int, last: str | None = None) -> dict[str, Any]:
    """Return an ov::Node's attributes, up to the one called `last`. Raises DbgextError."""
    slot = _slot_of(library, "_ZTVN2ov4NodeE", r"_ZN2ov4Node16visit_attributes\w+")
    visit = _Visit(library, last)
    with contextlib.suppress(_Done):
        visit.paper.run(library.method(operation, slot), operation, visit.visitor)
    return visit.found
