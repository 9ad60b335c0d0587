"""Node: an ONNX node's inputs and attributes, as its kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Optional, Union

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

    def refuse(self, *features: int | str) -> None:
        """Raises Skipped if it has an input in one of these slots, or one of these attributes is set."""
        for each in features:
            if self.attribute(each) if isinstance(each, str) else str(each) in self.values:
                raise unknown(f"replay does not know its {'input ' * isinstance(each, int)}{each}")


Kernel = Callable[[Node], Union[Array, Sequence[Optional[Array]]]]
