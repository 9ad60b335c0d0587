"""Where an x86-64 function's arguments are, without debug info."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_FLOAT_REGISTERS = 8


class Passing(NamedTuple):
    """How many integer and floating-point registers a parameter takes."""

    integers: int
    floats: int = 0
    in_memory: bool = False


def parameter_types(signature: str) -> list[str]:
    """Of the last parameter list in a demangled name."""
    depth, types, end = 0, [], signature.rindex(")")
    for position in range(end, -1, -1):
        letter = signature[position]
        depth += (letter in ")>") - (letter in "(<")
        if depth == 0 or (depth == 1 and letter == ","):
            types.append(signature[position + 1 : end].strip())
            end = position
        if depth == 0:
            break
    return [each for each in reversed(types) if each]


def assign_words(
    types: list[str], passing: Callable[[str], Passing | None], taken: int = 0
) -> list[int | None]:
    """Each parameter's first word: 0 to 5 for a register, 6 and up on the stack; None if unknown."""
    words: list[int | None] = []
    floats, stack = 0, len(REGISTERS)
    for name in types:
        need = Passing(1) if name.endswith(("&", "*")) else passing(name)
        if need is None:
            break
        fits = taken + need.integers <= len(REGISTERS) and floats + need.floats <= _FLOAT_REGISTERS
        if fits and not need.in_memory:
            words.append(taken if need.integers else None)
            taken, floats = taken + need.integers, floats + need.floats
        else:
            words.append(stack)
            stack += need.integers + need.floats
    return words + [None] * (len(types) - len(words))
