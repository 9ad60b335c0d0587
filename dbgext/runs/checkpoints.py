"""What the readers of model files tell about their tensors, beyond shapes and values."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Union

from dbgext.runs.parsing.files import Entry, run_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import Tensor

FORMAT = "format"  # in a run's info: "safetensors", "torch", "gguf" or "onnx"
SETTINGS = "settings"  # in a run's info: the numbers that configure the model, by name and as text
INCIDENTAL = "incidental"  # in a record's extra: no part of the model, so a converter may drop it

Found = Union[Tensor, DbgextError]  # a tensor, or why it cannot be read

_WEIGHT_NAME = re.compile(
    r"(^|[./_])(weight|bias|kernel|gamma|beta|embedding|running_(mean|var)|[wb]_0)(:0)?$"
)


def _holds_weights(run: Run) -> bool:
    names = [each.name for each in run if INCIDENTAL not in each.extra]
    is_named_so = 2 * sum(_WEIGHT_NAME.search(name) is not None for name in names) > len(names)
    return run.info.get(FORMAT) in ("gguf", "onnx") or is_named_so


def are_checkpoints(actual: Run, reference: Run) -> bool:
    """Return whether two runs are plain collections of tensors, and either holds a model's weights."""
    runs = actual, reference
    are_plain = all(FORMAT in run.info or (type(run) is Run and "order" in run.info) for run in runs)
    return are_plain and any(FORMAT in run.info for run in runs) and any(map(_holds_weights, runs))


def run_of_tensors(path: Path, tensors: Mapping[str, Found], order: str, file_format: str) -> Run:
    def tensor_of(name: str) -> Tensor:
        if isinstance(found := tensors[name], DbgextError):
            raise found
        return found

    run = run_of(path, [Entry(name, name) for name in tensors], order, tensor_of)
    run.info[FORMAT] = file_format
    return run


def joined(path: Path, shards: Sequence[Run]) -> Run:
    """Return one run for a model that was saved in several files."""
    homes: dict[str, tuple[Run, Record]] = {}
    for shard in shards:
        for record in shard:
            if record.name in homes:
                raise DbgextError(
                    f"both {homes[record.name][0].path} and {shard.path} hold '{record.name}'",
                    "they are parts of different saves",
                )
            homes[record.name] = shard, record
    records = [replace(record, seq=seq) for seq, (_, record) in enumerate(homes.values())]
    gaps = [gap for shard in shards for gap in shard.gaps]
    return Run(path, records, lambda record: homes[record.name][0].opener(record), shards[0].info, gaps)
