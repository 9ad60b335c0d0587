"""Eigen's dense types. What is fixed at compile time is only in the names of types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, NotDense
from dbgext.support.demangle import template_arguments, template_name, template_numbers
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView, column_major_strides, dense_strides

_DYNAMIC, _ROW_MAJOR = -1, 1
_Reader = Callable[[Debuggee, Value], tuple[TensorView, bool]]  # also whether its type makes it a vector


def _member(owner: Value, name: str) -> Value:
    member = find_member(owner, name)
    if member is None:
        raise DbgextError(
            f"the debug info of {template_name(owner.type.names[-1])} has no {name}",
            "with Clang, compile with -fstandalone-debug",
        )
    return member.dereference() if member.type.kind == "reference" else member


def _fixed(number: Value) -> int:
    """What the type of a variable_if_dynamic says."""
    return template_numbers(number.type.names[-1])[-1]


def _number(number: Value) -> int:
    return _member(number, "m_value").integer() if _fixed(number) == _DYNAMIC else _fixed(number)


def _is_row_major(plain_type: str) -> bool:
    """Options follow the rows and columns of a matrix, the rank of a tensor, or a fixed tensor's sizes."""
    position = {"Tensor": 1, "TensorFixedSize": 0}.get(template_name(plain_type).rpartition("::")[2], 2)
    return bool(template_numbers(plain_type)[position] & _ROW_MAJOR)


def _dense(data: Value, shape: tuple[int, ...], plain_type: str) -> TensorView:
    if data.type.kind == "struct":
        data = _member(data, "array")
    address = data.integer() if data.type.kind == "pointer" else cxx.address_of(data)
    strides = dense_strides(shape) if _is_row_major(plain_type) else column_major_strides(shape)
    return TensorView(address, shape, cxx.dtype_of(data.type.target, template_name(plain_type)), strides)


def _matrix(process: Debuggee, matrix: Value) -> tuple[TensorView, bool]:
    name, storage = matrix.type.names[-1], _member(matrix, "m_storage")
    fixed = template_numbers(name)[:2]
    shape = tuple(
        _member(storage, member).integer() if size == _DYNAMIC else size
        for size, member in zip(fixed, ("m_rows", "m_cols"))
    )
    return _dense(_member(storage, "m_data"), shape, name), 1 in fixed


def _mapped_shape(mapped: Value) -> tuple[tuple[int, ...], bool]:
    sizes = [_member(mapped, name) for name in ("m_rows", "m_cols")]
    return tuple(map(_number, sizes)), 1 in map(_fixed, sizes)


def _map(process: Debuggee, mapped: Value) -> tuple[TensorView, bool]:
    name = mapped.type.names[-1]
    plain, (shape, is_vector) = template_arguments(name)[0], _mapped_shape(mapped)
    inner, outer = (_member(_member(mapped, "m_stride"), each) for each in ("m_inner", "m_outer"))
    # A stride that is fixed at 0 means the default, which Ref does not scale by the inner one.
    step = _number(inner) if _fixed(inner) else 1
    default = shape[_is_row_major(plain)] * (step if name.startswith("Eigen::Map") else 1)
    strides = (step, _number(outer) if _fixed(outer) else default)
    view = _dense(_member(mapped, "m_data"), shape, plain)
    return replace(view, strides=strides[::-1] if _is_row_major(plain) else strides), is_vector


def _block(process: Debuggee, block: Value) -> tuple[TensorView, bool]:
    whole, _ = _read(process, _member(block, "m_xpr"))
    shape, is_vector = _mapped_shape(block)
    return replace(whole, address=_member(block, "m_data").integer(), shape=shape), is_vector


def _transpose(process: Debuggee, transposed: Value) -> tuple[TensorView, bool]:
    view, is_vector = _read(process, _member(transposed, "m_matrix"))
    return replace(view, shape=view.shape[::-1], strides=view.strides[::-1]), is_vector


def _tensor(process: Debuggee, tensor: Value) -> tuple[TensorView, bool]:
    plain, storage = tensor.type.names[-1], find_member(tensor, "m_storage") or tensor
    if storage is tensor:
        plain = template_arguments(plain)[0]
    if "TensorFixedSize" in template_name(plain):
        shape = tuple(template_numbers(template_arguments(plain)[1]))
    else:
        rank = template_numbers(plain)[0]
        shape = cxx.integers_in(process, _member(storage, "m_dimensions"), rank) if rank else ()
    return _dense(_member(storage, "m_data"), shape, plain), False


_READERS: dict[str, _Reader] = {
    **dict.fromkeys(("Eigen::Matrix", "Eigen::Array"), _matrix),
    **dict.fromkeys(("Eigen::Map", "Eigen::Ref"), _map),
    **dict.fromkeys(("Eigen::Tensor", "Eigen::TensorFixedSize", "Eigen::TensorMap"), _tensor),
    **dict.fromkeys(("Eigen::Block", "Eigen::VectorBlock"), _block),
    "Eigen::Transpose": _transpose,
}
# Generic code sees an object as one of these, with its real type as the first argument.
_BASES = tuple(f"Eigen::{name}Base" for name in ("Matrix", "Array", "Dense", "PlainObject", "Eigen"))


def _read(process: Debuggee, value: Value) -> tuple[TensorView, bool]:
    name = template_name(value.type.names[-1])
    if name in _BASES and (derived := value.type.argument(0)):
        value = process.host.value_at(cxx.address_of(value), derived)
        name = template_name(derived.names[-1])
    if name not in _READERS or (name in ("Eigen::Map", "Eigen::Ref") and "Sparse" in value.type.names[-1]):
        raise NotDense(f"{name} holds no dense array of values", "read the matrix that it is assigned to")
    view, is_vector = _READERS[name](process, value)
    return replace(view, type_name=name), is_vector


def eigen_view(process: Debuggee, value: Value) -> TensorView:
    view, is_vector = _read(process, value)
    if not is_vector:
        return view
    return view.sliced((slice(None), 0) if view.shape[1] == 1 else (0,))


ADAPTER = Adapter(tuple(_READERS), typed_view=eigen_view, holder_names=_BASES)
