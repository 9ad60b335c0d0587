"""A model's folder from Hugging Face, and the index of a model that was saved in shards."""

from __future__ import annotations

from pathlib import Path

from dbgext.runs.checked_json import parse_object
from dbgext.runs.checkpoints import joined
from dbgext.runs.dump import Hints
from dbgext.runs.formats import safetensors, torch_save
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.parsing.files import files_at, natural_key
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_settings

DESCRIPTION = "a model's folder"

_INDEX = r"\.(safetensors|bin)\.index\.json$"
# In the order in which transformers prefers them.
_IN_A_FOLDER = (
    r"\.safetensors\.index\.json$",
    r"^(diffusion_pytorch_|adapter_)?model\.safetensors$",
    r"\.bin\.index\.json$",
    r"^pytorch_model\.bin$",
)


def _entry(path: Path) -> Path | None:
    found = (files_at(path, pattern) for pattern in (_IN_A_FOLDER if path.is_dir() else [_INDEX]))
    return next((files[0] for files in found if len(files) == 1), None)


def recognises(path: Path) -> bool:
    return _entry(path) is not None and not (path.is_dir() and files_at(path, r"\.npy$"))


def _shard(file: Path, hints: Hints) -> Run:
    if not file.is_file():
        raise DbgextError(f"the shard {file} is missing", "copy the whole folder")
    for reader in (safetensors, torch_save):
        if reader.recognises(file):
            run: Run = reader.read(file, hints)
            return run
    raise DbgextError(f"{file} is not a whole checkpoint", f"`dbgext show {file}` says what it is")


def read(path: Path, hints: Hints) -> Run:
    index = _entry(path) or path
    if index.suffix.lower() != ".json":
        return joined(path, [_shard(index, hints)])
    try:
        homes = parse_object(read_settings(index))["weight_map"]
        files = sorted({Path(file).name for file in homes.values()}, key=natural_key)
    except (AttributeError, KeyError, TypeError, ValueError):
        files = []
    if not files:
        raise DbgextError(f"{index} is not an index of shards", "it needs a weight_map, so copy it again")
    run = joined(path, [_shard(index.parent / file, hints) for file in files])
    if absent := homes.keys() - {record.name for record in run}:
        run.gaps.append(Gap(f"{index} lists '{min(absent)}', but no shard holds it", GapCode.DAMAGED))
    return run
