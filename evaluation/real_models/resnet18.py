"""ResNet-18 in PyTorch."""

from __future__ import annotations

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from real_models.cases import Case, Model

OLD_CPU = {"ONEDNN_MAX_CPU_ISA": "SSE41", "ATEN_CPU_CAPABILITY": "default"}


def prepare(folder: Path) -> Model:
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")

    def classify(*changes: str) -> list[str]:
        return [sys.executable, str(Path(__file__).parent / "programs/classify.py"), weights, *changes]

    inexact = ("scale", "precision", "localized")  # each channel is off by its own small factor
    return Model(
        classify(),
        [
            Case("isa", "Capped at SSE4.1", classify(), environment=OLD_CPU),
            Case("channels-last", "`channels_last`", classify("channels-last")),
            Case("native", "Without oneDNN", classify("native")),
            Case("folded", "Batch norms folded", classify("folded")),
            Case("bfloat16", "bfloat16 autocast", classify("bfloat16")),
            Case("bgr", "Fault: BGR input", classify("bgr"), "lift_fresh", ["channel-order"],
                 line="torch.from_numpy"),
            Case("epsilon", "Fault: the norms' epsilon is 1e-3, under SSE4.1", classify("epsilon"),
                 "bn1/batch_norm", inexact, line="self.bn1(self.conv1(x))", environment=OLD_CPU),
            Case("folded-epsilon", "Fault: that epsilon, folded", classify("epsilon", "folded"),
                 "conv1/conv2d", inexact),
            Case("padding", "Fault: one convolution pads by replication",
                 classify("padding", "channels-last"), "layer1.1.conv2/conv2d", ["localized"]),
            Case("filters", "Fault: two filters swapped", classify("filters", "native"),
                 "layer2.1.conv1/conv2d", ["channel-order"]),
            Case("no-nan", "NaN hunt, healthy", classify(), is_nan=True),
            Case("variance", "NaN: one negative variance", classify("variance"),
                 "layer3.1.bn1/batch_norm", ["made"], is_nan=True),
        ],
    )  # fmt: skip
