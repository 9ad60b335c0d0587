"""What every runtime's hooks report: steps, operator calls and their tensors."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dbgext.runs.graph import Result
from dbgext.runs.kinds import Kind
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

if TYPE_CHECKING:
    from dbgext.tensor.measurement import Measurement

REBINDS = "_has_compatible_shallow_copy_type"  # PyTorch runs it for `tensor.data = other`


class Label(NamedTuple):
    """Says which of the program's results a tensor is."""

    kind: str
    name: str | None = None
    place: int | None = None

    def of(self, seq: int, step: int) -> Result:
        return Result(self.kind, seq, step, self.name, self.place)


class Operand(NamedTuple):
    slot: int
    view: TensorView | None
    name: str | None = None
    error: str | None = None
    uninitialized: bool = False  # allocated but never written
    alias: str | None = None  # the graph's name for the tensor, where the record is named after its node
    variable: str | None = None  # of a function that is traced with --at
    error_code: str | None = None  # see DbgextError.code
    failure: DbgextError | None = None  # which may tell a command how to copy it from a device
    parameter: str | None = None  # the runtime's name for this argument, such as "bias"
    # A graph runtime's own identity for the value. An input comes from the latest output that had the same.
    # Without one, the edge is found from where the tensor lies in memory.
    identity: Hashable | None = None
    is_weight: bool = False
    weight_name: str | None = None
    labels: tuple[Label, ...] = ()  # one for each result that it is
    sources: tuple[str, ...] = ()  # the lines that a fused kernel computed it from, ending with its own
    memory: Memory | None = None  # where `view` lies if not in the program: a device's copy, or a kept weight
    # The rest refine an edge that is found from memory.
    handle: int | None = None  # tells apart tensors that lie in the same place, such as x and x.detach()
    is_alias: bool | None = None  # an output that wrote nothing; None leaves it to the call's kind
    measured: Measurement | None = None  # if a shim has taken it
    lacks_values: bool = False  # it has only that, as in a CUDA graph's replay
    is_gone: bool = False  # its values cannot be had: they were overwritten or freed, or have yet to arrive
    device: int | None = None  # the number of its GPU
    is_foreign: bool = False  # an input that no operator can have made, such as a Python number


def unreadable(slot: int, error: DbgextError, name: str | None = None) -> Operand:
    return Operand(slot, None, name, error.cause, error_code=error.code, failure=error.with_traceback(None))


def operand(slot: int, find: Callable[[], TensorView], name: str | None = None) -> Operand:
    try:
        view = find()
        view.check_extent()
    except DbgextError as error:
        return unreadable(slot, error, name)
    return Operand(slot, view, name)


class Trained(NamedTuple):
    """A parameter as an optimiser finds it. It has a `weight` only if it has a gradient."""

    name: str
    weight: Operand | None = None
    gradient: Operand | None = None
    settings: dict[str, Any] | None = None  # None if this optimiser does not hold it
    is_frozen: bool = False
    is_shard: bool = False
    shape: tuple[int, ...] | None = None  # see runs/updates.py for these two
    parts: dict[str, list[int]] | None = None


def tensors_of(parameters: Sequence[Trained]) -> list[Operand]:
    return [found for each in parameters for found in (each.weight, each.gradient) if found]


class Forward(NamedTuple):
    """The operator that one in the backward pass differentiates."""

    name: str
    source: str | None
    age: int | None = None  # how many steps earlier it ran, unless in the same


class Origin(NamedTuple):
    source: str | None = None
    scope: str | None = None
    phase: str = "forward"  # or "backward", or "setup" while a model is built or loaded
    caller: str | None = None  # a native function, when it has no source line
    called_from: str | None = None  # the user's own line, when `source` is in an installed package
    forward: Forward | None = None
    in_data_worker: bool = False  # a data loader's process, whose batches are recorded where they are used
    scales_loss: bool = False  # a loss scaler, such as GradScaler, called it
    between: tuple[str, str] | None = None  # for a write that was not seen, the lines that it lies between

    @property
    def own_line(self) -> str | None:
        return self.called_from or self.source


@dataclass
class Call:
    """One call of an operator. `inputs` and `model_inputs` work on entry, and `outputs` on return."""

    op: str
    thread: int
    origin: Origin
    inputs: Callable[[], list[Operand]] = list
    outputs: Callable[[], list[Operand]] = list
    model_inputs: Callable[[], list[Operand]] = list  # those that this operator is the first to need
    results: Callable[[], list[Operand]] = list  # on return: those with labels that are none of its outputs
    written_as: dict[int, int] = field(default_factory=dict)  # on return: for inputs that it changed, by slot
    destinations: tuple[Operand, ...] = ()  # lasting tensors that it writes without having them as inputs
    trained: Sequence[Trained] = ()  # on entry, if an optimiser begins its step with it
    name: str | None = None
    implementation: str | None = None
    layers: tuple[str, ...] = ()  # the model's own that a fused node stands for
    rounds_to: str | None = None  # a narrower type than its result's, for its operands
    summation: str | None = None  # see runs/record.py
    is_view: bool = False  # it computes nothing
    passes_on: bool = False  # if it copies nothing, its output is its input again, as `detach`'s is
    kind: Kind = Kind.OTHER
    arguments: dict[str, Any] = field(default_factory=dict)  # all that is no tensor, by the runtime's names
    displays: bool = False  # it runs only to show a value
    finds_writes: bool = False  # a change in its inputs since the last operator becomes a `write` before it
    has_outputs_on_entry: bool = False  # `outputs` already says where they will be written
    stream: int | None = None  # on a GPU
    depth: int = 0
    step: int = 0
    number: int = 0


def lying_alike(inputs: list[Operand], outputs: list[Operand]) -> dict[int, int]:
    """Return `written_as` for a runtime whose outputs lie where an input does only if they change it."""

    def place(view: TensorView) -> Hashable:
        return view.byte_range(), view.shape, view.strides

    written = {place(each.view): each.slot for each in outputs if each.view and each.view.size}
    return {
        each.slot: written[place(each.view)] for each in inputs if each.view and place(each.view) in written
    }


def matches(pattern: str, op: str, scope: str | None) -> bool:
    """A glob on an operator, with or without its dialect and overload, or on its scope."""
    plain = re.sub(r"^\w+_op\.|^\w+::", "", op).partition(".")[0]
    names = (op, plain, scope, f"{scope}/{plain}") if scope else (op, plain)
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for name in names)
