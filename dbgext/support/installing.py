"""Installing dbgext's dependencies into its cache folder, for any Python."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from dbgext.support.dependencies import REQUIREMENTS, private_folder
from dbgext.support.errors import DbgextError


def _output(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def _installers(own_python: str | None) -> Iterator[list[str]]:
    beside = os.path.join(sys.base_prefix, "bin", "python3")
    for python in filter(None, (own_python, shutil.which("python3"), shutil.which(beside))):
        if _output([python, "-m", "pip", "--version"]).startswith("pip "):
            yield [python, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        yield [uv, "pip", "install"]
    if pip := shutil.which("pip3") or shutil.which("pip"):
        yield [pip, "install", "--no-compile"]


def install_packages(abi: str, own_python: str | None, more: Sequence[str] = ()) -> None:
    """`own_python` is the program of the running Python, which a debugger's does not have."""
    found = re.fullmatch(r"cpython-(3)(\d+)[\w-]*", abi)
    if found is None:
        raise DbgextError(f"'{abi}' is not an ABI tag", "write it as cpython-311-x86_64-linux-gnu")
    installer = next(_installers(own_python), None)
    if installer is None:
        raise DbgextError("neither pip nor uv is installed", "on Debian run `apt-get install python3-pip`")
    version, folder = ".".join(found.groups()), private_folder(abi)
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(folder)) as scratch:
        fresh = os.path.join(scratch, "new")
        options = ["--target", fresh, "--python-version", version, "--only-binary", ":all:"]
        output = _output([*installer, *options, *REQUIREMENTS.values(), *more])
        # Not the exit status, which GDB may reap first.
        if not all(os.path.exists(os.path.join(fresh, name)) for name in REQUIREMENTS):
            reason = (output.strip().splitlines() or ["no output"])[-1]
            raise DbgextError(f"cannot install packages for Python {version} ({reason})", "check the network")
        if os.path.exists(folder):
            os.rename(folder, os.path.join(scratch, "old"))
        os.rename(fresh, folder)
