"""Model inputs, for runtimes that do not mark them."""

from __future__ import annotations

from dbgext.capture.calls import Operand


class FreshInputs:
    """An operator's first input is a model input when nothing earlier in the step has made or used it."""

    def __init__(self) -> None:
        self._known: set[int] = set()

    def new_step(self) -> None:
        self._known = set()

    def made(self, outputs: list[Operand]) -> list[Operand]:
        self._known.update(each.view.address for each in outputs if each.view)
        return outputs

    def among(self, inputs: list[Operand]) -> list[Operand]:
        first = [each for each in inputs[:1] if each.view and each.view.address not in self._known]
        return self.made(first)

    def knows(self, inputs: list[Operand]) -> bool:
        return any(each.view and each.view.address in self._known for each in inputs)
