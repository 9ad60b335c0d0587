"""Recording PyTorch on a GPU, against the asynchronous stand-in for CUDA's driver."""

import functools
import sys

import numpy as np
import pytest
from cuda_standin import torch_environment
from harness import PROGRAMS, assert_same_bits, dbgext, line_of, results
from tracing import outputs, record, record_variants

from dbgext import compare, open_run

FILE = "torch_cuda_cases.py"
PROGRAM = [sys.executable, PROGRAMS / FILE]


WITH_VALUES = """train+cpu train+cuda streams+cuda streams+cuda+race prefetch+cuda prefetch+cuda+race
    graph+cpu graph+cuda graph+cuda+stale graph+cuda+warm+reloaded
    kernels+cpu kernels+cuda kernels+cuda+wrong fault+cuda odd_tensors+cuda"""
WITH_SKETCHES = "train+cuda large_batches+cuda large_loss+cuda in_parts+cuda"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives a run, and the file with the program's own result."""

    @functools.cache
    def runs(variants, *flags):
        return record_variants(
            tmp_path_factory.mktemp("runs"), PROGRAM, variants, *flags, env=torch_environment()
        )

    return lambda words, *flags: runs(WITH_SKETCHES if flags else WITH_VALUES, *flags)[
        words.replace(" ", "+")
    ]


def last_output(run):
    return run.records[max(run.graph.step_outputs)]


def assert_measures(found, values):
    assert (found.min, found.max, found.nan) == (values.min(), values.max(), 0)
    assert found.norm == pytest.approx(np.linalg.norm(values.astype(float)), rel=1e-6)


@pytest.mark.parametrize("flags", [(), ("--stats-only",)])
def test_a_training_is_recorded_without_a_wait_for_the_gpu(recorded, flags):
    (cpu, on_the_cpu), (run, expected) = recorded("train cpu"), recorded("train cuda", *flags)
    assert run.complete and "notes" not in run.info
    assert_same_bits(values := np.load(on_the_cpu), expected)
    assert_measures(last_output(run), values)
    if not flags:
        assert_same_bits(run.load(last_output(run)), expected)
    for op in ("view", "transpose.int", "mm", "_foreach_addcdiv_.ScalarList"):
        ours, theirs = (outputs(each, op=op) for each in (run, cpu))
        assert ours and [each.checksum for each in ours] == [each.checksum for each in theirs]
        assert {(each.device, each.stream) for each in ours} == {("cuda:0", 0)}
    assert compare(run, cpu).same and run.info["precision"]["convolution_tf32"]


def test_only_weights_are_copied_for_a_run_of_sketches(recorded):
    run, _ = recorded("large_batches cuda", "--stats-only")
    assert run.complete
    assert all(given.hash for each in run.graph if each.op == "linear" for given in each.inputs[1:])


def test_of_what_a_loss_saves_only_its_count_is_copied(recorded):
    run, _ = recorded("large_loss cuda", "--stats-only")
    saved = {
        given.parameter: given for each in run.graph if "loss_backward" in each.op for given in each.inputs
    }
    assert run.complete and saved["self"].hash is None and saved["total_weight"].max == 8


def test_a_result_is_judged_in_the_order_of_the_operators(recorded):
    run, expected = recorded("in_parts cuda", "--stats-only")
    assert len(run.graph.step_outputs) == 40
    for seq in run.graph.step_outputs:
        assert_measures(run.records[seq], np.load(expected))


def test_a_meter_that_fails_its_trial_gives_way_to_copies(tmp_path):
    variables, expected = {**torch_environment(), "METER_FAULT": "1"}, tmp_path / "expected.npy"
    run, _ = record(tmp_path, [*PROGRAM, "streams+cuda+ungated"], debugger=None, env=variables)
    assert run.complete and "were copied" in run.info["notes"][0] and "disagree" in run.info["notes"][0]
    assert_same_bits(run.load(outputs(run, op="add.Tensor")[0]), expected)


def test_a_late_nan_is_traced_to_its_operator(tmp_path):
    command = ["run", "--stop-on", "nan", "--", *PROGRAM, "nan+cuda"]
    done = dbgext(*command, cwd=tmp_path, env=torch_environment())
    assert done.returncode == 66 and "has waited" not in done.stderr, done.stderr
    assert "made by Net/log, step 0" in done.stderr and line_of(FILE, "the logarithm") in done.stderr


def test_a_race_between_streams_still_happens(recorded):
    (good, _), (run, expected) = recorded("streams cuda"), recorded("streams cuda race")
    assert_same_bits(run.load(outputs(run, op="randn")[0]), expected)
    assert [outputs(run, op=op)[0].stream for op in ("copy_", "add.Tensor")] == [1, 0]
    assert outputs(good, op="view")[0].uninitialized  # its stream had not waited yet
    first = compare(run, good).first
    assert first.source.endswith(line_of(FILE, "the reader")) and "waited for stream 1" in first.reason.text


def test_each_replay_of_a_graph_is_a_step(recorded):
    (cpu, on_the_cpu), (run, expected) = recorded("graph cpu"), recorded("graph cuda")
    assert_same_bits(np.load(on_the_cpu), expected)
    assert run.complete

    def steps(run):
        return [(each.step, each.name, each.source, each.checksum) for each in run if each.scope]

    assert steps(run) == steps(cpu) and last_output(run).step == 3 and compare(run, cpu).same
    first = compare(recorded("graph cuda stale")[0], run).first
    assert "input" in first.reason.text and "step" not in first.reason.text


def test_a_weight_that_changes_between_replays_is_named_in_spite_of_a_warm_up(recorded):
    first = compare(recorded("graph cuda warm reloaded")[0], recorded("graph cpu")[0]).first
    assert first.actual_record.step == 3 and "second.weight is 1.5 times" in first.reason.text


def test_a_batch_that_another_stream_is_still_copying(recorded):
    first = compare(recorded("prefetch cuda race")[0], recorded("prefetch cuda")[0]).first
    assert first.op == "input" and first.reason.kind == "race" and "'copy_'" in first.reason.text


def test_a_kernel_that_is_launched_past_the_dispatcher(recorded):
    (cpu, _), (run, _) = recorded("kernels cpu"), recorded("kernels cuda")
    assert run.complete and compare(run, cpu).same
    for step in range(4):  # the last is a replay
        made, scaled = (outputs(run, op=op, step=step) for op in ("gelu_kernel", "scale_kernel"))
        assert [len(made), len(scaled)] == [1, 1]
        (given,), (changed,) = (run.graph.maker(each[0]).inputs for each in (made, scaled))
        assert run.records[given.producer].op == "layer_norm" and changed.producer == made[0].seq
    assert compare(recorded("kernels cuda wrong")[0], run).first.op == "scale_kernel"  # it changes nothing


def test_a_failed_kernel_leaves_the_run_incomplete(recorded):
    run, _ = recorded("fault cuda")
    assert not run.complete and "CUDA_ERROR_ASSERT" in run.gaps[0]
    assert all(each.error for each in outputs(run, op="linear", step=1))
    assert all(each.file for each in outputs(run, op="linear", step=0))


def test_what_the_meter_cannot_take_is_read_while_the_program_waits(recorded):
    run, expected = recorded("odd_tensors cuda")
    assert run.complete and outputs(run, op="index_fill_.int_Scalar")[0].uninitialized
    assert_same_bits(run.load(outputs(run, op="mul.Tensor")[0]), expected)
    assert [run.load(outputs(run, op=op)[0]).sum() for op in ("add.Tensor", "neg")] == [14, -6]


def test_copies_that_have_yet_to_happen(recorded):
    run, _ = recorded("odd_tensors cuda")
    for op in ("copy_", "memcpy"):  # into pinned memory, and past the dispatcher
        assert_measures(outputs(run, op=op)[0], np.arange(40.0))
    assert run.graph.maker(outputs(run, op="cos")[0]).inputs[0].producer == outputs(run, op="memcpy")[0].seq


def test_nccls_collectives_are_recorded_as_gloos_are(tmp_path):
    runs = {}
    for device in ("cpu", "cuda"):
        one = f"WORLD_SIZE=2 {sys.executable} {PROGRAMS / 'torch_cuda_ranks.py'} {device}"
        command = ["run", "-o", device, "--", "sh", "-c", f"RANK=1 {one} & RANK=0 {one}; wait"]
        done = dbgext(*command, cwd=tmp_path, env=torch_environment())
        runs[device] = run = open_run(tmp_path / device / "rank_0")
        waits, total, *both = map(float, results(done.stdout)[0].split()[1:])
        assert run.complete and waits == 0, done.stderr
        assert run.load(outputs(run, op="c10d::allreduce_")[-1]) == total
        assert run.load(outputs(run, op="c10d::_allgather_base_")[-1]).tolist() == both

    def collectives(run):
        return [(each.step, each.op, each.checksum) for each in run if each.op.startswith("c10d::allreduce")]

    assert collectives(runs["cuda"]) == collectives(runs["cpu"])
