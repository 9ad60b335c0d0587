"""Which runtimes a command will use, as far as its files tell before it runs.

This only chooses a recorder. If the program loads a runtime that was not foreseen, its run says so.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from dbgext.capture.sources.shim.session import runtimes_in
from dbgext.capture.sources.shim.shims import shims
from dbgext.native.elf import MAGIC
from dbgext.native.runtimes import runtimes

_MOST_FILES, _MOST_BYTES = 2000, 1 << 20
_SECONDS = 20
_PYTHON = re.compile(r"python[\d.]*t?")
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:from[ \t]+(\.*[\w.]*)[ \t]+)?import[ \t]+\(?([\w., \t]+)", re.MULTILINE
)
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)
_ASK_PYTHON = "import sys, json; print(json.dumps([sys.path[1:], getattr(sys, 'abiflags', '')]))"


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file():  # reading a pipe would take its data from the program
            with open(path, errors="replace") as file:
                return file.read(_MOST_BYTES)
    return ""


def _output_of(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        quiet = subprocess.DEVNULL
        return os.fsdecode(subprocess.check_output(command, stdin=quiet, stderr=quiet, timeout=_SECONDS))
    return ""


@functools.cache
def _ask_python(python: str) -> tuple[list[Path], str]:
    """Where it looks for modules, and its ABI flags."""
    with contextlib.suppress(subprocess.CalledProcessError, ValueError):
        folders, flags = json.loads(_output_of(python, "-c", _ASK_PYTHON).strip().rpartition("\n")[2])
        return list(map(Path, folders)), flags
    return [], ""


def _runtime_of(package: str) -> str | None:
    name = package.lower().replace("-", "_")
    patterns = ((runtime, each.python_packages) for runtime, each in runtimes().items())
    return next((runtime for runtime, pattern in patterns if pattern and re.match(pattern, name)), None)


def _imports(source: str) -> Iterator[str]:
    """Dotted names, some of which may be no modules."""
    for package, names in _IMPORT.findall(source):
        yield package
        for name in filter(None, map(str.split, names.split(","))):
            yield f"{package}{'.' * bool(package.strip('.'))}{name[0]}"


class Survey:
    def __init__(self, command: Sequence[str]) -> None:
        self.runtimes: set[str] = set()
        self.libraries: dict[str, Path] = {}  # what each shim would be compiled against
        self.obstacle: str | None = None  # why a preloaded library would not do
        self._seen: set[object] = set()
        self._python = shutil.which("python3") or "python3"
        self._words(list(command))

    def _is_new(self, thing: object) -> bool:
        is_new = thing not in self._seen and len(self._seen) < _MOST_FILES
        self._seen.add(thing)
        return is_new

    def _words(self, words: list[str], beside: Path = Path()) -> None:
        """Any word may name what a launcher goes on to start."""
        for before, word in zip(["", *words], words):
            found = word if os.path.isfile(word) else shutil.which(word) or str(beside / word.lstrip("/"))
            if _PYTHON.fullmatch(os.path.basename(word)):
                self._python = shutil.which(word) or self._python
            elif before == "-m" and not os.path.isfile(word):  # llama.cpp takes its model that way
                self._source(f"import {word}, {word}.__main__", Path())
            elif re.search(r"\s", word) and not os.path.isfile(word):  # as after -c
                self._source(word, Path())
                self._script(word, Path())
            elif os.path.isfile(found) and self._is_new(os.path.realpath(found)):
                self._file(Path(found))

    def _script(self, text: str, folder: Path) -> None:
        code = re.sub(r"(?m)(^|\s)#.*", "", text)
        self._words(re.findall(r"[^\s\"'();|&<>]+", code), folder)

    def _file(self, path: Path) -> None:
        is_program = os.access(path, os.X_OK)
        if not (is_program or path.suffix in (".py", ".sh", ".bash", "")):
            return
        text = _text_of(path)
        interpreter = text[2:].partition("\n")[0].split() if text.startswith("#!") else []
        python = next((each for each in interpreter if _PYTHON.fullmatch(os.path.basename(each))), None)
        if text.startswith(MAGIC.decode()):
            self._native(path)
        elif python or path.suffix == ".py":
            if python and path.suffix != ".py":
                self._python = shutil.which(python) or self._python
            self._source(text, path.resolve().parent)
        elif interpreter or path.suffix:
            self._script(text, path.parent)

    def _native(self, path: Path) -> None:
        if path.resolve().parent in (Path("/usr/bin"), Path("/bin")) and not path.name.startswith(
            ("llama", "whisper")
        ):
            return  # the tools that scripts are made of
        listed = ""
        with contextlib.suppress(subprocess.CalledProcessError):  # it is linked statically
            listed = _output_of("ldd", str(path.absolute()))
        if linked_in := runtimes_in(str(path)):
            self.runtimes |= linked_in
            self.obstacle = f"{min(linked_in)} is linked into {path.name}"
        for library in map(Path, re.findall(r"=> (/.*) \(0x", listed)):
            self._library(library)

    def _library(self, library: Path) -> None:
        self.runtimes |= runtimes_in(str(library))
        if re.match(r"lib(clang_rt\.)?[at]san", library.name):
            self.obstacle = "a sanitiser must be the program's first library"
        for runtime, shim in shims().items():
            if library.name.startswith(shim.library):
                self.libraries[runtime] = library.resolve()

    def _source(self, text: str, root: Path, folder: Path | None = None) -> None:
        """The user's own modules are read. An installed package goes by its name and its requirements."""
        names = set(filter(None, _imports(text)))
        search, flags = _ask_python(self._python) if names else ([], "")
        if "t" in flags:
            self.obstacle = "this Python is free-threaded"
        installed = [each for each in search if each.name.endswith("-packages")]
        own = [root, *(each for each in search if each not in installed and "/lib/python" not in str(each))]
        for name in sorted(names):
            parts, level = name.lstrip(".").split("."), len(name) - len(name.lstrip("."))
            places = [(folder or root).joinpath(*[".."] * (level - 1))] if level else own
            stems = [place.joinpath(*parts[: n + 1]) for place in places for n in range(len(parts))]
            files = [Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py")]
            for file in (files := list(filter(os.path.isfile, files))):
                if self._is_new(file.resolve()):
                    self._source(_text_of(file), root, file.parent)
            if not (files or level) and self._is_new((self._python, parts[0])):
                self._package(parts[0], installed, search)

    def _package(self, name: str, installed: list[Path], search: list[Path]) -> None:
        found = {_runtime_of(name)}
        for file in (each for folder in installed for each in folder.glob(f"{name}[-_]*.dist-info/METADATA")):
            for required, condition in _REQUIREMENT.findall(_text_of(file)):
                # A package such as transformers is of no use without torch, but has it as an extra.
                if "extra" not in condition or (required == "torch" and not _runtime_of(name)):
                    found.add(_runtime_of(required))
        for runtime in filter(None, found):
            self.runtimes.add(runtime)
            if shim := shims().get(runtime):
                libraries = (folder / shim.python_package / "lib" / shim.library for folder in search)
                if library := next(filter(os.path.isfile, libraries), None):
                    self.libraries[runtime] = library.resolve()
