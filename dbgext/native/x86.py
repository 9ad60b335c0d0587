"""x86 instructions in AT&T syntax, as both debuggers print them."""

from __future__ import annotations

import re
from typing import NamedTuple

from dbgext.native.threads import ThreadState

_MEMORY = re.compile(r"(-?(?:0x[0-9a-f]+|\d+))?\((?:%(\w+))?(?:,\s*%(\w+)(?:,\s*(\d))?)?\)")


class MemoryOperand(NamedTuple):
    displacement: int
    base: str | None
    index_register: str | None
    scale: int

    def address(self, thread: ThreadState, next_pc: int) -> int:
        base = next_pc if self.base == "rip" else thread.register(self.base) if self.base else 0
        index = thread.register(self.index_register) if self.index_register else 0
        return (base + index * self.scale + self.displacement) % (1 << 64)


def memory_operand(text: str) -> MemoryOperand | None:
    found = _MEMORY.search(re.sub(r"%st\(\d\)", "", text))
    if found is None:
        return None
    return MemoryOperand(int(found[1] or "0", 0), found[2], found[3], int(found[4] or 1))


def split_operands(text: str) -> tuple[str, list[str]]:
    mnemonic, _, rest = text.partition(" ")
    return mnemonic, [operand.strip() for operand in re.findall(r"(?:\([^)]*\)|[^,(])+", rest)]
