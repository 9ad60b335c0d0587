"""Writing into a process: tensor-load, --replace-from, and exporting one operator."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
from harness import PROGRAMS, assert_same_bits, dbgext, need_package
from tracing import bare, record

import dbgext as library
from dbgext.support.errors import DbgextError
from dbgext.tensor.layouts import with_layout
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.scatter import write_tensor
from dbgext.tensor.source import ArrayTensor, ViewTensor
from dbgext.tensor.view import TensorView

IN_MAIN = ["break checkpoint", "run", "up"]
FAULTS = [sys.executable, PROGRAMS / "torch_faults.py"]


def written(view, values, size, exact=True):
    raw = bytearray(b"\xaa" * size)

    def write(address, data):
        raw[address - 64 : address - 64 + len(data)] = data

    write_tensor(ViewTensor(view, BufferMemory(memoryview(raw), 64)), ArrayTensor(values), write, exact)
    return bytes(raw)


def test_only_the_elements_own_bytes_change():
    values = np.arange(20, dtype=np.float32).reshape(1, 5, 2, 2)
    expected = np.frombuffer(b"\xaa" * 128, np.float32).copy()
    expected.reshape(1, 2, 2, 8)[..., :5] = values.transpose(0, 2, 3, 1)
    assert (
        written(with_layout(TensorView(64, values.shape, "f32"), "nChw8c"), values, 128) == expected.tobytes()
    )
    assert written(TensorView(64, (2,), "i4", (-3,), 3), np.int8([-1, 2]), 3) == b"\xa2\xfa\xaa"
    assert written(TensorView(64, (2,), "i2", (3,), 1), np.int8([-1, 1]), 2) == b"\xae\xa9"
    assert written(TensorView(64, (2,), "f4_e2m1", offset=1), np.float32([-6, 0.5]), 2) == b"\xfa\xa1"
    assert (
        written(TensorView(64, (1,), "bf16"), np.float32([1.5]), 2)
        == np.array(1.5, ml_dtypes.bfloat16).tobytes()
    )
    assert (
        written(TensorView(64, (2,), "i8", scale=0.5, zero_point=3), np.float32([1, 999]), 2) == b"\x05\x7f"
    )
    assert (
        written(TensorView(64, (), "c64", conjugate=True), np.complex64(1 + 2j), 8)
        == np.complex64(1 - 2j).tobytes()
    )


@pytest.mark.parametrize(
    ("view", "values", "cause"),
    [
        (TensorView(64, (2,), "bf16"), np.float32([1, 1.001]), "exactly"),
        (TensorView(64, (2,), "i4"), np.int8([1, 8]), "exactly"),
        (TensorView(64, (2, 2), "f32", (1, 1)), np.zeros((2, 2), "f4"), "share memory"),
        (TensorView(64, (2,), "f32", (0,)), np.zeros(2, "f4"), "share memory"),
    ],
)
def test_what_cannot_be_written_faithfully_is_refused(view, values, cause):
    with pytest.raises(DbgextError, match=cause):
        written(view, values, 16)


def test_the_program_sees_what_is_loaded(debugger, build, tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(120, "f4"))
    np.save(tmp_path / "double.npy", np.full(120, 2.0))
    commands = {
        "tensor-load vector ones.npy --slice :3": "are [120] but the tensor is [3]",
        "tensor-load vector double.npy": "holds float64 but the tensor is float32",
        "tensor-load vector double.npy --cast": "wrote float32 [120]",
        "tensor-load pointer --shape 2,2 --strides 1,2 --pattern index": "wrote",
        "tensor-load vector --slice 4:7 --pattern ascending": "wrote",
        "print pointer[1]": "21",
    }
    out = debugger.run(build("containers.cc", "-O0"), [*IN_MAIN, *commands, "delete", "continue"])
    assert all(text in out[command] for command, text in commands.items()), out
    # The program prints its sum, plus elements 1 and 119.
    assert f"done {11 + 21 + 12 + 22 + 6 + 113 * 2 + 21 + 2}" in out


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    need_package("torch")
    return record(tmp_path_factory.mktemp("reference"), FAULTS, debugger=None)


def test_replacing_shows_two_faults_and_nothing_else(tmp_path, reference):
    """In LLDB. test_recorders.py replaces outputs in GDB and from inside."""
    good, good_results = reference
    run, printed = record(tmp_path, [*FAULTS, "faulty"], "--replace-from", good.path, debugger="lldb")
    comparison = library.compare(run, good)
    assert [pair.actual for pair in comparison.pairs if not pair.same] == ["1/layer_norm", "4/gelu"]
    assert len(comparison.origins) == 2 and printed == good_results


def test_what_cannot_be_paired_is_left_alone(tmp_path, build):
    flags = ["--at", "fill", "--name", "name", "--out", "out", "--step-at", "model"]
    record(tmp_path, [build("custom.cc"), "steps", 1, 3], *flags)[0].path.rename(tmp_path / "good")
    run, _ = record(tmp_path, [build("custom.cc"), "steps", 2, 4], *flags, "--replace-from", "good")
    assert "0 outputs were replaced" in run.info["notes"][0] and "another shape" in run.info["notes"][0]


def test_export(tmp_path, reference):
    import torch

    good, _ = reference
    run, printed = record(tmp_path, [*FAULTS, "faulty"], "--inputs")
    assert printed == bare(tmp_path, *FAULTS, "faulty")
    assert dbgext("export", run.path, good.path, "-o", tmp_path / "case").returncode == 0
    assert json.loads((tmp_path / "case/operator.json").read_text())["op"] == "layer_norm"
    x, weight, bias = (torch.from_numpy(np.load(tmp_path / f"case/input_{slot}.npy")) for slot in range(3))
    for name, eps in (("output_0", 1e-1), ("expected_0", 1e-5)):
        assert_same_bits(tmp_path / f"case/{name}.npy", torch.layer_norm(x, [16], weight, bias, eps).numpy())
    done = dbgext("export", good.path, run.path, "-o", tmp_path / "other")
    assert done.returncode == 2 and "record it with --inputs" in done.stderr
