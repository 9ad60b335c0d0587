"""Which folder each process of a recording gets, whichever recorder writes it.

The first process writes the run's own folder, and each child writes `child_folder` inside that. When all have
finished, `settle` gives the folders their lasting names.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dbgext.capture.serving import only_served
from dbgext.runs.folder import UNSETTLED, read_run_folder
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.record import MANIFEST, RUN_INFO
from dbgext.runs.writer import RunWriter, already_a_run, own_files
from dbgext.support.files import write_error, write_text
from dbgext.support.procfs import birth_of, parent_of, read_proc

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("GLOBAL_PROC_RANK", "PROC_WORLD_SIZE"),  # InfiniTrain
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # a batch script itself has only the first
)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # and above: the batch script, and salloc's shell
DATA_WORKER = "data_worker"  # in the run.json of a child that only prepares its parent's inputs
_PART = re.compile(rf"(rank|process)_[0-9]+|{UNSETTLED.pattern}")


class Rank(NamedTuple):
    rank: int
    world_size: int


def _is_slurms_shell(variables: Mapping[str, str]) -> bool:
    """`srun --pty bash` is task 0 of a step. A real task inherits its SLURM_PTY_PORT, but has no terminal."""
    step = variables.get("SLURM_STEP_ID", "")
    if step.startswith("-") or (step.isdecimal() and int(step) >= _SLURM_SPECIAL_STEPS):
        return True
    if "SLURM_PTY_PORT" not in variables or variables["SLURM_PROCID"] != "0":
        return False
    with contextlib.suppress(OSError, KeyError):
        return os.readlink(f"/proc/{variables['SLURM_TASK_PID']}/fd/0").startswith("/dev/pts/")
    return True


def rank_of(variables: Mapping[str, str]) -> Rank | None:
    """The place that a launcher has given a process with this environment."""
    for rank, size in _RANK_VARIABLES:
        if variables.get(rank, "").isdecimal() and variables.get(size, "").isdecimal():
            is_alone = rank == "SLURM_PROCID" and _is_slurms_shell(variables)
            return None if is_alone else Rank(int(variables[rank]), int(variables[size]))
    return None


def unused_folder(stem: str = "dbgext-run", first: int = 1) -> Path:
    """Makes the folder, so that a recording which starts at the same moment takes the next."""
    for number in itertools.count(first):
        path = Path(f"{stem}-{number}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise write_error(path, error) from None
    return path


def check_unused(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise already_a_run(folder)


def _parts(folder: Path) -> list[Path]:
    inside = folder.iterdir() if folder.is_dir() else ()
    return [each for each in inside if _PART.fullmatch(each.name) and not each.is_symlink() and each.is_dir()]


def _holds_a_run(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(map(_holds_a_run, _parts(folder)))


def _remove_run(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        RunWriter(folder, overwrite=True).close()  # refuses one that is still being written
        for file in own_files(folder):
            file.unlink()


def _remove_parts(folder: Path) -> None:
    for part in filter(_holds_a_run, _parts(folder)):
        _remove_run(part)
        _remove_parts(part)
        with contextlib.suppress(OSError):  # the user's own files are kept
            part.rmdir()


def first_folder(chosen: str | None, rank: Rank | None, overwrite: bool, is_rerun: bool = False) -> Path:
    """The folder of the process that the user named. `chosen` is that of -o."""
    folder = Path(chosen or "dbgext-run")
    if rank:
        folder /= f"rank_{rank.rank}"
    elif chosen is None or is_rerun:
        return unused_folder(str(folder), first=2 if chosen else 1)
    if overwrite and not (rank and folder.is_symlink()):
        _remove_parts(folder)
    elif any(map(_holds_a_run, _parts(folder))):
        raise already_a_run(folder)
    return folder


def child_folder(first: Path, pid: int) -> Path:
    """Where a child records for now. Its name sorts it by age."""
    return first / f"child_{birth_of(pid)}_{pid}"


def is_childs(folder: Path) -> bool:
    return bool(UNSETTLED.fullmatch(folder.name))


def is_pool_worker(pid: int) -> bool:
    """A pool ends its workers with SIGTERM once they have done their work, which cuts nothing short."""
    command = read_proc(pid, "cmdline")
    return b"from multiprocessing." in command or command == read_proc(parent_of(pid), "cmdline")


class _Part:
    """One process's run, as far as its run.json tells."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            self.info = json.loads((path / RUN_INFO).read_text())
        texts, codes = self.info.get("gaps", []), self.info.get("gap_codes", [])
        self.gaps = [Gap(text, GapCode(code)) for text, code in zip(texts, codes)]
        self.rank = Rank(self.info["rank"], self.info["world_size"]) if "rank" in self.info else None
        self.has_records = (path / MANIFEST).exists() and (path / MANIFEST).stat().st_size > 0

    def missing(self) -> list[Gap]:
        """What the others must own up to, if this one is dropped for having no records."""
        if self.info.get(DATA_WORKER):
            return []
        gaps = [gap for gap in self.gaps if gap.code != GapCode.EMPTY]
        cut = Gap("the recording of another process did not finish", GapCode.UNFINISHED)
        return gaps if self.info.get("finished") else [*gaps, cut]

    def move(self, target: Path) -> None:
        target.mkdir(exist_ok=True)
        for file in own_files(self.path):
            file.rename(target / file.name)
        with contextlib.suppress(OSError):
            self.path.rmdir()
        self.path = target

    def save(self, more: list[Gap]) -> None:
        gaps = list(dict.fromkeys([*self.gaps, *more]))
        if self.info:
            self.info.update(gaps=gaps, gap_codes=[gap.code for gap in gaps])
            self.info["complete"] = bool(self.info.get("finished")) and not gaps
            write_text(self.path / RUN_INFO, json.dumps(self.info, indent=1) + "\n")


def _names(parts: list[_Part], outer: Rank | None) -> list[str]:
    """A rank's folder goes to the oldest process that has its variables, since its helpers inherit them."""
    owners: dict[int, _Part] = {}
    for part in parts:
        if part.rank and part.rank != outer:
            owners.setdefault(part.rank.rank, part)
    ranks = [part.rank for part in owners.values() if part.rank]
    numbers = itertools.count(max((max(each.world_size, each.rank + 1) for each in ranks), default=0))
    named = {part: f"rank_{rank}" for rank, part in owners.items()}
    for part in parts:
        if part not in named and not (outer and part is parts[0]):
            part.info.pop("rank", None)
            part.info.pop("world_size", None)
    return [named.get(part) or f"process_{next(numbers)}" for part in parts]


def _helpers(parts: list[_Part]) -> list[_Part]:
    """Return the runs of runtimes that only served another in their process."""
    helpers = []
    for pid in {part.info.get("pid") for part in parts} - {None}:
        own = [part for part in parts if part.info.get("pid") == pid]
        is_mixed = len({str(part.info["runtimes"]) for part in own}) > 1
        if is_mixed and all(part.info["finished"] for part in own):
            runs = {part: read_run_folder(part.path) for part in own}
            for part in own:
                others = [run for other, run in runs.items() if other is not part and other not in helpers]
                if others and not part.info.get("finding") and only_served(runs[part], others):
                    helpers.append(part)
    return helpers


def settle(folder: Path, gaps: list[Gap]) -> bool:
    """If one process ran a model, the folder becomes its run. Several get rank_N or process_N in it.

    `gaps` tell of processes that could not be followed. Returns whether any child had run a model.
    """
    names = [each.name for each in _parts(folder) if is_childs(each)]
    names.sort(key=lambda name: [int(number) for number in name.split("_")[1:]])
    first, *children = (_Part(folder / name) for name in ("", *names))
    kept = [part for part in (first, *children) if part.has_records] or [first]
    helpers = _helpers(kept)
    kept = [part for part in kept if part not in helpers]
    for name in dict.fromkeys(name for part in helpers for name in part.info["runtimes"]):
        note = f"{name} only prepared data, so its operators are left out; --trace {name} records them"
        kept[0].info.setdefault("notes", []).append(note)
    for part in (first, *children):
        if part not in kept:
            gaps = [*gaps, *part.missing()]
            for file in own_files(part.path):
                file.unlink()
            if part is not first:
                part.path.rmdir()
    only = kept[0] if len(kept) == 1 else None
    if only and (only.rank in (None, first.rank) or (only.rank and only.rank.world_size == 1)):
        if only is not first:
            only.move(folder)
    else:
        for part, name in zip(kept, _names(kept, first.rank)):
            part.move(folder / name)
    if workers := sum(bool(part.info.get(DATA_WORKER)) for part in children):
        kept[0].info.setdefault("notes", []).append(f"data loader workers left unrecorded: {workers}")
    for part in kept if gaps or children else []:
        part.save(gaps if part is kept[0] else [])
    return kept != [first]
