"""x86-64 instructions, parsed from Intel syntax, which spells out each access's size."""

from __future__ import annotations

import re
from typing import NamedTuple, Union

from dbgext.debugger.control.debuggee import Debuggee

REGISTERS = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11 = range(12)
MAYBE_FLOATS = "maybe"

_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "tbyte": 10, "xmmword": 16, "ymmword": 32}
_SIZES.update(zmmword=64, oword=16)
_PREFIXES = re.compile(r"^((notrack|bnd|lock|rep\w*|data16|cs|ds|rex\S*|addr32|\{\w+\})(\s+|$))+")
_MEMORY = re.compile(r"(?:(\w+) (?:ptr|bcst) )?(?:(\w\w):)?\[?([^]]*)")
_FIRST_MASK = 32
_CANARY = "0x28"


class Register(NamedTuple):
    number: int
    size: int
    shift: int = 0  # 8 for ah


class Vector(NamedTuple):
    number: int
    size: int


class Address(NamedTuple):
    size: int
    base: int | None
    scaled: int | None
    scale: int
    displacement: int  # with the instruction's own address, if it is relative to that
    is_known: bool = True  # not a thread's own variable, and not one for each lane


Operand = Union[Register, Vector, Address, int, None]  # None is a register that holds no address


class Decoded(NamedTuple):
    pc: int
    following: int
    mnemonic: str
    operands: tuple[Operand, ...]
    is_repeated: bool
    mask: int | None  # the number of the vector register that says which lanes it accesses
    floats: str | None  # the type of the numbers that it works on, if it tells


def _general_registers() -> dict[str, Register]:
    found = {}
    for number, name in enumerate(REGISTERS):
        stem = name[1:]
        parts = (
            (f"{name}d", f"{name}w", f"{name}b")
            if number >= R8
            else (f"e{stem}", stem, f"{stem.rstrip('x')}l")
        )
        found.update({part: Register(number, size) for part, size in zip((name, *parts), (8, 4, 2, 1))})
    return {**found, **{f"{REGISTERS[number][1]}h": Register(number, 1, 8) for number in range(4)}}


_GENERAL = _general_registers()


def _address(text: str, following: int) -> Address | int:
    found = _MEMORY.match(text)
    assert found
    size, segment, terms = found.groups()
    if segment == "fs" and terms == _CANARY:
        return 0  # any number will do, since it is only compared with itself
    base = scaled = None
    scale, displacement, is_known = 1, 0, segment not in ("fs", "gs")
    for term in re.findall(r"-?[^+-]+", terms.replace(" ", "")):
        *factor, name = sorted(term.split("*"))  # a digit sorts before a letter
        if name == "rip":
            displacement += following
        elif name in _GENERAL and base is None and not factor:
            base = _GENERAL[name].number
        elif name in _GENERAL:
            scaled, scale = _GENERAL[name].number, int(factor[0]) if factor else 1
        elif "mm" in name:
            is_known = False
        elif name != "riz":
            displacement += int(name, 0)
    displacement = (displacement + (1 << 63)) % (1 << 64) - (1 << 63)
    return Address(_SIZES.get(size, 0), base, scaled, scale, displacement, is_known)


def _operand(text: str, following: int) -> Operand:
    if text in _GENERAL:
        return _GENERAL[text]
    if vector := re.fullmatch(r"([xyz]mm)(\d+)", text):
        return Vector(int(vector[2]), _SIZES[f"{vector[1]}word"])
    if re.fullmatch(r"k\d", text):
        return Vector(_FIRST_MASK + int(text[1]), 8)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return int(text, 0)
    return _address(text, following) if "[" in text or ":" in text else None


def _floats(mnemonic: str) -> str | None:
    """Compilers also move, shuffle and mask integers with the instructions for packed floats."""
    if re.fullmatch(r"v?((mask)?mov\w*|xor|and|andn|or|shuf|unpck.)p[sd]", mnemonic):
        return MAYBE_FLOATS
    if re.match(r"v?cvt(u?dq2|u?si2|ph2|ps2ph)", mnemonic):  # integers, or halves that are declared as those
        return None
    found = (
        None if mnemonic.lstrip("v").startswith("p") else re.search(r"cvtt?[sp]([sd])2|[sp]([sd])$", mnemonic)
    )
    return found and {"s": "float32", "d": "float64"}[found[1] or found[2]]


def decoded(process: Debuggee, pc: int) -> Decoded:
    """Return the instruction at an address."""
    whole, length = process.host.instruction(pc, "intel")
    text = _PREFIXES.sub("", " ".join(whole.lower().partition("<")[0].split()))
    mnemonic, _, rest = re.sub(r"\s*\{[^}]*\}", "", text).partition(" ")
    operands = tuple(_operand(each.strip(), pc + length) for each in rest.split(",") if each.strip())
    named = re.search(r"\{(k\d)\}", text)
    mask = operands[1] if "maskmov" in mnemonic else named and _operand(named[1], 0)
    number = mask.number if isinstance(mask, Vector) else None
    return Decoded(
        pc, pc + length, mnemonic or "nop", operands, whole.startswith("rep"), number, _floats(mnemonic)
    )
