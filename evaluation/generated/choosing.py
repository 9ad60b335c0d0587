"""Chooses the cases of one group: a reference, and for each of two ways a healthy twin and its faults."""

from __future__ import annotations

import collections
import copy
import inspect
import json
import random
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import architectures, exporting, running, tracing
from .changes import SORTS, Changes, Drawn, Weights
from .running import Recipe
from .truth import truth_of
from .ways import WAYS, Arrays, distance, is_exported, is_fault, is_training

WAYS_IN_A_GROUP = 2
FAULTS_OF_A_TWIN = 2
_MOST_WAYS_TRIED = 4
_KINDS_TRIED = 8
_DRAWS_OF_A_KIND = 20
_MOST_EXPORTS = 4
_PADDING = 4


class Dropped(Exception):
    """A candidate is no case, for the reason given."""


def _rounded(model: Any, weights: Weights, way: str) -> Weights:
    """Return the weights as a way stores them. Under int8 each row of a matrix has its own scale."""
    rounded = dict(weights)
    for name, _ in model.named_parameters(remove_duplicate=False):
        values = weights[name]
        if way == "float16-weights":
            rounded[name] = values.half().float()
        elif way == "int8-weights" and values.squeeze().dim() > 1:
            step = values.abs().amax(tuple(range(1, values.dim())), keepdim=True).clamp_min(1e-12) / 127
            rounded[name] = (values / step).round() * step
    return rounded


def _padded(model: Any, inputs: Arrays, is_left: bool, rng: np.random.Generator) -> Arrays:
    """Return a batch of the sample and a longer one. Only token ids are padded."""
    batch = {name: np.concatenate([values, rng.permuted(values, axis=-1)]) for name, values in inputs.items()}
    if "input_ids" in batch:
        widths = ((0, 0), (_PADDING, 0) if is_left else (0, _PADDING))
        tokens, mask = np.pad(batch["input_ids"], widths, "reflect"), np.pad(inputs["input_ids"] >= 0, widths)
        tokens[0, ~mask[0]] = getattr(model.config, "pad_token_id", None) or 0
        batch.update(input_ids=tokens, attention_mask=np.concatenate([mask, mask | True]).astype(np.int64))
        if is_left and "position_ids" in inspect.signature(model.forward).parameters:
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clip(0)
    return batch


def outputs_of(model: Any, inputs: Arrays, way: str) -> Arrays:
    with torch.inference_mode():
        return running.run(model, inputs, way)


class Group:
    """Writes a folder with a recipe, weights and inputs for each run."""

    def __init__(self, architecture: str, seed: int, folder: Path, ways: Sequence[str] = ()) -> None:
        self.folder, self.rng = folder, random.Random(f"{architecture} {seed}")
        self.drops: collections.Counter[str] = collections.Counter()
        self.cases: list[dict[str, Any]] = []
        self.numbers = np.random.default_rng(self.rng.getrandbits(32))
        settings = architectures.tiny_settings(architecture)
        self.has_sdpa = architectures.model_class(architecture)._supports_sdpa
        attention = self.rng.choice(("sdpa", "eager")) if self.has_sdpa else "eager"
        if any("experts" in name for name in settings) and self.rng.random() < 0.5:
            settings["experts_implementation"] = "eager"  # the loop in the model's own file
        self.recipe = Recipe(architecture, settings, attention)
        self.model = running.build(self.recipe, None)
        torch.manual_seed(self.rng.getrandbits(32))
        architectures.draw_weights(self.model)
        self.weights = {name: values.clone() for name, values in self.model.state_dict().items()}
        self.is_decoder = bool(running.cache_argument(self.model)) and "CausalLM" in type(self.model).__name__
        self.is_decoder |= type(self.model).__name__.endswith("LMHeadModel")
        self.ways = self.rng.sample(ways, len(ways)) if ways else self._ways()
        is_single = "padded" in self.ways[:WAYS_IN_A_GROUP]
        self.ways = [way for way in self.ways if way != ("part" if is_single else "padded")]
        self.inputs = architectures.draw_inputs(self.model, 1 if is_single else 2, self.numbers)
        self.outputs = outputs_of(self.model, self.inputs, "again")
        if not all(np.isfinite(values).all() and values.std() for values in self.outputs.values()):
            raise ValueError("its outputs are not finite, or are constant")
        self.trace = tracing.trace(self.model, self.inputs, "again")

    def _ways(self) -> list[str]:
        """Return the ways that fit the model, in a random order that favours the frequent ones."""
        unfit = {"attention": not self.has_sdpa, "cache": not self.is_decoder}
        drawn = (name for name, way in WAYS.items() if way.frequency and not is_training(name))
        keys = {name: self.rng.expovariate(WAYS[name].frequency) for name in drawn}
        return sorted((name for name in keys if not unfit.get(name)), key=keys.__getitem__)

    def twin(self, way: str) -> Twin:
        return Twin(self, way)

    def save(self, name: str, recipe: Recipe, weights: Weights, inputs: Arrays) -> None:
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "recipe.json").write_text(json.dumps(recipe._asdict()))
        np.savez(folder / "inputs.npz", **inputs)
        if not is_exported(recipe.way):
            torch.save(weights, folder / "weights.pt")

    def choose(self) -> None:
        self.save("reference", self.recipe, self.weights, self.inputs)
        twins = []
        for way in self.ways[:_MOST_WAYS_TRIED]:
            try:
                twins.append(self.twin(way))
            except Exception as error:
                self.drops[str(error) if isinstance(error, Dropped) else "a healthy twin fails to run"] += 1
                shutil.rmtree(self.folder / way, ignore_errors=True)
                continue
            twins[-1].choose_faults()
            if len(twins) == WAYS_IN_A_GROUP:
                break


class Twin:
    """The healthy model as one way runs it."""

    def __init__(self, group: Group, way: str) -> None:
        self.group, self.way, self.exports = group, way, 0
        other = {"sdpa": "eager", "eager": "sdpa"}[group.recipe.attention]
        self.recipe = group.recipe._replace(way=way, **({"attention": other} if way == "attention" else {}))
        self.is_left_padded = way == "padded" and group.is_decoder and group.rng.random() < 0.5
        self.inputs = group.inputs
        if way == "padded":
            self.inputs = _padded(group.model, group.inputs, self.is_left_padded, group.numbers)
        elif way == "part":
            self.inputs = {name: values[:1] for name, values in group.inputs.items()}
        weights = _rounded(group.model, group.weights, way)
        self.model = running.build(self.recipe, weights)
        self.outputs = outputs = outputs_of(self.model, self.inputs, way)
        self.trace = tracing.trace(self.model, self.inputs, way)
        if is_exported(way):
            outputs, _, self.node_values = self._exported(copy.deepcopy(self.model), way, list(outputs))
        elif way == "jax":
            outputs = self._in_jax(copy.deepcopy(self.model))
        self.error = distance(outputs, group.outputs, way, self.is_left_padded)
        if not self.error <= WAYS[way].near:
            raise Dropped("a healthy twin is not near the reference")
        self.changes = Changes(
            self.model, group.weights, tracing.executed_lines(self.model, self.inputs, way)
        )
        self._add(way, None, None, weights)

    def _add(self, name: str, change: Any, truth: Any, weights: Weights) -> None:
        self.group.save(name, self.recipe._replace(change=change), weights, self.inputs)
        case = {"name": name, "way": self.way, "is_left_padded": self.is_left_padded}
        self.group.cases.append({**case, "change": change, "truth": truth})

    def _exported(self, model: Any, name: str, outputs: list[str]) -> tuple[Arrays, list[Any], Arrays]:
        path = self.group.folder / name / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        if self.way == "openvino":
            from . import converting

            converting.convert(model, self.inputs, outputs, path.with_suffix(".xml"))
            return converting.run_layers(path.with_suffix(".xml"), self.inputs)
        exporting.export(model, self.inputs, outputs, self.way, path)
        return exporting.run_nodes(path, self.inputs)

    def _in_jax(self, model: Any) -> Arrays:
        from . import in_jax

        self.exports += 1
        return in_jax.run(model, self.inputs)

    def _require_a_fault(self, outputs: Arrays) -> None:
        error = distance(outputs, self.group.outputs, self.way, self.is_left_padded)
        self._require_further(error)

    def _require_further(self, error: float) -> None:
        if not is_fault(error, self.error):
            raise Dropped(f"a change has {'no' if error == self.error else 'a borderline'} effect")

    def _model_with(self, weights: Weights) -> Any:
        model = copy.deepcopy(self.model)
        model.load_state_dict(weights)
        return model

    def _truth(self, model: Any, change: dict[str, Any], traces: tuple[Any, Any, Any]) -> dict[str, Any]:
        """Return where a change shows in the traces of the changed model, this twin and the reference."""
        mutation = change.get("mutation")

        def is_changed(frame: tracing.Frame) -> bool:
            if not mutation or frame.file != change["file"]:
                return False
            return mutation.lines[0] <= frame.line <= mutation.lines[1]

        stored = [*model.state_dict().values(), *self.model.state_dict().values()]
        storages = {values.untyped_storage().data_ptr() for values in stored}
        truth = truth_of(traces, is_changed, [] if mutation else change["modules"], storages, self.way)
        if truth is None:
            raise Dropped("a change shows in no operator")
        return truth

    def _try(self, name: str, drawn: Drawn) -> None:
        change, weights = drawn.change, _rounded(self.model, drawn.weights, self.way)
        model = self._model_with(weights)
        with running.changed(model, change):
            outputs = outputs_of(model, self.inputs, self.way)
            self._require_a_fault(outputs)
            traces = tracing.trace(model, self.inputs, self.way), self.trace, self.group.trace
            truth = self._truth(model, change, traces)
            if is_exported(self.way):
                self.exports += 1
                outputs, nodes, values = self._exported(model, name, list(outputs))
                self._require_a_fault(outputs)
                eager = (value.tensor.numpy() for operator in self.trace for value in operator.outputs)
                healthy = [*self.node_values.values(), *eager]
                truth["nodes"] = exporting.first_wrong_nodes(nodes, values, healthy)
            elif self.way == "jax":
                self._require_a_fault(self._in_jax(model))
        truth["has_other_shapes"] |= [v.shape for v in outputs.values()] != [
            v.shape for v in self.outputs.values()
        ]
        self._add(name, change, {**truth, "parameters": list(self.group.weights)}, weights)

    def _drop(self, name: str, error: Exception) -> None:
        self.group.drops[str(error) if isinstance(error, Dropped) else "a changed model fails to run"] += 1
        shutil.rmtree(self.group.folder / name, ignore_errors=True)

    def _choose_change(self, name: str, sorts: dict[str, int]) -> None:
        """Draw a kind of change first, so that the kinds that seldom work are not crowded out."""
        rng = self.group.rng
        taken = [case["change"]["text"] for case in self.group.cases if case["change"]]
        for sort in rng.choices(list(sorts), list(sorts.values()), k=_KINDS_TRIED):
            kind = rng.choice(self.changes.kinds(sort))
            for _ in range(_DRAWS_OF_A_KIND):
                drawn = self.changes.draw(kind, rng)
                if drawn is None or drawn.change["text"] in taken or self.exports == _MOST_EXPORTS:
                    continue
                taken.append(drawn.change["text"])
                try:
                    self._try(name, drawn)
                    return
                except Exception as error:
                    self._drop(name, error)

    def _choose_fault(self, name: str) -> None:
        self._choose_change(name, SORTS)

    def choose_faults(self) -> None:
        for number in range(1, FAULTS_OF_A_TWIN + 1):
            self._choose_fault(f"{self.way}-{number}")
