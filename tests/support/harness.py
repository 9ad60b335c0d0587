"""Builds test programs and drives real debuggers."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from dbgext.cli.debuggers import find_debugger, load_command
from dbgext.support.errors import DbgextError
from dbgext.support.files import cache_folder

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
STARTUP = ROOT / "tests/support/startup"
PYTHONPATH = f"{ROOT}:{STARTUP}"
DBGEXT = [sys.executable, "-m", "dbgext"]
TIMEOUT = int(os.environ.get("DBGEXT_TEST_TIMEOUT", "300"))
# A GDB that is not the system's own does not find libstdc++'s formatters by itself.
SYSTEM_FORMATTERS = [
    f"-iex=add-auto-load-{kind} /usr/share/gdb/auto-load" for kind in ("safe-path", "scripts-directory")
]
# Where libc6-dbg is installed, reading it is half of a short session.
NO_SYSTEM_DEBUG_INFO = {
    "gdb": ["-iex", "set debug-file-directory"],
    "lldb": ["-O", "settings set symbols.enable-external-lookup false"],
}


def missing(what):
    """In CI nothing is optional."""
    reason = f"{what} is not installed; `scripts/test --all` installs it"
    pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


def need_debugger(name):
    try:
        return find_debugger(name)
    except DbgextError:
        return missing(name)


def need_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


def need_package(name):
    """The package's folder, without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec else missing(name)


def need_dependency(name):
    return ROOT / ".deps" / name if (ROOT / ".deps" / name).is_dir() else missing(name)


def has_release(package, specifier):
    """Whether a Python package, or llama.cpp's ggml, is of these releases."""
    if package == "ggml":
        version = (need_dependency("llama") / "lib/libggml-base.so").resolve().name.partition(".so.")[2]
    else:
        need_package(package.replace("paddlepaddle", "paddle"))
        version = importlib.metadata.version(package)
    return version in SpecifierSet(specifier)


def need_release(package, specifier, why):
    """For `scripts/releases`. CI's own releases must fit."""
    if not has_release(package, specifier):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {package}{specifier}: {why}")


def interpreted_triton():
    """The variables with which a program can import Triton, and its kernels run on the CPU."""
    packages = need_dependency("triton") / "site-packages"
    return {"PYTHONPATH": f"{PYTHONPATH}:{packages}", "TRITON_INTERPRET": "1"}


def clang():
    return need_program("clang++", *(f"clang++-{version}" for version in range(25, 16, -1)))


def linking(folder, *libraries):
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *(f"-l{name}" for name in libraries)]


def dbgext(*words, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, **(env or {})}
    command = [*DBGEXT, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=environment, **options
    )


def cold_cache(folder):
    """The variable for an empty cache, apart from the NumPy that a debugger may have there."""
    (folder / "dbgext").mkdir(parents=True)
    (folder / "dbgext/python").symlink_to(cache_folder() / "python")
    return {"XDG_CACHE_HOME": str(folder)}


def line_of(file, marker):
    """The FILE:LINE of the first line of a test program that has the marker."""
    lines = (PROGRAMS / file).read_text().splitlines()
    return f"{file}:{next(number for number, line in enumerate(lines, 1) if marker in line)}"


def results(text):
    """The lines in which test programs print what they computed; a debugger may list their source too."""
    return re.findall(r'(?<!")result [^\r\n]*', text)


def assert_same_bits(actual, expected):
    actual, expected = (np.load(each) if isinstance(each, Path) else each for each in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


class Transcript:
    """What a debugger printed; indexing by a command gives the output of its first use."""

    def __init__(self, commands, done):
        self.text, self.status = done.stdout, done.returncode
        self.outputs = list(zip(commands, re.split(r"^@@\n", self.text, flags=re.MULTILINE)[1:]))
        crash = re.search("Traceback|internal error", self.text)
        assert not crash, self.text[max(0, crash.start() - 200) :]
        assert len(self.outputs) == len(commands), self.text

    def __getitem__(self, command):
        return self.all(command)[0]

    def all(self, command):
        return [output.strip() for each, output in self.outputs if each == command]

    def __contains__(self, text):
        return text in self.text

    def __repr__(self):
        return self.text


class Debugger:
    """Takes commands in GDB's spelling."""

    def __init__(self, name, folder):
        self.name = name
        self.program = need_debugger(name)
        self.folder = folder

    def spell(self, command):
        if self.name == "gdb":
            return command
        for gdb, lldb in (
            (r"break \*(.*)", r"breakpoint set -a \1"),
            (r"break (\S+):(\d+)$", r"breakpoint set -f \1 -l \2"),
            (r"break (.*)", r"breakpoint set -n '\1'"),
            (r"delete$", "breakpoint delete -f"),
            (r"python (.*)", r"script \1"),
            (r"print (.*)", r"frame variable \1"),
            (r"target remote (.*)", r"gdb-remote \1"),
            (r"info breakpoints", "breakpoint list"),
            (r"source (.*)", r'command source "\1"'),
        ):
            if re.match(gdb, command):
                return re.sub(gdb, lldb, command)
        return command

    def batch(self, target, commands, env=None, core=None):
        """Stock batch mode, where the first failing command ends the script."""
        script = self.folder / "commands.txt"
        script.write_text("\n".join([load_command(self.name), *map(self.spell, commands)]) + "\n")
        return self._start(["-x" if self.name == "gdb" else "-s", script], target, env, core)

    def run(self, target, commands, env=None, core=None):
        """Every command runs, as when a user types them."""
        mark = "echo \\n@@\\n" if self.name == "gdb" else "script print('\\n@@')"
        lines = [load_command(self.name), *(line for each in commands for line in (mark, self.spell(each)))]
        if self.name == "gdb":
            options = [word for line in ["set breakpoint pending on", *lines] for word in ("-ex", line)]
            return Transcript(commands, self._start(options, target, env, core))
        # Batch mode would end at the first error or signal.
        lines = ["script lldb.debugger.SetAsync(False)", "settings set auto-confirm true", *lines]
        done = self._start([], target, env, core, typed="\n".join([*lines, "quit"]) + "\n")
        done.stdout = re.sub(r"^\(lldb\) .*\n", "", done.stdout, flags=re.MULTILINE)
        return Transcript(commands, done)

    @contextlib.contextmanager
    def server(self, *program):
        """Yields the command that connects. LLDB cannot follow breakpoints through GNU's gdbserver."""
        if self.name == "gdb":
            # A pipe, since gdbserver listens on every interface whatever address it is given. Under
            # `timeout` it is not GDB's own child, so memory is read through it, as from another machine.
            words = ["timeout", TIMEOUT, need_program("gdbserver"), "-", *program]
            yield f"target remote | {shlex.join(map(str, words))}"
            return
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        command = [Path(self.program).resolve().with_name("lldb-server"), "gdbserver", address, "--"]
        with subprocess.Popen([*command, *program], cwd=self.folder) as server:
            try:
                listening = f"0100007F:{int(address.split(':')[1]):04X} 00000000:0000 0A"
                deadline = time.monotonic() + 20
                while listening not in Path("/proc/net/tcp").read_text():
                    assert server.poll() is None and time.monotonic() < deadline
                    time.sleep(0.02)
                yield f"target remote {address}"
            finally:
                server.kill()

    def _start(self, options, target, env, core, typed=None):
        target = [] if target is None else target if isinstance(target, list) else [target]
        if self.name == "gdb":
            command = ["-nx", "-batch", *SYSTEM_FORMATTERS, *options, *(["-c", core] if core else [])]
            command += ["--args", *target] if target else []
        else:
            command = ["-x", *([] if typed else ["-b"]), *options, *(["-c", core] if core else [])]
            command += ["--", *target] if target else []
        return subprocess.run(
            [self.program, *NO_SYSTEM_DEBUG_INFO[self.name], *map(str, command)],
            input=typed or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            timeout=TIMEOUT,
        )
