"""Paddle's phi::DenseTensor and paddle::Tensor, and the framework::Tensor of releases before them."""

from __future__ import annotations

import math
from dataclasses import replace

from dbgext.debugger.values.adapter import (
    Adapter,
    NotAllocated,
    NotDense,
    behind_handle,
    garbage,
    on_device,
)
from dbgext.debugger.values.devices import on_cuda
from dbgext.native.facts import Facts, Schema, facts_for
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.runtimes import Runtime, version_in
from dbgext.runtimes.onednn import descriptor_view
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import TensorView, shape_text

LIBRARIES = r"libphi_core\.so|libphi\.so|libpaddle(_inference|_framework|_fluid)?\.so|core_(no)?avx\.so"
_MAX_RANK = 9
_TENSOR_CLASSES = (
    "DenseTensor",
    "DistTensor",
    "SelectedRows",
    "SparseCooTensor",
    "SparseCsrTensor",
    "TensorArray",
)

_DIMS = "phi::DenseTensor.meta_.dims"
_STRIDES = "phi::DenseTensor.meta_.strides"
_DTYPE = "phi::DenseTensor.meta_.dtype"
_LAYOUT = "phi::DenseTensor.meta_.layout"
_OFFSET = "phi::DenseTensor.meta_.offset"
_HOLDER = "phi::DenseTensor.holder_"
_PROPERTIES = "phi::DenseTensor.storage_properties_"
_OWN_DESCRIPTOR = "phi::DenseTensor.mem_desc_"  # 3.0 moved it into storage_properties_
_PROPERTIES_DESCRIPTOR = 16  # after the vtable, a type tag and a format tag
_DATA, _BYTES, _PLACE = (f"phi::Allocation.{name}" for name in ("ptr_", "size_", "place_.alloc_type_"))
_ENUMS = {
    "phi::DataType": tuple(name.upper() for name, dtype in DTYPES.items() if dtype.group == 1),
    "phi::AllocationType": ("CPU", "GPU", "GPUPINNED", "XPU", "XPUPINNED", "CUSTOM"),
    "common::DataLayout": ("ONEDNN", "NHWC"),
}
# The wheels ship dnnl.hpp without the files that it includes. Only the size of its handle matters here.
_DNNL_STAND_IN = """#pragma once
#include <memory>
namespace dnnl { struct memory {
  enum class format_tag { undef }; enum class data_type { undef };
  struct desc { std::shared_ptr<void> handle; };
}; }
"""

_OLD_TENSOR, _OLD_ALLOCATION = "paddle::framework::Tensor", "paddle::memory::allocation::Allocation"
_OLD_DTYPES = {  # fixed by framework.proto
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8",
    21: "int8", 22: "bfloat16", 23: "complex64", 24: "complex128",
}  # fmt: skip
_OLD_ONEDNN = "paddle::framework::DataLayout.kMKLDNN"


def version(module: Module) -> str | None:
    return version_in(module, r"full_version\s*=\s*'([^']+)'", "version/__init__.py", "version.py")


SCHEMA = Schema(
    "paddle",
    LIBRARIES,
    ("paddle/phi/core/dense_tensor.h",),
    (
        *(_DIMS, _STRIDES, _DTYPE, _LAYOUT, _OFFSET, _HOLDER, _PROPERTIES, _OWN_DESCRIPTOR),
        *(_DATA, _BYTES, _PLACE),
        *(f"{enum}.{name}" for enum, names in _ENUMS.items() for name in names),
    ),
    version,
    flags=lambda include: ["-std=c++17", "-DPADDLE_WITH_DNNL", f"-I{include}/third_party"],
    enums=frozenset(_ENUMS),
    stand_ins={"dnnl.hpp": _DNNL_STAND_IN},
)
OLD_SCHEMA = Schema(
    "paddle",
    LIBRARIES,
    ("paddle/fluid/framework/tensor.h",),
    (
        *(f"{_OLD_TENSOR}.{name}" for name in ("holder_", "type_", "dims_", "layout_", "offset_")),
        *(f"{_OLD_ALLOCATION}.{name}" for name in ("ptr_", "size_")),
        _OLD_ONEDNN,
    ),
    version,
    flags=lambda include: [
        "-std=c++14",
        f"-I{include}/third_party",
        *(["-DPADDLE_WITH_MKLDNN"] if (include / "third_party/mkldnn.hpp").exists() else []),
    ],
    enums=frozenset([_OLD_ONEDNN.partition(".")[0]]),
)


def _dims(process: Process, address: int) -> tuple[int, ...] | None:
    """A DDim; None when it was never set."""
    *sizes, rank = process.memory.unpack(f"{_MAX_RANK}qi", address)
    if not -1 <= rank <= _MAX_RANK:
        raise garbage("Paddle", address, f"rank {rank}")
    return None if rank < 0 else tuple(sizes[:rank])


def _holder(process: Process, address: int) -> int:
    holder = process.memory.pointer(address)
    if not holder:
        raise NotAllocated
    if "Allocation" not in (process.class_at(holder) or ""):
        raise garbage("Paddle", address, "no Allocation vtable")
    return holder


def _dtype(name: str | None, code: int) -> DType:
    if name is None:
        raise DbgextError(
            f"Paddle dtype {code} is undefined or not numeric", "stop after the tensor is written"
        )
    return DTYPES[name.lower()]


def _with_descriptor(process: Process, facts: Facts, tensor: int, plain: TensorView) -> TensorView:
    """With the ONEDNN layout only the descriptor is true; meta_.strides is stale."""
    memory = process.memory
    if _OWN_DESCRIPTOR in facts:
        descriptor = memory.pointer(tensor + facts[_OWN_DESCRIPTOR])
    else:
        properties = memory.pointer(tensor + facts[_PROPERTIES])
        has_one = process.class_at(properties) == "phi::OneDNNStorageProperties"
        descriptor = memory.pointer(properties + _PROPERTIES_DESCRIPTOR) if has_one else 0
    if not descriptor:
        raise DbgextError("the ONEDNN tensor has no memory descriptor yet", "stop after its kernel has run")
    view = descriptor_view(process, descriptor, plain.address)
    view = replace(view, allocation_size=plain.allocation_size, type_name=plain.type_name)
    if view.dtype == plain.dtype:
        if view.shape == plain.shape:
            return view
        if view.size == plain.size and view.is_dense:
            return plain
    raise DbgextError(
        f"the tensor is {plain.dtype} {shape_text(plain.shape)}, but its oneDNN descriptor says "
        f"{view.dtype} {shape_text(view.shape)}",
        "read it after the next reorder",
    )


def dense_view(process: Process, tensor: int) -> TensorView:
    facts, memory = facts_for(process, SCHEMA), process.memory
    shape = _dims(process, tensor + facts[_DIMS])
    if shape is None:
        raise NotAllocated
    code = memory.integer(tensor + facts[_DTYPE], 4)
    dtype_name = facts.names("phi::DataType").get(code)
    if dtype_name and math.prod(shape) == 0:
        return TensorView(0, shape, _dtype(dtype_name, code), type_name="phi::DenseTensor")
    holder = _holder(process, tensor + facts[_HOLDER])
    place = facts.names("phi::AllocationType").get(memory.integer(holder + facts[_PLACE], 1), "device")
    if place not in ("CPU", "GPU") and not place.endswith("PINNED"):
        raise on_device(place)
    data, offset = memory.pointer(holder + facts[_DATA]), memory.pointer(tensor + facts[_OFFSET])
    if not data:
        raise NotAllocated
    is_onednn = memory.integer(tensor + facts[_LAYOUT], 4) == facts["common::DataLayout.ONEDNN"]
    strides = _dims(process, tensor + facts[_STRIDES]) if _STRIDES in facts and not is_onednn else None
    if strides is not None and len(strides) != len(shape):
        raise garbage("Paddle", tensor, "its shape and strides differ in rank")
    dtype, size = _dtype(dtype_name, code), memory.pointer(holder + facts[_BYTES])
    # Negative strides reach below the first element, so the offset stays apart from the address.
    elements, misaligned = (0, offset) if is_onednn else divmod(offset, dtype.size)
    view = TensorView(
        data + misaligned,
        shape,
        dtype,
        strides or (),
        elements,
        allocation_size=size - misaligned,
        type_name="phi::DenseTensor",
    )
    if place == "GPU":
        raise on_cuda(view)
    return _with_descriptor(process, facts, tensor, view) if is_onednn else view


def _old_view(process: Process, tensor: int) -> TensorView:
    facts, memory = facts_for(process, OLD_SCHEMA), process.memory

    def member(name: str) -> int:
        return tensor + facts[f"{_OLD_TENSOR}.{name}"]

    holder = _holder(process, member("holder_"))
    if memory.integer(member("layout_"), 4) == facts[_OLD_ONEDNN]:
        raise NotDense(
            "this Paddle release keeps no descriptor for MKLDNN tensors",
            "give the data pointer with --shape and --layout",
        )
    code, offset = memory.integer(member("type_"), 4), memory.pointer(member("offset_"))
    return TensorView(
        memory.pointer(holder + facts[f"{_OLD_ALLOCATION}.ptr_"]) + offset,
        _dims(process, member("dims_")) or (0,),
        _dtype(_OLD_DTYPES.get(code), code),
        allocation_size=memory.pointer(holder + facts[f"{_OLD_ALLOCATION}.size_"]) - offset,
        type_name=_OLD_TENSOR,
    )


def find_tensor(process: Process, address: int) -> tuple[int, str] | None:
    return behind_handle(process, address, lambda name: name.rpartition("::")[2] in _TENSOR_CLASSES)


def _is_old_release(process: Process) -> bool:
    module = process.module_named(LIBRARIES)
    has_phi = module is not None and module.find("_ZTVN3phi11DenseTensorE") is not None
    return not has_phi and (module is not None or process.find_type(_OLD_TENSOR) is not None)


def tensor_view(process: Process, address: int) -> TensorView:
    found = find_tensor(process, address)
    if found is None:
        if not process.module_named("libphi") and _is_old_release(process):
            return _old_view(process, address)
        if process.memory.pointer(address) == 0:
            raise NotAllocated
        raise garbage("Paddle", address, "no DenseTensor vtable")
    tensor, name = found
    if name != "phi::DenseTensor":
        kind = "sparse" if "Sparse" in name or "Rows" in name else "not dense"
        raise NotDense(f"the tensor is {kind} ({name})", "read the DenseTensor of values inside it")
    return dense_view(process, tensor)


ADAPTER = Adapter(
    ("phi::DenseTensor", "phi::TensorBase", "paddle::Tensor", _OLD_TENSOR, "paddle::framework::LoDTensor"),
    tensor_view,
    recognises=lambda process, address: find_tensor(process, address) is not None,
    python_types={"Tensor": lambda process, address: tensor_view(process, address + PYTHON_HEADER)},
)
RUNTIME = Runtime(
    libraries=LIBRARIES,
    version=version,
    operator_frame=r"paddle::experimental::([a-z]\w*)",
    traced_in=r"libphi_core\.so|libphi\.so|libpaddle(_inference)?\.so|core_(no)?avx\.so",
    python_packages="paddle",
    python_files="-packages/paddle/",
)
