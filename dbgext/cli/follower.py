"""Follower: a process that hears of each child of the program, and gives a debugger to those that need one.

A child costs a few milliseconds and is not traced, until it loads a runtime. See `native/callin.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import select
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dbgext.capture.folders import child_folder
from dbgext.cli.debuggers import CUDA_GDB, find_debugger, start_unattended
from dbgext.cli.events import channel, receive, say, tell
from dbgext.cli.lifeline import patience
from dbgext.debugger.host import ptrace
from dbgext.debugger.values.cuda import CUDA_DRIVER
from dbgext.native.callin import MESSAGE_BYTES, Answerer, Caller, Occasion, Planter, caller_of, is_c_library
from dbgext.native.process import Module, local_modules
from dbgext.native.rescue import remove_breakpoints
from dbgext.native.runtimes import runtimes
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger
from dbgext.support.procfs import birth_of, descendants_of, has_ended, read_proc, status_field, threads_of

_SWEEP_SECONDS = 0.5
_SYSTEM_FILE = re.compile(r"/(usr/(?!local/|src/)|s?bin/|lib(64)?/)")
# The driver starts one for cuda-gdb. A cuda-gdb on the agent would have it start another, without end.
_CUDA_GDBS_AGENTS = ("NvDebugAgent", "cudbgprocess")
_LONGEST_FOLDER = 60  # a socket's path has at most 107 bytes
_Identity = tuple[int, int]  # a process's id and time of birth, since ids are reused


def _open_socket() -> socket.socket:
    """In a folder of its own, so that no other user's process can call."""
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="dbgext-", dir=parent if len(parent) < _LONGEST_FOLDER else "/tmp")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/s")
    listener.listen(socket.SOMAXCONN)
    return listener


def _identity(pid: int) -> _Identity:
    return pid, birth_of(pid)


def _name(pid: int) -> str:
    return f"process {pid} ({read_proc(pid, 'comm').decode(errors='replace').strip()})"


class _Interest:
    """Which files make a process worth a debugger."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._known: dict[tuple[str, bytes], bool] = {}
        locations = [each["location"].partition("(")[0] for each in arguments.at or []]
        self._functions = [word for each in locations for word in re.findall(r"[A-Za-z_]\w*", each)[-1:]]

    def has_model(self, module: Module) -> bool:
        key = (module.path, module.header)
        if key not in self._known:
            self._known[key] = False
            with contextlib.suppress(DbgextError):
                self._known[key] = self._defines(module) if self._functions else self._is_runtime(module)
        return self._known[key]

    def _is_runtime(self, module: Module) -> bool:
        return any(
            each.is_traced_in(module)
            for name, each in runtimes().items()
            if self._arguments.trace in (None, name)
        )

    def _defines(self, module: Module) -> bool:
        return any(
            module.file.find(word) or module.file.containing(f"{len(word)}{word}") for word in self._functions
        )

    def __call__(self, module: Module) -> bool:
        """A source line, an inlined function or a trap may lie in any code that is the user's own."""
        is_anywhere = self._arguments.at or self._arguments.fpe
        return self.has_model(module) or bool(is_anywhere and not _SYSTEM_FILE.match(module.path))


class _Follower:
    def __init__(
        self,
        debugger: str,
        arguments: argparse.Namespace,
        program: int,
        listener: socket.socket,
        pipes: tuple[int, int],
    ) -> None:
        """`pipes` are the events and the control of `dbgext run`, which the debuggers share."""
        self._debugger = debugger
        self._arguments = arguments
        self._program = program
        self._listener = listener
        self._pipes = pipes
        self._answerer = Answerer(os.getpid(), listener.getsockname())
        self._interest = _Interest(arguments)
        self._debugged = {_identity(program)}
        self._debuggers: dict[subprocess.Popen[bytes], int] = {}  # with the process that each one has
        self._executing: set[int] = set()  # threads that we trace, just to see them through an exec
        self._silent: set[_Identity] = set()  # at the last sweep, when they may have been about to call
        self._unheard: dict[_Identity, str] = {}  # those with a model that never called
        self._barred: dict[_Identity, str] = {}  # forks that the debugger would hang, until they exec

    def _gap(self, who: str, reason: str) -> None:
        tell(self._pipes[0], gap=f"{who} could not be followed: {reason}")

    def run(self, folder: Path) -> None:
        """Until dbgext closes the control pipe, or dies. `folder` is the program's own."""
        self._folder = folder
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        watched, next_sweep = [self._listener.fileno(), woken, self._pipes[1]], 0.0
        while self._pipes[1] not in (ready := select.select(watched, [], [], _SWEEP_SECONDS)[0]):
            if woken in ready:
                os.read(woken, 4096)
                self._reap()
            if self._listener.fileno() in ready:
                with self._listener.accept()[0] as connection:
                    self._answer(connection)
            if time.monotonic() > next_sweep:
                next_sweep = time.monotonic() + _SWEEP_SECONDS
                self._sweep()
        self._listener.close()
        self._finish()

    def _finish(self) -> None:
        for name in self._unheard.values():
            self._gap(name, "it was started in a way that dbgext cannot see")
        for name in self._barred.values():
            self._gap(name, "cuda-gdb cannot attach to a fork of a CUDA program; install GDB")
        deadline = time.monotonic() + 1.5 * patience()
        while self._debuggers:
            for debugger, pid in self._debuggers.items() if time.monotonic() > deadline else ():
                remove_breakpoints(pid)
                debugger.kill()
            time.sleep(0.02)
            self._reap()

    def _sweep(self) -> None:
        others = set(map(_identity, descendants_of(self._program))) - self._debugged - set(self._barred)
        silent = {who for who in others if any(map(self._interest.has_model, local_modules(who[0])))}
        self._unheard.update({who: _name(who[0]) for who in silent & self._silent})
        self._silent = silent

    def _reap(self) -> None:
        while stop := ptrace.next_event():
            pid, status = stop
            debugger = next((each for each in self._debuggers if each.pid == pid), None)
            if debugger is not None:
                debugger.returncode, held = os.waitstatus_to_exitcode(status), self._debuggers.pop(debugger)
                if debugger.returncode:
                    remove_breakpoints(held)
                tell(self._pipes[0], child=held, left=True)
            elif former := ptrace.executed(pid, status):
                self._executing.discard(former)
                self._guarded(pid, functools.partial(self._plant, pid, local_modules(pid), at_loads=True))
                ptrace.let_go(pid)
            elif not ptrace.pass_on(pid, status):
                self._executing.discard(pid)

    def _guarded(self, pid: int, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # the child must be let go whatever happens
            logger(__name__).exception("following %s failed", pid)
            if not has_ended(pid):
                self._gap(_name(pid), getattr(error, "cause", None) or one_line(error))

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(1)
        try:
            message = connection.recv(MESSAGE_BYTES)
        except OSError:
            return
        pid = int.from_bytes(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], "little")
        if len(message) == MESSAGE_BYTES:
            self._unheard.pop(_identity(pid), None)
            self._guarded(pid, lambda: self._handle(pid, caller_of(message), connection))

    def _handle(self, pid: int, caller: Caller, connection: socket.socket) -> None:
        is_debugged, is_ours = _identity(pid) in self._debugged, caller.thread in self._executing
        if is_debugged and status_field(pid, "TracerPid") and not is_ours:
            return  # its debugger sees to it
        if caller.occasion == Occasion.EXECUTING:
            self._barred.pop(_identity(pid), None)
            if not is_ours:
                self._follow_exec(pid, caller)
            return
        modules = local_modules(pid)
        is_wanted = not is_debugged and any(map(self._interest, modules))
        if is_wanted and caller.occasion == Occasion.FORKED and self._would_hang(modules):
            self._barred[_identity(pid)] = _name(pid)
        if is_wanted and _identity(pid) not in self._barred:
            self._start_debugger(pid, caller, connection)
        else:
            self._plant(pid, modules, at_loads=caller.occasion == Occasion.FORKED)

    def _would_hang(self, modules: list[Module]) -> bool:
        """On attaching, cuda-gdb calls into CUDA's driver, which waits for the locks that a fork holds."""
        has_driver = any(re.match(CUDA_DRIVER, each.name) for each in modules)
        return has_driver and os.path.basename(find_debugger(self._debugger)) == CUDA_GDB

    def _plant(self, pid: int, modules: list[Module], at_loads: bool) -> None:
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:

            def write(address: int, data: bytes) -> None:
                os.pwrite(memory.fileno(), data, address)

            planter = Planter(self._answerer, lambda at, n: os.pread(memory.fileno(), n, at), write, modules)
            for module in filter(is_c_library, modules):
                planter.at_births(module)
            if at_loads:
                planter.at_loads()

    def _follow_exec(self, pid: int, caller: Caller) -> None:
        """What was planted does not survive an exec, so the thread is traced until that is done."""
        thread = caller.thread if os.path.exists(f"/proc/{pid}/task/{caller.thread}") else pid
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            name = os.fsdecode(os.pread(memory.fileno(), 4096, caller.first_argument).partition(b"\0")[0])
        try:
            mode = os.stat(f"/proc/{pid}/{'root' if name.startswith('/') else 'cwd'}/{name}").st_mode
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return  # it is searching the PATH
        if mode & (stat.S_ISUID | stat.S_ISGID) and os.geteuid():
            self._gap(name, "it would lose its privileges")
        elif stat.S_ISREG(mode) and mode & 0o111 and os.path.basename(name) not in _CUDA_GDBS_AGENTS:
            ptrace.trace_until_exec(thread)
            self._executing.add(thread)

    def _start_debugger(self, pid: int, caller: Caller, connection: socket.socket) -> None:
        """The child waits until the debugger, which inherits the connection, is ready and closes it."""
        for thread in self._executing.intersection(threads_of(pid)):  # its exec failed
            ptrace.let_go(thread, is_stopped=False)
            self._executing.discard(thread)
        self._debugged.add(_identity(pid))
        folder = child_folder(self._folder, pid)
        changes = {"output": str(folder), "overwrite": False, "script": None}
        request = {
            "pid": pid,
            "arguments": {**vars(self._arguments), **changes},
            "follower": self._answerer,
            "child": "fork" if caller.occasion == Occasion.FORKED else "exec",
        }
        tell(self._pipes[0], child=pid, joined=_name(pid))
        with open(os.devnull, "wb") as log:
            debugger = start_unattended(self._debugger, request, (*self._pipes, connection.fileno()), log)
        self._debuggers[debugger] = pid


class FollowerProcess:
    """It outlives a dbgext that is killed for long enough to see every debugger out."""

    def __init__(
        self, debugger: str, arguments: argparse.Namespace, program: int, pipes: tuple[int, int]
    ) -> None:
        self.answerer: Answerer | None = None
        self._ours, theirs = channel()
        try:
            listener = _open_socket()
        except OSError as error:
            say(f"note: child processes cannot be followed: {one_line(error)}")
            return
        path, pid = listener.getsockname(), os.fork()
        if pid:
            self.answerer = Answerer(pid, path)
            listener.close()
            theirs.close()
            return
        status = 1
        try:
            os.setsid()
            _close_all_but({2, *pipes, listener.fileno(), theirs.fileno()})
            if folder := receive(theirs.fileno()).get("folder"):
                _Follower(debugger, arguments, program, listener, pipes).run(Path(folder))
            status = 0
        except Exception as error:
            say(one_line(error))
        finally:
            shutil.rmtree(os.path.dirname(path), ignore_errors=True)
            os._exit(status)

    def begin(self, folder: str) -> None:
        tell(self._ours.fileno(), folder=folder)

    def wait(self) -> bool:
        """Returns whether it did its work to the end."""
        self._ours.close()
        return self.answerer is None or os.waitpid(self.answerer.pid, 0)[1] == 0


def _close_all_but(kept: set[int]) -> None:
    """Their numbers stay taken, since objects that we inherited still own them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {nothing, *kept}:
        os.dup2(nothing, descriptor, inheritable=False)
