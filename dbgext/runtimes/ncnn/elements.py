"""What a Mat's elements are, which only the layers on either side of it know."""

from __future__ import annotations

from dataclasses import replace

from dbgext.runtimes.ncnn.net import Layer
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

_TAKE_INT32 = ("Embed", "Dequantize", "Requantize")


def half_taken(layer: Layer) -> str | None:
    """The 16-bit type of an input whose making was not seen."""
    return layer.cast[0] or (layer.halves[0] if len(layer.halves) == 1 else None)


def half_made(layer: Layer, taken: set[str | None]) -> str | None:
    """The 16-bit type of a layer's outputs, from those of its 16-bit inputs."""
    if layer.type == "Cast":
        return layer.cast[1]
    # On x86, bf16 is the only 16-bit storage that ncnn converts to by itself.
    kind, *others = taken or {"bfloat16"}
    return kind if not others and kind in layer.halves else None


def typed(view: TensorView, half: str | None, reader: Layer | None = None) -> TensorView:
    if view.dtype.size == 4 and reader and reader.type in _TAKE_INT32:
        return replace(view, dtype=DTYPES["int32"])
    if not view.dtype_choices:
        return view
    if half is None:
        raise DbgextError("nothing tells whether this 16-bit Mat holds fp16 or bf16")
    return replace(view, dtype=DTYPES[half], dtype_choices=())
