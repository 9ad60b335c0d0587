"""OperatorSink: whatever takes the steps and operator calls that the hooks see."""

from __future__ import annotations

from dbgext.capture.calls import Call, Operand
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError


class OperatorSink:
    """Methods that return a bool stop the program with True."""

    max_depth = 0
    reads_weights = False

    @property
    def backward_calls(self) -> int:
        """A count that rises with each backward pass."""
        return 0

    def step_began(self, thread: ThreadState) -> bool:
        return False

    def wants_step(self, step: int) -> bool:
        """Whether its operators are worth the cost of reading an optimiser, or of copying from a device."""
        return False

    def results_seen(self, thread: ThreadState, step: int, results: list[Operand]) -> None:
        """A model has returned these tensors, or the program has taken them. Each has its labels."""

    def run_entered(self) -> None:
        """Only a graph executor has runs with an end; an eager runtime has just its operators."""

    def run_left(self) -> None:
        pass

    def loading(self, has_begun: bool) -> None:
        """The runtime begins or ends loading a model."""

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        return False

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        return False

    def missed(self, reason: str) -> None:
        """An operator, or a whole kind of them, went by unseen."""

    def remark(self, text: str) -> None:
        """Something that the user should know, and that loses no tensor."""

    def refused(self, error: DbgextError) -> None:
        """A runtime was found that cannot be followed."""
