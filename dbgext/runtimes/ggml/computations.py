"""Computations: follows ggml's graphs from node to node, for whichever source sees its functions.

All threads work on one node between two barriers. So when the first thread reaches a node, the one before
is complete, and no thread has yet begun to overwrite it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from dbgext.capture.calls import Call, Operand, Origin
from dbgext.capture.feed import FunctionFeed
from dbgext.capture.sources.python.origins import Origins
from dbgext.native.process import Process
from dbgext.native.stack import argument
from dbgext.native.threads import ThreadState
from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.calls import Graph, Step
from dbgext.runtimes.ggml.repacked import RepackedWeights


@dataclass(eq=False)
class Computation:
    """One back end's work on a graph, or on its part of a scheduled one."""

    graph: Graph
    thread: int
    origin: Origin
    step: Step
    nodes: list[Node]  # those that compute something
    positions: dict[int, int] = field(default_factory=dict)
    reached: int = 0
    entered: list[Node] = field(default_factory=list)  # the first node of each call so far
    call: Call | None = None
    products_left: int = 0  # the calls of cblas_sgemm that the open node has yet to make


class Computations:
    """Each `thread` is entering one of ggml's functions. A bool that is returned stops the program."""

    def __init__(self, feed: FunctionFeed, process: Process) -> None:
        self._feed, self._process = feed, process
        self.origins = Origins(process, feed.sink)
        self.repacked = RepackedWeights(process)
        self._computations: list[Computation] = []
        self._scheduled_steps: dict[int, Step] = {}  # by thread

    @property
    def latest(self) -> Computation:
        """The CPU's computation that began last, of those under way."""
        return self._computations[-1]

    def _begin_step(self, thread: ThreadState, graph: Graph) -> tuple[Step, bool]:
        stop = self._feed.begin_step(thread)
        return graph.as_step(self._feed.step), stop

    def scheduled(self, thread: ThreadState) -> tuple[Graph, bool]:
        """Begin the step of a graph that a scheduler will split among back ends."""
        graph, scheduler = Graph(self._process, argument(self._process, thread, 1), self.repacked), thread.id

        def ended() -> None:
            self._scheduled_steps.pop(scheduler, None)

        self._feed.follow_run(thread, ended)
        self._scheduled_steps[scheduler], stop = self._begin_step(thread, graph)
        return graph, stop

    def begin(self, thread: ThreadState, address: int) -> tuple[Computation, bool]:
        graph = Graph(self._process, address, self.repacked)
        origin = self.origins.of(thread, self._feed.callers(thread))
        step, stop = self._scheduled_steps.get(thread.id), False
        if step is None:
            self._feed.follow_run(thread, lambda: None)
            step, stop = self._begin_step(thread, graph)
        return Computation(graph, thread.id, origin, step, graph.computing_nodes()), stop

    def cpu_graph(self, thread: ThreadState) -> bool:
        work, stop = self.begin(thread, argument(self._process, thread, 0))
        work.positions = {node.address: position for position, node in enumerate(work.nodes)}
        self._computations.append(work)

        def left(thread: ThreadState, returned: bool) -> bool:
            self._computations.remove(work)
            return self.advance(thread, work, len(work.nodes))

        self._feed.on_return(thread, left)
        return stop

    def advance(self, thread: ThreadState, work: Computation, position: int) -> bool:
        """Finish the open node. Any node that ran unseen since may have overwritten it."""
        unseen = work.nodes[work.reached : position]
        for node in unseen:
            self._feed.sink.missed(f"a {work.graph.op(node)} node did not pass the hooks")
        call, work.call = work.call, None
        if call is not None and unseen:
            call.outputs = lambda: [Operand(0, None, error="an unseen node may have overwritten it")]
        return call is not None and self._feed.leave(thread, call)

    def _reach(self, thread: ThreadState, address: int, count: int) -> bool:
        work = next((each for each in reversed(self._computations) if address in each.positions), None)
        if work is None or work.positions[address] < work.reached:  # another thread was here first
            return False
        return self.enter(thread, work, work.positions[address], count)

    def enter(
        self,
        thread: ThreadState,
        work: Computation,
        position: int,
        count: int,
        implementation: str | None = None,
    ) -> bool:
        stop = self.advance(thread, work, position)
        work.reached = position + count
        nodes = work.nodes[position : work.reached]
        work.entered.append(nodes[0])
        work.call = work.graph.call(nodes, work.thread, work.origin, work.step, implementation)
        return self._feed.enter(thread, work.call, work.step.number) or stop

    def node(self, thread: ThreadState) -> bool:
        return self._reach(thread, argument(self._process, thread, 1), 1)

    def fused_node(self, thread: ThreadState) -> bool:
        return self._reach(thread, argument(self._process, thread, 1), 2)
