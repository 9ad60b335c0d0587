"""Exports a model to ONNX, and finds the nodes of ONNX Runtime's optimised graph that contain a change."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

from . import running
from .ways import FLOAT32_NOISE, Arrays

_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Cast", "Expand", "Identity", "Flatten")
_MOVES += ("Convert", "Broadcast")  # OpenVINO's names for Cast and Expand


class Node(NamedTuple):
    """The fields of an ONNX node that `first_wrong_nodes` reads."""

    name: str
    op_type: str
    input: list[str]
    output: list[str]


class Exported(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        returned = self.model(**dict(zip(self.names, inputs)), **running.without_cache(self.model))
        return tuple(running.float_outputs(returned).values())


def export(model: Any, inputs: Arrays, outputs: list[str], way: str, path: Path) -> None:
    with torch.no_grad():
        torch.onnx.export(
            Exported(model, list(inputs)).eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamo=way == "onnx-dynamo",
            opset_version=18,
            external_data=False,
            verbose=False,
        )


def _run(model: Any, inputs: Arrays, options: Any) -> Arrays:
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options)
    values = session.run(None, {given.name: inputs[given.name] for given in session.get_inputs()})
    return {output.name: value for output, value in zip(session.get_outputs(), values)}


def run_nodes(path: Path, inputs: Arrays) -> tuple[Arrays, list[Any], Arrays]:
    """Run a file, and return its outputs, its nodes after optimisation, and the values of all of those."""
    optimised, options = path.with_suffix(".optimised.onnx"), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimised)
    outputs = _run(path, inputs, options)
    model = onnx.load(optimised)
    optimised.unlink()
    inner = (name for node in model.graph.node for name in node.output if name and name not in outputs)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return outputs, list(model.graph.node), _run(model.SerializeToString(), inputs, options)


def first_wrong_nodes(nodes: list[Any], values: Arrays, healthy: Iterable[Any]) -> list[str]:
    """Return the nodes that make, from values that a healthy model has, one that it lacks."""

    def flat(array: Any) -> np.ndarray:
        return np.nan_to_num(np.asarray(array, "f8").ravel()).clip(-1e4, 1e4)  # a mask is any large number

    known = collections.defaultdict(list)
    for array in healthy:
        if isinstance(array, np.ndarray):
            known[array.size].append(flat(array))

    def is_healthy(name: str) -> bool:
        if not isinstance(values[name], np.ndarray):
            return True
        ours = flat(values[name])
        bound = FLOAT32_NOISE / 4 * np.linalg.norm(ours)
        return any(np.linalg.norm(ours - theirs) <= bound for theirs in known[ours.size])

    found, wrong, spread = [], set(), set()
    for node in nodes:
        made = {name for name in node.output if name and not is_healthy(name)}
        if not (wrong | spread).isdisjoint(node.input):
            spread |= made
        elif made:
            found.append(node.name)
            wrong |= set() if node.op_type in _MOVES else made
    return found
