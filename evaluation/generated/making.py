"""Chooses groups of cases, one architecture after another, until a corpus has enough."""

from __future__ import annotations

import functools
import gc
import itertools
import json
import os
import random
import resource
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import transformers

from . import architectures
from .choosing import Group
from .choosing_training import TrainingGroup
from .corpus import PLAN
from .ways import import_paths

# Some configurations stay huge whatever the recipe does.
_MOST_SECONDS = 180
_MOST_BYTES = 8 << 30
_GROUPS = {"inference": (Group, ""), "training": (TrainingGroup, "-train")}  # with their folders' suffixes


def _choose(make: Callable[..., Group], architecture: str, seed: int, folder: Path) -> None:
    try:
        group = make(architecture, seed, folder)
    except Exception as error:
        plan = {"cases": [], "drops": {"an architecture does not build": 1}, "error": repr(error)[:200]}
    else:
        group.choose()
        plan = {"cases": group.cases, "drops": group.drops}
    (folder / PLAN).write_text(json.dumps({"architecture": architecture, **plan}))


def _choose_apart(make: Callable[..., Group], architecture: str, seed: int, folder: Path) -> None:
    """Choose a group in a child process, so that nothing of one model outlasts it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
            resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
            log = os.open(folder.parent / "choosing.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(log, 1)
            os.dup2(log, 2)
            _choose(make, architecture, seed, folder)
        finally:
            os._exit(0)
    if not (folder / PLAN).exists():
        plan = {"architecture": architecture, "cases": [], "drops": {"a group's search does not finish": 1}}
        (folder / PLAN).write_text(json.dumps(plan))


def choose(
    corpus: Path,
    count: int,
    first_seed: int,
    is_held_out: bool,
    only: list[str],
    task: str | None,
    ways: list[str],
) -> None:
    """Choose at least `count` cases, of one task or both. Groups that the corpus has are kept, and count."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    half = [name for name in architectures.names() if architectures.is_held_out(name) == is_held_out]
    if outside := sorted({*only} - {*half}):
        raise SystemExit(f"not in this half of the architectures: {', '.join(outside)}")
    architectures.tiny_settings("llama")  # imports what every group needs
    gc.freeze()
    chosen, groups = 0, [_GROUPS[task]] if task else _GROUPS.values()
    if ways:
        sys.path += [path for way in ways for path in import_paths(way)]
        groups = [(functools.partial(Group, ways=ways), "")]
    for seed in itertools.count(first_seed):
        before = chosen
        names = only or sorted(half, key=lambda name: random.Random(f"order {name} {seed}").random())
        for name, (make, suffix) in itertools.product(names, groups):
            folder = corpus / f"{name}-{seed}{suffix}"
            if not (folder / PLAN).exists():
                _choose_apart(make, name, seed, folder)
            if cases := json.loads((folder / PLAN).read_text())["cases"]:
                chosen += len(cases)
                print(f"chosen {chosen} of {count}: {folder.name}", flush=True)
            if chosen >= count:
                return
        if chosen == before:
            raise SystemExit(f"no architecture gives a case; each one's {PLAN} says why")
