"""Two runs: pairing, the verdict, and who is to blame."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import dbgext
from dbgext import RunWriter
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import ArrayTensor
from dbgext.verdict.families import family_in
from dbgext.verdict.pairing import path

SHAPE = (2, 6, 5, 7)


def normal(seed, shape=SHAPE):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def noisy(values, level=2e-7):
    return (values * (1 + level * normal(99, values.shape))).astype(values.dtype)


def relu(values):
    return np.maximum(values, 0)


def last_column_wrong(values):
    return values + (np.arange(values.shape[-1]) == values.shape[-1] - 1).astype("f4")


@pytest.fixture
def write(tmp_path):
    """Writes rows of (name, values) or (name, values, record fields) as a run."""

    def write(folder, rows, **options):
        with RunWriter(tmp_path / folder, **options) as run:
            for name, values, *more in rows:
                fields = {"op": name, **(more[0] if more else {})}
                if values is None:
                    run._append(Record(0, name, **fields))
                else:
                    run._add_tensor(Record(0, name, **fields), ArrayTensor(values))
        return tmp_path / folder

    return write


def traced(*rows):
    """As the tracer writes them: named after their operators, and numbered by call."""
    return [
        (op, values, {"call": call, **(more[0] if more else {})})
        for call, (op, values, *more) in enumerate(rows)
    ]


def links(result):
    return [(pair.actual, pair.reference) for pair in result.pairs]


def blocks(count=3):
    convs = [normal(seed) for seed in range(count)]
    plain = {f"{op}{n}": v for n, x in enumerate(convs, 1) for op, v in (("conv", x), ("relu", relu(x)))}
    return {f"conv{n}": noisy(relu(x)) for n, x in enumerate(convs, 1)}, plain


FUSED_LINKS = [("conv1", "relu1"), ("conv2", "relu2"), ("conv3", "relu3")]


@pytest.mark.parametrize("first", ["import dbgext.numerics.pair", "from dbgext import compare", "pass"])
def test_compare_is_callable_whatever_was_imported_first(first):
    code = f"{first}; import dbgext; assert dbgext.compare([1], [1]) and not dbgext.compare([1], [2])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_fused_operator_pairs_with_the_end_of_its_chain():
    fused, plain = blocks()
    result = dbgext.compare(fused, plain)
    assert (result.verdict, links(result)) == ("same", FUSED_LINKS)
    assert [item.name for item in result.unmatched] == ["conv1", "conv2", "conv3"]
    assert links(dbgext.compare(plain, fused)) == [link[::-1] for link in FUSED_LINKS]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (last_column_wrong, "localized"),
        (lambda x: x * 3, "scale"),
        (lambda x: x * 0, "zeroed"),
        (lambda x: x * np.nan, "nonfinite"),
        (lambda x: x.transpose(0, 2, 3, 1).reshape(SHAPE), "layout"),
        (lambda x: normal(50), "unknown"),
    ],
)
def test_a_wrong_fused_operator_keeps_its_partner(damage, cause):
    fused, plain = blocks()
    result = dbgext.compare({**fused, "conv2": damage(fused["conv2"])}, plain)
    assert links(result) == FUSED_LINKS
    assert (result.first.actual, result.first.cause) == ("conv2", cause)


def test_a_fused_operator_that_skips_its_activation_is_blamed():
    fused, plain = blocks()
    result = dbgext.compare({**fused, "conv2": plain["conv2"], "conv3": normal(50)}, plain)
    assert (result.first.actual, result.first.reference, result.first.cause) == (
        "conv2",
        "relu2",
        "saturation",
    )


def test_an_activation_of_a_later_block_is_not_taken_for_a_skipped_one():
    fused, plain = blocks()
    result = dbgext.compare({**fused, "conv2": normal(50)}, plain, mapping={"conv2": "conv3"})
    assert result.first.actual == "conv2"


@pytest.mark.parametrize("stats_only", [False, True])
def test_reorders_and_channels_last_do_not_derail_the_pairing(write, stats_only):
    convs = [normal(seed) for seed in range(4)]
    ours = [
        row for x in convs for row in (("fused_conv2d", relu(x).transpose(0, 2, 3, 1)), ("reorder", relu(x)))
    ]
    theirs = [row for x in convs for row in (("conv2d", x), ("relu_", relu(x)))]
    result = dbgext.compare(write("a", traced(*ours), stats_only=stats_only), write("r", traced(*theirs)))
    assert (result.first, result.same, result.needs_values) == (None, not stats_only, stats_only)
    assert links(result) == [("fused_conv2d", "relu_")] * (4 - stats_only)  # the result itself needs values


def test_one_layout_throughout_is_a_convention_but_a_change_of_layout_is_a_fault():
    reference = {f"layer{n}": normal(n) for n in range(4)}
    channels_last = {name: values.transpose(0, 2, 3, 1) for name, values in reference.items()}
    assert dbgext.compare(channels_last, reference).same
    result = dbgext.compare({**channels_last, "layer0": reference["layer0"]}, reference)
    assert (result.first.actual, result.first.cause) == ("layer1", "layout")


def test_branches_may_run_in_another_order(write):
    rows = [("linear", normal(seed)) for seed in range(5)]
    swapped = [rows[0], rows[3], rows[1], rows[2], ("reorder", rows[2][1]), rows[4]]
    result = dbgext.compare(write("a", traced(*swapped)), write("r", traced(*rows)))
    assert result.same
    assert [pair.reference_record.seq for pair in result.pairs] == [0, 3, 1, 2, 4]


def test_steps_that_only_one_framework_takes_are_no_fault(write):
    x, y = normal(0), normal(1)
    ours = traced(("matmul", x), ("mul", x * y), ("add", x * y + 1), ("softmax", normal(2)))
    theirs = traced(("MUL_MAT", x), ("DIV", 1 / y), ("SOFT_MAX", normal(2)))
    result = dbgext.compare(write("a", ours), write("r", theirs))
    assert result.same
    assert links(result) == [("matmul", "MUL_MAT"), ("softmax", "SOFT_MAX")]


def test_a_fault_that_later_tensors_hide_is_still_a_fault():
    reference = {"a": normal(0), "norm": normal(1), "relu": normal(2), "out": normal(3)}
    assert dbgext.compare({**reference, "norm": normal(9)}, reference).first.actual == "norm"
    renamed = dict(zip("wxyz", {**reference, "norm": normal(9)}.values()))
    assert dbgext.compare(renamed, reference).first.actual == "x"


def test_an_arg_max_that_still_agrees_excuses_nothing():
    reference = {"a": normal(0), "extra": np.ones(3), "b": normal(1), "c": normal(2), "label": np.arange(3)}
    actual = {"w": normal(0), "x": normal(8), "y": normal(9), "z": np.arange(3)}
    assert dbgext.compare(actual, reference).first.actual == "x"


def test_a_noisy_fused_layer_is_found_in_files_of_no_order():
    fused, plain = blocks(4)
    actual = {name: noisy(fused[name], 0.08) for name in ("conv3", "conv1", "conv4", "conv2")}
    result = dbgext.compare(actual, dict(sorted(plain.items())), cosine=0.99)
    assert sorted(links(result)) == [*FUSED_LINKS, ("conv4", "relu4")]


def test_a_wrong_tensor_in_a_branch_that_moved_keeps_its_namesake():
    reference = {name: normal(seed) for seed, name in enumerate("abcde")}
    actual = {
        "a": normal(0),
        "d": normal(9),
        "b": normal(1),
        "c": normal(2),
        "extra": np.ones(3),
        "e": normal(4),
    }
    assert ("d", "d") in links(dbgext.compare(actual, reference))


def test_values_do_not_undo_a_swap_of_two_named_tensors():
    reference = {name: normal(seed) for seed, name in enumerate("abcdef")}
    actual = {**reference, "b": reference["e"], "e": reference["b"]}
    del actual["c"]
    assert dbgext.compare(actual, reference).first.actual == "b"


def test_heads_may_be_interleaved():
    halves = normal(1, (5, 2, 2, 4))
    reference = {"x": normal(0), "query": halves.reshape(5, 16), "y": normal(2)}
    actual = {"u": normal(0), "q": halves.swapaxes(2, 3).reshape(5, 16), "v": normal(2)}
    result = dbgext.compare(actual, reference)
    assert result.same and links(result)[1] == ("q", "query")


@pytest.mark.parametrize("almost", [normal(0) * 8, noisy(normal(0), 1e-3)])
def test_equal_values_outweigh_nearly_equal_ones(almost):
    result = dbgext.compare({"u": normal(0), "v": normal(1)}, {"x": almost, "y": normal(0), "z": normal(1)})
    assert links(result) == [("u", "y"), ("v", "z")]


def test_a_recorded_function_outweighs_a_name(tmp_path):
    with RunWriter(tmp_path / "run") as writer:
        for op, kind in (("reorder_tokens", "matmul"), ("kernel_7", "activation"), ("relu_", "activation")):
            writer.add(op, normal(0), op=op, kind=kind)
    run = dbgext.open_run(tmp_path / "run")
    assert [family_in(run, record) for record in run] == ["linear", "squash", "relu"]
    run.graph.operators[1].function = "leaky_relu"
    assert family_in(run, run.records[1]) == "relu"


@pytest.mark.parametrize(("noise", "stats_only"), [(1e-3, False), (0, True)])
def test_a_long_insertion_is_bridged(monkeypatch, write, noise, stats_only):
    monkeypatch.setattr(path, "_CELL_BUDGET", 1000)
    rows = [("linear", normal(seed, (4, 8))) for seed in range(300)]
    extra = [("uniform_", normal(1000 + seed, (4, 8))) for seed in range(400)]
    ours = [(op, noisy(values, noise)) for op, values in (*rows[:100], *extra, *rows[100:])]
    actual = write("a", traced(*ours, ("linear", normal(0, (2,)))), stats_only=stats_only)
    result = dbgext.compare(actual, write("r", traced(*rows, ("linear", normal(0, (2,))))), rtol=0.01)
    assert result.same
    assert [pair.reference_record.seq for pair in result.pairs] == list(range(301))


@pytest.mark.parametrize("seed", range(20))
def test_the_path_is_the_best_one(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 90, 2)
    table = rng.integers(-6, 4, (rows, columns)).astype(float)
    best = np.zeros((rows + 1, columns + 1))
    for row, column in np.ndindex(rows, columns):
        linked = best[row, column] + table[row, column]
        best[row + 1, column + 1] = max(linked, best[row, column + 1], best[row + 1, column])
    found = path.best_path(rows, columns, lambda first, second: table[first, second], [])
    assert sum(table[link] for link in found) == best[-1, -1]
    assert (np.diff(np.reshape(found, (-1, 2)), axis=0) > 0).all()


def test_a_run_that_stops_early_is_not_the_same():
    _, plain = blocks()
    short = dict(list(plain.items())[:-1])
    for result, culprit in (
        (dbgext.compare(short, plain), "actual"),
        (dbgext.compare(plain, short), "reference"),
    ):
        assert (result.verdict, result.first) == ("different", None)
        assert result.incomplete[0].startswith(f"the {culprit} run stops early")


def test_a_reference_may_hold_just_a_few_checkpoints():
    _, plain = blocks(6)
    assert dbgext.compare(plain, {"first": plain["relu1"], "middle": plain["conv4"]}).same


def test_a_killed_recording_or_a_lost_file_is_not_the_same(write):
    rows = [("a", normal(0)), ("b", normal(1))]
    killed, damaged, reference = write("killed", rows), write("damaged", rows), write("r", rows)
    info = json.loads((killed / "run.json").read_text())
    (killed / "run.json").write_text(json.dumps({**info, "finished": False}))
    next(damaged.glob("000000*")).unlink()
    assert "has not finished" in dbgext.compare(killed, reference).incomplete[0]
    result = dbgext.compare(damaged, reference)
    assert (result.same, links(result)) == (False, [("b", "b")])


def test_comparing_nothing_is_an_error(write):
    with pytest.raises(DbgextError, match="holds no tensors"):
        dbgext.compare(write("empty", []), write("r", [("a", normal(0))]))
    with pytest.raises(DbgextError, match="nothing was compared"):
        dbgext.compare({"a": np.ones(3), "b": np.ones(4)}, {"c": np.ones(5), "d": np.ones(6)})


def test_rounding_may_build_up_but_not_jump():
    reference = {f"layer{n}": normal(n) for n in range(30)}
    growing = {name: noisy(values, 2e-7 * 1.3**n) for n, (name, values) in enumerate(reference.items())}
    assert dbgext.compare(growing, reference).same
    assert not dbgext.compare(growing["layer29"], reference["layer29"]).same
    jumped = {**growing, "layer3": noisy(reference["layer3"], 1e-4)}
    assert dbgext.compare(jumped, reference).first.actual == "layer3"


def test_removing_a_large_mean_is_allowed_to_amplify_rounding():
    exact = 1e3 + normal(0).astype("f8")
    ours = noisy(exact.astype("f4"), 1e-7)
    reference = {"x": exact.astype("f4"), "y": (exact - 1e3).astype("f4")}
    assert dbgext.compare({"x": ours, "y": ours - np.float32(1e3)}, reference).same
    assert not dbgext.compare({"x": ours, "y": ours - np.float32(999.98)}, reference).same


def test_origins_are_told_from_inherited_errors():
    reference = {f"layer{n}": normal(n) for n in range(6)}
    levels = [1e-7, 3e-4, 4e-4, 0.2, 0.3, 0.3]
    result = dbgext.compare({name: noisy(x, e) for (name, x), e in zip(reference.items(), levels)}, reference)
    assert [pair.status for pair in result.pairs] == [
        "same",
        "origin",
        "inherited",
        "origin",
        *["inherited"] * 2,
    ]
    assert [pair.actual for pair in result.origins] == [
        "layer3",
        "layer1",
    ]  # the first has a negligible share


def with_inputs(weight, output):
    given = {"op": "linear", "role": "input", "call": 0}
    return [
        ("linear:in0", normal(0), given),
        ("linear:in1", weight, {**given, "slot": 1}),
        ("linear", output, {"call": 0}),
    ]


def test_recorded_inputs_settle_who_made_the_error(write):
    reference = write("r", with_inputs(normal(1), normal(2)))
    made = dbgext.compare(write("a", with_inputs(normal(1), normal(3))), reference).first
    assert (made.actual, made.inputs_agreed) == ("linear", True)
    given = dbgext.compare(write("b", with_inputs(normal(1) * 2, normal(3))), reference).first
    assert (given.actual, given.cause) == ("linear:in1", "scale")
    assert dbgext.compare(write("c", with_inputs(normal(7), normal(2))), reference).same


@pytest.mark.parametrize(("scale", "cause"), [(1, "precision"), (5e4, "nonfinite")])
def test_an_inserted_cast_is_blamed_and_not_the_operator_after_it(write, scale, cause):
    x = normal(0) * scale
    with np.errstate(over="ignore"):
        half = x.astype("f2")
    ours = traced(
        ("linear", x), ("to.dtype", half), ("to.dtype", half.astype("f4")), ("mul", half.astype("f4") * 3)
    )
    first = dbgext.compare(write("a", ours), write("r", traced(("linear", x), ("mul", x * 3)))).first
    assert (first.actual_record.seq, first.cause) == (1, cause)


def test_one_narrow_operator_is_a_fault_but_a_narrow_model_is_not():
    reference = {f"linear{n}": normal(n) for n in range(10)}
    narrow = {name: values.astype(ml_dtypes.bfloat16) for name, values in reference.items()}
    assert dbgext.compare(narrow, reference).same
    assert dbgext.compare({name: values.astype("f4") for name, values in narrow.items()}, reference).same
    first = dbgext.compare({**reference, "linear4": narrow["linear4"]}, reference).first
    assert (first.actual, first.cause) == ("linear4", "precision")


def test_near_ties_may_tip_but_only_under_noise():
    logits = normal(0, (4000, 50))
    rounded = logits.astype(ml_dtypes.bfloat16)
    reference = {"linear": logits, "argmax": logits.argmax(1)}
    tipped = rounded.astype("f4").argmax(1)
    assert (tipped != reference["argmax"]).any()
    assert "near tie" in dbgext.compare({"linear": rounded, "argmax": tipped}, reference).incomplete[0]
    assert dbgext.compare({"linear": logits, "argmax": tipped}, reference).first.actual == "argmax"
    assert dbgext.compare({"linear": rounded, "argmax": logits.argmin(1)}, reference).first.actual == "argmax"


def test_a_sum_that_cancels_holds_only_rounding():
    centred = normal(0, (500, 16))
    centred -= centred.mean(0)
    reference = {"sub": centred, "sum": centred.sum(0)}
    assert dbgext.compare({"sub": noisy(centred), "sum": noisy(centred).sum(0)}, reference).same
    assert (
        dbgext.compare({"sub": noisy(centred), "sum": centred.sum(0) + 0.01}, reference).first.actual == "sum"
    )


def test_a_workspace_that_neither_run_can_read_is_only_a_note(write):
    opaque = ("lstm:3", None, {"error": "an opaque buffer"})
    rows = [("a", normal(0)), opaque, ("b", normal(1))]
    result = dbgext.compare(write("a", rows), write("r", rows))
    assert (result.same, result.notes[0]) == (True, "in the actual run, 1 of 3 tensors could not be read")
    assert not dbgext.compare(write("last", rows[:2]), write("last too", rows[:2])).same
    assert not dbgext.compare(write("one side", rows), write("whole", [rows[0], rows[2]])).same


def test_a_view_of_an_empty_buffer_is_no_fault(write):
    def rows(garbage):
        return traced(("empty", None, {"uninitialized": True}), ("select", garbage), ("add", normal(0)))

    assert dbgext.compare(write("a", rows(normal(1))), write("r", rows(normal(2)))).same


def test_overrides():
    reference = {"conv": normal(0), "softmax": normal(1)}
    actual = {"conv": normal(0), "softmax": normal(1) * np.float32(1.01)}
    assert dbgext.compare(actual, reference, rtol=0.011).same
    assert not dbgext.compare(actual, reference, rtol=0.009).same
    assert dbgext.compare(actual, reference, cosine=0.999).same
    assert not dbgext.compare(actual, reference, cosine=0.999, atol=1e-3).same
    assert dbgext.compare(actual, reference, atol=0, tolerances={"soft*": {"atol": 0.1}}).same
    assert not dbgext.compare(actual, reference, tolerances={"conv": {"atol": 0.1}}).same
    assert (
        dbgext.compare({**reference, "conv": noisy(normal(0))}, reference, atol=0).first.cause == "precision"
    )
    with pytest.raises(DbgextError, match="matches no tensor"):
        dbgext.compare(actual, reference, tolerances={"gelu": {"atol": 0.1}})


@pytest.mark.parametrize(
    "contents",
    [
        "b,y\nc,-\n",
        "\ufeffReference;Actual;Remark\r\n;;\r\ny;b;fused\r\n-;c;\r\n",
        '# why\n"b"\t"y"\n  c   -\n',
        '{"b": "y", "c": null}',
        "b -> y\nc -> -".encode("utf-16"),
    ],
)
def test_a_mapping_file_overrides_the_pairing(tmp_path, contents):
    (tmp_path / "map").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    actual = {"a": normal(0), "b": normal(1), "c": normal(2)}
    result = dbgext.compare(actual, dict(zip("xzy", actual.values())), mapping=tmp_path / "map")
    assert links(result) == [("a", "x"), ("b", "y")]
    assert result.first.actual == "b"


def test_a_mapping_can_choose_among_repeated_names(write):
    actual = write("a", [("relu", normal(0)), ("relu", normal(1))])
    reference = write("r", [("out", normal(0))])
    assert dbgext.compare(actual, reference, mapping={"relu#2": "out"}).first.actual_record.seq == 1
    for mapping, message in (({"relu": "out"}, "NAME#N"), ({"rleu": "out"}, "did you mean 'relu'")):
        with pytest.raises(DbgextError, match=message):
            dbgext.compare(actual, reference, mapping=mapping)


def test_statistics_compare_as_far_as_they_can_and_say_so(write):
    rows = [("a", normal(0)), ("b", normal(1)), ("n", np.arange(9))]
    reference = write("r", rows, hashes=True)

    def against(label, name, values):
        changed = [(key, values if key == name else old) for key, old in rows]
        return dbgext.compare(write(label, changed, stats_only=True, hashes=True), reference)

    healthy = against("healthy", "b", noisy(normal(1)))
    assert healthy.same
    assert healthy.notes == ["2 of 3 pairs had no values, and were compared by sketches"]
    assert against("rolled", "b", np.roll(normal(1), 1)).first.cause == "layout"
    assert against("scaled", "b", normal(1) * 2).first.cause == "scale"
    assert against("nan", "b", np.where(normal(1) > 2, np.nan, normal(1))).first.cause == "nonfinite"
    assert against("shuffled", "n", np.arange(9)[::-1]).first.actual == "n"


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ([-1e9, 1, 2], [-3e38, 1, 2], None),
        ([-3e38, 1, 3], [-3e38, 1, 2], "unknown"),
        ([np.inf, 1, 2], [-np.inf, 1, 2], "nonfinite"),
        ([0, 0, 0], [-1, 1, 2], "zeroed"),
    ],
)
def test_statistics_see_past_a_mask_and_know_signs(write, ours, theirs, cause):
    actual, reference = (
        dbgext.open_run(write(label, traced(("add", np.float32(values))), stats_only=True))
        for label, values in (("a", ours), ("r", theirs))
    )
    actual.records[0].sketch = None  # as in a run of the first release
    first = dbgext.compare(actual, reference).first
    assert (first and first.cause) == cause


def test_hashes_alone_find_the_first_change(write):
    def run(label, *hashes):
        return write(label, [(f"op{n}", None, {"hash": digest}) for n, digest in enumerate(hashes)])

    reference = run("r", "aa", "bb", "cc")
    assert dbgext.compare(run("same", "aa", "bb", "cc"), reference).same
    assert dbgext.compare(run("other", "aa", "00", "11"), reference).first.actual == "op1"


def test_ranks_compare_rank_by_rank_and_the_earliest_fault_is_first(write, tmp_path):
    for rank in range(3):
        rows = [("linear", normal(rank)), ("all_reduce", normal(9))]
        write(f"r/rank_{rank}", rows)
        write(f"a/rank_{rank}", [("linear", normal(rank) * (1 + (rank == 1))), ("all_reduce", normal(8))])
        if rank < 2:
            write(f"short/rank_{rank}", rows)
    result = dbgext.compare(tmp_path / "a", tmp_path / "r")
    assert [(pair.rank, pair.actual) for pair in result.origins] == [(1, "linear")]
    assert dbgext.compare(tmp_path / "short", tmp_path / "r").incomplete == ["the actual run has no rank 2"]
    with pytest.raises(DbgextError, match="has 3 ranks"):
        dbgext.compare(tmp_path / "a", tmp_path / "r" / "rank_0")


def test_environment_differences(write):
    def run(label, kernel, **environment):
        rows = [("conv", normal(0), {"implementation": kernel})]
        return write(label, rows, info={"environment": {"cpus": 8, **environment}})

    ours = run(
        "a", "avx2", isa=["avx2", "smep"], threads=1, settings={"X": "1"}, libraries={"l": {"version": "3"}}
    )
    theirs = run(
        "r", "amx", isa=["avx2", "amx_tile"], threads=8, settings={}, libraries={"l": {"version": "2"}}
    )
    assert dbgext.compare(ours, theirs).environment == [
        ("X", "1", None),
        ("ISA", None, "amx_tile"),
        ("threads", "1", "8"),
        ("l", "3", "2"),
        ("conv kernel", "avx2", "amx"),
    ]
    assert dbgext.compare(ours, run("odd", "avx2", isa=7, libraries=None, cpus=8)).same
