"""The equivalent ways to run a model, and the rule that tells a fault from its healthy twin."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

FACTOR = 5  # a fault's outputs are at least this many times as far from the reference's as its twin's
FLOAT32_NOISE = 2e-5  # no twin counts as nearer than this
TRAINING = "train-"  # starts the name of each way to train
_ADAM_NOISE = 0.02  # Adam turns the rounding of a gradient that should be zero into a step

Arrays = dict[str, np.ndarray]


class Way(NamedTuple):
    frequency: (
        float  # how often it is drawn: less if it is slow, more if few models can take it, 0 on request only
    )
    near: float = FLOAT32_NOISE  # a healthy twin with a larger relative L2 error is dropped
    dtype: str = "float32"
    flags: tuple[str, ...] = ()  # that `dbgext diff` needs
    dependencies: tuple[str, ...] = ()  # the folders of .deps that it imports from


WAYS = {
    "again": Way(1.5),
    "attention": Way(4),
    "bfloat16": Way(3.5, 0.04, "bfloat16"),
    "float16": Way(2, 0.005, "float16"),
    "float16-weights": Way(1.5, 0.005),
    "int8-weights": Way(2, 0.04),
    "onnx": Way(3),
    "onnx-dynamo": Way(1),
    "compile": Way(1.2),
    "cache": Way(5),
    "padded": Way(2),
    "part": Way(0.7, flags=("--partial",)),
    "jax": Way(0, dependencies=("jax", "torchax")),
    "openvino": Way(0, dependencies=("openvino",)),
    "train-again": Way(1, _ADAM_NOISE),
    "train-micro-batches": Way(3, _ADAM_NOISE),
    "train-loss-scale": Way(2, _ADAM_NOISE),
    "train-autocast": Way(2, 0.3),
    "train-recomputed": Way(2, _ADAM_NOISE),
    "train-own-backward": Way(1.5, _ADAM_NOISE),
    "train-foreach": Way(1, _ADAM_NOISE),
    "train-fused": Way(1, _ADAM_NOISE),
    "train-own-optimizer": Way(1.5, _ADAM_NOISE),
    "train-bare-update": Way(1, _ADAM_NOISE),
    "train-zeroed-in-place": Way(0.5, _ADAM_NOISE),
    "train-logging": Way(1, _ADAM_NOISE),
    "train-validation": Way(1, _ADAM_NOISE),
    "train-resumed": Way(2, _ADAM_NOISE),
}


class Fault(NamedTuple):
    stage: str
    ways: tuple[str, ...] = ()  # that can have it, if not all can


_BY_HAND = ("own-optimizer", "bare-update")
TRAINING_FAULTS = {
    "repeated batch": Fault("forward"),
    "shifted labels": Fault("forward"),
    "ignored labels counted": Fault("forward"),
    "label smoothing": Fault("forward"),
    "mean of means": Fault("forward", ("micro-batches",)),
    "sum of means": Fault("forward", ("micro-batches",)),
    "dropped micro-batch": Fault("forward", ("micro-batches",)),
    "left in eval mode": Fault("forward", ("validation",)),
    "data restarted": Fault("forward", ("resumed",)),
    "detached branch": Fault("backward"),
    "halved gradient of a branch": Fault("backward"),
    "frozen parameter": Fault("optimizer"),
    "no zero_grad": Fault("between"),
    "zero_grad for each micro-batch": Fault("between", ("micro-batches",)),
    "another mask when recomputed": Fault("backward", ("recomputed",)),
    "backward without the mask": Fault("backward", ("own-backward",)),
    "backward with another count": Fault("backward", ("own-backward",)),
    "factor on the gradients": Fault("between"),
    "no clipping": Fault("between"),
    "clipped by another norm": Fault("between"),
    "clipped while scaled": Fault("between", ("loss-scale",)),
    "never unscaled": Fault("between", ("loss-scale",)),
    "norm logged in place": Fault("between", ("logging",)),
    "another lr": Fault("optimizer"),
    "other betas": Fault("optimizer"),
    "another eps": Fault("optimizer"),
    "another momentum": Fault("optimizer"),
    "another weight_decay": Fault("optimizer"),
    "parameter left out": Fault("optimizer"),
    "schedule not stepped": Fault("optimizer"),
    "optimizer state lost": Fault("optimizer", ("resumed",)),
    "schedule lost": Fault("optimizer", ("resumed",)),
    "no bias correction": Fault("optimizer", _BY_HAND),
    "eps under the root": Fault("optimizer", _BY_HAND),
    "coupled decay": Fault("optimizer", _BY_HAND),
    "damped momentum": Fault("optimizer", _BY_HAND),
}


def is_training(way: str) -> bool:
    return way.startswith(TRAINING)


def is_exported(way: str) -> bool:
    return way.startswith("onnx") or way == "openvino"


def import_paths(way: str) -> list[str]:
    """Return the folders that a way adds to Python's path."""
    return [f"{Path(__file__).parents[2]}/.deps/{name}/site-packages" for name in WAYS[way].dependencies]


def _error(actual: np.ndarray, reference: np.ndarray, way: str, is_left_padded: bool) -> float:
    if way == "part":
        reference = reference[:1]
    if way == "padded" and actual.ndim == reference.ndim:
        tokens = (np.s_[-size:] if is_left_padded else np.s_[:size] for size in reference.shape[1:])
        actual = actual[(np.s_[:1], *tokens)]
    if actual.shape != reference.shape or not np.isfinite(actual).all():
        return math.inf
    reference = reference.astype("f8")
    return float(np.linalg.norm(actual - reference) / max(np.linalg.norm(reference), 1e-30))


def distance(actual: Arrays, reference: Arrays, way: str, is_left_padded: bool = False) -> float:
    """Return the largest relative L2 error of any output, over the samples and tokens that both have."""
    if actual.keys() != reference.keys():
        return math.inf
    return max(_error(actual[name], reference[name], way, is_left_padded) for name in reference)


def is_fault(error: float, twins_error: float) -> bool:
    """Return whether a changed model's outputs are clearly further off than its healthy twin's."""
    return error >= FACTOR * max(twins_error, FLOAT32_NOISE)
