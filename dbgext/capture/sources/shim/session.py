"""Session: the folder through which the processes of a program find their recorder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dbgext.capture.sources.shim.build import build_preload
from dbgext.capture.sources.shim.shims import OWN_LIBRARY, shims
from dbgext.native.process import Module
from dbgext.native.runtimes import runtimes
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import birth_of, own_processes_since, read_proc, state_of
from dbgext.support.runtime_folders import RUNTIMES

_SESSION_VARIABLE = "DBGEXT_RECORDER"
_LONGEST_FOLDER = 64  # a socket's path is short
_INTERPRETER = re.compile(r"/(lib)?python\d[^/]*$|/(ba|da|z|k)?sh$")


class Greeting(NamedTuple):
    connection: socket.socket
    pid: int
    runtime: str
    library: Path


def runtimes_in(path: str) -> set[str]:
    """Those that a library or a program holds."""
    found = set()
    for name, runtime in runtimes().items():
        if runtime.traced_in and re.match(runtime.traced_in, os.path.basename(path)):
            found.add(name)
        elif runtime.is_linked_into and not re.search(r"\.so\b|^python", os.path.basename(path)):
            with (
                contextlib.suppress(OSError, DbgextError, struct.error, IndexError),
                open(path, "rb") as file,
            ):
                found.update([name] if runtime.is_linked_into(Module(path, 0, file.read(1024))) else [])
    return found


class Session:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._began = birth_of(os.getpid())
        self._log = folder / "log"
        self._log.touch()
        (folder / "runtimes").symlink_to(RUNTIMES)  # for a trigger that loads Python code
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(folder / "socket"))
        self.listener.listen(socket.SOMAXCONN)

    def variables(self) -> dict[str, str]:
        """What the program's environment needs. A sanitiser's library must stay the first."""
        preloaded = filter(None, [os.environ.get("LD_PRELOAD"), str(build_preload(self.folder))])
        return {"LD_PRELOAD": ":".join(preloaded), _SESSION_VARIABLE: str(self.folder)}

    def accept(self) -> Greeting | None:
        connection, _ = self.listener.accept()
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        runtime, _, library = os.fsdecode(connection.recv(8192)).rstrip("\0").partition(" ")
        if runtime not in shims():  # it died before it spoke
            connection.close()
            return None
        return Greeting(connection, pid, runtime, Path(os.path.realpath(Path(f"/proc/{pid}/cwd", library))))

    def note(self, kind: str, pid: int, text: str) -> None:
        with contextlib.suppress(OSError), open(self._log, "a", errors="surrogateescape") as log:
            print(kind, pid, text, file=log)

    def _entries(self, kind: str) -> list[tuple[str, str]]:
        """Each entry's process id and text."""
        with open(self._log, errors="surrogateescape") as log:
            entries = (line.rstrip("\n").split(" ", 2) for line in log)
            return [(each[1], each[2]) for each in entries if len(each) == 3 and each[0] == kind]

    def noted(self, kind: str, pid: int | None = None) -> list[str]:
        """Files `loaded`, ids `terminated`, or why a process went `unfollowed` or its writer `failed`."""
        return list(dict.fromkeys(text for who, text in self._entries(kind) if not pid or who == str(pid)))

    def stragglers(self) -> dict[int, str | None]:
        """Return the living processes that may yet run operators, by id.

        An interpreter, or a process with a runtime, has its name. Any other that is not asleep has None,
        since it may be on its way to becoming one.
        """
        logged = {who for who, _ in self._entries("loaded")}
        variable = os.fsencode(f"{_SESSION_VARIABLE}={self.folder}")
        found: dict[int, str | None] = {}
        for pid in own_processes_since(self._began):
            is_awake, environment = state_of(pid) in "RD", read_proc(pid, "environ")
            files = set(re.findall(r" r-xp .*? (/.*)", os.fsdecode(read_proc(pid, "maps"))))
            # A child that only forked is not in the log, and one that sets its title loses its environment.
            is_ours = variable in environment.split(b"\0") or (
                str(pid) in logged and any(OWN_LIBRARY in each for each in files)  # ids are reused
            )
            if is_ours and any(_INTERPRETER.search(each) or runtimes_in(each) for each in files):
                found[pid] = os.fsdecode(read_proc(pid, "comm")).strip()
            elif is_awake and (is_ours or not environment):  # inside exec it has none
                found[pid] = None
        return found

    def gaps(self, runtime: str | None, pid: int | None) -> list[Gap]:
        """What went on out of sight. `runtime` and `pid` are the only ones that were asked for."""
        loaded = [] if runtime else self.noted("loaded", pid)
        advice = "record it with --recorder debugger, or leave it out with --trace"
        gaps = [
            Gap(f"the program loaded {name}; {advice}", GapCode.REFUSED)
            for name in sorted({name for path in loaded for name in runtimes_in(path)} - set(shims()))
        ]
        causes = self.noted("unfollowed", pid)
        causes += [
            f"{name} is linked into {os.path.basename(path)}, which needs --recorder debugger"
            for path in self.noted("loaded", pid)
            for name in sorted(
                runtimes_in(path) & set(shims()) if ".so" not in os.path.basename(path) else ()
            )
            if runtime in (None, name)
        ]
        texts = (f"a process could not be recorded: {each}" for each in [*causes, *self.noted("failed")])
        return gaps + [Gap(text, GapCode.UNFOLLOWED) for text in texts]


@contextlib.contextmanager
def open_session() -> Iterator[Session]:
    parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER else None
    session = Session(Path(tempfile.mkdtemp(prefix="dbgext-", dir=parent)).absolute())
    try:
        with session.listener:
            yield session
    finally:
        shutil.rmtree(session.folder, ignore_errors=True)
