"""The tensors of a .gguf model, whole or split, with their axes in NumPy's order."""

from __future__ import annotations

import contextlib
import re
import struct
from pathlib import Path
from typing import Any

from dbgext.runs.checkpoints import SETTINGS, Found, joined, run_of_tensors
from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import has_magic
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

DESCRIPTION = "a .gguf model"

_SPLIT = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def recognises(path: Path) -> bool:
    return path.is_file() and has_magic(path, b"GGUF")


def _library_reader(path: Path) -> Any:
    import gguf

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Step over an array. The library would spend many seconds on a vocabulary."""
            if self.byte_order != "I":
                raise DbgextError(f"{path} is big-endian", "convert it with gguf-convert-endian")
            if int(kind) != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            data, end = memoryview(self.data), int(start) + 12
            item, count = struct.unpack_from("<IQ", data, start)
            if item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * self.gguf_scalar_to_np[item]().itemsize
            return end - start, [], [], []

    try:
        return Reader(path)
    except DbgextError:
        raise
    except Exception as error:  # it lets NumPy's errors through
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise DbgextError(
                f"{path} has a tensor of type {unknown[1]}, which the gguf package does not know",
                "upgrade that package, or widen the model with llama-quantize",
            ) from None
        raise DbgextError(f"{path} is cut short or damaged", "copy it or convert it again") from None


def _settings(reader: Any) -> dict[str, Any]:
    """Return the architecture, its settings and the size of its heads."""
    import gguf

    found: dict[str, Any] = {}
    numbers = [[each] for each in gguf.GGUFReader.gguf_scalar_to_np]

    with contextlib.suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        found["architecture"] = name = str(reader.fields["general.architecture"].contents())
        own = (each for each in reader.fields.values() if each.name.startswith(f"{name}."))
        found[SETTINGS] = given = {e.name: str(e.parts[-1][0]) for e in own if e.types[:1] in numbers}
        found["head_size"] = int(given.get(f"{name}.attention.key_length", 0)) or (
            int(given[f"{name}.embedding_length"]) // int(given[f"{name}.attention.head_count"])
        )
    return found


def _read_one(path: Path) -> Run:
    if not path.is_file():
        raise DbgextError(f"the part {path} is missing", "copy all parts of the model")
    reader, memory = _library_reader(path), FileMemory(path)
    tensors: dict[str, Found] = {}
    for each in reader.tensors:
        shape, kind = tuple(each.shape.tolist()[::-1]), each.tensor_type.name
        try:
            view = TensorView(each.data_offset, shape, dtype_named(kind), type_name="file")
            tensors[each.name] = ViewTensor(view, memory)
        except DbgextError:
            tensors[each.name] = DbgextError(
                f"'{each.name}' in {path} has the unknown type {kind}", "widen it with llama-quantize"
            )
    run = run_of_tensors(path, tensors, "name", "gguf")
    run.info.update(_settings(reader))
    return run


def read(path: Path, hints: Hints) -> Run:
    if not (split := _SPLIT.fullmatch(path.name)):
        return _read_one(path)
    stem, count, suffix = split.groups()
    names = (f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, max(int(count), 1) + 1))
    return joined(path, [_read_one(path.with_name(name)) for name in names])
