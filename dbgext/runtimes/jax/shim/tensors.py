"""From the tensors in the agent's messages to the recorder's operands."""

from __future__ import annotations

from typing import Any

from dbgext.capture.calls import Operand
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

_ROOM_BITS, _MOST_PLACES = 38, 1 << 24


class _ArrayMemory(Memory):
    """One array, at an address that no other has. JAX's arrays never change, so its number is its version."""

    def __init__(self, program: Memory, tensor: dict[str, Any]) -> None:
        self.base = (1 + tensor["number"] % _MOST_PLACES) << _ROOM_BITS
        self._program, self._address = program, tensor["address"]
        self.watched_version = lambda low, high: tensor["number"]

    def read_into(self, address: int, buffer: memoryview) -> None:
        self._program.read_into(address - self.base + self._address, buffer)


def operand_of(tensor: dict[str, Any], program: Memory) -> Operand:
    """Its values can be read until the message is answered."""
    if "error" in tensor:
        return Operand(tensor["slot"], None, error=tensor["error"], identity=tensor["number"])
    memory, is_literal = _ArrayMemory(program, tensor), "literal" in tensor
    return Operand(
        tensor["slot"],
        TensorView(memory.base, tensor["shape"], dtype_named(tensor["dtype"])),
        identity=None if is_literal else tensor["number"],
        is_weight=tensor["weight"] is not None,
        weight_name=tensor["weight"] or None,
        memory=memory,
        device=tensor.get("device"),
        is_foreign=is_literal,
    )
