"""What the readers of model files tell about their tensors, beyond shapes and values."""

from __future__ import annotations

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
INCIDENTAL = "incidental"  # in a record's extra: no part of the model, so a converter may drop it

Found = Union[Tensor, DbgextError]  # a tensor, or why it cannot be read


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
