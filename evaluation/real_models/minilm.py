"""MiniLM in ONNX Runtime."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import numpy_helper
from real_models.cases import Case, Model

NAME = "Xenova/all-MiniLM-L6-v2"
Values = NDArray[np.float32]


def _tampered(source: str, target: Path, name: str, change: Callable[[Values], Values]) -> str:
    """`name` is a constant, or a node whose second input is a weight."""
    model = onnx.load(source)
    (node,) = (each for each in model.graph.node if each.name == name)
    weights = {each.name: each for each in model.graph.initializer}
    tensor = node.attribute[0].t if node.op_type == "Constant" else weights[node.input[1]]
    tensor.CopyFrom(numpy_helper.from_array(np.float32(change(numpy_helper.to_array(tensor))), tensor.name))
    onnx.save(model, target)
    return str(target)


def _swap_columns(values: Values) -> Values:
    swapped = values.copy()
    swapped[:, [100, 101]] = values[:, [101, 100]]
    return swapped


def prepare(folder: Path) -> Model:
    model, tokenizer = (hf_hub_download(NAME, file) for file in ("onnx/model.onnx", "tokenizer.json"))
    norm, gelu = "/encoder/layer.2/output/LayerNorm", "/encoder/layer.3/intermediate/intermediate_act_fn"
    value = "/encoder/layer.4/attention/self/value/MatMul"
    epsilon = _tampered(model, folder / "epsilon.onnx", f"{norm}/Constant_1", lambda _: 1e-3)
    root = _tampered(model, folder / "root.onnx", f"{gelu}/Constant", lambda _: 1.41)
    swapped = _tampered(model, folder / "swapped.onnx", value, _swap_columns)
    infinite = _tampered(model, folder / "infinite.onnx", "/Constant_1", lambda _: -np.inf)

    def embed(file: str, level: str = "DISABLE_ALL") -> list[str]:
        return [sys.executable, str(Path(__file__).parent / "programs/embed.py"), file, tokenizer, level]

    return Model(
        embed(model),
        [
            Case("fused", "All graph optimisations", embed(model, "ENABLE_ALL")),
            Case("epsilon", "Fault: one norm's epsilon is 1e-3, optimised", embed(epsilon, "ENABLE_ALL"),
                 f"{norm}/*", ["precision", "scale"], line="session.run"),
            Case("root", "Fault: one GELU's root of 2 is 1.41", embed(root, "ENABLE_ALL"),
                 f"{gelu}/Div*", ["scale"]),
            Case("swapped", "Fault: two columns of a matrix swapped, optimised", embed(swapped, "ENABLE_ALL"),
                 f"{value}*", ["channel-order"]),
            Case("no-nan", "NaN hunt, healthy", embed(model, "ENABLE_ALL"), is_nan=True),
            Case("infinite", "NaN: the mask is 0 times -inf", embed(infinite, "ENABLE_ALL"),
                 "/Mul*", ["made"], is_nan=True),
        ],
    )  # fmt: skip
