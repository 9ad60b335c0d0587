"""The type, message and operator of a C++ exception that is being thrown, read without a call."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.unhooked import has_its_arguments
from dbgext.debugger.host.base import Thread
from dbgext.native.rtti import bases_of, type_name
from dbgext.native.runtimes import runtimes
from dbgext.native.stack import argument, innermost_frame, places_from
from dbgext.native.x86 import MemoryOperand, memory_operand, split_operands
from dbgext.support.demangle import short_name, template_name
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.memory import Memory

# Every throw passes the second, but the first stops nearer to the code that throws.
THROW, RAISE = "__cxa_throw", "_Unwind_RaiseException"

# The Itanium ABI's header, as offsets from the `_Unwind_Exception` at its end.
_TYPE, _OBJECT = -80, 32
# `std::rethrow_exception` raises a header that only points to the object, in libstdc++ and in libc++.
_DEPENDENT = {b"\x01++CCUNG": -80, b"\x01++CGNLC": -88}
_PRIMARY = (b"\0++CCUNG", b"\0++CGNLC")

_NUMBERS = {
    "bool": "?", "char": "b", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H",
    "int": "i", "unsigned int": "I", "long": "q", "unsigned long": "Q", "long long": "q",
    "unsigned long long": "Q", "float": "f", "double": "d",
}  # fmt: skip
# Where the message lies in classes whose `what` adds a backtrace to it.
_FRAMEWORKS = {
    "c10::Error": 8,
    "common::enforce::EnforceNotMet": 48,
    "phi::enforce::EnforceNotMet": 48,
    "paddle::platform::EnforceNotMet": 48,
}
_MESSAGES = {
    **_FRAMEWORKS,
    "std::runtime_error": 8,
    "std::logic_error": 8,
    "std::basic_string": 0,
    "std::string": 0,
}
_WHAT_SLOT, _GETTER_INSTRUCTIONS, _STRING_BYTES = 2, 20, 24
_MOST_BYTES = 4000


def _text(memory: Memory, address: int) -> str | None:
    """Return the C string at an address, if it is readable text."""
    data = b""
    with contextlib.suppress(UnreadableMemory):
        while b"\0" not in data and len(data) < _MOST_BYTES:
            data += memory.read(address + len(data), 64 - (address + len(data)) % 64)
    text = data.partition(b"\0")[0].decode("utf-8", "replace") + "..." * (b"\0" not in data)
    return text if data and not re.search(r"[\0-\x08\x0e-\x1a]|\ufffd.*\ufffd", text) else None


def _string(memory: Memory, address: int) -> str | None:
    """Return a `char*` or a std::string. That of libstdc++ begins with a `char*`."""
    first, size, pointer = memory.unpack("QQQ", address)
    if (text := _text(memory, first)) is not None:
        return text
    is_long = first & 1  # in libc++, whose short strings lie after a byte that holds their size
    text, size = (_text(memory, pointer), size) if is_long else (_text(memory, address + 1), first % 256 // 2)
    return text if text and (len(text.encode()) == size or size >= _MOST_BYTES) else None


def _instructions(process: Debuggee, pc: int) -> Iterator[tuple[str, int]]:
    """Yield each instruction of a short function, and the address after it."""
    for _ in range(_GETTER_INSTRUCTIONS):
        text, length = process.host.instruction(pc)
        pc += length
        yield text, pc
        if re.match(r"ret|jmp", text):
            return
    raise DbgextError("it is not a getter")


def _what(process: Debuggee, exception: int) -> str | None:
    """Return what `what` would, if its code only returns a constant or one member."""
    memory, owner, loaded = process.memory, exception, None
    constants, members, calls = list[int](), list[int](), 0
    for text, following in _instructions(process, memory.pointer(memory.pointer(exception) + 8 * _WHAT_SLOT)):
        (mnemonic, operands), place = split_operands(text), memory_operand(text)
        calls += mnemonic.startswith(("call", "jmp"))
        if not place and re.match(r"(add|mov)\w* \$0x\w+, ?%[re](ax|di)$", text):
            base = operands[1][1:] if mnemonic.startswith("add") else None
            place = MemoryOperand(int(operands[0][1:], 16), base, None, 1)
        if place is None or place.base in ("rsp", "rbp"):
            continue
        if place.index_register or (place.base == "rip" and not mnemonic.startswith("lea")):
            return None
        if place.base in (None, "rip"):
            constants.append(place.displacement + (following if place.base else 0))
            continue
        if place.base == loaded:  # the member points to the object that has the text
            owner, members = memory.pointer(owner + members[-1]), []
        members.append(place.displacement)
        loaded = operands[-1][1:] if mnemonic.startswith("mov") else None
    if len(constants) == 1 and not (members or calls):
        return _text(memory, constants[0])
    if constants or not members or calls > 1 or max(members) - min(members) >= _STRING_BYTES:
        return None
    if (member := owner + min(members)) == exception:
        return None
    found = _string(memory, member)
    return _text(memory, member) if found is None and not (calls or loaded) else found  # a `char[]`


def _message(process: Debuggee, type_info: int, address: int) -> str | None:
    memory, name = process.memory, type_name(process.memory, type_info)
    if name in _NUMBERS:
        (value,) = memory.unpack(_NUMBERS[name], address)
        return f"{value:.7g}" if name == "float" else str(value).lower()
    if name in ("char const*", "char*"):
        return _text(memory, memory.pointer(address))
    bases = {template_name(base): at for base, at in bases_of(memory, type_info, address)}
    if (
        "std::exception" in bases
        and bases.keys().isdisjoint(_FRAMEWORKS)
        and process.architecture == "x86_64"
    ):
        with contextlib.suppress(DbgextError):
            if (text := _what(process, bases["std::exception"])) is not None:
                return text
    return next(
        (_string(memory, at + _MESSAGES[base]) for base, at in bases.items() if base in _MESSAGES), None
    )


def is_new_throw(process: Debuggee, thread: Thread) -> bool:
    """Whether a thread at RAISE throws again, as opposed to having come from THROW or another language."""
    caller = innermost_frame(process, thread).caller()
    if caller and (process.function_at(caller.place) or "").startswith(THROW):
        return False
    try:
        return process.memory.read(_arguments(process, thread, 1)[0], 8) in (*_PRIMARY, *_DEPENDENT)
    except DbgextError:
        return True


def _arguments(process: Debuggee, thread: Thread, count: int) -> list[int]:
    pc = thread.register("pc")
    module = process.module_at(pc)
    function = module.symbol_at(pc) if module else None
    if function and process.architecture == "x86_64" and not has_its_arguments(process, function, pc, count):
        raise DbgextError("the debugger stopped too late in the function that throws")
    return [argument(process, thread, number) for number in range(count)]


def describe_thrown(process: Debuggee, thread: Thread, function: str) -> str:
    """Return the type and message of what a thread throws that is at THROW or RAISE. It never raises."""
    memory = process.memory
    try:
        if function == THROW:
            address, type_info = _arguments(process, thread, 2)
        else:
            (header,) = _arguments(process, thread, 1)
            primary = _DEPENDENT.get(memory.read(header, 8))
            address = memory.pointer(header + primary) if primary else header + _OBJECT
            type_info = memory.pointer(address - _OBJECT + _TYPE)
        name = type_name(memory, type_info)
    except DbgextError as error:
        return f"an exception that cannot be read ({error.cause})"
    message = None
    with contextlib.suppress(DbgextError):
        message = _message(process, type_info, address)
    name = re.sub(r"^std::(__\w+::)?basic_string<char,.*", "std::string", name)
    return f"{name}: {message.strip()}" if message else name


def operator_on_stack(process: Debuggee, thread: Thread) -> Call | None:
    """Return the operator that a thread's frames name. Some check their arguments before a hook sees them."""
    patterns = [each.operator_frame for each in runtimes().values() if each.operator_frame]
    places = list(places_from(innermost_frame(process, thread)))
    for place in reversed(places):
        function = short_name(process.function_at(place) or "")
        if found := next(filter(None, (re.fullmatch(each, function) for each in patterns)), None):
            return Call(found[1], thread.id, Origins(process, OperatorSink()).of(thread, places))
    return None
