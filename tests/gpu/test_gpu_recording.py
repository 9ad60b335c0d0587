"""Recording on a GPU leaves the program as it is, and records what the program computed."""

import numpy as np
import pytest
from gpu_tasks import DEVICE, Bare, Recording
from harness import results
from tracing import outputs

# None of these adds by atomics, so each gives the same bits every time.
REPEATABLE = [
    *map(Recording, ["infer cuda", "infer cuda bf16", "conv cuda", "llama cuda", "train cuda softmax"]),
    *map(
        Recording, ["infer cuda compile", "infer cuda compile graphs", "infer cuda triton", "infer cuda raw"]
    ),
    *map(Recording, ["graph cuda", "streams cuda", "streams cuda race", "reduce cuda", "profile cuda raw"]),
    Recording("train cuda softmax", "--stats-only"),
    Recording("graph cuda", "--stats-only"),
]
RECORDED_DEVICE = None if DEVICE == "cpu" else "cuda:0"


def cases(*jobs):
    return pytest.mark.parametrize("recording", [*map(Recording, jobs)], ids=str)


def matches(run, record, values):
    """Whether a record has these values or, if it has none, their statistics."""
    if record.shape != values.shape:
        return False
    if record.has_values:
        return np.array_equal(run.load(record).astype(np.float64), values, equal_nan=True)
    finite = values[np.isfinite(values)]
    norm = np.linalg.norm(finite)
    return (
        (record.min, record.max) == (finite.min(), finite.max())
        and (record.nan, record.inf) == (np.isnan(values).sum(), np.isinf(values).sum())
        and record.mean == pytest.approx(finite.mean(), abs=1e-5 * np.abs(finite).max())
        and (record.norm is None or record.norm == pytest.approx(norm, rel=1e-5))
    )


@pytest.mark.parametrize("bare", [*map(Bare, REPEATABLE)], ids=str)
def test_the_results_keep_their_bits(tasks, bare):
    assert results(tasks.printed(bare.recording)) == results(tasks.printed(bare)) != []


@pytest.mark.parametrize("recording", REPEATABLE, ids=str)
def test_the_run_is_complete_and_has_the_result_as_the_meter_saw_it(tasks, recording):
    run, result = tasks.run(recording), np.load(tasks.folder(recording) / "result.npy")
    assert run.complete, run.gaps
    assert not [note for note in run.info.get("notes", []) if "were copied" in note]
    assert any(matches(run, record, result) for record in outputs(run, device=RECORDED_DEVICE))


@pytest.mark.parametrize(
    "recording", [Recording("tensors cuda", flags) for flags in ("", "--stats-only")], ids=str
)
def test_each_type_and_layout_equals_the_programs_own_copy(tasks, recording):
    run = tasks.run(recording)
    records, copies = outputs(run, op="neg_"), np.load(tasks.folder(recording) / "tensors.npz")
    assert len(records) == len(copies) and {record.device for record in records} == {RECORDED_DEVICE}
    for record, values in zip(records, copies.values()):
        assert matches(run, record, values) and (record.has_values or recording.flags), record


@pytest.mark.parametrize(
    ("gpu", "cpu"), [[Recording(f"tensors {device}", "--stats-only") for device in ("cuda", "cpu")]], ids=str
)
def test_equal_tensors_have_the_checksum_that_they_have_on_the_cpu(tasks, gpu, cpu):
    ours, theirs = ([each.checksum for each in outputs(tasks.run(one), op="neg_")] for one in (gpu, cpu))
    assert ours[:-2] == theirs[:-2] and any(ours[:-2])  # a NaN may change its bits, and the last is larger


@cases("streams cuda race")
def test_a_race_still_happens_and_each_record_has_its_stream(tasks, recording):
    run = tasks.run(recording)
    copy, total = (outputs(run, op=op)[-1] for op in ("copy_", "add.Tensor"))
    assert (copy.stream, total.stream) == (1, 0)
    assert np.array_equal(run.load(total), run.load(copy))  # zeros were added


@cases("graph cuda", "infer cuda compile graphs")
def test_each_replay_is_a_step_with_all_its_operators(tasks, recording):
    run = tasks.run(recording)
    steps = [
        [each.op for each in outputs(run, step=step) if each.scope]
        for step in range(run.records[-1].step + 1)
    ]
    products = [sum(op.startswith(("linear", "mm", "addmm")) for op in step) for step in steps]
    assert len(steps) >= 3 and products[-2:] == [products[0]] * 2 and products[0] >= 13


@cases("infer cuda compile", "train cuda compile")
def test_inductors_kernels_have_lines_and_autotuning_is_left_out(tasks, recording):
    run = tasks.run(recording)
    kernels = [each for each in run.graph if each.kind == "compiled"]
    assert kernels and all(each.op.startswith("triton_") for each in kernels)
    assert any("var_mean" in each.arguments["fused"] for each in kernels)
    assert all("gpu_" in each.source for each in outputs(run) if each.source and each.phase != "backward")
    lines = {each.source for each in outputs(run) if each.op.startswith("triton_")}
    assert sum("gpu_models.py" in (line or "") for line in lines) >= 4
    assert max(np.prod(each.shape) for each in outputs(run) if each.shape) < 1 << 20  # no flush of the cache


@pytest.mark.parametrize("bare", [Bare(Recording("profile cuda raw"))], ids=str)
def test_the_programs_profiler_still_sees_its_kernels(tasks, bare):
    alone, recorded = (
        {line for line in tasks.printed(task).splitlines() if line.startswith("profiled ")}
        for task in (bare, bare.recording)
    )
    assert "profiled raw_gelu" in alone and alone <= recorded
    assert len(outputs(tasks.run(bare.recording), op="raw_gelu")) == 3


@cases("reduce cuda")
def test_nccls_all_reduce_is_a_collective_with_its_values(tasks, recording):
    run, doubled = tasks.run(recording), np.load(tasks.folder(recording) / "result.npy")
    first, second = (each for each in outputs(run) if "allreduce" in each.op)
    assert matches(run, first, doubled / 2) and matches(run, second, doubled)
    assert run.graph.maker(first.seq).kind == "collective"
