"""What cuda-gdb adds to GDB: a focus on one thread of a kernel, and types that name their memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator

import gdb

from dbgext.debugger.host.spaces import GENERIC, LARGEST_OFFSET, OWN_SPACES, REGISTER, address_in
from dbgext.support.errors import DbgextError, UnreadableMemory

_GPU_ARCHITECTURE = "m68k"  # cuda-gdb borrows this name
_NO_COMMAND = "attached-for-dbgext"
_POINTERS = (gdb.TYPE_CODE_PTR, gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF)
_SLOT_BYTES, _MOST_SLOTS = LARGEST_OFFSET + 1, 4096
_slots = itertools.cycle(range(_MOST_SLOTS))
_held: dict[int, bytes] = {}  # copies of values that lie in registers, by slot


@functools.cache
def is_cuda_gdb() -> bool:
    try:
        gdb.parameter("cuda api_failures")
    except RuntimeError:
        return False
    return True


def is_in_kernel() -> bool:
    try:
        return is_cuda_gdb() and gdb.selected_frame().architecture().name() == _GPU_ARCHITECTURE
    except gdb.error:  # there is no frame
        return False


@contextlib.contextmanager
def attaching() -> Iterator[None]:
    """End cuda-gdb 13's wait after an attach, with an unknown command.

    For five seconds it waits for a GPU, and takes commands meanwhile. At the end of its input it would quit.
    """
    if is_cuda_gdb():
        read_end, write_end = os.pipe()
        os.write(write_end, f"{_NO_COMMAND}\n".encode())
        os.dup2(read_end, 0)
    try:
        yield
    except DbgextError as error:
        if _NO_COMMAND not in error.cause:
            raise


def read_all_but_the_driver() -> None:
    """Read the symbols of new libraries. With the driver's, cuda-gdb would begin to debug the GPU.

    It would then suspend the GPU at every stop, and kill a program whose kernel fails.
    """
    listing = gdb.execute("info sharedlibrary", to_string=True)
    for name in re.findall(r"\sNo\s+.*/(.*)$", listing, re.MULTILINE):
        if not name.startswith("libcuda.so"):
            gdb.execute(f"sharedlibrary /{re.sub(r'[^A-Za-z0-9_-]', '.', name)}$", to_string=True)


def space_of(holder: gdb.Type) -> str:
    """Return the memory that a value of this type lies in. Only the type's spelling tells."""
    holder = holder.strip_typedefs()
    while holder.code == gdb.TYPE_CODE_ARRAY:
        holder = holder.target().strip_typedefs()
    # `@shared float * @local` is a pointer that lies in local memory.
    found = re.search(r"@(\w+)$" if holder.code in _POINTERS else r"^[a-z ]*@(\w+)", str(holder))
    return found[1] if found and found[1] in OWN_SPACES else GENERIC


def _bytes_of(value: gdb.Value) -> bytes:
    holder = value.type.strip_typedefs()
    if holder.code == gdb.TYPE_CODE_ARRAY:  # a cast would need its address
        low, high = holder.range()
        return b"".join(_bytes_of(value[number]) for number in range(low, high + 1))
    raw = value.cast(gdb.lookup_type("unsigned char").array(holder.sizeof - 1))
    return bytes(int(raw[number]) for number in range(holder.sizeof))


def held_address(value: gdb.Value) -> int | None:
    """Copy a value that is in no memory, and return an address at which `read` finds it."""
    try:
        if value.is_optimized_out:
            return None
        contents, slot = _bytes_of(value), next(_slots)
    except gdb.error:
        return None
    _held[slot] = contents
    return address_in(REGISTER, slot * _SLOT_BYTES)


def _memory_regions() -> set[str]:
    return set(re.findall(r"^\d+", gdb.execute("info mem", to_string=True), re.MULTILINE))


@contextlib.contextmanager
def _without_host_memory() -> Iterator[None]:
    """When the device refuses a read, cuda-gdb silently tries the same address on the host."""
    if _memory_regions():
        raise DbgextError("a kernel's memory cannot be read while `mem` regions are set", "use `delete mem`")
    gdb.execute("mem 0 0 wo", to_string=True)
    try:
        yield
    finally:
        gdb.execute(f"delete mem {' '.join(_memory_regions())}", to_string=True)


def read(space: str, offset: int, length: int) -> bytes:
    """Read what the thread in focus sees. `Inferior.read_memory` reaches only the host."""
    if space == REGISTER:
        slot, start = divmod(offset, _SLOT_BYTES)
        if len(found := _held.get(slot, b"")[start : start + length]) < length:
            raise UnreadableMemory(offset)
        return found
    try:
        with gdb.with_parameter("max-value-size", "unlimited"):
            value = gdb.parse_and_eval(f"*(@{space} unsigned char (*)[{length}]) {offset:#x}")
            with _without_host_memory():
                value.fetch_lazy()
            return value.string("latin-1", length=length).encode("latin-1")
    except gdb.error:
        raise UnreadableMemory(offset) from None
