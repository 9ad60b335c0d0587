"""Optimisers: tells when an update begins, and reads the parameters as the optimiser finds them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dbgext.capture.calls import REBINDS, Operand, Origin, Trained
from dbgext.capture.sources.python.eager import Modules
from dbgext.capture.sources.python.origins import is_framework_file
from dbgext.capture.weight_names import WeightNames
from dbgext.native.process import Process
from dbgext.native.python import Python, PythonFrame
from dbgext.runs.updates import UNNAMED
from dbgext.runtimes import torch
from dbgext.runtimes.torch.autograd import gradient_of, python_object_of, requires_gradient
from dbgext.runtimes.torch.python_side import RUNS_BACKWARD
from dbgext.runtimes.torch.schemas import OperatorSchema
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.source import ViewTensor

_NO_SETTINGS = ("params", "param_names")
_WRITE_ONLY_GRADIENTS = ("torch/nn/utils/clip_grad.py", "torch/amp/grad_scaler.py")


class Moment(NamedTuple):
    """How far the program has come. An optimiser's operators at one moment belong to one update."""

    step: int
    backward_calls: int


def may_update_by_hand(schema: OperatorSchema, origin: Origin, stack: Sequence[PythonFrame]) -> bool:
    """Return whether an operator writes in place where a program's own optimiser would."""
    writes = schema.op == REBINDS or any(each.is_written for each in schema.arguments)
    is_outside = origin.phase == "forward" and not origin.scope
    return writes and is_outside and bool(stack) and not stack[0].code.file.endswith(_WRITE_ONLY_GRADIENTS)


class Optimisers:
    def __init__(
        self,
        process: Process,
        python: Python,
        modules: Modules,
        weights: WeightNames,
        read: Callable[[int], Operand],
    ) -> None:
        """`read` takes the address of a tensor or of a handle to one."""
        self._process, self._python, self._objects = process, python, python.objects
        self._modules, self._weights, self._read = modules, weights, read
        self._names: dict[int, str] = {}  # by Python object
        self._unnamed: dict[int, str] = {}  # those of no model that has run
        self._shapes: dict[int, tuple[int, ...]] = {}  # of those that FSDP has cut into shards
        self._tensors: set[int | None] = set()  # their TensorImpls
        self._walks = -1
        self._begun_by: int | None = None
        self._begun_at = Moment(-1, 0)

    def stepping(self, stack: Sequence[PythonFrame]) -> int | None:
        """Return the optimiser whose own code is running. A closure that it calls is the program's code."""
        found, files = None, set()
        for frame in reversed(stack):
            instance = self._python.instance(frame) if frame.code.name == "step" else 0
            if instance and self._objects.derives_from(instance, "Optimizer"):
                files.add(frame.code.file)
                found = found or (instance if self._objects.field(instance, "param_groups") else None)
            is_its_own = frame.code.file in files or is_framework_file(frame.code.file)
            if found and ("closure" in frame.code.name or not is_its_own):
                return None
        return found

    def at_start(
        self, stack: Sequence[PythonFrame], written: Sequence[Operand], moment: Moment
    ) -> list[Trained] | None:
        """Return every parameter if an update begins at this operator, none if it has begun, and else None.

        `written` are the tensors that the operator may update by hand.
        """
        optimiser = self.stepping(stack)
        if optimiser is None:
            is_due = written and moment.backward_calls != self._begun_at.backward_calls
            found = self._by_hand(written) if is_due else None
        elif (optimiser, moment) == (self._begun_by, self._begun_at):
            found = []
        elif self._setting(self._objects.field(optimiser, "found_inf")):
            found = []  # a loss scaler has a fused optimiser skip this step
        else:
            is_in_hooks = moment.step == self._begun_at.step and any(
                one.code.name == RUNS_BACKWARD for one in stack
            )
            found = self._parameters(self._held_by(optimiser), only_held=is_in_hooks)
        if found is not None:
            self._begun_by, self._begun_at = optimiser, moment
        return found

    def _by_hand(self, written: Sequence[Operand]) -> list[Trained] | None:
        self._find_names()
        places = {each.view.address for each in written if each.view}
        if not (
            any(map(self._weights.has_weight_at, places))
            or any(one.handle in self._tensors for one in written)
        ):
            return None
        found = [each._replace(settings={}) if each.gradient else each for each in self._parameters({})]
        trained = (each.weight.view for each in found if each.gradient and each.weight)
        return found if any(view and view.address in places for view in trained) else None

    def _held_by(self, optimiser: int) -> dict[int, dict[str, Any]]:
        """Return the settings of each of its parameters."""
        objects, held = self._objects, {}
        scale = self._setting(objects.field(optimiser, "grad_scale"))
        for group in objects.sequence(objects.field(optimiser, "param_groups")):
            items = {objects.text(key): value for key, value in objects.dict_items(group)}
            settings = {key: self._setting(value) for key, value in items.items() if key not in _NO_SETTINGS}
            settings = {"optimizer": objects.type_name(optimiser), "grad_scale": scale, **settings}
            settings = {key: value for key, value in settings.items() if value is not None}
            held.update(dict.fromkeys(objects.sequence(items["params"]), settings))
        return held

    def _setting(self, value: int, depth: int = 0) -> Any:
        """Return a number, a truth value, a text, a list of those or a tensor's one value; else None."""
        objects = self._objects
        if not value:
            return None
        if objects.type_name(value) == "str":
            return objects.text(value, 200)
        if items := objects.sequence(value):
            return None if depth or len(items) > 8 else [self._setting(each, 1) for each in items]
        if handle := self._handle(value):
            view = self._read(handle).view
            with contextlib.suppress(UnreadableMemory):  # a CUDA graph is being captured
                return (
                    ViewTensor(view, self._process.memory).read().item() if view and view.size == 1 else None
                )
            return None
        return objects.number(value)

    def _handle(self, value: int) -> int | None:
        return torch.python_handle(self._process, value, self._objects.header)

    def _impl(self, value: int) -> int | None:
        handle = self._handle(value) if self._objects.is_alive(value) else None
        found = torch.find_impl(self._process, handle) if handle else None
        return found[0] if found else None

    def _find_names(self) -> None:
        """Name the parameters of each model that has run. Names that two share get the later one's class."""
        if self._walks == self._modules.walks:
            return
        self._walks, models = self._modules.walks, {}
        for root in self._modules.roots():
            found = models[root] = dict[int, str]()
            for prefix, module in self._modules.tree(root):
                self._note_shapes(module)
                for name, value in self._modules.parameters_of(module):
                    found.setdefault(value, prefix + name)
        self._names = {
            key: name for key, name in self._names.items() if any(key in m for m in models.values())
        }
        for root, found in models.items():
            new = {value: name for value, name in found.items() if value not in self._names}
            kind, taken = self._objects.type_name(root), set(self._names.values())
            prefixes = itertools.chain(["", f"{kind}."], (f"{kind}#{each}." for each in itertools.count(2)))
            prefix = next(each for each in prefixes if taken.isdisjoint(each + name for name in new.values()))
            self._names.update({value: prefix + name for value, name in new.items()})
        self._tensors = set(map(self._impl, self._names))

    def _note_shapes(self, module: int) -> None:
        """FSDP gives the optimiser flat pieces of the original parameters, if it is told to use those."""
        objects = self._objects
        if objects.type_name(module) == "FullyShardedDataParallel":
            flat = objects.path(module, "_handle", "flat_param")
            originals, shapes = (
                objects.sequence(objects.path(flat, name)) for name in ("_params", "_shapes")
            )
            self._shapes.update(zip(originals, map(self._sizes, shapes)))

    def _sizes(self, sequence: int) -> tuple[int, ...]:
        return tuple(int(self._objects.number(each) or 0) for each in self._objects.sequence(sequence))

    def _parameters(self, held: dict[int, dict[str, Any]], only_held: bool = False) -> list[Trained]:
        """`only_held` spares reading the whole model again where each parameter has an optimiser."""
        self._find_names()
        names = dict(self._names)
        for value in (each for each in held if each not in names):
            names[value] = self._unnamed.setdefault(value, f"{UNNAMED}{len(self._unnamed)}")
        impls = ((value, self._impl(value)) for value in (held if only_held else names))
        return [self._trained(names[value], value, impl, held.get(value)) for value, impl in impls if impl]

    def _local(self, impl: int) -> Operand:
        """Return a tensor, or a DTensor's own shard."""
        found = self._read(impl)
        if found.error_code == torch.Wrapper.code:
            with contextlib.suppress(DbgextError):
                local = self._objects.field(python_object_of(self._process, impl), "_local_tensor")
                return self._read(handle) if local and (handle := self._handle(local)) else found
        return found

    def _trained(self, name: str, value: int, impl: int, settings: dict[str, Any] | None) -> Trained:
        objects, gradient = self._objects, gradient_of(self._process, impl)
        found = Trained(name, settings=settings, is_frozen=not requires_gradient(self._process, impl))
        if gradient:
            found = found._replace(weight=self._local(impl), gradient=self._local(gradient))
        if objects.type_name(value) == "DTensor":
            placements = list(
                map(objects.type_name, objects.sequence(objects.path(value, "_spec", "placements")))
            )
            is_in_order = set(placements[:-1]) <= {"Replicate"} and placements[-1] in ("Replicate", "Shard")
            shape = self._sizes(objects.sequence(objects.path(value, "_spec", "tensor_meta"))[0])
            return found._replace(is_shard=True, shape=shape if is_in_order else None)
        if name.endswith("_flat_param"):
            return self._with_parts(found, value)
        return found._replace(is_shard=value in self._shapes, shape=self._shapes.get(value))

    def _with_parts(self, found: Trained, flat: int) -> Trained:
        objects, prefix = self._objects, found.name.removesuffix("_flat_param")
        names, shapes = (objects.sequence(objects.field(flat, each)) for each in ("_fqns", "_shapes"))
        sizes = list(map(self._sizes, shapes))
        starts = list(itertools.accumulate(map(math.prod, sizes), initial=0))
        parts = {prefix + objects.text(name): [at, *shape] for name, at, shape in zip(names, starts, sizes)}
        return found._replace(is_shard=True, shape=(starts[-1],), parts=parts)
