"""DINOv2, written in Flax, against transformers' model in PyTorch."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from real_models.cases import Case, Model

PROGRAMS = Path(__file__).parent / "programs"
PACKAGES = Path(__file__).parents[2] / ".deps/jax/site-packages"


def _case(name: str, about: str, place: str | None = None, *causes: str, line: str | None = None) -> Case:
    command = [sys.executable, str(PROGRAMS / "picture_features_flax.py"), name]
    environment = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{PACKAGES}"}
    return Case(name, about, command, place, causes, line=line, environment=environment)


def prepare(folder: Path) -> Model:
    return Model(
        [sys.executable, str(PROGRAMS / "picture_features.py")],
        [
            _case("jitted", "In Flax, jitted"),
            _case("eager", "In Flax, not jitted"),
            _case("bfloat16", "In Flax, with products in bfloat16"),
            _case("gelu", "Fault: Flax's default GELU, which is the approximate one",
                  "layer_0.mlp/*", "precision", line="nn.gelu"),
            _case("transposed", "Fault: one square kernel is not transposed",
                  "layer_3.attention.output/*", "unknown", line='name="output"'),
            _case("scale", "Fault: one attention is scaled by the model's width",
                  "layer_7.attention/*", "unknown", line="scores / "),
        ],
    )  # fmt: skip
