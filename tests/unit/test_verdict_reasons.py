"""Placing and explaining faults where two programs spell one model with different operators."""

import itertools
import json

import ml_dtypes
import numpy as np
import pytest
from graphs import normal, program, softmax

import dbgext
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.roundings import rounding_in

X, WEIGHT, BIAS = normal(0, 6, 10, 16), normal(1, 16, 16) / 4, normal(2, 16)
HEAD = normal(3, 16, 3)


@pytest.fixture
def compared(tmp_path):
    numbers = itertools.count()

    def record(model, runtime):
        with program(path := tmp_path / f"run{next(numbers)}", runtime) as run:
            model(run)
        return path

    return lambda actual, reference, runtime="other": dbgext.compare(
        record(actual, runtime), record(reference, "one")
    )


def first_of(result):
    return result.first.actual, result.first.reason and result.first.reason.text


def ending(run, x):
    pooled = run("pool/mean", "reduction", lambda x: x.mean((0, 1)), x)
    run.linear("head", pooled, HEAD[: len(pooled.values)], is_output=True)


def layer(op, kind, function, *weights, **arguments):
    def model(run):
        ending(run, run(f"layer/{op}", kind, function, run.input(X), *weights, **arguments))

    return model


def along(x, axis):
    return softmax(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def test_a_softmax_over_another_axis_and_a_small_output(compared):
    reference = layer("softmax", "softmax", along, axis=-2)
    assert compared(reference, reference).same
    result = compared(layer("softmax", "softmax", along, axis=-3), reference)
    assert first_of(result) == ("layer/softmax", "axis is -3, and -2 in the reference")
    assert result.outputs.agree is False


def test_a_few_unrelated_values_are_paired_by_their_kind(compared):
    actual = layer("Resize", "resampling", lambda x: x[3:4, 5:6, ::4] @ WEIGHT[:4, :4])
    reference = layer("upsample", "resampling", lambda x: x[:1, :1, ::4])
    first = compared(actual, reference).first
    assert (first.actual, first.reference) == ("layer/Resize", "layer/upsample")


def test_another_constant(compared):
    result = compared(*(layer("div", "elementwise", lambda x, other: x / other, other=n) for n in (8, 12)))
    assert first_of(result) == ("layer/div", "its constant is 8, and 12 in the reference")


@pytest.mark.parametrize(
    ("ours", "theirs", "reason", "remarks"),
    [
        ({"mode": 1}, {"mode": 1}, "its inputs, weights and arguments are the reference's", ()),
        ({"mode": 2}, {"mode": 1}, "mode is 2, and 1 in the reference", ()),
        ({"others": "<unreadable>"}, {"others": "<unreadable>"}, None, ("others",)),
        ({"mode": "<unreadable>"}, {"mode": 1}, None, ("mode",)),
        ({"mode": 2, "novel": 1}, {"mode": 1}, None, ("novel",)),
    ],
)
def test_arguments_are_said_to_agree_or_explain_only_if_all_were_compared(
    compared, ours, theirs, reason, remarks
):
    actual = layer("warp", "resampling", lambda x, **_: x + x**2 / 9, **ours)
    first = compared(actual, layer("warp", "resampling", lambda x, **_: x + 1e-3, **theirs), "one").first
    assert (first.actual, first.reason and first.reason.text) == ("layer/warp", reason)
    assert tuple(first.remarks) == tuple(f"these arguments could not be compared: {each}" for each in remarks)


def test_a_bias_that_is_lacking(compared):
    reference = layer("linear", "matmul", lambda x, weight, bias: x @ weight + bias, WEIGHT, BIAS)
    result = compared(layer("Gemm", "matmul", np.matmul, WEIGHT), reference)
    assert first_of(result) == ("layer/Gemm", "it lacks the reference's [16]")


def test_a_bias_that_a_later_operator_adds_is_not_lacking(compared):
    def apart(run):
        product = run.linear("layer", run.input(X), WEIGHT.T, "matmul")
        ending(run, run("layer/add", "elementwise", np.add, product, BIAS))

    reference = layer("linear", "matmul", lambda x, weight, bias: x @ weight + bias, WEIGHT, BIAS)
    place, reason = first_of(compared(apart, reference))
    assert place == "layer/matmul" and "lacks" not in (reason or "")


def test_a_product_whose_bias_a_wrong_kernel_adds_is_not_blamed(compared):
    def normalised(x, eps):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)

    def compiled(run):
        product = run.linear("net", run.input(X), WEIGHT, "mm")
        ending(
            run, run("net/kernel", "compiled", lambda x, bias: normalised(x + bias / 8, 0.1), product, BIAS)
        )

    def eager(run):
        whole = run("layer/linear", "matmul", lambda x, w, bias: x @ w + bias / 8, run.input(X), WEIGHT, BIAS)
        ending(run, run("norm/rms_norm", "normalization", normalised, whole, eps=0.0))

    assert first_of(compared(compiled, eager, "one")) == ("net/kernel", None)


def test_a_missing_term_is_not_put_down_to_a_swap_with_zeros(compared):
    def cell(bias):
        def model(run):
            state = run("cell/zeros", "elementwise", np.zeros_like, x := run.input(X))
            gate = run("cell/tanh", "activation", np.tanh, x)
            hidden = run("cell/add", "elementwise", np.add, state, BIAS) if bias else state
            ending(
                run,
                run(
                    "cell/add_x",
                    "elementwise",
                    np.add,
                    run("cell/mul", "elementwise", np.multiply, gate, hidden),
                    x,
                ),
            )

        return model

    assert "other way round" not in (first_of(compared(cell(False), cell(True)))[1] or "")


def test_a_constant_that_a_fused_node_folds_in_is_no_wrong_weight(compared):
    def fused(x, weight, bias, post_ops):
        return np.tanh(x @ weight + bias) * 1.5

    def plain(run):
        y = run(
            "layer/linear", "matmul", lambda x, weight, bias: x @ weight + bias, run.input(X), WEIGHT, BIAS
        )
        ending(
            run,
            run(
                "layer/tanh",
                "activation",
                np.tanh,
                run("layer/sub", "elementwise", np.subtract, y, np.float32(9)),
            ),
        )

    actual = layer("Node", "matmul", fused, WEIGHT, BIAS - 9, post_ops=[{"op": "Tanh"}])
    assert first_of(compared(actual, plain)) == ("layer/Node", None)


def test_an_output_does_not_agree_through_a_tensor_that_it_was_made_from(compared):
    def patched(function, op, kind):
        def model(run):
            x = run.input(X)
            row = run("row/sum", "reduction", lambda x: x.sum(0), x)
            run(op, kind, function, x, row, is_output=True)

        return model

    scatter = patched(lambda x, row: np.concatenate([x[:-1], row[None]]), "scatter", "rearrange")
    result = compared(patched(lambda x, row: x * 0, "kernel", "compiled"), scatter)
    assert (result.first.actual, result.first.reference, result.outputs.agree) == ("kernel", "scatter", False)


def test_logits_are_not_the_output_of_a_model_that_ends_in_a_softmax(compared):
    def model(run, has_softmax=False):
        logits = run.linear("head", run.input(X), WEIGHT, is_output=not has_softmax)
        return has_softmax and run("end/softmax", "softmax", softmax, logits, is_output=True)

    result = compared(model, lambda run: model(run, True))
    assert result.outputs.agree is False and result.first.reason.kind == "missing"


def test_saved_inputs_do_not_count_as_compared_results(tmp_path):
    for name, has_tail in (("actual", True), ("reference", False)):
        with dbgext.RunWriter(tmp_path / name) as run:
            given = run.add("input", X, op="input", role="input")
            run.add("neg:in0", X, op="neg", role="input")
            result = run.add("neg", -X, op="neg", kind="elementwise", inputs=[given])
            if has_tail:
                run.add("exp", np.exp(-X), op="exp", kind="elementwise", inputs=[result])
        manifest = tmp_path / name / "manifest.jsonl"
        records = list(map(json.loads, manifest.read_text().splitlines()))
        records[1]["call"] = records[2]["call"]  # as --inputs writes it
        manifest.write_text("".join(f"{json.dumps(each)}\n" for each in records))
    assert dbgext.compare(tmp_path / "actual", tmp_path / "reference").first.actual == "exp"


def test_a_stray_factor_before_an_activation(compared):
    def model(run, factor=None):
        x = run.linear("layer", run.input(X), WEIGHT)
        x = run("stray/Mul", "elementwise", lambda x: x * factor, x) if factor else x
        ending(run, run("act/tanh", "activation", np.tanh, x))

    first = compared(lambda run: model(run, 1.02), model).first
    assert (first.actual, first.reason.kind) == ("stray/Mul", "extra")


def test_a_folded_mask_is_not_said_to_agree(compared):
    def computed(run):
        mask = run("mask/tril", "constant", lambda: np.tril(np.ones((10, 16))))
        ending(run, run("scores/add", "elementwise", np.add, run.input(X), mask))

    first = compared(layer("Add", "elementwise", np.add, np.tril(np.ones((10, 16)), 1)), computed).first
    assert first.actual == "layer/Add" and not first.edges_agreed and not first.reason


def test_a_tie_that_rounding_tips_leaves_what_follows_unjudged(tmp_path):
    scores = normal(5, 60, 4)
    scores[7] = 1, 1.002, 0, 0
    for name, dtype in (("narrow", ml_dtypes.bfloat16), ("wide", "f4")):
        with program(tmp_path / name, dtype=dtype) as run:
            gate = run.linear("gate", run.input(scores), np.eye(4))
            chosen = run("gate/argmax", "decision", lambda x: x.argmax(1), gate)
            order = run("route/argsort", "decision", lambda x: x.argsort(kind="stable"), chosen)
            rows = run("route/index", "gather", lambda x, order: x[order], gate, order)
            run.linear("expert", rows, WEIGHT[:4], is_output=True)
    result = dbgext.compare(tmp_path / "narrow", tmp_path / "wide")
    assert not (result.same or result.first or result.conclusive) and result.outputs.agree is False
    assert "near tie in 'gate/argmax'" in result.incomplete[0]


def test_a_wide_output_may_keep_the_error_of_narrow_layers(tmp_path):
    for name, dtype in (("narrow", ml_dtypes.bfloat16), ("wide", "f4")):
        with program(tmp_path / name, dtype=dtype) as run:
            x = run.input(X)
            for number in range(24):
                x = run.norm(f"norm{number}", run.linear(f"layer{number}", x, normal(number, 16, 16) / 4))
            run.dtype = "f4"
            run.linear("head", run("widen/to", "cast", np.asarray, x), WEIGHT, is_output=True)
    result = dbgext.compare(tmp_path / "narrow", tmp_path / "wide")
    assert result.same and result.outputs.error > 0.012


def test_indices_of_another_shape_that_select_the_same_values(compared):
    def cached(places):
        def model(run):
            x, given = run.input(X), run.input(places)
            kept = run(
                "cache/set", "gather", lambda x, at: x.reshape(len(at), -1)[at].reshape(x.shape), x, given
            )
            ending(run, run.linear("layer", kept, WEIGHT))

        return model

    assert compared(cached(np.arange(60)), cached(np.arange(6)), "one").same


def test_a_residual_that_is_taken_too_late(compared):
    def block(run, is_late=False):
        x = run.linear("entry", run.input(X * 3), WEIGHT)
        normed = run.norm("norm", x)
        mixed = run.linear("mix", normed, WEIGHT.T)
        ending(run, run("block/add", "elementwise", np.add, normed if is_late else x, mixed))

    text = "it reads the twin of 'norm/layer_norm', where the reference reads 'entry/linear'"
    assert first_of(compared(lambda run: block(run, True), block)) == ("block/add", text)


def test_a_wildly_wrong_tensor_is_paired_through_its_reader(compared):
    def squashed(op, function):
        def model(run):
            square = run(f"square/{op}", "elementwise", function, run.input(X))
            ending(run, run("act/tanh", "activation", np.tanh, square))

        return model

    wild = squashed("pow", lambda x: np.where(x < 0, 1e30, x * x))
    assert compared(wild, squashed("square", np.square), "one").first.actual == "square/pow"


def test_attention_that_is_written_out_pairs_with_the_fused_one(compared):
    def fused(run):
        x = run.input(X)
        mixed = run("mix/attention", "attention", lambda x: softmax(x @ x.swapaxes(1, 2) / 16) @ x, x)
        run.linear("out", mixed, WEIGHT, is_output=True)

    def written_out(run):
        x = run.input(X)
        scores = run("scores/MatMul", "matmul", lambda x: -x @ x.swapaxes(1, 2), x)
        mixed = run("mix/MatMul", "matmul", np.matmul, run("soft/Softmax", "softmax", softmax, scores), x)
        run.linear("out", mixed, WEIGHT, "MatMul", is_output=True)

    first = compared(written_out, fused).first
    assert (first.actual, first.reference) == ("mix/MatMul", "mix/attention")


@pytest.mark.parametrize(("factor", "place"), [(1, None), (1.2, "sweep/add")])
def test_a_layer_that_is_written_out_step_by_step(compared, factor, place):
    def fused(run):
        state = run("sweep/zeros", "constant", lambda: np.zeros((1, 10, 16)))
        ending(run, run("sweep/scan", "recurrent", lambda x, state: state + x.cumsum(0), run.input(X), state))

    def stepwise(run):
        x, states = run.input(X), [run("sweep/zeros", "constant", lambda: np.zeros((10, 16)))]
        for at in range(len(X)):
            row = run("sweep/select", "view", lambda x, at=at: x[at], x)
            states.append(run("sweep/add", "elementwise", lambda a, b: a + factor * b, states[-1], row))
        ending(run, run("sweep/stack", "rearrange", lambda *rows: np.stack(rows), *states[1:]))

    result = compared(stepwise, fused, "one")
    assert (result.first and result.first.actual) == place and result.same == (place is None)


def test_inputs_of_different_lengths_are_the_fault(compared):
    def embedded(ids):
        return lambda run: run("embed/rows", "gather", lambda table, ids: table[ids], WEIGHT, run.input(ids))

    result = compared(embedded(np.array([3, 9, 9, 1, 4])), embedded(np.array([3, 7, 1, 4])))
    assert first_of(result) == ("input", "input has the shape [5], and [4] in the reference")


def test_memory_that_is_read_in_another_type_than_it_was_written_in(tmp_path):
    codes = np.arange(16, dtype="i4")
    for name, is_in_place in (("actual", True), ("reference", False)):
        with dbgext.RunWriter(tmp_path / name) as run:
            given = run.add("input", codes, op="input", role="input")
            floats = run.add("cast", codes.astype("f4"), op="cast", kind="cast", inputs=[given])
            read = codes.astype("f4").view("i4") if is_in_place else codes
            source = floats if is_in_place else given
            run.add("remainder", read % 3, op="remainder", kind="decision", inputs=[source])
    graph = tmp_path / "actual/operators.jsonl"
    operators = list(map(json.loads, graph.read_text().splitlines()))
    operators[-1]["inputs"][0].update(dtype="int32", shape=[16])
    graph.write_text("".join(f"{json.dumps(each)}\n" for each in operators))
    assert dbgext.compare(tmp_path / "actual", tmp_path / "reference").first.actual == "cast"


def test_a_layer_is_paired_by_its_path_however_wrong_it_is(compared):
    scale = 1 + BIAS / 5

    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    def reference(run):
        x = run("norm/layer_norm", "normalization", lambda x, w: normalised(x) * w, run.input(X), scale)
        ending(run, x)

    def converted(run, factor):
        x = run("model.norm/MVN", "normalization", normalised, run.input(X))
        ending(run, run("model.norm/Multiply", "elementwise", np.multiply, x, scale * factor))

    assert compared(lambda run: converted(run, 1), reference).same
    first = compared(lambda run: converted(run, -2), reference).first
    assert (first.actual, first.reference) == ("model.norm/Multiply", "norm/layer_norm")
    assert "-2 times the reference's" in first.reason.text


def test_a_weight_is_compared_as_a_row_or_as_a_column(compared):
    actual, reference = (layer("mul", "elementwise", np.multiply, each) for each in (2 * BIAS[None], BIAS))
    assert first_of(compared(actual, reference))[1].endswith("is 2 times the reference's")


def test_two_rows_in_float16_lie_on_no_grid():
    assert rounding_in(normal(4, 2, 32).astype("f2"), DTYPES["float16"])[0] == "float16"


def test_a_sum_hides_a_fault_in_noise_but_does_not_undo_it(tmp_path):
    for name, dtype, factor in (("actual", ml_dtypes.bfloat16, 1.5), ("reference", "f4", 1.0)):
        with program(tmp_path / name, name, dtype) as run:
            x = run.input(X)
            branch = run.linear("branch", x, WEIGHT * factor / 100)
            if name == "actual":
                run("block/add", "elementwise", np.add, x, branch, is_output=True)
            else:
                negative = run("block/neg", "elementwise", np.negative, branch)
                run("block/sub", "elementwise", np.subtract, x, negative, is_output=True)
    result = dbgext.compare(tmp_path / "actual", tmp_path / "reference")
    assert not result.same and result.first.actual == "branch/linear"
