"""Opening any supported path as a run."""

from __future__ import annotations

import re
from pathlib import Path

from dbgext.errors import DbgextError
from dbgext.files import PathLike
from dbgext.runs.folder import is_run_folder, read_run_folder
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.source import Tensor


def _no_tensor(record: Record) -> Tensor:
    raise DbgextError(f"'{record.name}' belongs to one rank", "load it from run.ranks[N]")


def _open_ranks(folder: Path) -> Run | None:
    matches = [re.fullmatch(r"rank_(\d+)", child.name) for child in folder.iterdir() if child.is_dir()]
    ranks = dict(sorted((int(match[1]), open_run(folder / match[0])) for match in matches if match))
    if not ranks:
        return None
    gaps = [f"rank {rank}: {gap}" for rank, run in ranks.items() for gap in run.gaps]
    sizes = [size for run in ranks.values() if isinstance(size := run.info.get("world_size"), int)]
    if sizes and len(ranks) < max(sizes):
        gaps.append(f"only {len(ranks)} of {max(sizes)} ranks were recorded")
    return Run(folder, [], _no_tensor, gaps=gaps, ranks=ranks)


def open_run(path: PathLike) -> Run:
    """Open a run folder, or a launcher's folder of them."""
    path = Path(path)
    if not path.exists():
        raise DbgextError(f"{path} does not exist", "check the path")
    if path.is_dir():
        if is_run_folder(path):
            return read_run_folder(path)
        if ranked := _open_ranks(path):
            return ranked
    raise DbgextError(f"{path} is not a run", "give a folder that dbgext recorded")
