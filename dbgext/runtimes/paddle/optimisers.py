"""The parameters that one of Paddle's optimiser kernels updates, with its settings under PyTorch's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dbgext.capture.calls import Call, Operand, Trained
from dbgext.runs.updates import UNNAMED
from dbgext.runtimes.paddle.signatures import plain_name
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor


def _settings(kernel: str, given: Mapping[str, Any], rate: float | None) -> dict[str, Any]:
    if kernel in ("adam", "adamw"):
        return {
            "optimizer": "AdamW" if kernel == "adamw" else "Adam",
            "lr": rate and rate * given.get("lr_ratio", 1),
            "betas": [given.get("beta1"), given.get("beta2")],
            "eps": given.get("epsilon"),
            "weight_decay": given.get("coeff", 0) if given.get("with_decay") else 0,
            "amsgrad": bool(given.get("amsgrad")),
        }
    if kernel in ("sgd", "momentum"):
        return {
            "optimizer": "SGD",
            "lr": rate,
            "momentum": given.get("mu", 0),
            "nesterov": bool(given.get("use_nesterov")),
            "weight_decay": given.get("regularization_coeff", 0) if given.get("regularization_method") else 0,
        }
    return {**given, "optimizer": kernel, "lr": rate}


def trained_by(
    call: Call, inputs: Sequence[Operand], memory: Memory, unnamed: dict[int, str]
) -> list[Trained]:
    """Return none for any other operator. `unnamed` keeps the names of parameters that no layer has."""

    def named(parameter: str) -> list[Operand]:
        return [each for each in inputs if each.parameter == parameter]

    parameters, gradients, masters = named("param"), named("grad"), named("master_param")
    if not parameters or len(parameters) != len(gradients):
        return []
    rates = [ViewTensor(each.view, memory).read().item() for each in named("learning_rate") if each.view]
    kernel, found = plain_name(call.op).removeprefix("merged_"), []
    for place, (parameter, gradient) in enumerate(zip(parameters, gradients)):
        name = parameter.weight_name or unnamed.setdefault(parameter.handle or 0, f"{UNNAMED}{len(unnamed)}")
        settings = _settings(kernel, call.arguments, rates[min(place, len(rates) - 1)] if rates else None)
        found.append(Trained(name, (masters or parameters)[place], gradient, settings))
    return found
