"""ONNX's files: a model's weights, a tensor in a .pb file, and a folder of test data."""

from __future__ import annotations

import re
from pathlib import Path

from dbgext.runs.dump import Hints
from dbgext.runs.formats.onnx_files.messages import library, parse
from dbgext.runs.formats.onnx_files.model import read_model
from dbgext.runs.formats.onnx_files.tensors import Tensors
from dbgext.runs.parsing.files import Entry, files_at, run_of, visible
from dbgext.runs.parsing.refusals import refuse_known_contents
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import Tensor

DESCRIPTION = "an ONNX model or its test data"
SUFFIXES = (".onnx", ".pb")

_TEST_FILE = r"^(in|out)put_[0-9]+\.pb$"


def _data_sets(folder: Path) -> list[list[Path]]:
    inside = [child for child in visible(folder, r"^test_data_set_[0-9]+$") if child.is_dir()]
    return [files for each in inside or [folder] if (files := files_at(each, _TEST_FILE))]


def recognises(path: Path) -> bool:
    return bool(_data_sets(path)) if path.is_dir() else path.suffix.lower() in SUFFIXES


def _tensor_in(file: Path) -> Tensor:
    refuse_known_contents(file)
    message = parse(file, "TensorProto")
    if message is not None:
        size = message.ByteSize()
        message.DiscardUnknownFields()  # protobuf takes almost any other message for this one
        if message.data_type and message.ByteSize() == size:
            return Tensors(file).open(message, file.stem)
    raise DbgextError(
        f"{file} is not a whole ONNX tensor",
        "it may be cut short; save a sequence's tensors one by one, and TensorFlow's with numpy.savez",
    )


def _read_test_data(folder: Path) -> Run:
    """Each data set is a step."""
    sets = _data_sets(folder)
    steps = {str(file.relative_to(folder)): step for step, files in enumerate(sets) for file in files}
    entries = [Entry(Path(file).stem, file) for file in steps]
    run = run_of(folder, entries, "number", lambda file: _tensor_in(folder / file))
    for record in run:
        record.step = steps.get(record.file or "", 0)
        record.op = "input" if re.match("input", record.name, re.IGNORECASE) else record.op
    return run


def read(path: Path, hints: Hints) -> Run:
    if path.is_dir():
        library()
        return _read_test_data(path)
    refuse_known_contents(path)
    model = parse(path, "ModelProto")
    if model is not None and model.ir_version and model.HasField("graph"):
        try:
            return read_model(path, model.graph)
        except TypeError:  # protobuf gives bytes for a name that is not UTF-8
            raise DbgextError(f"{path} is damaged", "copy it again") from None
    if path.suffix.lower() == ".onnx":
        raise DbgextError(f"{path} is not a whole ONNX model", "it may be cut short, so copy it again")
    tensor = _tensor_in(path)
    return run_of(path, [Entry(path.stem, path.name)], "file", lambda _: tensor)
