"""ONNX's TensorProto, with its values inside it or in another file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dbgext.runs.formats.onnx_files.messages import IN_PLACE, library
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.memory import BufferMemory, FileMemory, Memory
from dbgext.tensor.npy import HoldsText
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView, shape_text


class Tensors:
    """Opens the tensors of one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[Path, FileMemory] = {}

    def _bytes(self, message: Any, label: str) -> tuple[Memory, int, int]:
        """Return where the values lie, their start, and how many bytes they may take."""
        place = {each.key: each.value for each in message.external_data}
        if not place:
            helper = library().numpy_helper
            data = helper.from_array(helper.to_array(message)).raw_data
            return BufferMemory(data), 0, len(data)
        location, start = Path(place["location"]), int(place.get("offset", 0))
        if location.is_absolute() or ".." in location.parts or start < 0:
            raise DbgextError(f"{label} has its values outside the model's folder", "export it again")
        file = self._path if place["location"] == IN_PLACE else self._path.parent / location
        if not file.is_file():
            raise DbgextError(f"{label} has its values in {file}, which is missing", "copy that file too")
        if file not in self._files:
            self._files[file] = FileMemory(file)
        available = file.stat().st_size - start
        return self._files[file], start, min(available, int(place.get("length", available)))

    def open(self, message: Any, name: str) -> ViewTensor:
        onnx, label = library(), f"'{name}' in {self._path}"
        if message.data_type == onnx.TensorProto.STRING:
            raise HoldsText(f"{label} holds text, not numbers")
        try:
            dtype = dtype_named(onnx.helper.tensor_dtype_to_np_dtype(message.data_type).name)
        except (DbgextError, KeyError):
            raise DbgextError(
                f"{label} has the unknown type {message.data_type}", "save it in a wider type"
            ) from None
        try:
            memory, start, length = self._bytes(message, label)
        except (KeyError, TypeError, ValueError):
            raise DbgextError(f"{label} is damaged", "write it again") from None
        view = TensorView(start, tuple(message.dims), dtype, type_name="file")
        if view.byte_range()[1] - start > length:
            raise DbgextError(
                f"{label} has too few bytes for {dtype} {shape_text(view.shape)}",
                "a file was cut short, so copy it again",
            )
        return ViewTensor(view, memory)
