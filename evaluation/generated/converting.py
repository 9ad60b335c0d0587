"""Converts a model with OpenVINO's converter, and runs it for the value of each layer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import openvino
import torch

from .exporting import Exported, Node
from .ways import Arrays

_OPTIONS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def convert(model: Any, inputs: Arrays, outputs: list[str], path: Path) -> None:
    example = tuple(map(torch.from_numpy, inputs.values()))
    with torch.no_grad():
        converted = openvino.convert_model(Exported(model, list(inputs)).eval(), example_input=example)
    for port, name in zip([*converted.inputs, *converted.outputs], [*inputs, *outputs], strict=True):
        port.set_names({name})
    openvino.save_model(converted, path, compress_to_fp16=False)


def run_layers(path: Path, inputs: Arrays) -> tuple[Arrays, list[Node], Arrays]:
    """Run a file, and return its outputs, the layers that depend on its inputs, and the values of those."""
    core = openvino.Core()
    model = core.read_model(path)
    outputs = {port.any_name: v for port, v in core.compile_model(model, "CPU", _OPTIONS)(inputs).items()}

    def name_of(port: Any) -> str:
        return f"{port.get_node().friendly_name}:{port.get_index()}"

    ports, layers = {name_of(port): port for port in model.inputs}, []
    for layer in model.get_ordered_ops():
        read, made = [*map(name_of, layer.input_values())], {name_of(port): port for port in layer.outputs()}
        if layer.get_type_name() != "Result" and not ports.keys().isdisjoint(read):
            ports.update(made)
            layers.append(Node(layer.friendly_name, layer.get_type_name(), read, [*made]))
    opened = openvino.Model([*ports.values()], model.get_parameters())
    return outputs, layers, dict(zip(ports, core.compile_model(opened, "CPU", _OPTIONS)(inputs).to_tuple()))
