"""Where an x86-64 function's arguments are, without debug info."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, Union

from dbgext.host.base import Host
from dbgext.native.x86 import memory_operand, split_operands
from dbgext.support.errors import DbgextError

REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_FLOAT_REGISTERS = 8
_CLOBBERED = frozenset((*REGISTERS, "rax", "r10", "r11"))
_WRITES_NOTHING = re.compile(r"cmp[bwlq]?$|test|bt[wlq]?$|v?u?comis|nop|prefetch|endbr|cs$|j")
_WRITES_UNNAMED = re.compile(r"i?div|mul[bwlq]?$|rep|cpuid|lock|cmpxchg|xchg|xadd")
_EXTENDS_INTO = {"cltq": "rax", "cwtl": "rax", "cqto": "rdx", "cltd": "rdx"}

_WIDTHS = [
    (re.compile(pattern), size)
    for pattern, size in (
        (r"v?movs[sd] |v?mov[dq] ", 8),
        (r".*%ymm", 32),
        (r".*%xmm", 16),
        (r"set|(mov|and|or)b |\w+ %([abcd][lh]|[sd]il|bpl|r\d+b),", 1),
        (r"(mov|and|or)w |\w+ %([abcd]x|[sd]i|bp|r\d+w),", 2),
        (r"(mov|and|or)l |\w+ %(e..|r\d+d),", 4),
    )
]

Home = Union[str, tuple[str, int]]  # a register, or a stack slot as base register and displacement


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


def _whole_register(operand: str) -> str | None:
    if found := re.fullmatch(r"%(r\d+)[dwb]?", operand):
        return found[1]
    if found := re.fullmatch(r"%[re]?([abcd])[xlh]", operand):
        return f"r{found[1]}x"
    found = re.fullmatch(r"%[re]?([sd]i|[sb]p)l?", operand)
    return f"r{found[1]}" if found else None


def _home(operand: str) -> Home | None:
    place = memory_operand(operand)
    if place and place.base in ("rsp", "rbp") and not place.index_register:
        return place.base, place.displacement
    return _whole_register(operand)


def _after(homes: dict[Home, int], text: str) -> dict[Home, int]:
    mnemonic, operands = split_operands(text)
    if _WRITES_NOTHING.match(mnemonic):
        return homes
    target = _home(operands[-1]) if operands and not mnemonic.startswith("push") else None
    target = _EXTENDS_INTO.get(mnemonic, target)
    lost = {target} if isinstance(target, str) else set()
    lost |= {"rsp"} if mnemonic.startswith(("push", "pop")) else set()
    lost |= _CLOBBERED if "call" in text.partition("<")[0] or _WRITES_UNNAMED.match(mnemonic) else set()
    width = next((size for pattern, size in _WIDTHS if pattern.match(text)), 8)

    def survives(home: Home) -> bool:
        if isinstance(home, str):
            return home not in lost
        overwritten = isinstance(target, tuple) and home[0] == target[0] and -8 < home[1] - target[1] < width
        return home[0] not in lost and not overwritten

    kept = {home: number for home, number in homes.items() if survives(home)}
    if mnemonic in ("mov", "movq") and target and not any(re.match(r"%e|%r\d+d", each) for each in operands):
        source = _home(operands[0])
        if source is not None and source in homes:
            kept[target] = homes[source]
    return kept


def homes_after_call(host: Host, function: range, return_address: int) -> dict[int, Home]:
    """Where a function keeps its register arguments across one of its own calls, on every path to it."""
    known: dict[int, dict[Home, int]] = {function.start: {name: n for n, name in enumerate(REGISTERS)}}
    waiting = [function.start]
    while waiting:  # ends, since what is known of each address only shrinks
        pc = waiting.pop()
        text, length = host.instruction(pc)
        homes = _after(known[pc], text)
        jump = re.match(r"j\w+\s+(0x[0-9a-f]+)", text)
        following = [] if re.match(r"jmp|ret|ud2|notrack", text) else [pc + length]
        for each in following + ([int(jump[1], 16)] if jump else []):
            agreed = dict(homes.items() & known.get(each, homes).items())
            if each in function and agreed != known.get(each):
                known[each] = agreed
                waiting += [] if each == return_address else [each]
    if return_address not in known:
        raise DbgextError("its arguments could not be followed through its code")
    return {number: home for home, number in sorted(known[return_address].items(), key=str)}
