"""WeightNames: what an eager model calls its parameters and buffers."""

from __future__ import annotations

from collections.abc import Hashable

from dbgext.tensor.view import TensorView

_Names = dict[tuple[int, Hashable], str]  # by an address and a place


def _place(view: TensorView) -> Hashable:
    return view.offset, view.shape, view.strides


class WeightNames:
    """Goes by where a tensor lies, so that `weight.data` and `weight.detach()` are the weight too."""

    def __init__(self) -> None:
        self._names: dict[int, dict[Hashable, str]] = {}
        self._given: dict[int, _Names] = {}  # by the model that gave them
        self.changes = 0  # how often a name has been dropped, after which some model may have one to give

    def set_model(self, model: int, weights: list[tuple[str, TensorView]]) -> bool:
        """Replace the names that a model gave, and return whether any has changed.

        A tied weight keeps its first name, as in named_parameters().
        """
        before: _Names = {}
        for (address, place), name in self._given.pop(model, {}).items():
            if self._names.get(address, {}).get(place) == name:
                before[address, place] = self._names[address].pop(place)
                if not self._names[address]:
                    del self._names[address]
        now: _Names = {}
        for name, view in weights:
            if view.size and _place(view) not in self._names.setdefault(view.address, {}):
                now[view.address, _place(view)] = self._names[view.address][_place(view)] = name
        if now:
            self._given[model] = now
        self.changes += not before.keys() <= now.keys()
        return now != before

    def restore(self, model: int) -> None:
        """Give a model's names again. Operators that were handled late may have made its weights since."""
        for (address, place), name in self._given.get(model, {}).items():
            self._names.setdefault(address, {}).setdefault(place, name)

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
