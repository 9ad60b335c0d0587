"""Witnesses: checks an inlined call's parameters against the addresses that its code really uses.

A compiler may describe `x + row * n` as plain `x`. The debugger then shows the first row in every call.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.flow import function_around
from dbgext.debugger.host.base import Thread
from dbgext.native.x86 import MemoryOperand, memory_operand, split_operands
from dbgext.tensor.view import TensorView

_MOST_INSTRUCTIONS = 48
# These write registers other than their last operand, or leave the straight path.
_ENDS_THE_WALK = re.compile(
    r"call|jmp|ret|i?div|mulx?[bwlq]?$|xchg|xadd|cmpxchg|rep|lock|c(lt|qt|wt)|push|pop"
)


def _whole_register(operand: str) -> str:
    """`%eax` and `%al` are parts of `rax`, and `%r8d` of `r8`."""
    found = re.fullmatch(r"%(?:(r\d+)[dwb]?|[re]?([a-d])[xlh]|[re]?(si|di|bp|sp)l?)", operand)
    return "" if found is None else found[1] or (f"r{found[2]}x" if found[2] else f"r{found[3]}")


def _first_accesses(process: Debuggee, pc: int, own: Collection[int]) -> list[MemoryOperand]:
    """The call's next loads and stores whose addresses follow from the registers at `pc`."""
    code, found = function_around(process, pc), []
    zeroed: dict[str | None, bool] = {}  # for each register that is written on the way
    for _ in range(_MOST_INSTRUCTIONS):
        if pc not in code:
            break
        text, length = process.host.instruction(pc)
        mnemonic, operands = split_operands(text.partition("#")[0].strip())
        if _ENDS_THE_WALK.match(mnemonic) or (mnemonic.startswith("imul") and len(operands) == 1):
            break
        place = memory_operand(text) if pc in own and code[pc].accesses else None
        if place and place.base not in zeroed and place.base != "rip":
            if zeroed.get(place.index_register):
                found.append(place._replace(index_register=None))
            elif place.index_register not in zeroed and "mm" not in (place.index_register or ""):
                found.append(place)
        if operands and not mnemonic.startswith(("cmp", "test")):
            zeroed[_whole_register(operands[-1])] = mnemonic.startswith("xor") and len(set(operands)) == 1
        pc += length
    return found


class Witnesses:
    """For one way into one inlined call. An access that once lay in a named tensor must always lie in one."""

    def __init__(self, process: Debuggee, pc: int, own: Collection[int]) -> None:
        self._accesses = _first_accesses(process, pc, own)
        self._inside: set[MemoryOperand] = set()

    def contradict(self, thread: Thread, views: list[TensorView], needs_proof: bool) -> bool:
        """With `needs_proof`, it is also a contradiction if no access has ever been in a named tensor."""
        if not all(view.size for view in views):  # the code may skip its accesses
            return False
        ranges = [view.byte_range() for view in views]
        addresses = {each: each.address(thread, 0) for each in self._accesses}
        inside = {each for each, at in addresses.items() if any(low <= at < high for low, high in ranges)}
        self._inside |= inside
        return inside != self._inside or (needs_proof and bool(addresses) and not inside)
