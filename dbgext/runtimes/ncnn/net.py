"""An extractor's net, layers and blobs, whose offsets are found from how they point to each other."""

from __future__ import annotations

import contextlib
import itertools
import re
from typing import NamedTuple

from dbgext.native.stl import STRING_SIZE, read_string, vector_items
from dbgext.runtimes.ncnn import BATCHED_SIZE, PLAIN_SIZE
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_VECTOR_SIZE = 24
_NET_OPTIONS = 8
_BLOBS, _LAYERS = 8, 32  # in NetPrivate, after its reference to the net's options
_OLD_STRING_SIZE = 8  # manylinux2014 wheels have the std::string from before C++11
_TAKES_BF16 = 12  # in a Layer, followed by the same flag for fp16
_CAST_TYPES = {2: "float16", 4: "bfloat16"}


class Layout(NamedTuple):
    private: int  # in a Net
    type_name: int  # in a Layer, followed by its name, bottoms, tops and two lists of shapes
    mat_size: int
    string_size: int

    @property
    def layer_size(self) -> int:
        """Where the members of a derived class begin."""
        return self.type_name + 2 * self.string_size + 4 * _VECTOR_SIZE

    @property
    def blob_size(self) -> int:
        return self.string_size + 8 + self.mat_size  # name, producer and consumer, shape


class Layer(NamedTuple):
    type: str
    name: str
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    halves: tuple[str, ...]  # the 16-bit types that it accepts
    cast: tuple[str | None, str | None]  # the 16-bit types that a Cast converts from and to


def _net_of(memory: Memory, mats: int) -> int:
    return memory.pointer(mats - 8)  # ExtractorPrivate has the net, and then its Mats


def _numbers(memory: Memory, vector: int, code: str, size: int) -> tuple[int, ...]:
    items = vector_items(memory, vector, size)
    return memory.unpack(f"{len(items)}{code}", items.start) if items else ()


def private_offset(memory: Memory, layer: int, mats: int) -> int | None:
    """None unless these are a layer and the Mats of an extractor of that layer's net."""
    with contextlib.suppress(DbgextError):
        net = _net_of(memory, mats)
        for offset in range(16, 256, 8):
            with contextlib.suppress(DbgextError):
                private = memory.pointer(net + offset)
                is_private = memory.pointer(private) == net + _NET_OPTIONS
                if is_private and layer in _numbers(memory, private + _LAYERS, "Q", 8):
                    return offset
    return None


def find_layout(memory: Memory, layer: int, mats: int, private: int) -> Layout:
    blobs = vector_items(memory, memory.pointer(_net_of(memory, mats) + private) + _BLOBS, 8)
    mat_words = len(vector_items(memory, mats, 8))
    for mat_size, string_size, offset in itertools.product(
        (PLAIN_SIZE, BATCHED_SIZE), (STRING_SIZE, _OLD_STRING_SIZE), range(16, 128, 8)
    ):
        layout = Layout(private, offset, mat_size, string_size)
        if mat_words * layout.blob_size == len(blobs) * mat_size:  # there is a Mat for each blob
            with contextlib.suppress(DbgextError, IndexError):
                net = Net(memory, layout, mats)
                found = net.layer(layer)
                if re.fullmatch(r"[\w.:]+", found.type) and net.producer(found.tops[0]) == layer:
                    return layout
    raise DbgextError("layout of layers and blobs with names")


def _read_name(memory: Memory, layout: Layout, address: int) -> str:
    if layout.string_size == STRING_SIZE:
        return read_string(memory, address)
    return memory.c_string(memory.pointer(address))


def read_layer(memory: Memory, layout: Layout, address: int, kind: str | None = None) -> Layer:
    """A layer inside another has no name for its type, so `kind` gives it."""
    at = address + layout.type_name
    kind, name = kind or _read_name(memory, layout, at), _read_name(memory, layout, at + layout.string_size)
    lists = at + 2 * layout.string_size
    bottoms, tops = (_numbers(memory, lists + each, "i", 4) for each in (0, _VECTOR_SIZE))
    flags = memory.read(address + _TAKES_BF16, 2)
    halves = tuple(half for half, flag in zip(("bfloat16", "float16"), flags) if flag)
    source, target = memory.unpack("ii", address + layout.layer_size) if kind == "Cast" else (0, 0)
    return Layer(kind, name, bottoms, tops, halves, (_CAST_TYPES.get(source), _CAST_TYPES.get(target)))


class Net:
    """As one extractor sees it."""

    def __init__(self, memory: Memory, layout: Layout, mats: int) -> None:
        self._memory = memory
        self._layout = layout
        private = memory.pointer(_net_of(memory, mats) + layout.private)
        self._blobs = vector_items(memory, private + _BLOBS, layout.blob_size)
        self._layers = vector_items(memory, private + _LAYERS, 8)
        self.mats = vector_items(memory, mats, layout.mat_size)

    def layer(self, address: int) -> Layer:
        return read_layer(self._memory, self._layout, address)

    def blob_name(self, blob: int) -> str:
        return _read_name(self._memory, self._layout, self._blobs[blob])

    def producer(self, blob: int) -> int:
        """The address of a layer, or 0."""
        index = self._memory.integer(self._blobs[blob] + self._layout.string_size, 4)
        return self._memory.pointer(self._layers[index]) if index >= 0 else 0

    def is_model_output(self, blob: int) -> bool:
        """As for Net::output_names(), no layer reads it."""
        return self._memory.integer(self._blobs[blob] + self._layout.string_size + 4, 4) < 0

    def place_of_output(self, blob: int) -> int:
        """Return a model output's index in Net::output_names()."""
        return sum(map(self.is_model_output, range(blob)))

    def is_model_input(self, blob: int) -> bool:
        layer = self.producer(blob)
        return not layer or _read_name(self._memory, self._layout, layer + self._layout.type_name) == "Input"
