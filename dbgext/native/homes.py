"""Where an x86-64 function has put its register arguments by the time that it reaches an address.

The function's code is followed byte by byte, since compilers split small structures and widen flags.
"""

from __future__ import annotations

import functools
import heapq
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Optional, Union

from dbgext.native.arguments import REGISTERS
from dbgext.native.x86 import memory_operand, split_operands
from dbgext.support.errors import DbgextError

# A byte of a register, as ("rbx", 0), or one that a register points to, as ("*rbp", -8).
Place = tuple[str, int]
# What a byte holds: a constant, or whatever was in some place when the function began.
Content = Union[int, Place]
_Bytes = list[Optional[Content]]
_State = dict[Place, Content]

_VECTORS = tuple(f"xmm{number}" for number in range(16))
_CLOBBERED = frozenset((*REGISTERS, *_VECTORS, "rax", "r10", "r11", "flags"))
_COMPARED, _FRAME = ("flags", 0), ("frame", 0)
_WRITES_NOTHING = re.compile(r"nop|prefetch|endbr|cs$|j|data16$")
_KEEPS_FLAGS = re.compile(r"v?mov|cmov|set|lea|push|pop|v?p[a-z]+$|xorp[sd]$")
_ONLY_FLAGS = re.compile(r"cmp[bwlq]?$|test|bt[wlq]?$|v?u?comis")
_WRITES_UNNAMED = re.compile(r"i?div[bwlq]?$|mul[bwlq]?$|rep|cpuid|cmpxchg|xchg|xadd")
_EXTENDS_INTO = {"cltq": "%rax", "cwtl": "%rax", "cqto": "%rdx", "cltd": "%rdx"}
_MOVE = re.compile(r"v?mov(?:abs)?(?:([zs])([bwl])[wlq]|([bwlqd]|s[sd]|[au]p[sd]|dq[au]))?$")
_SIZES = {"b": 1, "w": 2, "l": 4, "d": 4, "ss": 4, "q": 8, "sd": 8}
_TAKEN_WHEN = {"je": (0,), "jne": (-1, 1), "jl": (-1,), "jle": (-1, 0), "jg": (1,), "jge": (0, 1)}
_REGISTER_NAMES = {
    **{name: (name, 0, 16) for name in _VECTORS},
    **{f"r{n}{end}": (f"r{n}", 0, _SIZES[end or "q"]) for n in range(8, 16) for end in ("", "d", "w", "b")},
    **{f"{letter}h": (f"r{letter}x", 1, 1) for letter in "abcd"},
    **{
        name: (f"r{stem}", 0, size)
        for stem in ("ax", "bx", "cx", "dx", "si", "di", "bp", "sp")
        for name, size in ((f"r{stem}", 8), (f"e{stem}", 4), (stem, 2), (stem.rstrip("x") + "l", 1))
    },
}


class _Operand(NamedTuple):
    name: str  # a register, "*" and a register, "$" for a number, or "" for anything else
    offset: int = 0
    size: int = 0  # of a register


@functools.lru_cache(maxsize=4096)
def _operand(text: str) -> _Operand:
    if text[1:] in _REGISTER_NAMES:
        return _Operand(*_REGISTER_NAMES[text[1:]])
    if re.fullmatch(r"\$-?(0x[0-9a-f]+|\d+)", text):
        return _Operand("$", int(text[1:], 0))
    if text.startswith(("%ymm", "%zmm")):
        return _Operand(f"x{text[2:]}", 0, 32 if text[1] == "y" else 64)
    place = memory_operand(text)
    if place and place.base and not place.index_register:
        return _Operand(f"*{place.base}", place.displacement)
    return _Operand("")


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[str, tuple[_Operand, ...]]:
    text = " ".join(text.partition("<")[0].partition("#")[0].split()).removeprefix("lock ")
    mnemonic, operands = split_operands(text)
    return "call" if "call" in text else mnemonic, tuple(map(_operand, operands))


class _Machine:
    """The effect of one instruction on what is known."""

    def __init__(self, state: _State, assumed: Mapping[Place, int], ordinary: frozenset[str]) -> None:
        self.state = dict(state)
        self._assumed = assumed
        self._ordinary = ordinary

    def _is_stack(self, name: str) -> bool:
        return name == "*rsp" or (name == "*rbp" and self.state.get(("rbp", 0)) == _FRAME)

    def _load(self, operand: _Operand, size: int) -> _Bytes:
        name, offset, _ = operand
        if name == "$":
            return list((offset % (1 << 8 * size)).to_bytes(size, "little"))
        if name[:1] != "*" or self._is_stack(name):
            return [self.state.get((name, offset + n)) for n in range(size)]
        pointer = self.state.get((name[1:], 7))
        if not isinstance(pointer, tuple) or pointer[0] not in REGISTERS or pointer[1] != 7:
            return [None] * size
        places = [(f"*{pointer[0]}", offset + n) for n in range(size)]
        return [self._assumed.get(place, place) for place in places]

    def _forget(self, names: frozenset[str]) -> None:
        self.state = {place: held for place, held in self.state.items() if place[0] not in names}

    def _store(self, operand: _Operand, held: _Bytes) -> None:
        name, offset, size = operand
        if name in ("rsp", "rbp"):
            self._forget(frozenset([f"*{name}"]))
        if size or self._is_stack(name):
            held = held + [None] * (size - len(held)) + [0] * (4 if size == 4 else 0)
            for n, content in enumerate(held):
                if content is None:
                    self.state.pop((name, offset + n), None)
                else:
                    self.state[name, offset + n] = content

    def _number(self, held: _Bytes) -> int | None:
        first = held[0]
        if isinstance(first, tuple) and first[0] in self._ordinary and first[1] == 0 and len(held) == 8:
            return 0 if held[7] == (first[0], 7) else None
        known = [each for each in held if isinstance(each, int)]
        return int.from_bytes(bytes(known), "little", signed=True) if len(known) == len(held) else None

    def _compare(self, mnemonic: str, operands: tuple[_Operand, ...], size: int) -> None:
        right, left = (self._number(self._load(each, size)) for each in (operands[0], operands[-1]))
        if left is None or right is None:
            return
        if mnemonic.startswith("test") and operands[0] == operands[1]:
            right = 0
        elif not mnemonic.startswith("cmp"):
            return
        # Only a comparison with a huge number says anything about a value that is merely ordinary.
        is_exact = all(isinstance(each, int) for at in operands for each in self._load(at, size))
        if is_exact or abs(left - right) >= 1 << 61:
            self.state[_COMPARED] = (left > right) - (left < right)

    def _move(self, move: re.Match[str], source: _Operand, target: _Operand, size: int) -> None:
        extension, narrow, suffix = move.groups()
        size = _SIZES.get(narrow or suffix or "", size)
        held = [_FRAME] if source.name == "rsp" and target.name == "rbp" else self._load(source, size)
        self._store(target, [*held, *[0] * (target.size - size if extension == "z" else 0)])

    def _call(self) -> None:
        """A call that is given a stack slot and an optional number copies the number there."""
        slot, given = self.state.get(("rdi", 0)), self.state.get(("rsi", 7))
        if isinstance(slot, tuple) and slot[0] == "&rbp" and isinstance(given, tuple):
            name = f"*{given[0].lstrip('*')}"
            if (name, 8) in self._assumed:
                copy: _Bytes = [(name, n) for n in range(8)]
                self._store(_Operand("*rbp", slot[1]), [*copy, self._assumed[name, 8]])
        self._forget(_CLOBBERED)

    def run(self, text: str) -> None:
        mnemonic, operands = _parse(text)
        if _WRITES_NOTHING.match(mnemonic):
            return
        if not _KEEPS_FLAGS.match(mnemonic):
            self.state.pop(_COMPARED, None)
        size = max([each.size for each in operands], default=0) or _SIZES.get(mnemonic[-1], 8)
        if mnemonic == "call":
            self._call()
        elif mnemonic.startswith("lea") and operands[0].name == "*rbp" and self._is_stack("*rbp"):
            self._store(operands[1], [("&rbp", operands[0].offset)])
        elif mnemonic.startswith("push"):
            self._forget(frozenset(["*rsp"]))
        elif mnemonic in _EXTENDS_INTO:
            self._store(_operand(_EXTENDS_INTO[mnemonic]), [])
        elif _ONLY_FLAGS.match(mnemonic):
            self._compare(mnemonic, operands, size)
        elif (move := _MOVE.match(mnemonic)) and len(operands) == 2:
            self._move(move, operands[0], operands[1], size)
        elif re.fullmatch(r"xor[lq]?|pxor", mnemonic) and operands[0] == operands[1]:
            self._store(operands[1], [0] * size)
        elif mnemonic in ("punpcklqdq", "movhps", "unpcklpd") and operands[1].size:
            self._store(operands[1], self._load(operands[1], 8) + self._load(operands[0], 8))
        elif re.fullmatch(r"shr[lq]?", mnemonic) and operands[0].name == "$" and operands[0].offset % 8 == 0:
            shift = operands[0].offset // 8
            self._store(operands[1], [*self._load(operands[1], size)[shift:], *[0] * shift])
        elif _WRITES_UNNAMED.match(mnemonic):
            self._forget(_CLOBBERED)
            for each in operands:
                self._store(each, [None] * size)
        elif operands:
            self._forget(frozenset(["*rsp"] if mnemonic.startswith("pop") else []))
            self._store(operands[-1], [None] * (1 if mnemonic.startswith("set") else size))


def _given(state: _State) -> set[Content]:
    return {held for held in state.values() if isinstance(held, tuple) and held[0] in REGISTERS}


def _successors(text: str, following: int, state: _State) -> list[int]:
    found = [] if re.match(r"jmp|ret|ud2|notrack", text) else [following]
    jump = re.match(r"(j\w+)\s+(0x[0-9a-f]+)", text)
    if jump and jump[1] in _TAKEN_WHEN and _COMPARED in state:
        return [int(jump[2], 16)] if state[_COMPARED] in _TAKEN_WHEN[jump[1]] else found
    return found + ([int(jump[2], 16)] if jump else [])


def contents_after_call(
    instruction: Callable[[int], tuple[str, int]],
    function: range,
    return_address: int,
    assumed: Mapping[Place, int] | None = None,
    ordinary: frozenset[str] = frozenset(),
) -> dict[Place, Content]:
    """What each register and stack byte holds, on every path to `return_address`.

    `instruction` gives the text and length of the one at an address. `assumed` gives the values of some
    bytes that arguments point to. The words that `ordinary` names, such as "*rdx", are far from overflow.
    """
    start: _State = {(name, n): (name, n) for name in (*REGISTERS, *_VECTORS[:8]) for n in range(8)}
    known, waiting = {function.start: start}, [function.start]
    doubtful: dict[int, _State] = {}  # after a call out of the main line, which may never return

    def reach(pc: int, state: _State, may_be_impossible: bool = False) -> None:
        agreed = dict(state.items() & known[pc].items()) if pc in known else state
        if pc not in function or (pc in known and len(agreed) == len(known[pc])):
            return
        # Paths that really meet keep each argument in the same place.
        if may_be_impossible and pc in known and _given(state) & _given(known[pc]) != _given(agreed):
            return
        known[pc] = agreed
        if pc != return_address and pc not in waiting:
            heapq.heappush(waiting, pc)

    while waiting or doubtful:  # ends, since what is known at each address only shrinks
        if not waiting:
            reach(pc := min(doubtful), doubtful.pop(pc), may_be_impossible=True)
            continue
        pc = heapq.heappop(waiting)
        text, length = instruction(pc)
        machine = _Machine(known[pc], assumed or {}, ordinary)
        machine.run(text)
        if pc > return_address and _parse(text)[0] == "call":
            pc += length
            while pc in function and re.search(r"nop|xchgw?\s+%ax,\s*%ax", instruction(pc)[0]):
                pc += instruction(pc)[1]
            doubtful[pc] = machine.state
        else:
            for each in _successors(text, pc + length, machine.state):
                reach(each, machine.state)
    if return_address not in known:
        raise DbgextError("its arguments could not be followed through its code")
    return known[return_address]
