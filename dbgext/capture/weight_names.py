"""WeightNames: what an eager model calls its parameters and buffers."""

from __future__ import annotations

from collections.abc import Hashable

from dbgext.tensor.view import TensorView


def _place(view: TensorView) -> Hashable:
    return view.offset, view.shape, view.strides


class WeightNames:
    """Goes by where a tensor lies, so that `weight.data` and `weight.detach()` are the weight too."""

    def __init__(self) -> None:
        self._names: dict[int, dict[Hashable, str]] = {}
        self.changes = 0  # how often a weight has been freed, after which its module may have a new one

    def add(self, view: TensorView, name: str) -> None:
        """A tied weight keeps its first name, as in named_parameters()."""
        if view.size:
            self._names.setdefault(view.address, {}).setdefault(_place(view), name)

    def reused(self, view: TensorView) -> None:
        """An operator has made a new tensor there."""
        self.changes += self._names.pop(view.address, None) is not None

    def has_weight_at(self, address: int) -> bool:
        return address in self._names

    def name_of_transposed(self, view: TensorView) -> str | None:
        return self._names.get(view.address, {}).get((view.offset, view.shape[::-1], view.strides[::-1]))

    def name_of(self, view: TensorView) -> str | None:
        names = self._names.get(view.address)
        return names.get(_place(view)) if names else None
