"""The tensors that PyTorch's and NumPy's functions would have rebuilt from a pickle."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dbgext.runs.formats.torch_save.containers import Saved, storage_dtype
from dbgext.runs.formats.torch_save.inert import Inert
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.scales import dequantised
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor
from dbgext.tensor.view import TensorView


def _function(made: Any) -> str:
    return str(made.name).rpartition(".")[2]


def is_tensor(made: Inert) -> bool:
    if made.name.startswith("numpy."):
        return _function(made) in ("_reconstruct", "_frombuffer", "scalar")
    return made.name.startswith("torch.") and _function(made).startswith("_rebuild_")


def _bytes_of(data: Any) -> Any:
    """Protocol 2 has no bytes, and spells them as a call that encodes a string."""
    if isinstance(data, Inert):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin-1") if isinstance(data, str) else data


def _array(made: Inert) -> Tensor:
    import numpy as np

    if _function(made) == "scalar":
        (element, data), shape, order = made.arguments, (), "C"
    elif _function(made) == "_frombuffer":
        data, element, shape, order = made.arguments
    else:
        shape, element, is_column_major, data = made.state[-4:]
        order = "CF"[is_column_major]
    dtype = np.dtype(element.state[1] + element.arguments[0])
    if dtype.kind not in "biufc":
        raise DbgextError("it is an array that holds no plain numbers")
    return ArrayTensor(np.frombuffer(_bytes_of(data), dtype).reshape(shape, order=order))  # type: ignore[call-overload]


def _view(saved: Saved, function: str, arguments: tuple[Any, ...]) -> TensorView:
    storage, offset, shape, strides = arguments[:4]
    if not all(type(number) is int for number in (offset, *shape, *strides)):
        raise ValueError
    dtype = dtype_named(_function(arguments[6])) if function.endswith("v3") else storage_dtype(storage)
    place = saved.places[storage.arguments[1]]
    view = TensorView(place.start, tuple(shape), dtype, tuple(strides), offset, type_name="file")
    low, high = view.byte_range()
    if view.size and (low < place.start or high > place.stop or any(storage.arguments[4:])):
        raise ValueError
    if view.is_vast:
        raise DbgextError("it repeats a few values too often to read", "save it before it is expanded")
    flags = arguments[-1] if isinstance(arguments[-1], dict) else {}
    return replace(view, conjugate=bool(flags.get("conj")), negate=bool(flags.get("neg")))


def _rebuilt(saved: Saved, function: str, arguments: tuple[Any, ...]) -> Tensor:
    if function.startswith("_rebuild_from_type"):
        return _rebuilt(saved, _function(arguments[0]), arguments[2])
    if function.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from")):
        return tensor_of(saved, arguments[0])
    if function in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return ViewTensor(_view(saved, function, arguments), saved.memory)
    if function == "_rebuild_qtensor":
        _, scale, zero_point, *axis = arguments[4]
        if axis:
            scale, zero_point = tensor_of(saved, scale), tensor_of(saved, zero_point)
        view = _view(saved, function, arguments)
        return ViewTensor(dequantised(view, scale, zero_point, axis[0] if axis else None, None), saved.memory)
    if "meta" in function:
        raise DbgextError("it was on the meta device, and has no values")
    kind = function.removeprefix("_rebuild_").replace("_", " ")
    raise DbgextError(f"it is a {kind}", "save a plain tensor, as `to_dense()` or `full_tensor()` gives")


def tensor_of(saved: Saved, made: Inert) -> Tensor:
    try:
        return (
            _array(made)
            if made.name.startswith("numpy.")
            else _rebuilt(saved, _function(made), made.arguments)
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DbgextError("its entry is damaged", "write the file again") from None
