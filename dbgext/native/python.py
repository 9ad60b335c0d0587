"""The Python stack of a thread in the debugged program."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Module, Process
from dbgext.native.python_lines import line_at
from dbgext.native.python_objects import PythonObjects
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError

_VERSIONED = re.compile(r"(?:lib)?python3\.(\d+)(t?)(?:$|\.so)")
_IMPORT_SUFFIX = re.compile(rb"\.cpython-3(\d+)(t?)-")  # of the extension modules that it loads
_MAX_FRAMES = 300
_MAX_CODES = 20_000
_UNTAGGED = ~3  # 3.14 keeps flags in the low bits of references on the stack
_C_SHIM = 3  # frames with this owner or above belong to the interpreter itself


def _queries(minor: int) -> dict[str, str]:
    """Each version's name for the same things."""
    state, frame = "PyThreadState", "_PyInterpreterFrame" if minor >= 11 else "PyFrameObject"
    queries = {
        "interpreter": "_PyRuntimeState.interpreters.head",
        "first_thread": f"PyInterpreterState.{'threads.head' if minor >= 11 else 'tstate_head'}",
        "next_thread": f"{state}.next",
        "thread_id": f"{state}.{'native_thread_id' if minor >= 11 else 'thread_id'}",
        "frame": f"{state}.{'current_frame' if minor >= 13 else 'cframe' if minor >= 11 else 'frame'}",
        "code": f"{frame}.{'f_executable' if minor >= 13 else 'f_code'}",
        "caller": f"{frame}.{'previous' if minor >= 11 else 'f_back'}",
        "position": f"{frame}.{'instr_ptr' if minor >= 13 else 'prev_instr' if minor >= 11 else 'f_lasti'}",
        "locals": f"{frame}.{'localsplus' if minor >= 11 else 'f_localsplus'}",
        "file": "PyCodeObject.co_filename",
        "name": "PyCodeObject.co_name",
        "first_line": "PyCodeObject.co_firstlineno",
        "lines": f"PyCodeObject.{'co_linetable' if minor >= 10 else 'co_lnotab'}",
        "dict_offset": "PyTypeObject.tp_dictoffset",
    }
    if minor >= 11:
        queries.update(bytecode="PyCodeObject.co_code_adaptive", owner=f"{frame}.owner")
    if minor in (11, 12):
        queries.update(c_frame="_PyCFrame.current_frame")
    return queries


def _prefixes(module: Module) -> list[Path]:
    """Where Python may be installed. A virtual environment's copy of it names its home in pyvenv.cfg."""
    prefixes = list(Path(os.path.realpath(module.path)).parents)[1:3]
    with contextlib.suppress(OSError, IndexError):
        settings = (prefixes[0] / "pyvenv.cfg").read_text(errors="replace")
        prefixes += [Path(home).parent for home in re.findall(r"(?m)^home\s*=\s*(.*\S)", settings)]
    return prefixes


@functools.cache
def schema_for(minor: int, abi: str, library: str) -> Schema:
    """`abi` is "t" for a free-threaded build, and `library` is the name of the file that has Python in it."""

    def include_folder(module: Module) -> Path | None:
        folders = [prefix / "include" / f"python3.{minor}{abi}" for prefix in _prefixes(module)]
        return next((folder for folder in folders if (folder / "Python.h").is_file()), None)

    frames = "internal/pycore_frame.h" if minor >= 11 else "frameobject.h"
    return Schema(
        "python",
        f"{re.escape(library)}$",
        ("python_prelude.h", "internal/pycore_runtime.h", "internal/pycore_interp.h", frames),
        tuple(_queries(minor).values()),
        lambda module: f"3.{minor}{abi}",
        flags=lambda include: ["-fpermissive", "-DPy_BUILD_CORE"],
        # C++ cannot take C's <stdatomic.h>. The compiler's builtins have the same layout.
        stand_ins={"python_prelude.h": "#include <Python.h>\n#undef HAVE_STD_ATOMIC\n"},
        include_folder=include_folder,
    )


class Code(NamedTuple):
    file: str
    name: str
    first_line: int
    lines: bytes


class PythonFrame(NamedTuple):
    code: Code
    offset: int  # bytes into the bytecode
    address: int


class Python:
    def __init__(self, process: Process, minor: int, abi: str, library: str, runtime: int) -> None:
        facts = facts_for(process, schema_for(minor, abi, library))
        self._memory = process.memory
        self._minor = minor
        self._runtime = runtime
        self._at = {name: facts[query] for name, query in _queries(minor).items()}
        self._codes: dict[tuple[int, ...], Code] = {}
        self._lines: dict[tuple[Code, int], str] = {}
        self._code_layout = _Layout(self._at, file="Q", name="Q", lines="Q", first_line="i")
        position = "Q" if minor >= 11 else "i"
        self._frame_layout = _Layout(self._at, code="Q", caller="Q", position=position, owner="B")
        self.objects = PythonObjects(self._memory, minor, self._at["dict_offset"], abi == "t")

    def _thread_state(self, thread: ThreadState) -> int:
        memory, at = self._memory, self._at
        wanted = thread.id if self._minor >= 11 else thread.register("fs_base")
        interpreter = memory.pointer(self._runtime + at["interpreter"])
        state = memory.pointer(interpreter + at["first_thread"]) if interpreter else 0
        for _ in range(4096):
            if not state or memory.pointer(state + at["thread_id"]) == wanted:
                return state
            state = memory.pointer(state + at["next_thread"])
        return 0

    def _code(self, address: int) -> Code:
        # The address alone is no key, since a freed code object's address is soon used again.
        key = self._code_layout.read(self._memory.read(address, self._code_layout.size))
        if key not in self._codes:
            if len(self._codes) > _MAX_CODES:
                self._codes, self._lines = {}, {}
            file, name, lines, first_line = key
            text = self.objects.text
            self._codes[key] = Code(text(file), text(name), first_line, self.objects.raw_bytes(lines))
        return self._codes[key]

    def stack(self, thread: ThreadState) -> list[PythonFrame]:
        """Innermost first; empty for a thread that is not running Python."""
        memory, at, layout = self._memory, self._at, self._frame_layout
        state = self._thread_state(thread)
        address = memory.pointer(state + at["frame"]) if state else 0
        if address and "c_frame" in at:
            address = memory.pointer(address + at["c_frame"])
        frames: list[PythonFrame] = []
        for _ in range(_MAX_FRAMES):
            if not address:
                break
            code, caller, position, *owner = layout.read(memory.read(address, layout.size))
            code &= _UNTAGGED
            if not owner or owner[0] < _C_SHIM:
                offset = position - code - at["bytecode"] if owner else position * (self._minor - 8)
                frames.append(PythonFrame(self._code(code), offset, address))
            address = caller
        return frames

    def native_place(self, thread: ThreadState, stack: list[PythonFrame], frame: PythonFrame) -> int | None:
        """An address in the native frame that runs a frame which was called from C. None before 3.11."""
        memory, at = self._memory, self._at
        if self._minor != 11:  # the interpreter's own shim lies there
            return memory.pointer(frame.address + at["caller"]) if self._minor > 11 else None
        inner = {each.address for each in stack[: stack.index(frame) + 1]}
        found, c_frame = None, memory.pointer(self._thread_state(thread) + at["frame"])
        while c_frame and memory.pointer(c_frame + at["c_frame"]) in inner:
            found, c_frame = c_frame, memory.pointer(c_frame + at["c_frame"] + 8)  # the previous one
        return found

    def offsets(self) -> dict[str, int]:
        """For code that walks the frames from inside the process."""
        return {**self._at, "minor": self._minor, "code_bytes": self._code_layout.size}

    def local(self, frame: PythonFrame, number: int) -> int:
        return self._memory.pointer(frame.address + self._at["locals"] + 8 * number) & _UNTAGGED

    def instance(self, frame: PythonFrame) -> int:
        """Return a method's `self`, which lies in a cell if an inner function uses it; else 0."""
        found = self.local(frame, 0)
        return (
            self.objects.cell_contents(found) if found and self.objects.type_name(found) == "cell" else found
        )

    def globals(self, frame: PythonFrame) -> int:
        member, distance = ("caller", 16) if self._minor > 11 else ("code", -24 if self._minor == 11 else 16)
        return self._memory.pointer(frame.address + self._at[member] + distance)

    def source(self, frame: PythonFrame) -> str:
        code, offset, _ = frame
        if (code, offset) not in self._lines:
            self._lines[code, offset] = (
                f"{code.file}:{line_at(self._minor, code.lines, code.first_line, offset)}"
            )
        return self._lines[code, offset]


class _Layout:
    """Several members of a structure, unpacked at once and in the order given."""

    def __init__(self, offsets: dict[str, int], **members: str) -> None:
        names = [name for name in members if name in offsets]
        ordered, text = sorted(names, key=offsets.__getitem__), "<"
        for name in ordered:
            text += f"{offsets[name] - struct.calcsize(text)}x{members[name]}"
        self._struct = struct.Struct(text)
        self._order = [ordered.index(name) for name in names]
        self.size = self._struct.size

    def read(self, data: bytes) -> tuple[int, ...]:
        values = self._struct.unpack(data)
        return tuple([values[number] for number in self._order])


def _version_of(module: Module) -> tuple[int, str]:
    if named := _VERSIONED.match(module.name):
        return int(named[1]), named[2]
    if found := _IMPORT_SUFFIX.search(module.file.data):
        return int(found[1]), found[2].decode()
    raise DbgextError(f"{module.name} does not say which version of Python it is")


def python_of(process: Process) -> Python | None:
    """None if the program has no Python. Raises, once, if it has one that cannot be read."""
    if Python not in process.cache:
        process.cache[Python] = None
        # A copy of the interpreter, or a program that it is linked into, may have any name.
        for module in process.modules:
            runtime = None
            if _VERSIONED.match(module.name):
                runtime = module.find("_PyRuntime")
            elif ".so" not in module.name:
                with contextlib.suppress(DbgextError):
                    runtime = module.find("Py_Initialize") and module.find("_PyRuntime")
            if runtime:
                minor, abi = _version_of(module)
                if minor < 9:
                    raise DbgextError(f"Python 3.{minor} is older than 3.9")
                process.cache[Python] = Python(process, minor, abi, module.name, runtime)
                break
    python: Python | None = process.cache[Python]
    return python
