"""Finding and starting a debugger."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from typing import IO, Any, NoReturn

from dbgext.support.errors import DbgextError
from dbgext.support.this_python import PACKAGE_PARENT

NAMES = ("gdb", "lldb")
CUDA_GDB = "cuda-gdb"
LOADER = os.path.join(PACKAGE_PARENT, "dbgext.py")
_PACKAGES = {"gdb": "gdb", "lldb": "lldb-19 python3-lldb-19"}
_MARKER = "dbgext-answer:"


def _on_the_path(name: str) -> str | None:
    numbered = [path.name for folder in os.get_exec_path() for path in Path(folder).glob(f"{name}-[0-9]*")]
    numbered.sort(key=lambda each: [int(number) for number in re.findall(r"\d+", each)], reverse=True)
    return next(filter(None, map(shutil.which, [name, *numbered])), None)


def find_debugger(name: str) -> str:
    """$DBGEXT_GDB or $DBGEXT_LLDB, else the plain name, else the newest of names such as lldb-19.

    cuda-gdb serves as GDB where it is the only debugger.
    """
    variable = f"DBGEXT_{name.upper()}"
    if chosen := os.environ.get(variable):
        if found := shutil.which(chosen):
            return found
        raise DbgextError(f"{variable} is '{chosen}', which is not a program", "correct or unset it")
    if found := _on_the_path(name):
        return found
    if name == "gdb" and not _on_the_path("lldb") and (found := shutil.which(CUDA_GDB)):
        return found
    raise DbgextError(
        f"{name} is not installed", f"on Debian or Ubuntu run `apt-get install {_PACKAGES[name]}`"
    )


def installed_debuggers() -> dict[str, str | DbgextError]:
    found: dict[str, str | DbgextError] = {}
    for name in NAMES:
        try:
            found[name] = find_debugger(name)
        except DbgextError as error:
            found[name] = error
    return found


def load_command(name: str) -> str:
    return f'command script import "{LOADER}"' if name == "lldb" else f"source {LOADER}"


def python_session(name: str, statement: str) -> list[str]:
    """A command line that loads dbgext, runs one line of Python and quits, without the user's settings."""
    if name == "gdb":
        return [find_debugger(name), "-nx", "-batch", "-ex", load_command(name), "-ex", f"python {statement}"]
    return [find_debugger(name), "-x", "-b", "-Q", "-o", load_command(name), "-o", f"script {statement}"]


def start_unattended(
    name: str, request: dict[str, Any], descriptors: tuple[int, ...], log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Run `cli/unattended.py`. It inherits our blocked signals, of which it would die or tell the program."""
    text = json.dumps({**request, "descriptors": descriptors}).encode().hex()
    call = f"__import__('importlib').import_module('dbgext.cli.unattended').record('{text}')"
    return subprocess.Popen(
        python_session(name, call),
        stdin=subprocess.DEVNULL,
        stdout=2 if request["arguments"]["script"] or os.environ.get("DBGEXT_TRACEBACK") else log,
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the program
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD}),
    )


def ask(name: str, function: str) -> Any:
    """Call a function of dbgext.cli.inside in the debugger's own Python."""
    call = f"__import__('importlib').import_module('dbgext.cli.inside').{function}()"
    command = python_session(name, f"print('{_MARKER}' + __import__('json').dumps({call}))")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    answer = re.search(f"^{_MARKER}(.*)", done.stdout, re.MULTILINE)
    if answer is None:
        lines = (done.stderr or done.stdout).strip().splitlines() or ["no output"]
        advice = f"it needs Python 3.9 or later, as in Debian's {_PACKAGES[name]}"
        if os.path.basename(command[0]) == CUDA_GDB:
            advice = "it needs a build with Python and that Python's libpython; see docs/devices.md"
        raise DbgextError(f"{command[0]} cannot load dbgext ({lines[-1][:200]})", advice)
    return json.loads(answer[1])


def start(name: str, words: list[str]) -> NoReturn:
    program = shutil.which(name) if name == CUDA_GDB else find_debugger(name)
    if program is None:
        raise DbgextError(f"{name} is not installed", "put the CUDA toolkit's bin folder on the path")
    become([program, "-O" if name == "lldb" else "-iex", load_command(name), *words])


def become(command: list[str]) -> NoReturn:
    """Replace this process, leaving out what Python's start-up changed: its locale variable and signals."""
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    environment = dict(os.environb)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        environment.pop(b"LC_CTYPE", None)
    os.execvpe(command[0], command, environment)
