"""A PyObject* of any class that an adapter lists in `python_types`."""

from __future__ import annotations

from collections.abc import Callable

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.adapter import Adapter, object_at
from dbgext.debugger.values.libraries import adapters
from dbgext.native.python_objects import class_names
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView


def _reader(names: list[str]) -> Callable[[Debuggee, int], TensorView] | None:
    """Bases come first, since torch's subclass has the name of Paddle's class."""
    known = {name: view for adapter in adapters().values() for name, view in adapter.python_types.items()}
    return next((known[name] for name in reversed(names) if name in known), None)


def object_view(process: Debuggee, address: int) -> TensorView:
    address = object_at(process, address)
    names = class_names(process.memory, address)
    if view := _reader(names):
        return view(process, address)
    raise DbgextError(
        f"the object is a Python {names[0]}, not a tensor",
        "`tensor-print` alone lists the tensors in tuples, lists and dicts",
    )


ADAPTER = Adapter(
    (),
    object_view,
    recognises=lambda process, address: _reader(class_names(process.memory, address)) is not None,
    holder_names=(
        "_object",
        "PyObject",
        "PyArrayObject",
        "THPVariable",
        "pybind11::handle",
        "nanobind::handle",
    ),
)
