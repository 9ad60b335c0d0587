"""The verdict on runs that have a graph: pairing by value, budgets along edges, reasons and coverage."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from graphs import normal, program, softmax
from shell import shell_fixture  # noqa: F401

import dbgext
from dbgext.support.errors import DbgextError

TOKENS, WIDTH, HEADS = 12, 32, 4
IDS = np.array([[5, 9, 2, 9, 17, 30, 4, 4, 11, 23, 8, 19]])
TABLE = normal(0, 40, WIDTH)
WEIGHTS = {name: normal(seed, WIDTH, WIDTH) / 5 for seed, name in enumerate("qkvoud", 1)}


def heads(x):
    return x.reshape(len(x), -1, HEADS, WIDTH // HEADS).swapaxes(1, 2)


def rotated(x, base, start=0, is_interleaved=False):
    half = x.shape[-1] // 2
    angles = np.outer(start + np.arange(x.shape[-2]), base ** (-np.arange(half) / half))
    parts = (np.s_[..., ::2], np.s_[..., 1::2]) if is_interleaved else (np.s_[..., :half], np.s_[..., half:])
    result = np.empty_like(x)
    result[parts[0]] = x[parts[0]] * np.cos(angles) - x[parts[1]] * np.sin(angles)
    result[parts[1]] = x[parts[1]] * np.cos(angles) + x[parts[0]] * np.sin(angles)
    return result


def attend(q, k, v, scale):
    mask = np.triu(np.full((q.shape[-2], k.shape[-2]), -np.inf), 1 + k.shape[-2] - q.shape[-2])
    return (softmax(q @ k.swapaxes(-1, -2) * scale + mask) @ v).swapaxes(1, 2).reshape(len(q), -1, WIDTH)


def transformer(
    run,
    ids=IDS,
    weights=(),
    eps=1e-5,
    scale=0.35,
    tail=None,
    returns_tail=True,
    cache=None,
    start=0,
    act=np.tanh,
):
    weights = {**WEIGHTS, **dict(weights)}
    x = run("embed/embedding", "gather", lambda table, ids: table[ids], TABLE, run.input(ids))
    normed = run.norm("norm", x, eps=eps)
    q, k, v = (run(f"{n}/view", "view", heads, run.linear(n, normed, weights[n])) for n in "qkv")
    q, k = (
        run(f"{n}/rope", "rope", lambda x: rotated(x, 100.0, start), each) for n, each in zip("qk", (q, k))
    )
    if cache:
        k, v = (
            run(f"{n}/cat", "rearrange", lambda *both: np.concatenate(both, 2), *pair)
            for n, *pair in zip("kv", cache, (k, v))
        )
    mixed = run("attention/attention", "attention", attend, q, k, v, scale=scale)
    x = run("block/add", "elementwise", np.add, x, run.linear("o", mixed, weights["o"]))
    up = run.linear("u", x, weights["u"])
    up = run("act/tanh", "activation", act, up) if act else up
    y = run.linear("d", up, weights["d"], is_output=not (tail and returns_tail))
    if tail:
        run(*tail, y, is_output=returns_tail)
    return k, v


def port(run, is_permuted=True, base=100.0, eps=1e-5, weights=(), has_softmax=False):
    """Other names, fused QKV, interleaved RoPE, heads before tokens, and only the last token's result."""
    weights = {**WEIGHTS, **dict(weights)}
    order = np.arange(WIDTH).reshape(HEADS, 2, -1).swapaxes(1, 2).ravel() if is_permuted else np.arange(WIDTH)
    x = run("rows/GET", "gather", lambda table, ids: table[ids], TABLE, run.input(IDS[0]))
    fused = np.hstack([weights["q"][:, order], weights["k"][:, order], weights["v"]])
    qkv = run.linear("qkv", run.norm("n", x, "NORM", eps), fused, "MUL")
    q, k, v = (
        run(f"{n}/VIEW", "view", lambda x, at=at: x[:, at : at + WIDTH], qkv)
        for n, at in zip("qkv", (0, 32, 64))
    )

    def rope(x):
        return rotated(heads(x[None]), base, is_interleaved=True)[0].swapaxes(0, 1)

    def attention(q, k, v):
        return attend(q.swapaxes(0, 1)[None], k.swapaxes(0, 1)[None], heads(v[None]), 0.35)[0]

    mixed = run(
        "mix/ATTN", "attention", attention, run("q/ROPE", "rope", rope, q), run("k/ROPE", "rope", rope, k), v
    )
    x = run("out/MULADD", "matmul", lambda x, w, skip: x @ w + skip, mixed, weights["o"], x)
    last = run("last/GET", "gather", lambda x: x[-1:], x)
    up = run("up/MULACT", "matmul", lambda x, w: np.tanh(x @ w), last, weights["u"])
    y = run.linear("down", up, weights["d"], "MUL", is_output=not has_softmax)
    run("end/SOFT", "softmax", softmax, y, is_output=has_softmax)


@pytest.fixture
def recorded(tmp_path):
    numbers = itertools.count()

    def record(model=transformer, setting=(), **changes):
        path = tmp_path / f"run{next(numbers)}"
        with program(path, **{"runtime": "other" if model is port else "one", **dict(setting)}) as run:
            model(run, **changes)
        return path

    return record


@pytest.fixture
def reference(recorded):
    return recorded(setting={"working": "f8"})


BFLOAT16 = {"dtype": ml_dtypes.bfloat16}


def blamed(result):
    return result.first and (result.first.actual, result.first.reason and result.first.reason.kind)


def test_a_port_is_paired_whatever_its_layout(recorded, reference):
    result = dbgext.compare(recorded(port), reference)
    assert result.same and result.outputs.agree and 0 < result.outputs.error < 1e-5
    links = {pair.actual: pair.reference for pair in result.pairs}
    assert (links["q/ROPE"], links["v/VIEW"], links["down/MUL"]) == ("q/rope", "v/linear", "d/linear")
    (reason,) = (item.reason for item in result.unmatched if item.name == "end/SOFT")
    assert "nothing that was compared is computed from it" in reason
    assert dbgext.compare(reference, recorded(port)).same


@pytest.mark.parametrize(
    ("change", "place", "reason"),
    [
        ({"is_permuted": False}, "q/ROPE", "argument"),
        ({"base": 10.0}, "q/ROPE", None),
        ({"base": 1000.0}, "q/ROPE", None),
        ({"eps": 1e-3}, "n/NORM", "argument"),
        ({"weights": {"d": WEIGHTS["d"] * 1.01}}, "down/MUL", "weights"),
        ({"weights": {"v": WEIGHTS["v"].T}}, "qkv/MUL", None),
        ({"has_softmax": True}, "end/SOFT", "extra"),
    ],
)
def test_a_fault_in_a_port_is_placed(recorded, reference, change, place, reason):
    assert blamed(dbgext.compare(recorded(port, **change), reference)) == (place, reason)


@pytest.mark.parametrize("setting", [{}, BFLOAT16])
@pytest.mark.parametrize(
    ("change", "place", "text"),
    [
        ({"eps": 1e-3}, "norm/layer_norm", "eps is 1e-3, and 1e-5 in the reference"),
        ({"scale": 0.36}, "attention/attention", "scale is 0.36, and 0.35 in the reference"),
        ({"weights": {"o": WEIGHTS["o"].T}}, "o/linear", "is the reference's, transposed"),
        (
            {"weights": {"u": WEIGHTS["u"] + normal(9, 32, 32) / 300}},
            "u/linear",
            "differs from the reference's by about 1%",
        ),
        ({"act": None}, "d/linear", "the reference runs 'act/tanh' before it"),
    ],
)
def test_the_reason_is_found_even_under_noise(recorded, reference, setting, change, place, text):
    assert dbgext.compare(recorded(setting=setting), reference).same
    first = dbgext.compare(recorded(setting=setting, **change), reference).first
    assert first.actual == place and text in first.reason.text


def test_a_wrong_kernel_and_an_extra_operator(recorded, reference):
    first = dbgext.compare(recorded(act=lambda x: np.tanh(x * 1.001)), reference).first
    assert (first.actual, first.reason.kind, first.inputs_agreed) == ("act/tanh", "kernel", True)
    assert blamed(dbgext.compare(reference, recorded(act=None))) == ("act/tanh", "extra")


def test_independent_faults_are_each_an_origin(recorded, reference):
    result = dbgext.compare(recorded(weights={"q": WEIGHTS["q"] * 1.5, "k": WEIGHTS["k"] * 2}), reference)
    assert [pair.actual for pair in result.origins] == ["q/linear", "k/linear"]
    assert result.outputs.agree is False


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("softmax", softmax),
        ("rearrange", lambda x: x[:, ::-1]),
        ("view", lambda x: x.swapaxes(1, 2)),
        ("view", lambda x: x[:, :-1]),
        ("cast", lambda x: x.astype("i4")),
        ("elementwise", lambda x: x / 2),
    ],
)
def test_a_last_operator_in_one_run_matters_only_if_the_model_returns_it(recorded, reference, kind, function):
    longer, unread = (recorded(tail=("last", kind, function), returns_tail=each) for each in (True, False))
    assert dbgext.compare(longer, reference).first.actual == "last"
    assert dbgext.compare(reference, longer).outputs.agree is False
    assert dbgext.compare(unread, reference).same and dbgext.compare(reference, unread).same


def batches(run, order):
    for run.step, number in enumerate(order):
        transformer(run, (IDS + number) % 40)


@pytest.mark.parametrize(("order", "step"), [((0, 1, 3), 2), ((0, 1, 2), 3)])
def test_a_batch_that_is_skipped(recorded, order, step):
    first = dbgext.compare(recorded(batches, order=order), recorded(batches, order=range(4))).first
    assert (first.reason.kind, first.reason.name, first.actual_record.step) == ("missing", "step", step)


def test_an_extra_step_is_doubted_in_the_middle_and_remarked_on_at_either_end(recorded):
    reference = recorded(batches, order=range(4))
    twice = dbgext.compare(recorded(batches, order=(0, 1, 1, 2, 3)), reference)
    assert not twice.conclusive and "such as step 2" in twice.incomplete[0]
    for order in ((9, 0, 1, 2, 3), range(5)):
        longer = dbgext.compare(recorded(batches, order=order), reference)
        assert longer.same and "nothing like 1 step" in longer.remarks[0]


def test_a_filtered_run_is_judged_on_what_it_has(recorded):
    part = recorded(batches, {"info": {"filters": {"end_step": 2}}}, order=range(2))
    assert dbgext.compare(part, recorded(batches, order=range(4))).same


def decoding(run, late_from=TOKENS):
    cache = transformer(run, IDS[:, :6])
    for run.step, position in enumerate(range(6, TOKENS), 1):
        cache = transformer(
            run, IDS[:, position : position + 1], cache=cache, start=position + (position >= late_from)
        )


def test_decoding_is_compared_with_a_full_pass_token_by_token(recorded, reference):
    healthy = dbgext.compare(recorded(decoding), reference)
    assert healthy.same and "only the shared part" in healthy.notes[0]
    assert sum(pair.actual == "d/linear" for pair in healthy.pairs) == 7
    assert dbgext.compare(reference, recorded(decoding)).same
    first = dbgext.compare(recorded(decoding, late_from=9), reference).first
    assert (first.actual, first.actual_record.step, first.token) == ("q/rope", 4, 9)


def test_a_sample_is_compared_with_its_row_of_a_padded_batch(recorded):
    batch, sample = (
        np.vstack([IDS[:, ::-1], np.where(np.arange(TOKENS) < 8, IDS, 0)]),
        recorded(ids=IDS[:, :8]),
    )
    assert dbgext.compare(recorded(ids=batch), sample).same
    assert dbgext.compare(recorded(ids=batch, scale=0.5), sample).first.actual == "attention/attention"


def test_a_shape_that_goes_wrong_inside_the_model_is_a_fault(recorded, reference):
    first = dbgext.compare(recorded(act=lambda x: np.tanh(x)[:, :-1]), reference).first
    assert (first.actual, first.cause) == ("act/tanh", "shape")


def test_noise_on_another_branch_buys_nothing(recorded):
    def branches(run, noise, factor):
        x = run.input(normal(0, 64, 64))
        noisy = x
        for number in range(5):
            grown = 1 + noise * 4**number * normal(number, 64, 64)
            noisy = run(f"a{number}/tanh", "activation", lambda _, grown=grown: x.values * grown, noisy)
        run("b/tanh", "activation", lambda x: x * (1 + factor * normal(7, 64, 64)), x)

    exact = recorded(branches, noise=0, factor=0)
    assert dbgext.compare(recorded(branches, noise=1e-6, factor=0), exact).same
    assert dbgext.compare(recorded(branches, noise=1e-6, factor=1e-3), exact).first.actual == "b/tanh"


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_growing_factor_is_not_rounding(recorded, has_graph):
    def scaled(first):
        return {f"t{n}": normal(n, 64, 64) * np.float32(1 + first * 4.4**n) for n in range(6)}

    def chain(run, first):
        x = run.input(normal(9, 64, 64))
        for name, values in scaled(first).items():
            x = run(f"{name}/op", "matmul", lambda _, values=values: values, x)

    sides = [recorded(chain, first=each) if has_graph else scaled(each) for each in (1e-5, 0)]
    assert dbgext.compare(*sides).first.cause == "scale"


def test_one_rows_error_may_lie_along_a_weights_strongest_direction(recorded):
    row, noise, weight = normal(0, 1, 256), normal(1, 1, 256), normal(2, 256, 2048)
    weight[0] += 64
    row[0, 0], noise[0, 0] = 0, 2.2  # one draw in 36 is as large

    def head(run, level, fault=0):
        x = run("cast", "cast", lambda x: x + level * noise, run.input(row))
        run("head/matmul", "matmul", lambda x, w: x @ w + fault * normal(3, 1, 2048), x, weight)

    exact = recorded(head, BFLOAT16, level=0)
    assert dbgext.compare(recorded(head, BFLOAT16, level=0.008), exact).same
    assert dbgext.compare(recorded(head, BFLOAT16, level=0.008, fault=3), exact).first.actual == "head/matmul"


def test_a_subtraction_keeps_the_error_of_an_input_made_long_before(recorded):
    def late(run, is_off):
        base = normal(0, 64, 64) + 100
        x = run.input(normal(1, 64, 64))
        one = run(
            "one/op",
            "matmul",
            lambda _: np.nextafter(base, np.inf * normal(2, 64, 64)) if is_off else base,
            x,
        )
        other = run("other/op", "matmul", lambda x: base + x / 30, x)
        for number in range(12):
            x = run(f"{number}/tanh", "activation", np.tanh, x)
        run("sub", "elementwise", np.subtract, one, other)

    result = dbgext.compare(recorded(late, is_off=True), recorded(late, is_off=False))
    assert result.same and result.outputs.error > 1e-4


@pytest.mark.parametrize("has_graph", [True, False])
def test_an_update_may_be_wrong_only_where_its_gradient_is_rounding(recorded, has_graph):
    is_lost = np.arange(3000) < 1170

    def step(run, seed, spoil=lambda x: x, later=1.0):
        x = run.input(normal(0, 3000))
        gradient = run("mm", "matmul", lambda x: np.where(is_lost, 1e-8 * normal(seed, 3000), x), x)
        size = run("abs", "elementwise", np.abs, gradient)
        weights = run(
            "update", "elementwise", lambda w, g, s: spoil(w - 3e-4 * g / s), normal(1, 3000), gradient, size
        )
        run("next/mul", "elementwise", lambda w, x: w * x * np.float32(later), weights, x)

    def compare(**changes):
        sides = [
            dbgext.open_run(each) for each in (recorded(step, seed=2, **changes), recorded(step, seed=3))
        ]
        for side in [] if has_graph else sides:
            side.graph = type(side.graph)()
        return dbgext.compare(*sides)

    assert compare().same
    assert compare(spoil=lambda x: np.where(is_lost, 1e6, x)).first.actual == "update"
    assert compare(later=1.015).first.actual == "next/mul"


def test_a_healthy_run_gives_the_noise(recorded, reference, shell):
    def coarse(seed, factor=1.0):
        return recorded(act=lambda x: np.tanh(x * factor) + 0.02 * normal(seed, *x.shape))

    healthy, other = coarse(1), coarse(2)
    assert dbgext.compare(other, reference).first.actual == "act/tanh"
    assert shell("diff", other, reference, "--noise", healthy)[0] == 0
    assert dbgext.compare(coarse(2, 1.3), reference, noise=healthy).first.actual == "act/tanh"
    with pytest.raises(DbgextError, match="shows no noise"):
        dbgext.compare(other, reference, noise=reference)


def test_the_report_and_its_json(recorded, reference, shell):
    wrong = recorded(port, eps=1e-3)
    status, text = shell("diff", wrong, reference, "--html", "page.html", "--csv", "table.csv")
    assert (
        status == 1
        and "eps is 1e-3, and 1e-5 in the reference" in text
        and "output d/linear differs by" in text
    )
    report = shell.json("diff", wrong, reference)
    assert (report["verdict"], report["conclusive"], report["outputs"]["agree"]) == ("different", True, False)
    wanted = {"kind": "argument", "name": "eps", "actual": 1e-3, "reference": 1e-5}
    assert (
        wanted.items() <= report["first"]["reason"].items() and report["first"]["reference_scope"] == "norm"
    )
    assert (
        "failed, with an error that was made earlier"
        in shell("diff", wrong, reference, "--explain", "down/*")[1]
    )
    assert "passed" in shell("diff", wrong, reference, "--explain", "rows/GET")[1]
    assert "not compared: no counterpart" in shell("diff", wrong, reference, "--explain", "end/SOFT")[1]
    assert shell("diff", wrong, reference, "--explain", "down/MULL") == (
        2,
        "dbgext: --explain 'down/MULL' matches no tensor that is judged; did you mean 'down/MUL'?\n",
    )
    status, text = shell(
        "diff", recorded(tail=("last", "softmax", softmax)), reference, "--html", "page.html"
    )
    assert status == 1 and "the reference has no such operator" in text


def test_too_little_seen_is_inconclusive(recorded, reference, shell):
    cut = recorded()
    (cut / "run.json").write_text(
        (cut / "run.json").read_text().replace('"finished": true', '"finished": false')
    )
    report = shell.json("diff", cut, reference)
    assert (report["verdict"], report["conclusive"], report["first"]) == ("different", False, None)
    assert shell("diff", cut, reference)[1].startswith("inconclusive: ")


def test_runs_with_no_graph_find_twins_in_other_layouts(recorded, reference):
    ours = {
        each.name: dbgext.open_run(path).load(each)
        for path in [recorded(port)]
        for each in dbgext.open_run(path)
    }
    theirs = {each.name: dbgext.open_run(reference).load(each) for each in dbgext.open_run(reference)}
    wanted = ["n/NORM", "q/ROPE", "k/ROPE", "mix/ATTN", "out/MULADD"]
    result = dbgext.compare(
        {f"y{n}": ours[name] for n, name in enumerate(wanted)}, dict(itertools.islice(theirs.items(), 14))
    )
    assert result.same and [pair.reference for pair in result.pairs][1:3] == ["q/rope", "k/rope"]


def test_a_model_converted_to_float16_keeps_its_weights_and_arguments(recorded, reference):
    def converted(run):
        halves = {name: each.astype("f2").astype("f4") for name, each in WEIGHTS.items()}
        transformer(run, weights=halves, scale=float(np.float16(0.35)))

    assert dbgext.compare(recorded(converted, {"dtype": "f2"}), reference).same


def test_a_wrong_rope_is_no_false_pair_in_a_narrow_type(recorded, reference):
    assert dbgext.compare(recorded(port, {"dtype": "f2"}), reference).same
    assert dbgext.compare(recorded(port, {"dtype": "f2"}, base=110.0), reference).first.actual == "q/ROPE"


def test_a_wrong_channel_order_is_followed_to_its_source(recorded, reference):
    order = np.arange(WIDTH).reshape(HEADS, 2, -1).swapaxes(1, 2).ravel()
    result = dbgext.compare(recorded(port, weights={"v": WEIGHTS["v"][:, order]}), reference)
    assert blamed(result)[0] == "qkv/MUL"


def test_a_square_weight_that_another_runtime_reads_transposed(recorded):
    def layer(run, weight):
        run.linear("o", run.input(normal(1, 4, WIDTH)), weight, "matmul", is_output=True)

    actual = recorded(layer, {"runtime": "other"}, weight=WEIGHTS["o"].T)
    assert "transposed" in dbgext.compare(actual, recorded(layer, weight=WEIGHTS["o"])).first.reason.text


def test_a_repeated_token_is_placed_after_the_one_before(recorded):
    ids = np.array([[5, 9, 2, 9, 17, 30, 9, 2]])

    def steps(run):
        cache = transformer(run, ids[:, :6])
        for run.step in (1, 2):
            cache = transformer(run, ids[:, 5 + run.step : 6 + run.step], cache=cache, start=5 + run.step)

    assert dbgext.compare(recorded(steps), recorded(ids=ids)).same


def test_a_variance_that_cancels_is_the_kernels_fault(recorded):
    def norm(run, is_one_pass):
        def layer_norm(x):
            mean = x.mean(-1, keepdims=True)
            variance = (x * x).mean(-1, keepdims=True) - mean**2 if is_one_pass else x.var(-1, keepdims=True)
            return (x - mean) / np.sqrt(variance)

        run("norm", "normalization", layer_norm, run.input(100 + normal(0, 64, 64) / 3))

    first = dbgext.compare(recorded(norm, is_one_pass=True), recorded(norm, is_one_pass=False)).first
    assert first.reason.kind == "kernel" and not any("epsilon" in each for each in first.evidence)


@pytest.mark.parametrize(
    "order", [np.arange(WIDTH).reshape(4, 2, 4).swapaxes(1, 2).ravel(), np.arange(WIDTH)[::-1]]
)
def test_a_result_with_the_right_values_in_another_order_is_wrong(recorded, reference, order):
    def reordered(run):
        transformer(run, weights={"d": WEIGHTS["d"][:, order]})

    assert dbgext.compare(recorded(reordered, {"runtime": "other"}), reference).first.actual == "d/linear"


def test_one_massive_value_makes_no_twin_of_a_wrong_tensor(recorded):
    def loud(run, error):
        values = normal(0, 16, 64) * (1 + error * normal(1, 16, 64))
        values[0, 0] = 1e5
        run("op", "other", lambda _: values, run.input(normal(2, 16, 64)), is_output=True)

    assert not dbgext.compare(recorded(loud, {"runtime": "other"}, error=0.2), recorded(loud, error=0)).same
