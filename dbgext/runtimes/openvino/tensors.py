"""ov::Tensor, through its own getters. They serve every kind: allocated, a view, a region, or a request's."""

from __future__ import annotations

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.values.adapter import NotAllocated, element_strides, garbage, on_device
from dbgext.runtimes.openvino.library import Library
from dbgext.runtimes.openvino.paper import Paper
from dbgext.tensor.view import MAX_RANK, TensorView

_GETTER = "_ZNK2ov6Tensor{}"


def _sizes(library: Library, getter: str, tensor: int, is_a_copy: bool = False) -> tuple[int, ...]:
    paper = Paper(library.process)
    arguments = (paper.made_up(0, 0, 0), tensor) if is_a_copy else (tensor,)
    vector = paper.result(library.export(_GETTER.format(getter)), *arguments)
    items = range(paper.load(vector), paper.load(vector + 8), 8)
    if items[MAX_RANK:]:
        raise garbage("OpenVINO", tensor, "its rank is too high")
    return tuple(map(paper.load, items))


def view(process: Debuggee, address: int) -> TensorView:
    library, held = Library.of(process), process.memory.pointer(address)
    if not held:
        raise NotAllocated
    if "ov::ITensor" not in (bases := library.bases(held)):
        raise garbage("OpenVINO", address, "it holds no ITensor")
    if "ov::IRemoteTensor" in bases:
        raise on_device("a device's")
    try:
        paper = Paper(process)
        element = paper.load(paper.result(library.export(_GETTER.format("16get_element_typeEv")), address), 4)
        dtype, shape = library.dtype(element), _sizes(library, "9get_shapeEv", address)
        # Packed elements have no strides, and those of a dense tensor are worked out on first use.
        strides = _sizes(library, "11get_stridesEv", address, is_a_copy=True) if dtype.group == 1 else ()
        paper = Paper(process)
        data = paper.result(library.export(_GETTER.format(r"4dataE\w+")), address, paper.made_up(element))
    except CannotFollow as error:
        raise garbage("OpenVINO", address, f"of one of its getters, {error.cause}") from None
    return TensorView(data, shape, dtype, element_strides(shape, strides, dtype), type_name="ov::Tensor")
