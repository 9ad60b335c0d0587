"""Armadillo's dense matrices, vectors and cubes, which are column-major."""

from __future__ import annotations

from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, garbage
from dbgext.native.process import Process
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView, column_major_strides

_AXES = {
    "arma::Mat": ("n_rows", "n_cols"),
    "arma::Cube": ("n_rows", "n_cols", "n_slices"),
    "arma::Col": ("n_rows",),
    "arma::Row": ("n_cols",),
}


def armadillo_view(process: Process, value: Value) -> TensorView:
    name = template_name(value.type.names[-1])

    def member(wanted: str) -> Value:
        if (found := find_member(value, wanted)) is None:
            raise DbgextError(f"the debug info of {name} has no {wanted}", "build with -fstandalone-debug")
        return found

    shape, data = tuple(member(axis).integer() for axis in _AXES[name]), member("mem")
    dtype = cxx.dtype_of(data.type.target, name)
    view = TensorView(data.integer(), shape, dtype, column_major_strides(shape), type_name=name)
    if view.size != member("n_elem").integer():
        raise garbage("Armadillo", value.address or 0, "its sizes do not agree")
    return view


ADAPTER = Adapter(tuple(_AXES), typed_view=armadillo_view)
