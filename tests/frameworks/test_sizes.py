"""Recording costs no more than what the program's tensors really take."""

import sys

import pytest
from harness import PROGRAMS, need_package
from tracing import outputs, record, with_both

from dbgext.runs.gaps import GapCode

SIZES = [sys.executable, PROGRAMS / "torch_sizes.py"]


@pytest.fixture(autouse=True)
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    need_package("torch")


def assert_is_summarised(run):
    square = outputs(run, op="expand")[0]
    assert (square.shape, square.min, square.max) == ((10**6, 10**6), 0, 999_999)
    assert (square.nan, square.inf, square.negative_inf) == (0, 10**6, 10**6)
    assert square.mean == pytest.approx((sum(range(10**6)) - 3) / 999_999)
    assert (square.file, square.checksum, square.hash) == (None, None, None)
    assert run.graph.users(square)


def test_freed_memory_is_used_again_when_shapes_grow(tmp_path):
    _, (printed,) = record(tmp_path, [*SIZES, "growing_shapes"], "--stats-only", debugger=None)
    grown, allocated = map(int, printed.split()[1:])
    assert grown < allocated / 20


def test_a_vast_broadcast_has_exact_statistics():
    run, done = with_both([*SIZES, "broadcasts"], "--stats-only", "--stop-on", "nan")
    assert_is_summarised(run)
    assert "result 5.0 5.0" in done.stdout


def test_a_run_says_that_it_lacks_the_values_of_vast_views():
    gaps = {GapCode.NO_SPACE, GapCode.UNREADABLE}
    run, _ = with_both([*SIZES, "broadcasts", "other_vast_views"], "--inputs", "--hash", gaps=gaps)
    assert_is_summarised(run)
    assert outputs(run, op="unfold")[0].error and outputs(run, op="expand")[-1].error
    assert sum(each.stat().st_size for each in run.path.iterdir()) < 100 << 20
