"""Node: an ONNX node's inputs and attributes, as its kernels take them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional, Union

from dbgext.check.replay.case import Case, Values, unknown
from dbgext.operators.reading import Reading
from dbgext.tensor.decode import Array


@dataclass(frozen=True)
class Node:
    case: Case
    values: Values
    saturates: bool = False  # integer products are to be computed as by x86 without VNNI

    def __getitem__(self, slot: int) -> Array:
        return self.values[str(slot)]

    def optional(self, slot: int, default: Any = None) -> Any:
        return self.values.get(str(slot), default)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.case.arguments.get(name, default)

    @property
    def opset(self) -> int:
        """In which this version of the operator first appeared."""
        if not isinstance(version := self.attribute("opset"), int):
            raise unknown("the run does not say which version of the operator it is")
        return version

    @property
    def release(self) -> tuple[int, ...] | None:
        """The first two numbers of ONNX Runtime's version, if the run has it."""
        libraries = self.case.run.info.get("environment", {}).get("libraries", {})
        versions = (str(each["version"]) for name, each in libraries.items() if "onnxruntime" in name)
        found = next(filter(None, (re.match(r"(\d+)\.(\d+)", each) for each in versions)), None)
        return tuple(map(int, found.groups())) if found else None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.case.outputs[0].shape or ()

    @property
    def output_type(self) -> str:
        return self.case.outputs[0].dtype or ""

    def reading(self) -> Reading:
        """For the vocabulary's readers of its attributes."""
        op = Reading(self.case.operator, self.case.outputs, self.case.inputs)
        op.assign(input="0")
        return op


Kernel = Callable[[Node], Union[Array, Sequence[Optional[Array]]]]


class Definition(NamedTuple):
    """A kernel, with all that it knows of a node."""

    kernel: Kernel
    slots: Sequence[int]
    attributes: str = ""  # `name=value` is one that it knows only with this value

    def known_parts(self, case: Case) -> list[str]:
        listed = self.attributes.split()
        attributes = [
            name for name, value in case.arguments.items() if name in listed or f"{name}={value}" in listed
        ]
        return [*(name for name in case.inputs if int(name) in self.slots), *attributes, "domain", "opset"]
