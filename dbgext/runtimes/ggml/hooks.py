"""ggml's graph nodes, on the CPU and BLAS back ends.

All threads work on one node between two barriers. So when the first thread reaches a node, the one before
is complete, and no thread has yet begun to overwrite it.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field

from dbgext.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.hooks.origins import Origins
from dbgext.host.base import Thread
from dbgext.native.facts import facts_for
from dbgext.native.process import Module, Process
from dbgext.native.stack import argument
from dbgext.record.calls import Call, Operand, Origin, operand
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.rows import written_rows
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_COMPUTES_NOTHING = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_FLAG_INPUT, _FLAG_COMPUTE = 1, 16
_GRAPH_NODES = "iiixxxxQ"  # size, n_nodes, n_leafs, nodes
_NARROW_OPERAND = {"MUL_MAT": 0, "MUL_MAT_ID": 0, "FLASH_ATTN_EXT": 1}
_FLOAT_TYPES = {"F32": None, "F16": "float16", "BF16": "bfloat16"}
_OTHER_BACK_ENDS = re.compile(r"libggml-(?!base|cpu|blas)(\w+)")


@dataclass
class _Graph:
    thread: int
    origin: Origin
    nodes: list[Node]  # those that compute something
    positions: dict[int, int] = field(default_factory=dict)
    reached: int = 0
    call: Call | None = None


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Process) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._graphs: list[_Graph] = []
        self._scheduling: set[int] = set()
        self._inputs_seen: set[int] = set()

    def install(self, module: Module) -> None:
        self.hook(module, "ggml_backend_sched_graph_compute_async", self._scheduled)
        self.hook(module, r"_ZL\d+ggml_backend_blas_graph_compute.*", self._blas_graph)
        if "blas" in module.name and not module.matching(r"_ZL\d+ggml_backend_blas_graph_compute.*"):
            self.sink.missed("the BLAS back end is stripped, so its nodes cannot be seen")
        if self.hook(module, "ggml_graph_compute", self._cpu_graph):
            self.hook(module, "ggml_compute_forward_rms_norm_mul_fused", self._fused_node)
            if not self.hook(module, "ggml_cpu_extra_compute_forward", self._node):
                raise self.unsupported("ggml", ggml.version(module), "ggml_cpu_extra_compute_forward")

    def other_module_loaded(self, module: Module) -> None:
        if found := _OTHER_BACK_ENDS.match(module.name):

            def computing(thread: Thread) -> bool:
                self.sink.missed(f"a part of the graph ran on the {found[1]} back end")
                return False

            self.hook(module, r"_ZL\d+ggml_backend_\w+_graph_computeP.*", computing)

    @functools.cache  # noqa: B019 (the hooks live as long as their process)
    def _name(self, table: str, number: int) -> str:
        """Operator numbers shift between releases, so the names are read from the process."""
        library = self.process.module_named(ggml.BASE_LIBRARY)
        address = library.find(table) if library else None
        if address is None:
            raise DbgextError(f"this ggml is stripped of {table}")
        return self.process.memory.c_string(self.process.memory.pointer(address + 8 * number))

    def _op(self, node: Node) -> str:
        op = self._name("GGML_OP_NAME", node.op)
        return self._name(f"GGML_{op}_OP_NAME", node.first_parameter) if op in ("UNARY", "GLU") else op

    def _begin_step(self, thread: Thread) -> bool:
        self._inputs_seen = set()
        return self.feed.begin_step(thread)

    def _scheduled(self, thread: Thread) -> bool:
        self._scheduling.add(thread.id)
        self.feed.follow_run(thread, functools.partial(self._scheduling.discard, thread.id))
        return self._begin_step(thread)

    def _read_graph(self, thread: Thread, address: int) -> tuple[_Graph, bool]:
        size, count, _, table = self.process.memory.unpack(_GRAPH_NODES, address)
        if not 0 <= count <= 1 << 20 or 0 < size < count:
            raise DbgextError("this ggml's graph layout is not supported")
        nodes = [
            ggml.read_node(self.process, each) for each in self.process.memory.unpack(f"{count}Q", table)
        ]
        if any(node.flags & _FLAG_COMPUTE for node in nodes):
            nodes = [node for node in nodes if node.flags & _FLAG_COMPUTE]
        nodes = [node for node in nodes if self._op(node) not in _COMPUTES_NOTHING and 0 not in node.sizes]
        graph = _Graph(thread.id, self._origins.of(thread, self.feed.caller(thread)), nodes)
        if thread.id in self._scheduling:
            return graph, False
        self.feed.follow_run(thread, lambda: None)
        return graph, self._begin_step(thread)

    def _operand(self, slot: int, node: Node) -> Operand:
        return operand(slot, lambda: ggml.node_view(self.process, node), node.name or None)

    def _output(self, node: Node, sources: list[Node]) -> Operand:
        if self._op(node) != "SET_ROWS":
            return self._operand(0, node)

        def rows() -> TensorView:
            table, indices = (ggml.node_view(self.process, each) for each in (node, sources[1]))
            return written_rows(self.process, table, indices)

        return operand(0, rows, node.name or None)

    def _rounds_to(self, node: Node, sources: list[Node]) -> str | None:
        """The CPU's products bring the activations to the type of the weights or the cache."""
        position = _NARROW_OPERAND.get(self._op(node))
        if position is None:
            return None
        name = facts_for(self.process, ggml.SCHEMA).names("ggml_type").get(sources[position].type, "")
        return _FLOAT_TYPES.get(name.removeprefix("GGML_TYPE_"), "int8")

    def _call(self, graph: _Graph, nodes: list[Node], implementation: str | None = None) -> Call:
        own = {node.address for node in nodes}
        sources = [ggml.read_node(self.process, at) for node in nodes for at in node.sources if at not in own]
        fresh = [
            each for each in sources if each.flags & _FLAG_INPUT and each.address not in self._inputs_seen
        ]
        self._inputs_seen.update(each.address for each in fresh)
        output = self._output(nodes[-1], sources)  # now, while the indices of its rows are still there
        layer = re.search(r"-(\d+)( |$)", nodes[-1].name)
        return Call(
            "+".join(map(self._op, nodes)),
            graph.thread,
            graph.origin._replace(scope=f"blk.{layer[1]}" if layer else None),
            inputs=lambda: [self._operand(slot, each) for slot, each in enumerate(sources)],
            outputs=lambda: [output],
            model_inputs=lambda: [self._operand(slot, each) for slot, each in enumerate(fresh)],
            implementation=implementation,
            rounds_to=None if implementation else self._rounds_to(nodes[-1], sources),
        )

    def _cpu_graph(self, thread: Thread) -> bool:
        graph, stop = self._read_graph(thread, argument(self.process, thread, 0))
        graph.positions = {node.address: position for position, node in enumerate(graph.nodes)}
        self._graphs.append(graph)

        def left(thread: Thread, returned: bool) -> bool:
            self._graphs.remove(graph)
            return self._advance(thread, graph, len(graph.nodes))

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return stop

    def _advance(self, thread: Thread, graph: _Graph, position: int) -> bool:
        """Finish the open node. Any node that ran unseen since may have overwritten it."""
        unseen = graph.nodes[graph.reached : position]
        for node in unseen:
            self.sink.missed(f"a {self._op(node)} node did not pass the hooks")
        call, graph.call = graph.call, None
        if call is not None and unseen:
            call.outputs = lambda: [Operand(0, None, error="an unseen node may have overwritten it")]
        return call is not None and self.feed.leave(thread, call)

    def _reach(self, thread: Thread, address: int, count: int) -> bool:
        graph = next((each for each in reversed(self._graphs) if address in each.positions), None)
        if graph is None or graph.positions[address] < graph.reached:  # another thread was here first
            return False
        position = graph.positions[address]
        stop = self._advance(thread, graph, position)
        graph.reached = position + count
        graph.call = self._call(graph, graph.nodes[position : graph.reached])
        return self.feed.enter(thread, graph.call) or stop

    def _node(self, thread: Thread) -> bool:
        return self._reach(thread, argument(self.process, thread, 1), 1)

    def _fused_node(self, thread: Thread) -> bool:
        return self._reach(thread, argument(self.process, thread, 1), 2)

    def _blas_graph(self, thread: Thread) -> bool:
        """This back end runs its nodes in one go, so their outputs are read together at the end."""
        graph, stop = self._read_graph(thread, argument(self.process, thread, 1))
        calls = [self._call(graph, [node], "blas") for node in graph.nodes]
        extents = [ggml.node_view(self.process, node).byte_range() for node in graph.nodes]
        for number, (call, node, (low, high)) in enumerate(zip(calls, graph.nodes, extents)):
            if any(start < high and low < end for start, end in extents[number + 1 :]):
                lost = [Operand(0, None, node.name, "a later node of the same BLAS call overwrote it")]
                call.outputs = functools.partial(list, lost)
            if any(earlier.address in node.sources for earlier in graph.nodes[:number]):
                call.inputs = lambda: [Operand(0, None, error="it is made within the same BLAS call")]
            stop |= self.feed.enter(thread, call)

        def left(thread: Thread, returned: bool) -> bool:
            return any([self.feed.leave(thread, call, returned) for call in calls])  # noqa: C419

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return stop
