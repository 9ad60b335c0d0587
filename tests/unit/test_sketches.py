"""Sketches tell how far apart two tensors are, and `diff` opens files only where they cannot."""

import json
import math

import numpy as np
import pytest
from shell import shell_fixture  # noqa: F401

import dbgext
from dbgext import RunWriter
from dbgext.runs import folder
from dbgext.tensor.sketch import Sketch
from dbgext.verdict import long_runs


def normal(seed, shape=(40, 96)):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def sketch_of(*pieces):
    sketch = Sketch()
    for piece in pieces:
        sketch.add(piece)
    return sketch


def changed(values, index, new):
    values = values.copy()
    values[index] = new
    return values


ERRORS = {
    "noise": lambda x: x + 1e-3 * normal(999),
    "factor": lambda x: 1.1 * x,
    "offset": lambda x: x + 0.1,
    "channel": lambda x: changed(x, np.s_[:, 64], 0),
    "transposed": lambda x: x.T.reshape(x.shape),
    "element": lambda x: changed(x, (7, 9), 5),
    "neighbours": lambda x: changed(x, np.s_[3, 4:6], x[3, 5:3:-1]),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_the_distance_of_sketches_is_that_of_the_tensors(kind):
    for seed in range(50):
        x = normal(seed)
        y = ERRORS[kind](x)
        ratio = np.linalg.norm(sketch_of(x).numbers - sketch_of(y).numbers) / np.linalg.norm(x - y)
        assert (0.01 if kind == "neighbours" else 0.4) < ratio < 1.8


def test_a_sketch_is_what_the_format_defines_however_it_is_read():
    def scrambled(number):
        bits = (number + 1) * 0x9E3779B1 % 2**32
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    x, sums = normal(0, 301), [0.0] * 32
    for index, value in enumerate(x.tolist()):
        bits, lane = scrambled(index // 8), index % 8
        row = bits % 256
        size = (192 + scrambled(8 * min(row, 255 - row) + lane) % 128) / 256
        sums[bits // 256 % 32] += (-size if row >> lane & 1 else size) * value
    for pieces in ([x], [x[:5], x[5:200], x[200:]]):
        np.testing.assert_allclose(sketch_of(*pieces).numbers, sums, atol=1e-12)
        assert math.isclose(sketch_of(*pieces).norm, np.linalg.norm(x.astype(float)))


def write(path, tensors, **options):
    with RunWriter(path, **options) as run:
        record = run.add("input", normal(0), role="input")
        for number, values in enumerate(tensors):
            is_last = number == len(tensors) - 1
            record = run.add(f"op{number}", values, op="f", inputs=[record], is_step_output=is_last)
    return path


MASK = np.triu(np.ones((40, 96), bool), 1)
X = normal(1)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (X * np.float32(1 + 2e-7), X, "same"),
        (X.astype("f8"), X, "same"),
        (ERRORS["neighbours"](X), X, "different"),
        (changed(X, (7, 9), X[7, 9] + 1e-3), X, "different"),
        (np.roll(X, 1), X, "different"),
        (np.where(MASK, -np.inf, X), np.where(MASK, np.finfo("f4").min, X), "same"),
        (np.where(MASK[::-1], -np.inf, 0), np.where(MASK, -np.inf, 0), "different"),
        (np.where(MASK, -np.inf, 2 * X), np.where(MASK, -np.inf, X), "different"),
        (np.where(MASK, -1e9, 2 * X), np.where(MASK, -1e9, X), "inconclusive"),
        (2e30 * X, 1e30 * X, "inconclusive"),
        (2e-200 * X.astype("f8"), 1e-200 * X.astype("f8"), "inconclusive"),
        (changed(X, (0, 1), np.nan), changed(X, (0, 0), np.nan), "different"),
        (np.arange(99, dtype="i4"), np.arange(99), "same"),
        (changed(np.arange(99, dtype="i4"), 50, 51), np.arange(99), "different"),
        (np.array([2**60, 2**60 + 1, 2**60 + 9]), np.array([2**60, 2**60 + 2, 2**60 + 9]), "inconclusive"),
        (X + 1j * X, X - 1j * X, "different"),
        (np.float32([1, 2, 3.001]), np.float32([1, 2, 3]), "different"),
    ],
)
def test_a_result_without_values(tmp_path, ours, theirs, verdict):
    runs = (write(tmp_path / name, [X, each], stats_only=True) for name, each in (("a", ours), ("r", theirs)))
    result = dbgext.compare(*runs)
    assert (result.verdict if result.conclusive else "inconclusive") == verdict


@pytest.mark.parametrize(("error", "is_conclusive"), [(0.005, True), (0.036, False)])
def test_an_estimate_near_the_ceiling_passes_no_result(tmp_path, error, is_conclusive):
    for name, last in (("r", 0), ("a", error)):
        factors = 1 + last * np.geomspace(1e-2, 1, 13)
        write(tmp_path / name, [(X * each).astype("f2") for each in factors], stats_only=True)
    result = dbgext.compare(tmp_path / "a", tmp_path / "r")
    assert result.first is None and result.conclusive == is_conclusive


def test_an_empty_result_is_different(tmp_path):
    for name, length in (("a", 0), ("r", 12)):
        with RunWriter(tmp_path / name, info={"runtimes": [name]}) as run:
            tokens = run.add("input", np.arange(24).reshape(2, 12), op="input", role="input")
            run.add("logits", normal(0, (2, length, 120)), op=name, inputs=[tokens], is_step_output=True)
    assert dbgext.compare(tmp_path / "a", tmp_path / "r").verdict == "different"


def test_only_results_and_doubtful_pairs_are_opened(tmp_path, shell, monkeypatch):
    tensors = [normal(seed) for seed in range(6)]
    noisy = [tensors[0], *(np.nextafter(each, 9) for each in tensors[1:])]
    write(tmp_path / "r", tensors), write(tmp_path / "healthy", noisy)
    write(tmp_path / "wrong", [*noisy[:4], 2 * noisy[4], 2 * noisy[5]])
    opened, open_tensor = set(), folder.open_tensor
    monkeypatch.setattr(
        folder, "open_tensor", lambda path, one: opened.add(one.name) or open_tensor(path, one)
    )
    assert shell("diff", tmp_path / "healthy", tmp_path / "r")[0] == 0 and opened == {"op5"}
    assert "op4" in shell("diff", tmp_path / "wrong", tmp_path / "r")[1] and opened == {"op3", "op4", "op5"}


def test_a_run_of_the_first_release_without_values_is_not_the_same_as_its_rolled_twin(tmp_path):
    runs = [dbgext.open_run(write(tmp_path / f"r{n}", [np.roll(X, n)], stats_only=True)) for n in (0, 1)]
    for record in (each for run in runs for each in run):
        record.sketch = record.norm = None
    assert dbgext.compare(*runs).first.actual == "op0"


def test_a_shortened_list_of_results_makes_a_run_incomplete(tmp_path):
    (write(tmp_path / "run", [X]) / "steps.jsonl").write_text("")
    assert dbgext.open_run(tmp_path / "run").gaps == ["steps.jsonl has 0 of 1 lines"]


def decode(path, noise=0.0, wrong=None, stats_only=True):
    """Write 60 steps that add to a cache. Only every tenth reads the oldest entry, which step 0 made."""
    rng, memory = np.random.default_rng(7), None
    with RunWriter(path, stats_only=stats_only) as run:

        def add(name, values, step, *inputs, **more):
            values = (
                values
                * (1 + noise * rng.standard_normal(values.shape))
                * (1.01 if (name, step) == wrong else 1)
            )
            return values, run.add(name, values.astype("f4"), step=step, inputs=inputs, kind="matmul", **more)

        for step in range(60):
            x = normal(step, 64)
            given = run.add("input", x, role="input", step=step)
            hidden, first = add("hidden", np.tanh(x), step, given)
            memory = add("memory", hidden * 2, step, first) if step in (0, 25) else memory
            reads = [memory] * (step % 10 == 9)
            total = hidden + sum(values for values, _ in reads)
            add("logits", total, step, first, *(record for _, record in reads), is_step_output=True)
    return path


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr(long_runs, "LONG", 100)


@pytest.mark.parametrize("stats_only", [False, True])
@pytest.mark.parametrize("wrong", [None, ("hidden", 0), ("hidden", 41), ("logits", 59), ("memory", 25)])
def test_a_long_run_gets_the_verdict_of_the_whole_from_a_few_steps(
    tmp_path, short_is_long, wrong, stats_only
):
    paths = decode(tmp_path / "a", 2e-7, wrong, stats_only), decode(tmp_path / "r", stats_only=stats_only)
    by_steps, whole = dbgext.compare(*paths), dbgext.compare(*map(dbgext.open_run, paths))
    for result in (by_steps, whole):
        assert (
            result.conclusive
            and (result.first and (result.first.actual, result.first.actual_record.step)) == wrong
        )
    assert len(by_steps.pairs) < 20
    if wrong is None:
        assert len(by_steps.pairs) + by_steps.unlisted.pairs == len(whole.pairs)
        assert len(by_steps.results) + by_steps.unlisted.results == 60


@pytest.mark.parametrize("damage", ["manifest.jsonl", "operators.jsonl", "steps.jsonl", "file", "status"])
def test_a_long_run_that_lacks_something_is_not_the_same(tmp_path, short_is_long, damage):
    actual, reference = (decode(tmp_path / each, stats_only=False) for each in "ar")
    if damage == "file":
        sorted(actual.glob("*hidden*"))[33].unlink()
    elif damage == "status":
        for run, status in ((actual, 1), (reference, 0)):
            (run / "run.json").write_text(json.dumps({**dbgext.open_run(run).info, "exit_status": status}))
    else:
        lines = (actual / damage).read_text().splitlines(keepends=True)
        (actual / damage).write_text("".join(lines[:45] + lines[46:]))
    assert not dbgext.compare(actual, reference).same


def test_an_error_that_grows_after_a_fault_is_no_second_fault(tmp_path):
    errors = {"input": 0, "wrong": 1e-2, "damps": 2e-3, "keeps": 4e-3, "magnifies": 3e-2}
    for name, noise in (("a", normal(9)), ("r", 0)):
        with RunWriter(tmp_path / name, stats_only=True) as run:
            last = []
            for op, error in errors.items():
                last = [run.add(op, X + error * noise, op=op, inputs=last, is_step_output=op == "magnifies")]
    assert [each.actual for each in dbgext.compare(tmp_path / "a", tmp_path / "r").origins] == ["wrong"]


def test_the_line_for_a_job_names_a_folder_beside_it(tmp_path, shell):
    for name, values in (("a", 2 * X), ("r", X)):
        for rank in range(2):
            info = {"recorder": "inprocess", "command": ["python", "x.py"], "rank": rank, "world_size": 2}
            write(tmp_path / name / f"rank_{rank}", [values], stats_only=True, info=info)
    said = shell("diff", tmp_path / "a", tmp_path / "r")[1]
    assert f"-o {tmp_path}/a-values " in said and "x.py" not in said


def test_filtered_runs_that_share_only_their_input_are_not_the_same(tmp_path):
    for op, values in (("conv", X[:9]), ("pool", normal(7))):
        with RunWriter(tmp_path / op, info={"filters": {"op": [op]}}) as run:
            run.add("input", normal(0), op="input", role="input")
            run.add(op, values, op=op, inputs=[])
    assert not dbgext.compare(tmp_path / "conv", tmp_path / "pool").same
