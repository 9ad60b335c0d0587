"""Which SIMD lanes of a trapping x86 instruction raised the exception, and from what operands."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.traps import Lane
from dbgext.debugger.host.base import Thread
from dbgext.native.x86 import memory_operand, split_operands
from dbgext.support.errors import DbgextError
from dbgext.support.places import Instruction
from dbgext.tensor.memory import Memory

_ARITHMETIC = re.compile(r"v?(?P<op>add|sub|mul|div|min|max|sqrt|cmp\w*?|u?comi)(?P<form>[ps][sd])$")
_FUSED = re.compile(r"vf(?P<negated>n?)m(?P<op>add|sub)(?P<order>132|213|231)(?P<form>[ps][sd])$")
_CONVERSION = re.compile(r"v?cvtt?(?P<form>[ps][sd])2(?P<target>u?si|u?dq|u?qq|ps|ss|ph)[lqxy]?$")
_REGISTER_BYTES = {"x": 16, "y": 32, "z": 64}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_FLOAT32 = (2.0**-126, 2.0**128)  # the smallest normal value, and the first that overflows
_FLOAT64 = (2.0**-1022, math.inf)


class _Operation(NamedTuple):
    """`sources` index the instruction's operands in Intel's order, the destination first."""

    sources: tuple[int, ...]
    formula: str
    compute: Callable[..., float] | None  # None when a NaN operand is itself the fault
    limits: tuple[float, float]


def _divide(a: float, b: float) -> float:
    return a / b if b else math.nan if a == 0 or a != a else math.inf


_COMPUTE: dict[str, Callable[..., float]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "sqrt": lambda a: math.sqrt(a) if a >= 0 else math.nan,
}


def _operation(mnemonic: str, count: int) -> tuple[_Operation, str] | None:
    found = _ARITHMETIC.match(mnemonic) or _FUSED.match(mnemonic) or _CONVERSION.match(mnemonic)
    if found is None:
        return None
    form, last = found["form"], count - 1
    limits = _FLOAT32 if form[1] == "s" else _FLOAT64
    if found.re is _CONVERSION:
        target = found["target"]
        if target in ("ps", "ss", "ph"):
            narrow = (2.0**-14, 65520.0) if target == "ph" else _FLOAT32
            return _Operation((last,), f"float{16 if target == 'ph' else 32}({{}})", float, narrow), form
        bound = 2.0 ** (63 if "q" in mnemonic.rpartition("2")[2].replace("dq", "") else 31)
        return _Operation((last,), "int({})", lambda a: a if -bound <= a < bound else math.nan, limits), form
    if found.re is _FUSED:
        sign, negate = found["op"], -1.0 if found["negated"] else 1.0
        formula = ("-({} * {})" if found["negated"] else "{} * {}") + f" {_SYMBOLS[sign]} {{}}"
        order = tuple(int(digit) - 1 for digit in found["order"])
        return _Operation(order, formula, lambda a, b, c: _COMPUTE[sign](negate * a * b, c), limits), form
    op = found["op"]
    if op == "sqrt":
        return _Operation((last,), "sqrt({})", _COMPUTE[op], limits), form
    formula = (
        f"{{}} {_SYMBOLS[op]} {{}}"
        if op in _SYMBOLS
        else f"{op if op in ('min', 'max') else 'compare'}({{}}, {{}})"
    )
    return _Operation((last - 1, last), formula, _COMPUTE.get(op), limits), form


def _raises(operation: _Operation, values: list[float], is_signalling: bool, input_floor: float) -> set[str]:
    raised = {"denormal"} if any(0 < abs(value) < input_floor for value in values) else set()
    has_nan = any(map(math.isnan, values))
    if operation.compute is None or has_nan:
        converts = operation.formula.startswith("int")
        return (
            raised | {"invalid"}
            if is_signalling or (has_nan and (converts or not operation.compute))
            else raised
        )
    result, (smallest, too_large) = operation.compute(*values), operation.limits
    if math.isnan(result):
        return raised | {"invalid"}
    if operation.compute is _divide and values[1] == 0:
        return raised | {"divzero"} if math.isfinite(values[0]) else raised
    if abs(result) >= too_large and all(map(math.isfinite, values)):
        return raised | {"overflow"}
    return raised | {"underflow"} if 0 < abs(result) < smallest else raised


def _is_signalling(raw: bytes) -> bool:
    bits, quiet = int.from_bytes(raw, "little"), 22 if len(raw) == 4 else 51
    return math.isnan(struct.unpack("<f" if len(raw) == 4 else "<d", raw)[0]) and not bits >> quiet & 1


def _text(value: float, size: int) -> str:
    """The shortest digits that give the same value back."""
    if size == 4 and math.isfinite(value):
        guesses = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return repr(next((each for each in guesses if abs(each - value) <= abs(value) * 2.0**-25), value))
    return repr(value)


def _simd_lanes(
    memory: Memory, thread: Thread, pc: int, instruction: Instruction, kinds: list[str]
) -> list[Lane]:
    text = instruction.text
    mnemonic, operands = split_operands(re.sub(r"\{[^}]*\},?", lambda m: "," * m[0].endswith(","), text))
    operands = [each for each in reversed(operands) if each and not each.startswith("$")]
    if mnemonic.endswith("2si") and operands[0].startswith("%r") and not operands[0].endswith("d"):
        mnemonic += "q"
    decoded = _operation(mnemonic, len(operands))
    if decoded is None:
        return []
    operation, form = decoded
    size = 4 if form[1] == "s" else 8
    widths = [_REGISTER_BYTES[each[1]] for each in operands if re.match(r"%[xyz]mm", each)]
    count = max(widths, default=size) // size if form[0] == "p" else 1
    place = memory_operand(text)
    address = place.address(thread, pc + instruction.length) if place else None
    step = 0 if "{1to" in text else size

    def lanes_of(operand: str) -> list[bytes]:
        if operand.startswith("%") and "(" not in operand:
            data = thread.wide_register(operand[1:])
            return [data[size * lane : size * (lane + 1)] for lane in range(count)]
        if address is None:
            raise DbgextError(f"cannot locate {operand}")
        return [
            memory.read(address + step * lane, size) if active >> lane & 1 else b"" for lane in range(count)
        ]

    mask = re.search(r"\{%(k\d)\}", text)
    active = int.from_bytes(thread.wide_register(mask[1]), "little") if mask else -1
    lanes = []
    for number, raws in enumerate(zip(*(lanes_of(operands[source]) for source in operation.sources))):
        if active >> number & 1:
            values = [struct.unpack("<f" if size == 4 else "<d", raw)[0] for raw in raws]
            floor = (_FLOAT32 if size == 4 else _FLOAT64)[0]
            if _raises(operation, values, any(map(_is_signalling, raws)), floor).intersection(kinds):
                formula = operation.formula.format(*(_text(value, size) for value in values))
                at = None if address is None else address + step * number
                lanes.append(Lane(number if count > 1 else None, formula, tuple(values), at))
    return lanes


def _extended(raw: bytes) -> float:
    fraction, top = struct.unpack("<QH", raw[:10])
    sign, exponent = -1.0 if top >> 15 else 1.0, top & 0x7FFF
    if exponent == 0x7FFF:
        return sign * math.inf if fraction == 1 << 63 else math.nan
    return sign * math.ldexp(fraction, exponent - 16446) if exponent < 16383 + 1023 else sign * math.inf


def x87_lane(memory: Memory, thread: Thread, instruction: Instruction, address: int) -> list[Lane]:
    """The operands only: assemblers disagree on the direction of fsub and fdiv."""
    mnemonic, operands = split_operands(instruction.text)
    try:
        values = {"st0": _extended(thread.wide_register("st0"))}
        if other := re.search(r"%st\(([1-7])\)", instruction.text):
            values[f"st{other[1]}"] = _extended(thread.wide_register(f"st{other[1]}"))
        in_memory = re.fullmatch(r"f(add|sub|mul|div)r?([sl])", mnemonic) if operands else None
        if in_memory:
            values["memory"] = memory.unpack("f" if in_memory[2] == "s" else "d", address)[0]
    except DbgextError:
        return []
    formula = ", ".join(f"{name} = {value!r}" for name, value in values.items())
    return [Lane(None, formula, tuple(values.values()), address if in_memory else None)]


def guilty_lanes(
    memory: Memory, thread: Thread, pc: int, instruction: Instruction, kinds: list[str]
) -> list[Lane]:
    """Empty when the instruction, or one of its registers, is not known."""
    try:
        return _simd_lanes(memory, thread, pc, instruction, kinds)
    except (DbgextError, IndexError, struct.error):
        return []
