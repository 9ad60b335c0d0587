"""PyTorch's operators, through its own kernels on dense float64 copies."""

from __future__ import annotations

import functools
import importlib
import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dbgext.check.replay.case import (
    Case,
    Computation,
    Compute,
    Reason,
    Skipped,
    Split,
    Values,
    missing_framework,
    unknown,
)
from dbgext.check.replay.sample import dtype_of
from dbgext.operators.functions import UNREADABLE
from dbgext.operators.kernels.products import matmul, offset_matmul
from dbgext.runs.aten_kinds import DROPOUTS, listed_kind
from dbgext.runs.graph import Graph
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES

_NAME = re.compile(r"([A-Za-z_]\w*)(?:\.([A-Za-z]\w*))?", re.ASCII)  # with no namespace, so ATen's own
_NOT_PURE = (Kind.OTHER, Kind.ALLOCATION, Kind.VIEW, Kind.COLLECTIVE)
_COMPILED_CALLS = ("mm.out", "addmm.out", "bmm.out", "baddbmm.out")
_REFUSED = ("from_file",)
# Pure operators with only one right result that are not listed by kind. The last few may copy.
_ALSO_PURE_NAMES = """
    fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn
    fft_rfftn fft_irfftn fft_r2c fft_c2r fft_c2c stft istft inv inverse solve solve_triangular cholesky
    cholesky_solve cholesky_inverse triangular_solve det slogdet logdet svdvals eigvalsh matrix_exp
    matrix_power trapz cumulative_trapezoid gradient cummaxmin combinations contiguous flatten ravel
    reshape_as resolve_conj resolve_neg"""
_ALSO_PURE = frozenset(_ALSO_PURE_NAMES.split())
_ENUMS = {
    "ScalarType": tuple(DTYPES),
    "Layout": ("strided",),
    "MemoryFormat": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}
_UPDATED_UNSAID = ("running_mean", "running_var")  # no schema says that a batch norm writes them
_WIDE = {"float": "float64", "complex": "complex128"}
# For each product, the axes of its inputs that become the last axis of its output.
_BY_COLUMN = {
    "linear": {"weight": 0, "bias": 0}, "mm": {"mat2": -1}, "addmm": {"mat2": -1, "self": -1},
    "matmul": {"other": -1}, "bmm": {"mat2": -1},
}  # fmt: skip
_ON_INT8 = ("_int_mm", "_weight_int8pack_mm")
_EQUALITIES = ("eq", "ne", "not_equal", "isin")
_NO_SCALES = "a run does not hold the scales of PyTorch's quantised tensors"
_BY_SAMPLE = ("conv1d", "conv2d", "conv3d", "convolution", "_convolution")


class Named(NamedTuple):
    """A member of the torch module, such as float32."""

    name: str


class Loaded(NamedTuple):
    """One of the case's inputs."""

    name: str


def imported_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except (ImportError, OSError):
        raise missing_framework("torch") from None


def overload_of(case: Case) -> Any:
    """Raises Skipped for anything but a listed, pure operator of ATen."""
    # Compiled code gives these memory that holds anything, which is not among their inputs.
    op = case.op.removesuffix(".out") if case.op in _COMPILED_CALLS and "out" not in case.inputs else case.op
    found = _NAME.fullmatch(op)
    kind, base = listed_kind(op)
    if kind is Kind.RANDOM and base not in DROPOUTS:  # those are pure when they drop nothing
        raise Skipped(Reason.RANDOM, "it is random")
    if not found or base in _REFUSED or (kind in _NOT_PURE and base not in _ALSO_PURE):
        raise unknown()
    packet: Any = getattr(imported_torch().ops.aten, found[1], None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    if (found[2] or "default") not in overloads:
        raise unknown("this release of torch does not have it")
    return getattr(packet, found[2] or "default")


def _plain_argument(kind: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_argument(kind, each) for each in value]
    if value is None:
        return None
    for enum, members in _ENUMS.items():
        if enum in kind:
            if value not in members:
                raise unknown(f"replay does not know the {enum} {value!r:.40}")
            return Named(value)
    if "Device" in kind:
        return "cpu"
    if isinstance(value, str) and "str" not in kind:  # JSON has no infinities and no complex numbers
        return complex(value) if "j" in value else float(value)
    return value


def _tensor_list(case: Case, name: str) -> list[Loaded | None]:
    found = (re.fullmatch(rf"{re.escape(name)}\[([0-9]{{1,5}})\]", each) for each in case.inputs)
    items = {int(each[1]): Loaded(each[0]) for each in found if each}
    return [items.get(n) for n in range(max(items, default=-1) + 1)]


def recorded_arguments(case: Case, overload: Any) -> dict[str, Any]:
    """By name, in the schema's order, with `Loaded` and `Named` standing for what only torch can make."""
    arguments: dict[str, Any] = {}
    for declared in overload._schema.arguments:
        name, kind = declared.name, str(declared.real_type)
        if "Tensor" in kind and "List" in kind:
            arguments[name] = _tensor_list(case, name)
        elif name in case.inputs:
            arguments[name] = Loaded(name)
        elif kind in ("Optional[Tensor]", "Optional[Generator]"):
            arguments[name] = None
        elif case.arguments.get(name, UNREADABLE) != UNREADABLE:
            arguments[name] = None if name == "pin_memory" else _plain_argument(kind, case.arguments[name])
        else:
            raise Skipped(Reason.NO_VALUES, f"its argument '{name}' was not recorded")
    return arguments


def written_arguments(overload: Any) -> list[str]:
    return [
        each.name
        for each in overload._schema.arguments
        if (each.alias_info and each.alias_info.is_write) or each.name in _UPDATED_UNSAID
    ]


def in_float64(case: Case, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with each float type widened, and each default that depends on the type spelt out."""
    widened, made = dict(arguments), dtype_of(case.outputs[0])
    for name, value in arguments.items():
        if isinstance(value, Named) and value.name in DTYPES:
            widened[name] = Named(_WIDE.get(DTYPES[value.name].kind, value.name))
    has_floats = any(dtype_of(each.record).eps for each in case.inputs.values())
    if widened.get("dtype", False) is None and made.kind in _WIDE and not has_floats:
        widened["dtype"] = Named(_WIDE[made.kind])
    if "half_to_float" in widened:
        widened["half_to_float"] = False
    base = listed_kind(case.op)[1]
    if base.endswith("rms_norm") and widened.get("eps", False) is None:
        widened["eps"] = min(made.eps, DTYPES["float32"].eps)
    if base == "nan_to_num" and made.kind == "float":
        largest = imported_torch().finfo(getattr(imported_torch(), made.name)).max
        widened.update({k: v for k, v in (("posinf", largest), ("neginf", -largest)) if widened[k] is None})
    return widened


def _strided(tensor: Any, strides: tuple[int, ...]) -> Any:
    """With room to spare, in case the kernel reads it as dense."""
    extent = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides)) + 1
    if extent > 16 * tensor.numel():
        return tensor
    view = tensor.new_zeros(2 * max(extent, tensor.numel())).as_strided(tensor.shape, strides)
    distinct = tuple(slice(None) if stride else slice(0, 1) for stride in strides)
    view[distinct] = tensor[distinct]
    return view


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [item for each in value for item in _flattened(each)]
    return [] if isinstance(value, (bool, int, float, complex)) else [value]


def _as_array(tensor: Any) -> Array | None:
    if tensor is None:
        return None
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.asarray((tensor.float() if is_narrow else tensor).numpy(force=True))


def _call(
    case: Case,
    overload: Any,
    arguments: dict[str, Any],
    values: Values,
    *,
    keeps_types: bool = False,
    keeps_strides: bool = False,
) -> list[Array | None]:
    """What it returns, and then the arguments that it wrote without returning them, as a recorder has it."""
    torch, written = imported_torch(), written_arguments(overload)

    def made(value: Any, is_written: bool) -> Any:
        if isinstance(value, Named):
            return getattr(torch, value.name)
        if not isinstance(value, Loaded):
            return value
        array, given = values[value.name], case.inputs[value.name]
        is_copied = is_written or not array.flags.writeable  # an `out` may also be resized
        tensor = torch.tensor(array) if is_copied else torch.from_numpy(array)
        tensor = tensor.to(getattr(torch, dtype_of(given.record).name)) if keeps_types else tensor
        return _strided(tensor, given.strides) if keeps_strides and given.strides else tensor

    # `made` must not call itself: that would be a cycle, which keeps the inputs until the collector runs.
    given = {
        name: [made(each, name in written) for each in value]
        if isinstance(value, list)
        else made(value, name in written)
        for name, value in arguments.items()
    }
    given.update((name, float(values[name])) for name in values.keys() - case.inputs.keys())
    declared = overload._schema.arguments
    result = overload(
        *(given[each.name] for each in declared if not each.kwarg_only),
        **{each.name: given[each.name] for each in declared if each.kwarg_only},
    )
    returned = _flattened(result) if overload._schema.returns else []
    changed = [each for each in _flattened([given[name] for name in written]) if each is not None]
    changed = [each for each in changed if all(each is not other for other in returned)]
    return [_as_array(each) for each in returned + changed]


def _split(case: Case) -> Split | None:
    shape = case.outputs[0].shape or ()
    if case.op in _BY_SAMPLE and len(shape) == len(case.inputs["weight"].shape):
        return Split({"input": 0}, 0)
    axes = {name: axis for name, axis in _BY_COLUMN.get(case.op, {}).items() if name in case.inputs}
    factor = next(iter(axes), None)
    if factor and len(case.inputs[factor].shape) > 1 and all(case.inputs[name].shape for name in axes):
        return Split(axes, -1)
    return None


def _is_quantised(op: str) -> bool:
    return "quantize" in op and "fake_quantize" not in op


@functools.lru_cache(maxsize=1)
def _quantises(graph: Graph) -> bool:
    return any(_is_quantised(each.op) for each in graph)


def _may_read_codes(case: Case) -> bool:
    """A quantised tensor is recorded as its codes, and then looks like any tensor of 8-bit integers."""
    has_bytes = any(each.record.dtype in ("int8", "uint8") for each in case.inputs.values())
    return has_bytes and (bool(case.run.info.get("filters")) or _quantises(case.run.graph))


def _alternative(case: Case, overload: Any, arguments: dict[str, Any]) -> Compute | None:
    """For a choice that is right in the operator's own type, although float64 chooses otherwise."""
    if "upsample_nearest" in case.op:  # which pixel is nearest, at an exact tie
        return lambda values: _call(case, overload, arguments, {n: v.astype("f4") for n, v in values.items()})
    if case.operator.kind is Kind.DECISION and listed_kind(case.op)[1] in _EQUALITIES:  # as in x == 0.1
        return functools.partial(_call, case, overload, arguments, keeps_types=True)
    return None


def _inexact_on_a_gpu(arguments: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Fused Adam takes its betas and their powers from 1 in float32. The powers scale the learning rate."""
    if not all(isinstance(arguments.get(name), float) for name in ("beta1", "beta2", "lr")):
        return {}
    rounding = DTYPES["float32"].eps / 4
    errors = {"beta1": rounding, "beta2": rounding, "lr": rounding / max(1 - arguments["beta2"], 1e-5)}
    return {name: (arguments[name], error) for name, error in errors.items()}


def _product_of_int8(case: Case, knows: list[str]) -> Computation:
    """In NumPy, since torch has no wider kernel for these."""

    def compute(values: Values, saturates: bool = False) -> list[Array]:
        if case.op == "_int_mm":
            return [offset_matmul(values["self"], 0, values["mat2"], 0, saturates).astype(np.int64)]
        return [matmul(values["self"], values["mat2"].T) * values["scales"]]

    saturating = functools.partial(compute, saturates=True) if case.op == "_int_mm" else None
    return Computation(compute, Kind.MATMUL, knows=knows, saturating=saturating)


def computation(case: Case) -> Computation:
    if _is_quantised(case.op):
        raise unknown(_NO_SCALES)
    overload = overload_of(case)
    arguments, kind = recorded_arguments(case, overload), case.operator.kind
    # The installed release's schema may lack what the recorded one had.
    knows = [part for part in case.parts if part.partition("[")[0] in arguments]
    if case.op in _ON_INT8:
        return _product_of_int8(case, knows)
    if _may_read_codes(case):
        raise unknown(_NO_SCALES)
    rate = arguments.get("p" if listed_kind(case.op)[1] in DROPOUTS else "dropout")
    drops = arguments.get("dropout_p") or (rate and arguments.get("train") is not False)
    if drops or (case.op.startswith("rrelu") and arguments.get("training")):
        raise Skipped(Reason.RANDOM, "it is random")
    seeks_rounded_result = "dist_backward" in case.op and arguments.get("p") in (math.inf, -math.inf)
    if seeks_rounded_result or listed_kind(case.op)[1] == "nextafter":
        raise unknown("its result depends on its type")
    if "as_strided" in case.op:
        raise unknown("its result depends on the memory around its input")
    wide, is_backward = in_float64(case, arguments), "backward" in case.op
    found = Computation(
        functools.partial(_call, case, overload, wide),
        kind,
        is_backward,
        knows,
        _split(case),
        is_linear_in_each=kind in (Kind.MATMUL, Kind.CONVOLUTION) and not is_backward,
        fixed=frozenset(name for name in case.inputs if name in case.arguments),  # Python's numbers
        shifts=frozenset(["grid"]),
        inexact=_inexact_on_a_gpu(case.arguments) if case.outputs[0].device else {},
        as_recorded=functools.partial(_call, case, overload, arguments, keeps_types=True),
        with_strides=functools.partial(_call, case, overload, wide, keeps_strides=True),
    )
    other = _alternative(case, overload, arguments)
    return replace(found, alternative=replace(found, compute=other)) if other else found
