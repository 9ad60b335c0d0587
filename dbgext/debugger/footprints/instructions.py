"""What each instruction that computes an address does to a Machine. Any other makes its result unknown."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

from dbgext.debugger.footprints.decoding import (
    RAX,
    RBP,
    RCX,
    RDI,
    RDX,
    RSI,
    RSP,
    Address,
    Decoded,
    Operand,
    Register,
    Vector,
)
from dbgext.debugger.footprints.machine import COMPARED, UNKNOWN_FLAGS, Machine
from dbgext.debugger.footprints.numbers import MASKS, WORD, CannotFollow, Number, signed

Action = Callable[..., object]  # takes the machine and the operands

_ONLY_READS = re.compile(r"v?u?comi|v?p?test|k(or)?test|f(?!i?st|nst)|v?ldmxcsr")
_SETS_FLAGS = re.compile(r"v?u?comi|v?p?test|k(or)?test|fu?comi")
_ONLY_WRITES = re.compile(r"v?(p?mov|p?maskmov|p?extr|cvtps2ph|stmxcsr)|kmov|fi?st|fnst")
_KEEPS_FLAGS = re.compile(r"v|cvt|k?mov|pextr|pmov|bswap")
_ON_VALUES = re.compile(r"f|v?cvt|v?(ld|st)mxcsr|popcnt|bswap|movbe|crc32|bt[csr]")
_SHIFTS = {"shl": "left", "sal": "left", "shr": "right", "sar": "signed"}


def _size(operand: Operand) -> int:
    return 8 if operand is None or isinstance(operand, int) else operand.size


def _result(machine: Machine, target: Operand, number: Number, carry: Number = None) -> None:
    """Store a result, and set the flags as if it were compared with 0."""
    machine.put(target, number)
    machine.flags = UNKNOWN_FLAGS if number is None else (signed(number, _size(target)), carry)


def _unknown(machine: Machine, *operands: Operand) -> None:
    reads_first, writes_first, sets_flags = _habits(
        machine.now.mnemonic, type(operands[0]).__name__ if operands else ""
    )
    for operand in operands[not reads_first :]:
        if isinstance(operand, Address):
            machine.get(operand)
    if writes_first:
        machine.put(operands[0], None)
    if sets_flags:
        machine.flags = UNKNOWN_FLAGS


@functools.cache
def _habits(mnemonic: str, first: str) -> tuple[bool, bool, bool]:
    """Return whether an instruction reads and writes its first operand, of that class, and sets the flags."""
    only_reads = bool(_ONLY_READS.match(mnemonic))
    is_integer = first in ("Register", "Address") and mnemonic[0] != "f" and not _KEEPS_FLAGS.match(mnemonic)
    return (
        only_reads or not _ONLY_WRITES.match(mnemonic),
        not only_reads and first in ("Register", "Address", "Vector"),
        is_integer or bool(_SETS_FLAGS.match(mnemonic)),
    )


def _compare_floats(machine: Machine, target: Vector, *sources: Operand) -> None:
    _unknown(machine, target, *sources)
    machine.put_lanes(target, COMPARED)


def _compare_integers(machine: Machine, *operands: Operand) -> None:
    machine.compares_integers |= operands[-1] != operands[-2]  # or else it only sets all bits
    _unknown(machine, *operands)


def _move(machine: Machine, target: Operand, source: Operand) -> None:
    number = machine.get(source)
    is_frame_register = isinstance(target, Register) and target.number in (RSP, RBP)
    if number and source == Register(RSP, 8) and not is_frame_register:
        number = machine.own_root(number)
    machine.put(target, number)


def _load_address(machine: Machine, target: Register, source: Address) -> None:
    number = machine.address_of(source)
    machine.put(target, machine.own_root(number) if number and machine.is_on_stack(number) else number)


def _extend_sign(machine: Machine, target: Operand, source: Operand) -> None:
    number = machine.get(source)
    machine.put(target, None if number is None else signed(number, _size(source)))


def _spread_sign(size: int, machine: Machine) -> None:
    number = machine.registers[RAX]
    machine.put(Register(RDX, size), None if number is None else -(signed(number, size) < 0))


def _immediate(machine: Machine, source: Operand, size: int) -> Number:
    """One debugger prints -1 where the other prints 0xffffffff."""
    return signed(source, size) if isinstance(source, int) else machine.get(source)


def _add(machine: Machine, target: Operand, source: Operand = 1, carried: int = 0) -> None:
    size = _size(target)
    left, right = machine.get(target), _immediate(machine, source, size)
    if left is None or right is None:
        _result(machine, target, None)
    else:
        room = MASKS[size] - (left & MASKS[size]) - (right & MASKS[size]) - carried
        _result(machine, target, left + right + carried, room if (left + right) & MASKS[size] else -1)


def _compare(machine: Machine, target: Operand, source: Operand, borrowed: int = 0) -> Number:
    size, mask = _size(target), MASKS[_size(target)]
    left, right = (0, 0) if target == source else (machine.get(target), _immediate(machine, source, size))
    if left is None or right is None:
        machine.flags = UNKNOWN_FLAGS
        return None
    right += borrowed
    machine.flags = signed(left, size) - signed(right, size), (left & mask) - (right & mask)
    return left - right


def _subtract(machine: Machine, target: Operand, source: Operand = 1, borrowed: int = 0) -> None:
    machine.put(target, _compare(machine, target, source, borrowed))


def _negate(machine: Machine, target: Operand) -> None:
    number = machine.get(target)
    _result(machine, target, number and -number, number and -(number & MASKS[_size(target)]))


def _invert(machine: Machine, target: Operand) -> None:
    number = machine.get(target)
    machine.put(target, None if number is None else ~number)


def _logic(combine: Callable[[int, int], int], machine: Machine, target: Operand, source: Operand) -> None:
    size, is_test = _size(target), machine.now.mnemonic == "test"
    is_cleared = combine is operator.xor and target == source
    left, right = (0, 0) if is_cleared else (machine.get(target), _immediate(machine, source, size))
    number = None if left is None or right is None else combine(left, right) & MASKS[size]
    machine.flags = UNKNOWN_FLAGS if number is None else (signed(number, size), number)
    if left and number and isinstance(source, int) and (combine is operator.or_ or signed(source, size) < 0):
        number = machine.roots.retagged(number, left)  # it aligns a pointer, or adds to an aligned one
    if not is_test:
        machine.put(target, number)


def _on_bits(combine: Callable[..., int], machine: Machine, target: Operand, *sources: Operand) -> None:
    """Run a function of the operands' width in bits and their values."""
    size, numbers = _size(target), [machine.get(each) for each in sources]
    known = [each & MASKS[size] for each in numbers if each is not None]
    number = combine(8 * size, *known) & MASKS[size] if len(known) == len(numbers) else None
    flags = machine.flags
    _result(machine, target, number)
    if machine.now.mnemonic == "rorx":
        machine.flags = flags


def _test_bit(machine: Machine, source: Operand, place: Operand) -> None:
    number, bit = machine.get(source), machine.get(place)
    machine.flags = (
        None,
        None if number is None or bit is None else -(number >> bit % (8 * _size(source)) & 1) or 1,
    )


def _rotated(bits: int, number: int, by: int) -> int:
    return number >> by % bits | number << -by % bits


def _rotate(way: int, machine: Machine, target: Operand, by: Operand = 1) -> None:
    _on_bits(lambda bits, number, count: _rotated(bits, number, way * count), machine, target, target, by)


def _shift(machine: Machine, target: Operand, *sources: Operand) -> None:
    *_, source, by = (target, *(sources or (1,)))
    size, way, flags = _size(target), _SHIFTS[machine.now.mnemonic[:3]], machine.flags
    number, count = machine.get(source), machine.get(by)
    if number is not None and count is not None:
        number, count = (
            signed(number, size) if way == "signed" else number & MASKS[size],
            count % max(32, 8 * size),
        )
        _result(machine, target, number << count & WORD if way == "left" else number >> count)
    else:
        _result(machine, target, None)
    if len(sources) == 2:  # shlx and its like
        machine.flags = flags


def _multiply(machine: Machine, *operands: Operand) -> None:
    size, mnemonic = _size(operands[0]), machine.now.mnemonic
    is_wide = len(operands) == 1 or mnemonic == "mulx"
    implied = Register(RDX if mnemonic == "mulx" else RAX, size)
    left, right = map(machine.get, (implied, operands[-1]) if is_wide else operands[-2:])
    product = None
    if left is not None and right is not None:
        is_signed = mnemonic == "imul"
        product = signed(left, size) * signed(right, size) if is_signed else (left & WORD) * (right & WORD)
    high, low = operands[:2] if mnemonic == "mulx" else (Register(RDX, size), implied)
    machine.put(low if is_wide else operands[0], product and product & WORD)
    if is_wide:
        machine.put(high, product and product >> 8 * size)
    if mnemonic != "mulx":
        machine.flags = UNKNOWN_FLAGS


def _divide(machine: Machine, source: Operand) -> None:
    size = _size(source)
    dividend, divisor = machine.get(Register(RAX, size)), machine.get(source)
    quotient = remainder = None
    if dividend is not None and divisor is not None and divisor & WORD and size > 1:
        is_signed = machine.now.mnemonic == "idiv"
        dividend, divisor = (signed(each, size) if is_signed else each & WORD for each in (dividend, divisor))
        quotient = abs(dividend) // abs(divisor) * (-1 if (dividend < 0) != (divisor < 0) else 1)
        remainder = dividend - quotient * divisor
    machine.put(Register(RAX, size), quotient)
    machine.put(Register(RDX, size), remainder)
    machine.flags = UNKNOWN_FLAGS


def _exchange(machine: Machine, first: Operand, second: Operand) -> None:
    if first == second:  # padding
        return
    old = machine.get(first)
    if machine.now.mnemonic == "xadd":
        _add(machine, first, second)
    else:
        machine.put(first, machine.get(second))
    machine.put(second, old)


def _move_if(condition: str, machine: Machine, target: Operand, source: Operand) -> None:
    number, kept = machine.get(source), machine.get(target)
    is_known = machine.knows(condition)
    machine.put(target, (number if machine.holds(condition) else kept) if is_known else None)


def _set_if(condition: str, machine: Machine, target: Operand) -> None:
    machine.put(target, int(machine.holds(condition)) if machine.knows(condition) else None)


def _with_carry(action: Action, machine: Machine, target: Operand, source: Operand) -> None:
    if machine.knows("b"):
        action(machine, target, source, int(machine.holds("b")))
    else:
        _result(machine, target, None)


def _leave(machine: Machine) -> None:
    machine.put(Register(RSP, 8), machine.registers[RBP])
    machine.registers[RBP] = machine.pop()


def _string(machine: Machine, target: Address, source: Operand) -> None:
    registers, reads = machine.registers, isinstance(source, Address)
    count = registers[RCX] if machine.now.is_repeated else 1
    length = count and (count & WORD) * target.size
    machine.fill(registers[RDI], length, registers[RSI if reads else RAX], reads)
    for number in (RDI, RSI)[: 1 + reads]:
        registers[number] = (start := registers[number]) and start + (length or 0)
    registers[RCX] = 0 if machine.now.is_repeated else registers[RCX]


def _refuse(machine: Machine, *operands: Operand) -> None:
    raise CannotFollow(f"it uses the instruction {machine.now.mnemonic}")


# Compilers also keep pointers and sizes in vector registers, mostly to copy two at a time.


def _move_vector(machine: Machine, target: Operand, source: Operand) -> None:
    machine.put_lanes(target, machine.lanes(source))


def _move_lane(size: int, machine: Machine, target: Operand, source: Operand) -> None:
    number = machine.get(source)
    number = number if number is None or size == 8 else number & MASKS[size]
    machine.put_lanes(target, (number, 0)) if isinstance(target, Vector) else machine.put(target, number)


def _halves(machine: Machine, operand: Operand) -> list[Number]:
    return [lane and lane >> shift & MASKS[4] for lane in machine.lanes(operand) for shift in (0, 32)]


def _put_halves(machine: Machine, target: Operand, halves: list[Number]) -> None:
    pairs = zip(halves[::2], halves[1::2])
    machine.put_lanes(
        target, [None if low is None or high is None else low | high << 32 for low, high in pairs]
    )


def _on_two_vectors(combine: Action, machine: Machine, *operands: Operand) -> None:
    """Run an action that takes a target and two sources, of which SSE leaves out the first."""
    if _size(operands[0]) == 16 and isinstance(operands[0], Vector):
        combine(machine, *(operands if machine.now.mnemonic[0] == "v" else (operands[0], *operands)))
    else:
        _unknown(machine, *operands)


def _unpack(lane: int, machine: Machine, target: Operand, first: Operand, second: Operand) -> None:
    machine.put_lanes(target, (machine.lanes(first)[lane], machine.lanes(second)[lane]))


def _unpack_halves(machine: Machine, target: Operand, first: Operand, second: Operand) -> None:
    left, right = _halves(machine, first), _halves(machine, second)
    _put_halves(machine, target, [left[0], right[0], left[1], right[1]])


def _insert_lane(machine: Machine, target: Operand, first: Operand, source: Operand, place: int) -> None:
    lanes = list(machine.lanes(first))
    lanes[place % 2] = machine.get(source)
    machine.put_lanes(target, lanes)


def _insert_half(machine: Machine, target: Operand, first: Operand, source: Operand, place: int) -> None:
    halves = _halves(machine, first)
    halves[place % 4] = machine.get(source)
    _put_halves(machine, target, halves)


def _shuffle_lanes(machine: Machine, target: Operand, first: Operand, second: Operand, order: int) -> None:
    machine.put_lanes(target, (machine.lanes(first)[order & 1], machine.lanes(second)[order >> 1 & 1]))


def _shuffle_halves(machine: Machine, target: Operand, source: Operand, order: int) -> None:
    halves = _halves(machine, source)
    _put_halves(
        machine, target, [halves[at // 4 * 4 + (order >> at % 4 * 2 & 3)] for at in range(len(halves))]
    )


def _add_halves(machine: Machine, target: Operand, *sources: Operand) -> None:
    pairs = zip(*(_halves(machine, each) for each in (target, *sources)[-2:]))
    sums = [None if left is None or right is None else left + right & MASKS[4] for left, right in pairs]
    _put_halves(machine, target, sums)


def _extract_half(machine: Machine, target: Operand, source: Operand, place: int) -> None:
    machine.put(target, _halves(machine, source)[place % 4])


def _add_lanes(machine: Machine, target: Operand, *sources: Operand) -> None:
    pairs = zip(*map(machine.lanes, (target, *sources)[-2:]))
    machine.put_lanes(
        target, [None if left is None or right is None else left + right for left, right in pairs]
    )


def _clear(machine: Machine, *operands: Operand) -> None:
    if operands[-1] == operands[-2]:
        machine.put_lanes(operands[0], [0] * 8)
    else:
        _unknown(machine, *operands)


def _insert_upper(machine: Machine, target: Operand, first: Operand, source: Operand, place: int) -> None:
    lanes = list(machine.lanes(first))
    lanes[2 * place : 2 * place + 2] = machine.lanes(source)
    machine.put_lanes(target, lanes)


def _extract(count: int, machine: Machine, target: Operand, source: Operand, place: int) -> None:
    lanes = machine.lanes(source)[count * place :][:count]
    machine.put_lanes(target, lanes) if count > 1 else machine.put(target, lanes[0])


def _move_upper(machine: Machine, *operands: Operand) -> None:
    if isinstance(operands[0], Address):
        _extract(1, machine, operands[0], operands[1], 1)
    else:
        _on_two_vectors(functools.partial(_unpack, 0), machine, *operands)


def _broadcast_half(machine: Machine, target: Operand, source: Operand) -> None:
    number = machine.get(source)
    _put_halves(machine, target, [number and number & MASKS[4]] * 16)


def _broadcast(machine: Machine, target: Operand, source: Operand) -> None:
    is_one_lane = _size(target) == 16 or "broadcast" in machine.now.mnemonic
    machine.put_lanes(target, [machine.get(source)] * 8) if is_one_lane else _unknown(machine, target, source)


_with = functools.partial
_ACTIONS: list[tuple[str, Action]] = [
    (r"nop\w*|endbr64|prefetch\w*|vzeroupper|pause|[lms]fence|cld", lambda machine, *operands: None),
    (r"mov|movabs|movzx", _move),
    (r"lea", _load_address),
    (r"movsxd?", _extend_sign),
    (r"cdqe", lambda machine: _extend_sign(machine, Register(RAX, 8), Register(RAX, 4))),
    (r"cwde", lambda machine: _extend_sign(machine, Register(RAX, 4), Register(RAX, 2))),
    (r"cdq", _with(_spread_sign, 4)),
    (r"cqo", _with(_spread_sign, 8)),
    (r"add|inc", _add),
    (r"sub|dec", _subtract),
    (r"adc", _with(_with_carry, _add)),
    (r"sbb", _with(_with_carry, _subtract)),
    (r"cmp", _compare),
    (r"neg", _negate),
    (r"not", _invert),
    (r"and|test", _with(_logic, operator.and_)),
    (r"or", _with(_logic, operator.or_)),
    (r"xor", _with(_logic, operator.xor)),
    (r"s[ah][lr]x?", _shift),
    (r"andn", _with(_on_bits, lambda bits, left, right: ~left & right)),
    (r"bzhi", _with(_on_bits, lambda bits, number, count: number % (1 << (count & 0xFF)))),
    (
        r"bextr",
        _with(_on_bits, lambda bits, number, part: (number >> (part & 0xFF)) % (1 << (part >> 8 & 0xFF))),
    ),
    (r"bsr", _with(_on_bits, lambda bits, number: number.bit_length() - 1)),
    (r"lzcnt", _with(_on_bits, lambda bits, number: bits - number.bit_length())),
    (r"bsf|tzcnt", _with(_on_bits, lambda bits, number: (number & -number or 1 << bits).bit_length() - 1)),
    (r"rorx", _with(_on_bits, _rotated)),
    (r"ror", _with(_rotate, 1)),
    (r"rol", _with(_rotate, -1)),
    (r"bt", _test_bit),
    (r"i?mul|mulx", _multiply),
    (r"i?div", _divide),
    (r"xchg|xadd", _exchange),
    (r"push", lambda machine, source: machine.push(machine.get(source))),
    (r"pop", lambda machine, target: machine.put(target, machine.pop())),
    (r"leave", _leave),
    (r"v?p?scatter\w+", _refuse),
    (r"v?mov([au]p[sd]|dq[au]\d*)", _move_vector),
    (r"vcmp\w*[ps][sd]", _compare_floats),
    (r"v?pcmp\w+", _compare_integers),
    (r"v?movq", _with(_move_lane, 8)),
    (r"v?movd", _with(_move_lane, 4)),
    (r"v?(punpcklqdq|unpcklpd|movlhps)", _with(_on_two_vectors, _with(_unpack, 0))),
    (r"v?(punpckhqdq|unpckhpd)", _with(_on_two_vectors, _with(_unpack, 1))),
    (
        r"v?movhlps",
        _with(_on_two_vectors, lambda machine, to, first, second: _unpack(1, machine, to, second, first)),
    ),
    (r"v?punpckldq", _with(_on_two_vectors, _unpack_halves)),
    (r"v?pinsrq", _with(_on_two_vectors, _insert_lane)),
    (r"v?pinsrd", _with(_on_two_vectors, _insert_half)),
    (r"v?shufpd", _with(_on_two_vectors, _shuffle_lanes)),
    (r"v?paddq", _add_lanes),
    (r"v?paddd", _add_halves),
    (r"v?pshufd", _shuffle_halves),
    (r"v?pextrd", _extract_half),
    (r"vpbroadcastd", _broadcast_half),
    (r"v?(pxor[dq]?|xorp[sd])", _clear),
    (r"vinsert[fi](128|64x2|32x4)", _insert_upper),
    (r"vextract[fi](128|64x2|32x4)", _with(_extract, 2)),
    (r"v?pextrq", _with(_extract, 1)),
    (r"v?movhp[sd]", _move_upper),
    (r"v?movddup|vpbroadcastq", _broadcast),
]


def action_for(instruction: Decoded) -> Action:
    """Return what an instruction does, unless it jumps, calls or returns."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if instruction.mask is not None and not mnemonic.startswith("vcmp"):
        return _unknown
    if found := re.fullmatch(r"(cmov|set)(\w+)", mnemonic):
        return _with(_move_if if found[1] == "cmov" else _set_if, found[2])
    if re.fullmatch(r"(mov|sto)s[bwdq]?", mnemonic) and not any(
        isinstance(each, Vector) for each in operands
    ):
        return _string
    # An integer that is unknown only for want of a rule would be taken for one that depends on the values.
    is_on_integers = not (_ON_VALUES.match(mnemonic) or any(isinstance(each, Vector) for each in operands))
    otherwise = _refuse if is_on_integers else _unknown
    return next((action for pattern, action in _ACTIONS if re.fullmatch(pattern, mnemonic)), otherwise)
