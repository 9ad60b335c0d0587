"""The ov::Model that a graph was made from, after the plugin's transformations. It has the attributes."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from dbgext.native.stl import unordered_map_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.openvino.attributes import attributes_of
from dbgext.runtimes.openvino.library import Library, Unrecognised
from dbgext.support.errors import DbgextError
from dbgext.support.log import logger
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

MODEL = "ov::Model"
_MODEL_SIZE, _OWNER_SIZE = 320, 1024
_CHOSEN_TYPES = ("type_relax", "input_data_types", "output_data_types")  # the tensors show those
_NAMES = r"_ZNK2ov10descriptor6Tensor9get_names(B5cxx11)?Ev"


class Operation:
    """An ov::Node."""

    def __init__(self, model: Model, address: int) -> None:
        self._model, self._library, self.address = model, model.library, address
        self.op = (
            self._library.class_of(address).replace("ov::op::TypeRelaxed<", "").rstrip(">").rpartition(":")[2]
        )

    @functools.cached_property
    def name(self) -> str:
        """Its friendly name, or else the generated one that follows it."""
        library = self._library
        friendly = self.address + library.friendly_name
        return library.string(friendly) or library.string(friendly + library.string_size)

    @functools.cached_property
    def inputs(self) -> list[Operation]:
        call = self._library.call
        ports = range(call("_ZNK2ov4Node14get_input_sizeEv", self.address))
        return [self._model.at(call("_ZNK2ov4Node18get_input_node_ptrEm", self.address, n)) for n in ports]

    @property
    def output_count(self) -> int:
        return self._library.call("_ZNK2ov4Node15get_output_sizeEv", self.address)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        try:
            found = attributes_of(self._library, self.address)
            return {name: value for name, value in found.items() if name not in _CHOSEN_TYPES}
        except DbgextError:
            logger(__name__).exception("the attributes of a %s were not read", self.op)
            return {"others": UNREADABLE}

    @functools.cached_property
    def tensor_name(self) -> str | None:
        """Of the names by which a program may ask for its first output, the one that is not a number."""
        library = self._library
        tensor = library.call("_ZNK2ov4Node17get_output_tensorEm", self.address, 0)
        names = map(library.string, unordered_map_items(library.memory, library.call(_NAMES, tensor)))
        return min(names, key=lambda each: (each.isdigit(), each), default=None)

    @functools.cached_property
    def constant(self) -> TensorView | None:
        """Its values, if it is a Constant of a known type."""
        if "ov::op::v0::Constant" not in self._library.bases(self.address):
            return None
        found = attributes_of(self._library, self.address, last="shape")
        address = self._library.call("_ZNK2ov2op2v08Constant12get_data_ptrEv", self.address)
        dtype = DTYPES.get(found["element_type"])
        return TensorView(address, found["shape"], dtype) if dtype else None

    @functools.cached_property
    def body(self) -> Model:
        """Of a Subgraph."""
        for address, *_ in self._library.lists(self.address, _OWNER_SIZE, MODEL):
            return Model(self._library, address)
        raise Unrecognised("place for a subgraph's body")


class Model:
    def __init__(self, library: Library, address: int) -> None:
        self.library = library
        self.name = library.string(library.call(r"_ZNK2ov5Model8get_name(B5cxx11)?Ev", address))  # unique
        self._operations: dict[int, Operation] = {}
        self.results, self.parameters, self._sinks = (
            [self.at(each) for each in next(library.lists(address, _MODEL_SIZE, f"ov::op::{base}"), ())]
            for base in ("v0::Result", "v0::Parameter", "Sink")
        )
        if not (self.results or self._sinks):
            raise Unrecognised("place for a model's results")

    @staticmethod
    def compiled_as(library: Library, compiled_model: int) -> Model:
        return Model(library, library.member(compiled_model, _OWNER_SIZE, MODEL)[1])

    def at(self, address: int) -> Operation:
        if address not in self._operations:
            self._operations[address] = Operation(self, address)
        return self._operations[address]

    @functools.cached_property
    def in_order(self) -> list[Operation]:
        """Its operations, each after those that it reads."""
        found: dict[Operation, None] = {}
        waiting = [*self._sinks, *self.results][::-1]
        while waiting:
            if unseen := [each for each in waiting[-1].inputs if each not in found]:
                waiting += unseen[::-1]
            else:
                found[waiting.pop()] = None
        return list(found)

    @functools.cached_property
    def by_name(self) -> dict[str, Operation]:
        """The operations that compute something, and whose names tell them apart."""
        named = [each for each in self.in_order if each.op not in ("Constant", "Parameter", "Result")]
        counts = Counter(each.name for each in named)
        return {each.name: each for each in named if counts[each.name] == 1}
