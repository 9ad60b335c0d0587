"""DINOv2 converted to OpenVINO, against transformers' PyTorch model."""

from __future__ import annotations

import sys
from pathlib import Path

from real_models.cases import Case, Model

PROGRAMS = Path(__file__).parent / "programs"
LAYER = "__module.encoder.layer"


def prepare(folder: Path) -> Model:
    def converted(*changes: str) -> list[str]:
        return [sys.executable, str(PROGRAMS / "converted_features.py"), *changes]

    return Model(
        [sys.executable, str(PROGRAMS / "features.py")],
        [
            Case("default", "OpenVINO at its default precision", converted()),
            Case("float32", "OpenVINO in float32", converted("float32")),
            Case("epsilon", "Fault: one norm's epsilon is 1e-3", converted("float32", "epsilon"),
                 f"{LAYER}.5.norm2/*", ["unknown"], line="compiled(picture)"),
            Case("gelu", "Fault: one GELU by tanh, fused into its product", converted("float32", "gelu"),
                 f"{LAYER}.3.mlp.fc1/*", ["precision"]),
            Case("swapped", "Fault: two rows of a matrix swapped", converted("float32", "swapped"),
                 f"{LAYER}.8.attention.v_proj/*", ["channel-order", "layout"]),
        ],
    )  # fmt: skip
