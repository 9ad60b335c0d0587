"""Say what works on this machine, and how to mend the rest. Exits with 2 if no debugger is usable."""

from __future__ import annotations

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys

from dbgext import __version__
from dbgext.cli.debuggers import LOADER, ask, installed_debuggers
from dbgext.debugger.control.memory import ptrace_advice
from dbgext.native.facts import find_compiler
from dbgext.support.errors import DbgextError


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def _say(is_fine: bool, text: str) -> bool:
    print(f"{'ok     ' if is_fine else 'problem'}  {text}")
    return is_fine


def _output(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def _setup_command() -> str:
    return "dbgext setup" if shutil.which("dbgext") else shlex.join([sys.executable, LOADER, "setup"])


def _check_debugger(name: str, program: str) -> bool:
    try:
        python = ask(name, "describe_python")
    except DbgextError as error:
        return _say(False, str(error))
    version = _output(program, "--version").partition("\n")[0]
    _say(True, f"{program}: {version}, with Python {python['version']}")
    missing = [package for package, location in python["packages"].items() if location is None]
    if missing:
        _say(False, f"{name}'s Python lacks {', '.join(missing)}; run `{_setup_command()}`")
    else:
        _say(True, f"{name} takes NumPy from {os.path.dirname(python['packages']['numpy'])}")
    flags = ("-nx", "-batch", "-ex") if name == "gdb" else ("-x", "-b", "-o")
    if re.search(r"exited (normally|with status = 0)", _output(program, *flags, "run", "/bin/true")):
        return _say(True, f"{name} can run programs") and not missing
    return _say(False, f"{name} cannot run programs; {ptrace_advice()}")


def execute(arguments: argparse.Namespace) -> int:
    _say(True, f"dbgext {__version__} on {platform.system()} {platform.machine()}")
    usable = [
        _check_debugger(name, found) if isinstance(found, str) else _say(False, str(found))
        for name, found in installed_debuggers().items()
    ]
    if compiler := find_compiler():
        _say(True, f"{compiler} can build the in-process recorder, and lay out types that have no debug info")
    else:
        _say(False, "without a C++ compiler, recording is slow and reads only known releases; install g++")
    return 0 if any(usable) else 2
