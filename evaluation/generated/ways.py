"""The equivalent ways to run a model, and the rule that tells a fault from its healthy twin."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

FACTOR = 5  # a fault's outputs are at least this many times as far from the reference's as its twin's
FLOAT32_NOISE = 2e-5  # no twin counts as nearer than this

Arrays = dict[str, np.ndarray]


class Way(NamedTuple):
    frequency: float  # how often it is drawn: less if it is slow, more if few models can take it
    near: float = FLOAT32_NOISE  # a healthy twin with a larger relative L2 error is dropped
    dtype: str = "float32"
    flags: tuple[str, ...] = ()  # that `dbgext diff` needs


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
}


def is_onnx(way: str) -> bool:
    return way.startswith("onnx")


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
