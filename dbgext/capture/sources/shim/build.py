"""Compiling the preloaded library and the shims, once for each build of a runtime."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from dbgext.capture.sources.shim.shims import CUDA, OWN_LIBRARY, SHARED, shims, sources_of
from dbgext.native.elf import ElfFile
from dbgext.native.facts import find_compiler
from dbgext.support.errors import DbgextError
from dbgext.support.files import cache_folder, cached, replacing, write_at

_ADVICE = "use --recorder debugger"
_REFUSED = b"refused: "  # in the cache, in place of a library


def _key(runtimes: list[str], *parts: object) -> str:
    sources = [
        path for folder in (SHARED, CUDA, *map(sources_of, runtimes)) for path in sorted(folder.iterdir())
    ]
    text = [path.read_bytes() for path in sources if path.suffix in (".c", ".cc", ".cu", ".h")]
    return hashlib.sha256(repr([text, parts, platform.libc_ver()]).encode()).hexdigest()[:16]


def _run_compiler(compiler: str, what: str, words: list[str]) -> bytes:
    """Return the library, or `_REFUSED` and an error in the code. Raise for others, such as a full disk."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "made.so")
        command = [
            compiler,
            "-shared",
            "-fPIC",
            "-O2",
            "-w",
            f"-I{SHARED}",
            f"-I{CUDA}",
            *words,
            "-o",
            str(output),
        ]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if not done.returncode:
            return output.read_bytes()
    error = next((line for line in done.stderr.splitlines() if "error" in line), "no output")
    cause = f"{what} does not compile ({error[-200:]})"
    if re.search(r":\d+:\d+: error: |undefined reference", done.stderr):
        return _REFUSED + cause.encode()
    raise DbgextError(cause, _ADVICE)


def _compile(name: str, what: str, words: list[str], announce: Callable[[], None] = lambda: None) -> bytes:
    """Return a library. Each compiler is tried on it only once, whatever becomes of it."""
    compiler = find_compiler()
    if compiler is None:
        raise DbgextError("no C++ compiler is installed", f"install g++, or {_ADVICE}")

    def make() -> bytes:
        announce()
        return _run_compiler(compiler, what, words)

    file = os.stat(compiler)
    data = cached(f"shims/{name}-compiled-{file.st_size:x}-{file.st_mtime_ns:x}", make)
    if data.startswith(_REFUSED):
        raise DbgextError(data[len(_REFUSED) :].decode(), _ADVICE)
    return data


@contextlib.contextmanager
def _alone(name: str) -> Iterator[None]:
    """Ranks that start together compile only once."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            (cache_folder() / "shims").mkdir(parents=True, exist_ok=True)
            fcntl.flock(
                stack.enter_context(open(cache_folder() / "shims" / f"{name}.lock", "w")), fcntl.LOCK_EX
            )
        yield


def _library_file(name: str, make: Callable[[], bytes], scratch: Path) -> Path:
    """In the cache if it can be loaded from there, since a process may outlive `scratch`."""
    with _alone(name):
        data = cached(f"shims/{name}", make)
    for folder in (cache_folder() / "shims", scratch):
        path = folder / f"{name}.so"
        with contextlib.suppress(OSError, DbgextError):
            if re.search(r"[\s:$]", str(path)) or os.statvfs(folder).f_flag & os.ST_NOEXEC:
                continue
            if not (path.is_file() and path.read_bytes() == data):
                with replacing(path) as descriptor:
                    write_at(descriptor, data, 0)
            return path.absolute()
    raise DbgextError(f"no library can be loaded from {scratch}", "set TMPDIR to another folder")


def build_preload(scratch: Path) -> Path:
    if platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc":
        raise DbgextError("the in-process recorder needs x86-64 and glibc", _ADVICE)
    sources = [*sorted(SHARED.glob("*.c")), *(sources_of(name) / "trigger.c" for name in shims())]
    words = [
        *(word for each in sources for word in ("-xc", str(each))),
        "-Wl,--as-needed",
        "-ldl",
        "-pthread",
    ]
    name = f"{OWN_LIBRARY}preload-{_key(list(shims()))}"
    return _library_file(name, lambda: _compile(name, "the preloaded library", words), scratch)


def build_shim(
    runtime: str, library: Path, scratch: Path, check: Callable[[Path], None], say: Callable[[str], None]
) -> Path:
    """`check` raises DbgextError for a new shim that does not work. One that works is not checked again."""
    vectors = ["-mavx2"] if " avx2" in Path("/proc/cpuinfo").read_text() else []
    name = f"{OWN_LIBRARY}{runtime}-{_key([runtime], ElfFile(str(library)).identity, vectors)}"

    def make() -> bytes:
        words = ["-std=c++20", "-fvisibility=hidden", *vectors, str(sources_of(runtime) / "shim.cc")]
        words += shims()[runtime].flags(library)
        notice = f"compiling the recorder for this build of {runtime}, which is done only once"
        data = _compile(name, f"the shim for {runtime}", words, lambda: say(notice))
        trial = scratch / f"{name}-trial-{os.getpid()}.so"
        trial.write_bytes(data)
        check(trial)
        return data

    return _library_file(name, make, scratch)
