"""Host: what dbgext needs from a debugger."""

from __future__ import annotations

import enum
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from dbgext.debugger.host.parts import Formatter
from dbgext.debugger.host.values import Scope, Value, Variable
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError, UnreadableMemory, one_line
from dbgext.support.places import Instruction, Place


@runtime_checkable
class Thread(Protocol):
    """A stopped thread. It is valid only until the program resumes."""

    @property
    def id(self) -> int: ...

    def register(self, name: str) -> int:
        """Of the innermost frame, unsigned. `pc` and `sp` work on every architecture."""

    def set_register(self, name: str, value: int) -> None: ...

    def wide_register(self, name: str) -> bytes:
        """A vector or x87 register."""

    def evaluate(self, expression: str) -> Value:
        """In the innermost frame. Like a breakpoint's condition, it may call the program's functions."""


def stopped(thread: object) -> Thread:
    """Return a thread that a hook gave to code that knows no debugger, and that has come back from there."""
    assert isinstance(thread, Thread)
    return thread


class Breakpoint(Protocol):
    @property
    def is_resolved(self) -> bool: ...

    @property
    def addresses(self) -> list[int]:
        """Where it is in the running program."""

    def enable(self, enabled: bool) -> None: ...

    def leave_out(self, addresses: Collection[int]) -> None:
        """Stop at all its addresses but these."""

    def delete(self) -> None: ...


class Watchpoint(Protocol):
    def delete(self) -> None: ...


class Ending(NamedTuple):
    """Why a process is no longer the one that was being watched."""

    kind: str  # "exit", "exec", or "lost" after a signal, a kill or a detach
    status: int | None = None  # negated, if it is the signal that killed the process

    @staticmethod
    def of(status: int | None) -> Ending:
        return Ending("lost" if status is None or status < 0 else "exit", status)


class SignalAction(NamedTuple):
    stop: bool
    deliver: bool


class Source(enum.Enum):
    """What a debugger can complete by itself."""

    NONE = enum.auto()
    FILES = enum.auto()
    EXPRESSIONS = enum.auto()
    LOCATIONS = enum.auto()


class Completion(NamedTuple):
    words: list[str]  # each would replace all that follows the last space
    otherwise: Source = Source.NONE


class Command(NamedTuple):
    name: str
    help: str
    run: Callable[[str], None]
    complete: Callable[[str], Completion] = lambda line: Completion([])
    main_source: Source = Source.NONE  # for a debugger that cannot call `complete`


class StopCommands(NamedTuple):
    """The user's own commands for a stop. The first that fails ends them, and the program stays."""

    lines: list[str]
    goes_on: bool
    failed: Callable[[str, DbgextError], None]

    def run(self, execute: Callable[[str], None]) -> bool:
        """Return whether the program goes on."""
        for line in self.lines:
            try:
                execute(line)
            except DbgextError as error:
                self.failed(line, error)
                return False
        return self.goes_on


class Function(NamedTuple):
    name: str
    help: str
    run: Callable[[list[Value | str]], float]  # string literals come as text


class HostEvents(Protocol):
    def program_changed(self) -> None:
        """The program may be new, or may have loaded a library. The current thread is stopped."""

    def program_ended(self, ending: Ending) -> None: ...


OnHit = Callable[[Thread], bool]  # True stops the program
OnSignal = Callable[[Thread, int], SignalAction]  # takes si_code

_QUOTED = re.compile(r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'""")
_ASSIGNMENT = re.compile(r"\+\+|--|(<<|>>|[-+*/%&|^]|(?<![=!<>]))=(?!=)")
NO_PROCESS = ("there is no process", "start one with `run`, attach to one, or open a core file")


def optimised_out(what: str) -> DbgextError:
    return DbgextError(
        f"{what} is optimised out here", "stop at the function's entry, or give the address from a register"
    )


def cannot_evaluate(expression: str, reason: str) -> DbgextError:
    advice = "check the frame; without debug info, give a register with --as or --shape"
    if re.search(r"operator\[\]|subscript", reason):
        advice = "take a part of a tensor with --slice"
    elif re.search(r"may be inlined|look ?up symbols", reason):
        advice = "the function is inlined or unused, so name the member that it returns"
    return DbgextError(f"cannot evaluate '{expression}': {reason.strip().rstrip('.:')}", advice)


def needs_a_call(expression: str, command: str) -> DbgextError:
    """`command` is how this debugger begins to set its variable $x."""
    return DbgextError(
        f"the debugger would run code in the program to work out '{expression}', which reading never does",
        f"name the members instead, or run it yourself with `{command} = {expression}` and then give $x",
    )


def refuse_assignment(expression: str) -> None:
    """Raise if an expression would change a variable, as one with `=` in place of `==` does."""
    if found := _ASSIGNMENT.search(_QUOTED.sub("", expression)):
        raise DbgextError(
            f"the `{found[0]}` in '{expression}' would change the program",
            "compare with ==" if found[0] == "=" else "write it without an assignment",
        )


def cannot_write(address: int) -> DbgextError:
    return DbgextError(f"cannot write memory at {address:#x}", "it may be a file that is mapped read-only")


def unknown_instruction(pc: int) -> DbgextError:
    return DbgextError(f"this debugger cannot decode the instruction at {pc:#x}", "try a newer one")


def call_expression(function: int, arguments: Sequence[int]) -> str:
    types, values = ", ".join(["long"] * len(arguments)), ", ".join(f"{each}L" for each in arguments)
    return f"((unsigned long (*)({types})) {function:#x})({values})"


def call_failed(reason: str) -> DbgextError:
    return DbgextError(f"the program could not make a call here: {reason}", "stop somewhere else")


def is_source_line(location: str) -> bool:
    return re.fullmatch(r"(.*[^:]:)?\d+", location) is not None


class Host(ABC):
    name: str
    failures = 0  # callbacks that raised

    @abstractmethod
    def write(self, text: str) -> None:
        """Show one or more lines."""

    @abstractmethod
    def check_interrupt(self) -> None:
        """Raise KeyboardInterrupt if the user has pressed Ctrl-C."""

    @abstractmethod
    def add_command(self, command: Command) -> None: ...

    def add_function(self, function: Function) -> None:  # noqa: B027 (LLDB's expressions cannot call Python)
        """Make `$name(...)` work in expressions and breakpoint conditions."""

    @abstractmethod
    def set_formatter(self, formatter: Formatter) -> None:
        """Have plain `print` and IDEs show tensors. Call it again when the accepted types change."""

    @abstractmethod
    def evaluate(self, expression: str) -> Value:
        """In the selected frame. It raises rather than run any code of the program."""

    @abstractmethod
    def variables(self) -> list[Variable]:
        """The selected frame's arguments and locals, with inner scopes last. Raises if it is too early."""

    def variable_names(self) -> list[str]:
        return [each.name for each in self.variables()]

    @abstractmethod
    def selected_pc(self) -> int:
        """An address in the instruction that the selected frame is executing."""

    @abstractmethod
    def value_at(self, address: int, holder: Type) -> Value: ...

    @abstractmethod
    def value_from(self, data: bytes, holder: Type) -> Value:
        """A value that lies nowhere in the program, and stays as it is when that resumes."""

    def doubtful_frame(self) -> tuple[int, int] | None:
        """The selected frame's stack pointer and frame address, if this debugger can get the second wrong."""
        return None

    @abstractmethod
    def find_type(self, name: str) -> Type | None:
        """A type that the debug info defines in full."""

    @property
    @abstractmethod
    def pid(self) -> int | None:
        """None without a process. For a remote target or a core file it is not a local id."""

    @property
    @abstractmethod
    def is_live(self) -> bool:
        """Whether there is a process that can run."""

    @property
    @abstractmethod
    def architecture(self) -> str:
        """Such as x86_64 or aarch64."""

    @abstractmethod
    def read_memory(self, address: int, length: int) -> bytes: ...

    @property
    def is_in_kernel(self) -> bool:
        """Whether the selected frame is a GPU's, as it can be in cuda-gdb."""
        return False

    def read_in_kernel(self, space: str, offset: int, length: int) -> bytes:
        """Read the device's memory, and never the host's. The spaces are those of spaces.py."""
        raise UnreadableMemory(offset)

    def refuse_in_kernel(self, what: str) -> None:
        if self.is_in_kernel:
            raise DbgextError(
                f"{what} inside a kernel", "stop in the host's code, or go there with `thread 1`"
            )

    @abstractmethod
    def write_memory(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def call(self, function: int, arguments: Sequence[int], seconds: float) -> int:
        """Has the selected thread call a function, while the others run and no breakpoint stops.

        After that time the thread is put back as it was, and this raises. Not for a breakpoint's callback.
        """

    @abstractmethod
    def loaded_files(self) -> dict[int, str]:
        """The executable and libraries, by the address of their ELF header."""

    @abstractmethod
    def places(self, pc: int) -> list[Place]:
        """What the debug info says of an address: inlined functions first, the real one last."""

    @abstractmethod
    def inlined_at(self, pc: int) -> list[Hashable]:
        """The inlined calls around an address, outermost first, each as a key that tells it apart."""

    @abstractmethod
    def scope(self, depth: int) -> Scope:
        """Of the current thread's innermost real function, or of the call inlined that deep in it."""

    @abstractmethod
    def instruction(self, pc: int, syntax: str = "att") -> Instruction:
        """With its prefixes. Raises if it is unknown, since a guessed length would misplace a breakpoint.

        On x86, `syntax` may also be "intel".
        """

    @abstractmethod
    def current_thread(self) -> Thread: ...

    @abstractmethod
    def has_thread(self, thread_id: int) -> bool:
        """Whether a thread has yet to end."""

    @abstractmethod
    def run_at_stop(self, commands: StopCommands) -> None:
        """For a callback that is about to return True: run commands in its thread, with all threads held."""

    @abstractmethod
    def fail_batch_if(self, failure: Callable[[], str | None]) -> None:
        """Have a batch session exit with 1 if this gives a reason then. It replaces an earlier one."""

    @abstractmethod
    def with_all_threads(self, action: Callable[[list[Thread]], None]) -> None:
        """Run an action on all threads. From a callback, it runs before the current one goes on."""

    @abstractmethod
    def add_breakpoint(self, where: int | str, on_hit: OnHit) -> Breakpoint:
        """Hidden from the user. A location stays pending until its library loads."""

    @abstractmethod
    def add_watchpoint(self, address: int, length: int, on_hit: OnHit) -> Watchpoint:
        """A hardware one, which the user sees and can delete."""

    @abstractmethod
    def before_detach(self, action: Callable[[], None]) -> None:
        """Also before quitting. Not every way of detaching gives warning."""

    @abstractmethod
    def catch_signal(self, number: int, on_signal: OnSignal | None) -> None: ...

    @abstractmethod
    def listen(self, listener: HostEvents | None) -> None: ...

    @abstractmethod
    def resume(self) -> None:
        """The debugger's `continue`."""

    @abstractmethod
    def attach_unattended(self, pid: int, lazy_symbols: bool, is_held: bool) -> None:
        """Attach for a recording. Signals pass through, except SIGSTOP, which only ends `resume`.

        A held process is a copy of dbgext until it starts the program, so its symbols need not be read.
        """

    @abstractmethod
    def load_symbols(self, path: str) -> None:
        """Read a library's debug info, if `attach_unattended` put that off."""

    @abstractmethod
    def run_script(self, path: str) -> None: ...

    @abstractmethod
    def detach(self) -> None: ...

    def report_failure(self, error: BaseException) -> None:
        """For errors in callbacks, which both debuggers would print as a traceback and then ignore."""
        self.failures += 1
        self.write(f"dbgext: {error_text(error)}")


def error_text(error: BaseException) -> str:
    if not os.environ.get("DBGEXT_TRACEBACK"):
        return one_line(error)
    import traceback  # too slow for every start

    return traceback.format_exc()
