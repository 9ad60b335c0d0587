"""ncnn's Mat.

The wheel ships no headers, so without debug info the offsets are those of the releases since 2023,
and each Mat is checked against them.
"""

from __future__ import annotations

import contextlib
import re
import struct
from dataclasses import replace
from typing import NamedTuple

from dbgext.debugger.values.adapter import Adapter, NotAllocated
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.runtimes import Runtime
from dbgext.support.debug_types import find_field
from dbgext.support.errors import DbgextError
from dbgext.support.files import cached_json
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import Blocking, TensorView

_LIBRARY = r"libncnnd?\.so|ncnn\.(cpython|abi3|pypy).*\.so"
_MEMBERS = {
    "data": (0, "Q"), "refcount": (8, "Q"), "elemsize": (16, "Q"), "elempack": (24, "i"), "dims": (40, "i"),
    "w": (44, "i"), "h": (48, "i"), "d": (52, "i"), "c": (56, "i"), "cstep": (64, "Q"),
    "n": (72, "i"), "nstep": (80, "Q"),
}  # fmt: skip
PLAIN_SIZE, BATCHED_SIZE = 72, 88  # of a Mat, in builds without and with NCNN_BATCH
_BY_SIZE = {1: "int8", 2: "float16", 4: "float32"}


class Build(NamedTuple):
    is_ncnn: bool
    version: str | None
    has_batches: bool


def build_of(module: Module) -> Build:
    def inspect() -> Build:
        data = module.file.data
        if data.find(b"N4ncnn5LayerE\0") < 0 and data.find(b"_ZN4ncnn5LayerC") < 0:
            return Build(False, None, False)
        release = re.search(rb"1\.0\.20\d{6}(?=\0)", data)
        return Build(True, release[0].decode() if release else None, data.find(b"batch size mismatch") >= 0)

    with contextlib.suppress(DbgextError):
        if len(module.file.data) < 1 << 22:  # not worth a file in the cache
            return inspect()
        return Build(*cached_json(f"ncnn/{module.file.identity}-build", inspect))
    return Build(False, None, False)


def version(module: Module) -> str | None:
    return build_of(module).version or module.name.partition(".so.")[2] or None


def _holder(process: Process) -> Module | None:
    holders = (each for each in process.modules if each.is_program or re.match(_LIBRARY, each.name))
    return next((each for each in holders if build_of(each).is_ncnn), None)


def offsets_for(size: int) -> dict[str, int]:
    return {name: offset for name, (offset, _) in _MEMBERS.items() if offset < size}


def _offsets(process: Process) -> dict[str, int]:
    declared = process.find_type("ncnn::Mat")
    if declared is not None:
        return {name: found.offset for name in _MEMBERS if (found := find_field(declared, name))}
    module = _holder(process)
    if module is None:
        raise DbgextError("the program has not loaded ncnn", "check --as")
    return offsets_for(BATCHED_SIZE if build_of(module).has_batches else PLAIN_SIZE)


def _unverified(process: Process, address: int, sign: str) -> DbgextError:
    module = _holder(process)
    release = version(module) if module else None
    return DbgextError(
        f"{address:#x} is not a live Mat of ncnn {release or '(unknown release)'} ({sign})",
        "check the expression and the frame, and see docs/runtimes.md for supported releases",
    )


def mat_view(process: Process, address: int, offsets: dict[str, int]) -> TensorView:
    """A Mat keeps only the size of its elements, so a 16-bit one gives a view with two possible types."""
    raw = process.memory.read(address, max(offsets.values()) + 8)
    mat = {"d": 1, "n": 1, "nstep": 0}
    mat.update({name: struct.unpack_from(_MEMBERS[name][1], raw, at)[0] for name, at in offsets.items()})
    if len(mat) < len(_MEMBERS):
        raise _unverified(process, address, "members are missing")
    rank, pack, cstep = mat["dims"], mat["elempack"], mat["cstep"]
    w, h, d, c, n = (mat[name] for name in "whdcn")
    if rank == 0 and not (mat["data"] or w or c):
        raise NotAllocated
    if not (1 <= rank <= 4 and pack in (1, 2, 4, 8, 16, 32, 64) and mat["elemsize"] % pack == 0):
        raise _unverified(process, address, "impossible rank or packing")
    unused = {1: (h, d, c), 2: (d, c), 3: (d,), 4: ()}[rank]
    if min(w, h, d, c, n) < 0 or any(size > 1 for size in unused) or (rank > 2 and cstep < w * h * d):
        raise _unverified(process, address, "its sizes disagree")
    size = mat["elemsize"] // pack
    if size not in _BY_SIZE:
        raise DbgextError(f"a Mat of {size}-byte elements has no known type", "give its data with --dtype")
    axes = {1: [(w, 1)], 2: [(h, w), (w, 1)], 3: [(c, cstep), (h, w), (w, 1)]}.get(
        rank, [(c, cstep), (d, h * w), (h, w), (w, 1)]
    )
    shape, strides = [length for length, _ in axes], [stride * pack for _, stride in axes]
    shape[0] *= pack  # packing interleaves the outermost axis
    blocking: list[Blocking | None] = [None] * rank
    if pack > 1 and rank > 1:
        blocking[0] = Blocking(((pack, 1),))
    elif pack > 1:
        strides[0] = 1
    if n > 1:
        if mat["nstep"] < axes[0][0] * axes[0][1]:
            raise _unverified(process, address, "its samples overlap")
        shape, strides, blocking = [n, *shape], [mat["nstep"] * pack, *strides], [None, *blocking]
    view = TensorView(
        mat["data"],
        tuple(shape),
        DTYPES[_BY_SIZE[size]],
        tuple(strides),
        blocking=tuple(blocking),
        type_name="ncnn::Mat",
        layout_name=f"pack{pack}",
        dtype_choices=("f16", "bf16") if size == 2 else (),
    )
    # The reference count lies right after the data.
    return replace(view, allocation_size=mat["refcount"] - mat["data"]) if mat["refcount"] else view


def view(process: Process, address: int) -> TensorView:
    return mat_view(process, address, _offsets(process))


ADAPTER = Adapter(
    ("ncnn::Mat",),
    view,
    python_types={
        "ncnn.ncnn.Mat": lambda process, at: view(process, process.memory.pointer(at + PYTHON_HEADER))
    },
)
RUNTIME = Runtime(
    libraries=_LIBRARY,
    version=version,
    ignores_caps=True,
    traced_in=_LIBRARY,
    is_linked_into=lambda program: build_of(program).is_ncnn,
    python_packages="ncnn",
    python_files="/ncnn/model_zoo/",
    namespaces=("ncnn::",),
)
