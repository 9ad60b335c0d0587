"""A port: the programs to record, and what dbgext has to say about each pair of them."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Optional

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"


def python(program, *words):
    return [sys.executable, str(PROGRAMS / program), *map(str, words)]


def runs(program, *variants):
    """Each variant's words, joined by `+`, are its program's arguments."""
    return {variant: python(program, *variant.split("+")) for variant in variants}


def preparing(program, *words):
    return lambda folder: call(python(program, *words), folder)


def download(model, *files):
    """Return the folder that holds a Hugging Face model's configuration, its weights and these files."""
    from huggingface_hub import hf_hub_download

    names = ("config.json", "model.safetensors", *files)
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in names}
    return folder


class Case(NamedTuple):
    """`place` has globs for either side's name, separated by `|`. With none, the port is healthy."""

    actual: str
    reference: str
    about: str
    place: Optional[str] = None
    reason: Optional[str] = None  # the kind that `first.reason` must have
    noise: Optional[str] = None


@dataclass(frozen=True)
class Port:
    programs: Mapping[str, Sequence[str]]  # by the name of their run
    cases: Sequence[Case]
    prepare: Callable[[Path], object] = field(default=lambda folder: None)  # makes the files that they load


def call(command, folder, allowed=(0,)):
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode not in allowed:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


def _dbgext(folder, *words, allowed=(0,)):
    return call([sys.executable, "-m", "dbgext", *words], folder, allowed)


def judge(port, case, folder):
    """What dbgext says, and whether that is right. Runs that the folder holds already are used again."""
    if not (folder / "prepared").exists():
        port.prepare(folder)
        (folder / "prepared").touch()
    for name in filter(None, (case.actual, case.reference, case.noise)):
        if not (folder / name / "run.json").exists():
            _dbgext(folder, "run", "-o", name, "--", *port.programs[name])
    noise = ["--noise", case.noise] if case.noise else []
    result = json.loads(
        _dbgext(folder, "diff", "--json", case.actual, case.reference, *noise, allowed=(0, 1))
    )
    first = result["first"]
    if first is None:
        is_same = result["verdict"] == "same"
        return (
            "same" if is_same else f"inconclusive: {result['incomplete'][0]}",
            is_same and case.place is None,
        )
    reason = first["reason"] or {}
    globs = (case.place or "").split("|")
    is_placed = any(fnmatchcase(first[side], glob) for side in ("actual", "reference") for glob in globs)
    answer = f"`{first['actual']}`: {reason.get('text') or first['cause']}"
    return answer, is_placed and case.reason in (None, reason.get("kind"))
