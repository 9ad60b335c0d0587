"""The usual optimisers in float64, as PyTorch defines them, to say what a step should add to a weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dbgext.runs.updates import KNOWN_OPTIMISERS
from dbgext.tensor.decode import Array

Settings = Mapping[str, Any]

# These choose an implementation, or describe a schedule, and have no part in one step's formula.
_NOT_OF_THE_FORMULA = frozenset(
    {
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "grad_scale",
        "initial_lr",
        "max_lr",
        "min_lr",
        "name",
    }
)
_DEFAULTS = {
    "weight_decay": 0,
    "maximize": False,
    "amsgrad": False,
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
}


class State(NamedTuple):
    """What an optimiser remembers of one parameter."""

    steps: int = 0
    mean: Array | float = 0.0
    squares: Array | float = 0.0
    most_squares: Array | float = 0.0


def effective(settings: Settings | None) -> dict[str, Any]:
    """Return the settings that decide a step, with one name for each formula."""
    found = {key: value for key, value in (settings or {}).items() if key not in _NOT_OF_THE_FORMULA}
    if found.pop("decoupled_weight_decay", False):
        found["optimizer"] = f"{found.get('optimizer')}".removesuffix("W") + "W"
    return {**_DEFAULTS, **found} if found else {}


def _sgd(given: Settings, state: State, gradient: Array) -> tuple[Array, State]:
    momentum = given["momentum"]
    mean = (
        momentum * state.mean + (1 - given["dampening"]) * gradient if state.steps and momentum else gradient
    )
    direction = gradient + momentum * mean if given["nesterov"] else mean
    return -given["lr"] * direction, State(state.steps + 1, mean)


def _adam(given: Settings, state: State, gradient: Array) -> tuple[Array, State]:
    (first, second), steps = given["betas"], state.steps + 1
    mean = first * state.mean + (1 - first) * gradient
    squares = second * state.squares + (1 - second) * gradient**2
    most = np.maximum(state.most_squares, squares) if given["amsgrad"] else squares
    direction = mean / (1 - first**steps) / (np.sqrt(most / (1 - second**steps)) + given["eps"])
    return -given["lr"] * direction, State(steps, mean, squares, most)


FORMULAS = dict(zip(KNOWN_OPTIMISERS, (_sgd, _adam, _adam)))


def step(given: Settings, state: State, weight: Array, gradient: Array) -> tuple[Array, State] | None:
    """Return what one step adds and the state after it, or None for an optimiser that is not known."""
    try:
        formula, decay = FORMULAS[given["optimizer"]], given["weight_decay"] * weight
        gradient = -gradient if given["maximize"] else gradient
        if given["optimizer"] != "AdamW":
            return formula(given, state, gradient + decay)
        added, state = formula(given, state, gradient)
        return added - given["lr"] * decay, state
    except (KeyError, TypeError, ValueError, ZeroDivisionError):  # a class of that name with other settings
        return None
