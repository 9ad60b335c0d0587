"""PyTorch's tensors on two devices that need no GPU: its own lazy one, and that of torch_backend.py."""

import sys

import numpy as np
import pytest
from harness import PROGRAMS, Debugger, assert_same_bits, dbgext, line_of, need_package, results
from tracing import bare, outputs, record, without_symbols

from dbgext import compare, open_run

PROGRAM = [sys.executable, PROGRAMS / "torch_device.py"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    need_package("torch")
    return lambda *words: record(tmp_path_factory.mktemp("run"), [*PROGRAM, *words], debugger=None)


def test_a_device_with_storages_has_the_cpus_graph(recorded):
    (cpu, expected), (run, printed) = recorded("cpu", "views"), recorded("remote", "views")
    assert printed == expected and run.complete and "copied by PyTorch" in run.info["notes"][0]
    assert_same_bits(run.load(outputs(run, op="t", step=1)[0]).T.copy(), cpu.path.parent / "expected_y1.npy")

    def graph(run):
        differing = ("fill_.Tensor", "copy_", "randn", "to.dtype_layout")
        ops = {each.seq: each.op for each in run if each.op not in differing}
        wanted = ("transpose.int", "tanh_backward", "mm", "square", "_conj")
        return [
            (each.op, each.kind, [(given.name, *map(ops.get, given.producers)) for given in each.inputs])
            for each in run.graph
            if each.op in wanted
        ]

    assert graph(run) == graph(cpu) and len(graph(run)) > 12
    for ours, theirs in zip(run.graph.results, cpu.graph.results, strict=True):
        assert_same_bits(run.load(run.records[ours.record]), cpu.load(cpu.records[theirs.record]))
    assert [each.op for each in run if each.seq in run.graph.step_outputs] == ["result"] * 2
    result = compare(run, cpu)
    assert result.same and max(pair.error for pair in result.pairs) == 0


def test_the_lazy_device_is_the_same_as_the_cpu_until_a_fault(recorded, tmp_path):
    (cpu, _), (run, printed) = recorded("cpu"), recorded("lazy")
    assert printed == bare(tmp_path, *PROGRAM, "lazy") and run.complete
    assert_same_bits(run.load(next(each for each in run if each.op == "input")), tmp_path / "expected_x0.npy")
    gradients = [{one.name for one in each.graph.results if one.kind == "gradient"} for each in (run, cpu)]
    assert gradients == [{"first.weight", "first.bias", "second.weight", "second.bias"}] * 2
    assert compare(run, cpu).same
    first = compare(recorded("lazy", "wrong")[0], cpu).first
    assert first.source.endswith(line_of("torch_device.py", "the scale")) and first.inputs_agreed


def test_a_nan_on_a_device(tmp_path):
    need_package("torch")
    done = dbgext("run", "--stop-on", "nan", "--", *PROGRAM, "remote", "nan", cwd=tmp_path)
    assert done.returncode == 66 and line_of("torch_device.py", "the activation") in done.stderr, done.stderr


def test_a_debugger_says_that_it_could_not_record_a_device(tmp_path):
    need_package("torch")
    words = ["--recorder", "debugger", "-o", "run", "--op", "tanh", "--step", 0]
    done = dbgext("run", *words, "--", *PROGRAM, "lazy", cwd=tmp_path)
    assert "in lazy memory" in done.stderr and not open_run(tmp_path / "run").complete


@pytest.mark.parametrize(("debugger", "device"), [("gdb", "remote"), ("lldb", "lazy")], indirect=["debugger"])
def test_commands_at_a_stop(debugger, device, tmp_path):
    need_package("torch")
    expected = bare(tmp_path, *PROGRAM, device)
    copies = {
        "tensor-print self": "float32 [5, 3]",
        "tensor-dump self y.npy": "wrote",
        "tensor-diff self y.npy": "same",
    }
    commands = [*without_symbols(debugger), "break-seq op:sigmoid", "go", *copies, "continue"]
    out = debugger.run([*PROGRAM, device], commands)
    for command, text in copies.items():
        assert text in out[command] and "copied from the device by PyTorch" in out[command], out
    assert_same_bits(np.load(tmp_path / "y.npy").T.copy(), tmp_path / "expected_y0.npy")
    assert results(out.text) == expected


def test_a_copy_that_needs_the_stopped_threads_lock(tmp_path):
    """This device's kernels are in Python, and the thread stops with the GIL."""
    need_package("torch")
    debugger, stuck = Debugger("gdb", tmp_path), "tensor-print $rdi"
    commands = [*without_symbols(debugger), "break-seq op:sigmoid", "go", "sharedlibrary libpython"]
    commands += ["tbreak *PyNumber_Positive", "continue", stuck, "continue"]
    out = debugger.run([*PROGRAM, "remote"], commands, env={"DBGEXT_DEVICE_TIMEOUT": "2"})
    assert "did not finish in 2 s" in out[stuck], out
    assert results(out.text) == bare(tmp_path, *PROGRAM, "remote")
