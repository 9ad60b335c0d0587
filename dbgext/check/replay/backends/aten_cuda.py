"""PyTorch's operators whose kernels for the CPU are missing or choose otherwise, from their definitions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Optional

import numpy as np

from dbgext.check.replay.backends.aten import imported_torch
from dbgext.check.replay.backends.ordering import ordered
from dbgext.check.replay.case import Case, Computation, Reason, Skipped, Values, unknown
from dbgext.operators.kernels.rows import softmax
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_RNNS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # by cuDNN's `mode`


def _attention_of_a_head(case: Case, scale: float, head: Values) -> list[Array]:
    query, key, value = head["query"], head["key"], head["value"]
    scores = query @ key.T * scale + head.get("attn_bias", 0)
    if case.arguments["is_causal"]:  # flash attention aligns the last query with the last key
        lead = len(key) - len(query) if "flash" in case.op else 0
        scores = np.where(np.tri(len(query), len(key), lead, dtype=bool), scores, -np.inf)
    weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax(scores))
    if "out" not in head:
        return [weights @ value]
    gradient = head["grad_out_" if "grad_out_" in head else "grad_out"]
    # The kernels take this sum from the rounded output, so their error depends on that.
    of_scores = weights * (gradient @ value.T - (gradient * head["out"]).sum(-1, keepdims=True))
    return [of_scores @ key * scale, of_scores.T @ query * scale, weights.T @ gradient, of_scores]


def _attention(case: Case, values: Values) -> list[Array]:
    """One head at a time, since all scores together may not fit in memory."""
    query, key, scale = values["query"], values["key"], case.arguments.get("scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if "out" in values:
        results = [np.zeros(values[name].shape) for name in ("query", "key", "value")]
        results += [np.zeros((*query.shape[:-1], key.shape[-2])) for _ in case.outputs[3:]]
    else:
        results = [np.zeros((*query.shape[:-1], values["value"].shape[-1]))]

    def part(whole: Array, sample: int, head: int) -> Array:
        """Several heads or samples may share one."""
        whole = whole.reshape((1,) * (4 - whole.ndim) + whole.shape)
        return np.asarray(whole[sample % len(whole), head * whole.shape[1] // query.shape[1]])

    for place in np.ndindex(query.shape[:2]):
        head = {name: part(each, *place) for name, each in values.items()}
        for result, found in zip(results, _attention_of_a_head(case, scale, head)):
            part(result, *place)[...] += found
    return results


def _gradients(
    values: Values, forward: Callable[[Any, Any], Any], incoming: Sequence[str], wanted: Sequence[str]
) -> list[Array | None]:
    """Differentiate `forward(torch, tensors)`. `incoming` name its results' gradients, if given."""
    torch = imported_torch()
    tensors = {name: torch.tensor(each, requires_grad=name in wanted) for name, each in values.items()}
    with torch.enable_grad():
        made = forward(torch, tensors)
        made = made if isinstance(made, tuple) else (made,)
        given = [(each, tensors[name]) for each, name in zip(made, incoming) if name in tensors]
        torch.autograd.backward(*zip(*given))
    found = (tensors[name].grad if name in tensors else None for name in wanted)
    return [None if each is None else each.numpy() for each in found]


def _batch_norm_backward(case: Case, values: Values) -> list[Array | None]:
    def forward(torch: Any, given: Any) -> Any:
        return torch.nn.functional.batch_norm(
            given["input"], None, None, given["weight"], given["bias"], True, eps=case.arguments["epsilon"]
        )

    values = {**values, "bias": np.zeros_like(values["weight"])}
    return _gradients(values, forward, ["grad_output"], ["input", "weight", "bias"])


def _rms_norm_backward(case: Case, values: Values) -> list[Array | None]:
    """It is given the forward pass's factor, and not its epsilon."""
    source, gradient, rank = values["input"], values["grad_out"], len(case.arguments["normalized_shape"])
    factor = values["rstd"].reshape(source.shape[:-rank] + (1,) * rank)
    normalised, weighted = source * factor, gradient * values.get("weight", 1)
    along = (weighted * normalised).mean(tuple(range(-rank, 0)), keepdims=True)
    return [
        (weighted - normalised * along) * factor,
        (gradient * normalised).sum(tuple(range(source.ndim - rank))),
    ]


def _grid_sampler_backward(case: Case, values: Values) -> list[Array | None]:
    def forward(torch: Any, given: Any) -> Any:
        return torch.nn.functional.grid_sample(given["self"], given["grid"], align_corners=True)

    return _gradients(values, forward, ["grad_output"], ["self", "grid"])


def _rnn_backward(case: Case, values: Values) -> list[Array | None]:
    arguments, weights = case.arguments, [name for name in values if name.startswith("weight[")]

    def forward(torch: Any, given: Any) -> Any:
        run, sizes = getattr(torch, _RNNS[arguments["mode"]]), arguments["batch_sizes"]
        state = (given["hx"], given["cx"]) if "cx" in given else given["hx"]
        has_biases = arguments["weight_stride0"] >= 4
        layers = [given[name] for name in weights], has_biases, arguments["num_layers"]
        rest = state, *layers, 0.0, True, arguments["bidirectional"]
        if sizes:
            return run(given["input"], torch.tensor(sizes), *rest)
        return run(given["input"], *rest, arguments["batch_first"])

    return _gradients(values, forward, ["grad_output", "grad_hy", "grad_cy"], ["input", "hx", "cx", *weights])


def _scaled_product(case: Case, values: Values) -> list[Array]:
    left, right = (values[name].astype(np.float64) for name in ("self", "mat2"))
    scales = values["scale_a"].reshape(-1, 1), values["scale_b"].reshape(1, -1)
    if scales[0].size not in (1, len(left)) or scales[1].size not in (1, right.shape[1]):
        raise unknown("replay knows only scales for whole tensors and for rows")
    return [left @ right * scales[0] * scales[1] + values.get("bias", 0)]


def _ordering(case: Case, values: Values) -> list[Array]:
    arguments = case.arguments
    is_descending, is_sorted = (
        arguments.get("descending", arguments.get("largest")),
        arguments.get("sorted", True),
    )
    return ordered(case, values["self"], arguments["dim"], bool(is_descending), is_sorted)


_Definition = tuple[Callable[[Case, Values], Sequence[Optional[Array]]], str]  # with the parts that it knows
_DEFINITIONS: dict[str, _Definition] = {
    r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?": (
        _attention,
        """query key value attn_bias is_causal scale dropout_p grad_out grad_out_ out logsumexp cum_seq_q
        cum_seq_k max_q max_k philox_seed philox_offset return_debug_mask compute_log_sumexp
        grad_input_mask""",
    ),
    "cudnn_batch_norm_backward": (
        _batch_norm_backward,
        "input grad_output weight running_mean running_var save_mean save_var epsilon reserveSpace",
    ),
    "_fused_rms_norm_backward": (
        _rms_norm_backward,
        "grad_out input normalized_shape rstd weight output_mask",
    ),
    "cudnn_grid_sampler_backward": (_grid_sampler_backward, "self grid grad_output"),
    "_cudnn_rnn_backward": (
        _rnn_backward,
        """input weight weight_stride0 weight_buf hx cx output grad_output grad_hy grad_cy mode hidden_size
        proj_size num_layers batch_first dropout train bidirectional batch_sizes dropout_state reserve
        output_mask""",
    ),
    "_scaled_mm": (_scaled_product, "self mat2 scale_a scale_b bias out_dtype use_fast_accum"),
    "_?pin_memory": (lambda case, values: [values["self"]], "self device"),
}


def computation(case: Case) -> Computation:
    """Raises Skipped for any other operator."""
    found = next((each for names, each in _DEFINITIONS.items() if re.fullmatch(names, case.op)), None)
    is_unstable = re.fullmatch(r"topk|(arg)?sort(\.stable)?", case.op) and not case.arguments.get("stable")
    if is_unstable and case.outputs[0].device and case.outputs[0].shape:
        found = _ordering, "self dim k descending largest sorted stable"
    if found is None:
        raise unknown()
    define, known = found
    arguments, kind = case.arguments, case.operator.kind
    drops_between_layers = kind is Kind.RECURRENT and arguments["dropout"] and arguments["num_layers"] > 1
    if arguments.get("dropout_p") or drops_between_layers:
        raise Skipped(Reason.RANDOM, "it is random")
    return Computation(
        functools.partial(define, case),
        kind,
        "backward" in case.op,
        [part for part in case.parts if part.partition("[")[0] in known.split()],
        shifts=frozenset(["grid"]),
        rounds_to="float16" if case.op == "_scaled_mm" else None,  # its sums have few digits
    )
