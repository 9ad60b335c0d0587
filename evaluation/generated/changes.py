"""Draws one change of a model: of an expression, of a module's attribute, or of a weight."""

from __future__ import annotations

import collections
import random
import re
import sys
from typing import Any, NamedTuple

import torch

from .grading import short_path
from .mutations import Mutation, mutations_of

Weights = dict[str, torch.Tensor]
SORTS = {"code": 7, "attribute": 1, "weight": 2}  # how often each is drawn
_IN_ONE_LAYER = 0.5
_RELATIONS = ("transposed", "shifted", "scaled", "zeroed", "swapped")


class Drawn(NamedTuple):
    change: dict[str, Any]  # with `kind`, `text` and `modules`
    weights: Weights


def _in_any_layer(path: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".N", path, count=1)


def _where(paths: list[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"


class Changes:
    """The changes that a model can take."""

    def __init__(self, model: Any, weights: Weights, executed: dict[str, set[int]]) -> None:
        self._model, self._weights = model, weights
        self._mutations = collections.defaultdict(list)
        for module, lines in sorted(executed.items()):
            for mutation in mutations_of(module, lines):
                self._mutations[mutation.kind].append(mutation)

    def kinds(self, sort: str) -> list[str]:
        return {"code": sorted(self._mutations), "attribute": ["attribute"], "weight": [*_RELATIONS]}[sort]

    def draw(self, kind: str, rng: random.Random) -> Drawn | None:
        """Return a change of one kind, or None if this draw does not fit the model."""
        is_in_one_layer = rng.random() < _IN_ONE_LAYER
        if kind in _RELATIONS:
            return self._of_weight(kind, is_in_one_layer, rng)
        if kind == "attribute":
            return self._of_attribute(is_in_one_layer, rng)
        return self._of_code(rng.choice(self._mutations[kind]), is_in_one_layer, rng)

    def _runs(self, module: Any, mutation: Mutation) -> bool:
        """Return whether the mutated function is one of a module's methods."""
        classes = (cls for cls in type(module).__mro__ if cls.__module__ == mutation.module)
        return any(cls.__name__ == mutation.owner for cls in classes)

    def _of_code(self, mutation: Mutation, is_in_one_layer: bool, rng: random.Random) -> Drawn:
        users = [path for path, module in self._model.named_modules() if self._runs(module, mutation)]
        modules = [rng.choice(users)] if is_in_one_layer and len(users) > 1 else []
        file = short_path(sys.modules[mutation.module].__file__)
        text = f"{file}:{mutation.span[0]}: `{mutation.before}` -> `{mutation.after}`"
        text += f", only in {modules[0]}" if modules else ""
        change = {"kind": mutation.kind, "text": text, "modules": modules, "file": file, "mutation": mutation}
        return Drawn(change, self._weights)

    def _of_attribute(self, is_in_one_layer: bool, rng: random.Random) -> Drawn | None:
        found = collections.defaultdict(lambda: collections.defaultdict(list))
        for path, module in self._model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, (float, bool)) and value and not name.startswith("_"):
                    found[name][_in_any_layer(path), value].append(path)
        if not found:
            return None
        name = rng.choice(sorted(found))
        (_, old), paths = rng.choice(list(found[name].items()))
        paths = [rng.choice(paths)] if is_in_one_layer else paths
        if isinstance(old, bool):
            new = False
        else:
            new = rng.choice((1e-3, 1e-2, 0.1)) if "eps" in name else old * rng.choice((0.5, 1.05, 1.4, 2))
        text = f"{name} is {new:g}, not {old:g}, in {_where(paths)}"
        change = {"kind": "attribute", "text": text, "modules": paths, "attribute": name}
        return Drawn({**change, "actual": new, "reference": old}, self._weights)

    def _sibling(self, name: str, rng: random.Random) -> str | None:
        """Return a weight of the same shape and role in a module next to this one's."""
        parts, shape = name.split("."), self._weights[name].shape
        alike = [
            other
            for other, values in self._model.named_parameters()
            if other != name and values.shape == shape and other.split(".")[-1] == parts[-1]
            if other.split(".")[:-2] == parts[:-2]
        ]
        return rng.choice(alike) if alike else None

    def _of_weight(self, relation: str, is_in_one_layer: bool, rng: random.Random) -> Drawn | None:
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        name = rng.choice([name for name, _ in self._model.named_parameters() if name in self._weights])
        shape, factor = self._weights[name].shape, rng.choice((0.5, 1.02, 1.1, 2, -1))
        if not shape or shape[0] == 1 or (relation == "transposed" and shape != (shape[0],) * 2):
            return None
        if relation == "swapped":
            if not (sibling := self._sibling(name, rng)):
                return None
            new = {name: self._weights[sibling], sibling: self._weights[name]}
        else:
            alike = [other for other in parameters if _in_any_layer(other) == _in_any_layer(name)]
            damage = {
                "transposed": lambda values: values.T.contiguous(),
                "shifted": lambda values: values.roll(1, 0),
                "scaled": lambda values: values * factor,
                "zeroed": torch.zeros_like,
            }[relation]
            new = {other: damage(self._weights[other]) for other in ([name] if is_in_one_layer else alike)}
        how = {"scaled": f"times {factor}", "shifted": "shifted by one row"}.get(relation, relation)
        text = f"{' and '.join(new) if relation == 'swapped' else _where(list(new))}: {how}"
        for changed, values in list(new.items()):  # a tied weight has several names
            new.update({other: values for other in parameters if parameters[other] is parameters[changed]})
        distances = {
            k: float((v - self._weights[k]).norm() / self._weights[k].norm()) for k, v in new.items()
        }
        modules = [other.rpartition(".")[0] for other in new]
        change = {"kind": relation, "text": text, "modules": modules, "weights": distances, "factor": factor}
        return Drawn(change, {**self._weights, **new})
