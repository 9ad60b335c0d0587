"""Launch: what one line of a generated module runs, as a recorder needs to know it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.capture.sources.python.origins import GENERATED_FILE, is_framework_file, is_installed
from dbgext.capture.weight_names import WeightNames
from dbgext.native.elf import ElfFile
from dbgext.native.python import Python, PythonFrame
from dbgext.native.runtimes import runtimes
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.compiled.graph import Graph, Index, Node, parse_graph
from dbgext.runtimes.torch.compiled.lineage import Lineage
from dbgext.runtimes.torch.compiled.places import Places
from dbgext.runtimes.torch.compiled.wrapper import Parameter, Statement, Wrapper
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.view import TensorView

# Inductor's, and those that Triton builds before it launches its first kernel.
GENERATED_LIBRARY = re.compile(r"(c[a-z2-7]{51}|cuda_utils|hip_utils|__triton_launcher)\..*so")
# As "file:function". compile_fx.py also has wrappers around the finished code, as for frozen weights.
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|symbolic_convert|output_graph|backends/common)"
    r"|_inductor/(graph|scheduler|lowering)|_subclasses/fake_tensor"
    r"|distributed/tensor/_sharding_prop)\.py:|/torch/_inductor/compile_fx\.py:\w*compile(?!d)"
    # A kernel's first launch times several versions of it, on copies of what it writes.
    r"|/torch/_inductor/(runtime/triton_heuristics\.py:(?!run$)|codegen/multi_kernel\.py:benchmark)"
    r"|/triton/runtime/autotuner\.py:_bench$"
    # It captures an empty CUDA graph, to keep a pool of memory alive.
    r"|/torch/_inductor/cudagraph_trees\.py:get_tree_manager$"
)
_RUNS_A_GRAPH = ("_inductor/output_code.py", "__call__")
_GRAPH_TEXT = "inductor_post_grad_graph_str"
_LONGEST_GRAPH = 1 << 28
_MOST_MODULES = 256
# Libraries by what they export.
_CALLED_FROM_NATIVE_CODE = {
    "PyInit_inductor_entry_cpp": "torch.compile's C++ wrapper",
    "AOTInductorModelContainerRun": "an AOTInductor model",
}
_TRITON = dict.fromkeys(("PyInit_cuda_utils", "PyInit_hip_utils", "PyInit___triton_launcher"), "Triton")
_UNSEEN = "the generated kernels of {} cannot be seen"


@functools.lru_cache(maxsize=4096)
def _is_the_compilers(file: str, function: str) -> bool:
    patterns = (_COMPILER.pattern, *(each.converts_in for each in runtimes().values()))
    return any(re.search(pattern, f"{file}:{function}") for pattern in patterns if pattern)


def is_compiling(stack: list[PythonFrame]) -> bool:
    """Whether an operator only serves a compiler or converter, as in autotuning or tracing a model."""
    return any(_is_the_compilers(each.code.file, each.code.name) for each in stack)


def unseen_kernels_in(library: ElfFile, sees_triton: bool = True) -> str | None:
    """The gap, if a library runs generated kernels where no hook sees them."""
    for symbol, what in {**_CALLED_FROM_NATIVE_CODE, **({} if sees_triton else _TRITON)}.items():
        if library.find(symbol):
            return _UNSEEN.format(what)
    return None


def _sources(nodes: list[Node]) -> tuple[str, ...]:
    """The user's lines, ending with that of the last node that computes something."""
    lines = [each.source for each in nodes if not each.is_view and each.source]
    lines = lines or [each.source for each in nodes if each.source][-1:]
    return tuple(each for each in dict.fromkeys(reversed(lines)) if not is_framework_file(each))[::-1]


def _named(found: Operand, weights: WeightNames) -> Operand:
    """Generated code transposes a weight with no operator."""
    name = weights.name_of_transposed(found.view) if found.view and not found.weight_name else None
    return found._replace(is_weight=True, weight_name=name) if name else found


class _Result(NamedTuple):
    place: int  # among the tensors that are written
    sources: tuple[str, ...]
    cuts: list[Index]


class Launch(NamedTuple):
    """A generated kernel, or a library call, which has no `parameters`."""

    op: str
    source: str | None
    parameters: tuple[Parameter, ...] = ()
    fused: tuple[str, ...] = ()
    results: tuple[_Result, ...] = ()  # in the graph's order
    uses_dot: bool = False  # it has a `tl.dot` that may round float32 to TF32

    @property
    def schema(self) -> str:
        """Of a kernel, as if it were an operator that writes its arguments."""
        types = [
            "Tensor(a!)" if each.written else "Tensor" if each.is_tensor else "Scalar"
            for each in self.parameters
        ]
        declared = ", ".join(f"{kind} {each.name}" for kind, each in zip(types, self.parameters))
        return f"{self.op}({declared}) -> ()"

    def describe(self, call: Call, given: list[Operand]) -> None:
        """Gives a call its line, and a kernel's its kind, its operators and what it only overwrites."""
        origin = call.origin
        if self.source:
            own = (origin.called_from or origin.source) if is_installed(self.source) else None
            call.origin = origin._replace(source=self.source, called_from=own)
        if self.parameters:
            call.kind, call.arguments = Kind.COMPILED, {**call.arguments, "fused": list(self.fused)}
            call.arguments.update((each.name, None) for each in self.parameters if each.is_none)
            parameters = {each.name: each for each in self.parameters}
            pairs = [(parameters[each.parameter or ""], each) for each in given]
            read = {each.handle for parameter, each in pairs if parameter.read}
            lasting = [each for parameter, each in pairs if parameter.written and parameter.is_a_whole_input]
            unread = enumerate((each for each in lasting if each.handle not in read), len(read))
            call.destinations = tuple(each._replace(slot=slot) for slot, each in unread)

    def inputs(self, given: list[Operand], weights: WeightNames) -> list[Operand]:
        """Without the memory that it is given only to write to, which may hold anything."""
        if not self.parameters:
            return [_named(each, weights) for each in given if each.parameter != "out"]
        parameters, found = {each.name: each for each in self.parameters}, dict[object, Operand]()
        for each in given:
            if (parameter := parameters[each.parameter or ""]).read and each.handle not in found:
                is_unwritten = each.uninitialized or parameter.is_unfinished
                found[each.handle] = each._replace(slot=len(found), uninitialized=is_unwritten)
        return list(found.values())

    def outputs(self, written: list[Operand], can_cut: bool = True) -> list[Operand]:
        """Without `can_cut`, a tensor of which it writes a part stays whole, as it was measured."""
        if len(written) != len(self.results):
            return written
        found = []
        for slot, (place, sources, cuts) in enumerate(self.results):
            each = written[place]._replace(slot=slot, sources=sources)
            if can_cut and cuts and (whole := each.view):
                each = each._replace(view=functools.reduce(TensorView.sliced, cuts, whole), measured=None)
            found.append(each)
        return found


def _changed_part(nodes: list[Node], parameter: Parameter) -> list[Index]:
    """Of one of the graph's inputs, as in `cache[1:] = x`. Without a compiler, only that is recorded too."""
    changes = [each for each in nodes if each.op.endswith("_") and each.inputs]
    return changes[0].inputs[0].cuts if len(changes) == 1 and parameter.is_a_whole_input else []


def _launch(statement: Statement, lineage: Lineage) -> Launch:
    kernel, parameters = statement.kernel, tuple(statement.parameters)
    if not kernel or kernel.is_users:
        node = lineage.called.get(statement)
        sources = _sources([node] if node else [])
        launch = Launch(statement.op, next(iter(sources), None))
        if not kernel:
            return launch
        results = tuple(_Result(at, sources, []) for at in range(len(statement.writes)))
        return launch._replace(parameters=parameters, results=results, uses_dot=kernel.uses_dot)
    computed = [lineage.computed(statement, each) for each in statement.writes]
    order = sorted(
        range(len(computed)), key=lambda at: computed[at][-1].place if computed[at] else float("inf")
    )
    # One that only changes a tensor's layout, or begins a reduction, has the line of what it serves.
    served = [lineage.served.get(each, []) for each in statement.writes]
    parts = list(map(_changed_part, computed, [each for each in statement.parameters if each.written]))
    results = tuple(_Result(at, _sources(computed[at] or served[at]), parts[at]) for at in order)
    nodes = sorted({node for each in computed for node in each}, key=lambda node: node.place)
    source = next((each.sources[-1] for each in results if each.sources), None)
    fused = tuple(dict.fromkeys(node.op for node in nodes if not node.is_view))
    return Launch(statement.op, source, parameters, fused, results, kernel.uses_dot)


def launches_in(wrapper: Wrapper, graph: Graph) -> dict[int, Launch]:
    """Return what each line of a generated module runs."""
    lineage = Lineage(graph, wrapper)
    return {line: _launch(statement, lineage) for line, statement in wrapper.statements.items()}


class Launches:
    def __init__(self, python: Python, missed: Callable[[str], None], sees_triton: bool = True) -> None:
        self._python = python
        self._missed = missed
        self._sees_triton = sees_triton
        self._modules: dict[tuple[str, int], dict[int, Launch]] = {}
        self._files: dict[int, str] = {}  # of the program's modules

    def _graph_text(self, compiled: int) -> str:
        text = self._python.objects.attribute(compiled, _GRAPH_TEXT)
        return self._python.objects.text(text, _LONGEST_GRAPH) if text else ""

    def _imported_files(self, generated: PythonFrame) -> set[str]:
        """Those of sys.modules, which is found through the generated module's `torch`."""
        objects = self._python.objects
        table = functools.reduce(
            objects.attribute, ("sys", "modules"), objects.item(self._python.globals(generated), "torch")
        )
        for _, module in objects.dict_items(table):
            if module not in self._files:
                file = objects.attribute(module, "__file__") if objects.type_name(module) == "module" else 0
                self._files[module] = objects.text(file) if file else ""
        return set(self._files.values())

    def _read(self, file: str, compiled: int, places: Places) -> dict[int, Launch]:
        try:
            wrapper = Wrapper(read_text(Path(file)))
        except (DbgextError, OSError, SyntaxError):
            return {}
        for kind in wrapper.other_kernels:
            self._missed(f"torch.compile's {kind} kernels cannot be seen")
        if not self._sees_triton and any(kernel.is_triton for kernel in wrapper.kernels.values()):
            self._missed(_UNSEEN.format("Triton"))
        return launches_in(wrapper, parse_graph(self._graph_text(compiled), places))

    def _at(self, stack: list[PythonFrame]) -> Launch | None:
        # Multi-kernels, torch.ops and a few of `extern_kernels` go through a Python function.
        generated = next((each for each in stack[:3] if GENERATED_FILE.search(each.code.file)), None)
        if generated is None:
            return None
        file, name = _RUNS_A_GRAPH
        runner = next(
            (each for each in stack if each.code.name == name and each.code.file.endswith(file)), None
        )
        key = generated.code.file, self._python.local(runner, 0) if runner else 0
        if key not in self._modules:
            if len(self._modules) >= _MOST_MODULES:
                self._modules.clear()
            places = Places({each.code.file for each in stack}, lambda: self._imported_files(generated))
            self._modules[key] = self._read(*key, places)
        return self._modules[key].get(int(self._python.source(generated).rpartition(":")[2]))

    def library_call(self, stack: list[PythonFrame]) -> Launch | None:
        """For an operator that the dispatcher runs; None unless a generated module calls it."""
        launch = self._at(stack)
        return launch if launch and not launch.parameters else None

    def kernel(self, stack: list[PythonFrame]) -> Launch:
        launch = self._at(stack)
        if not (launch and launch.parameters):
            raise DbgextError("a generated kernel was called from code that cannot be read")
        return launch
