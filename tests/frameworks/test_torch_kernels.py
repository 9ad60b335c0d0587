"""Kernels and writes that bypass PyTorch's dispatcher, on the CPU: ctypes, an extension, NumPy and Triton."""

import shutil
import subprocess
import sys

import pytest
from harness import PROGRAMS, assert_same_bits, dbgext, interpreted_triton, line_of, linking, need_package
from tracing import outputs, record, record_variants

from dbgext import compare
from dbgext.runtimes.torch.shim.opaque import triton_source

FILE = "torch_kernels.py"


PROGRAM = [sys.executable, PROGRAMS / FILE]
VARIANTS = """eager ctypes ctypes+wrong in_place+wrong extension+wrong numpy+wrong kept_array kept_array+wrong
    eager+trained eager+trained+wrong_weight triton+wrong autotuned"""


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    root, library = need_package("torch"), tmp_path_factory.mktemp("build") / "libkernels.so"
    flags = [f"-I{root}/include", *linking(root / "lib", "torch_python", "c10"), "-o", library]
    subprocess.run(
        ["g++", "-std=c++20", "-shared", "-fPIC", PROGRAMS / "torch_kernels.cc", *flags], check=True
    )
    return {"KERNELS": str(library), **interpreted_triton()}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, variables):
    runs = record_variants(tmp_path_factory.mktemp("runs"), PROGRAM, VARIANTS, env=variables)
    for run, expected in runs.values():
        assert run.complete
        shutil.copy(expected, run.path)
    return lambda words: runs[words.replace(" ", "+")][0]


def assert_is_one_operator_a_step(run, op):
    made = outputs(run, op=op)
    assert [each.step for each in made] == [0, 1, 2]  # though the memory may hold the same result already
    assert_same_bits(run.load(made[-1]), run.path / "expected.npy")
    for each, reader in zip(made, outputs(run, op="tanh"), strict=True):
        assert run.graph.maker(reader).inputs[0].producer == each.seq
    return made


@pytest.mark.parametrize(
    ("way", "marker"),
    [
        ("ctypes", "the addresses"),
        ("in_place", "the addresses"),
        ("extension", "the extension"),
        ("numpy", "the arrays"),
    ],
)
def test_a_write_is_an_operator_with_its_line_and_its_inputs(recorded, way, marker):
    run = recorded(f"{way} wrong")
    for made in assert_is_one_operator_a_step(run, "write"):
        assert run.graph.maker(made).inputs[0].producer is not None
    first = compare(run, recorded("eager")).first
    assert (first.op, first.cause) == ("write", "scale") and first.source.endswith(line_of(FILE, marker))


def test_a_program_that_fails_before_its_model_returns_has_no_wrong_result(recorded, tmp_path):
    done = dbgext("run", "-o", "run", "--", *PROGRAM, "ctypes", cwd=tmp_path)
    assert "KeyError" in done.stderr  # it has no library
    assert compare(tmp_path / "run", recorded("eager")).first.reason.kind == "missing"


def test_a_healthy_kernel_is_the_same_as_the_operator(recorded):
    assert compare(recorded("ctypes"), recorded("eager")).same


def test_a_small_write_through_a_kept_array_lies_between_two_lines(recorded):
    first = compare(recorded("kept_array wrong"), recorded("kept_array")).first
    lines = first.actual_record.extra["between"]
    assert first.op == "write" and lines[0].endswith(line_of(FILE, "the last look"))
    assert lines[1].endswith(line_of(FILE, "the next look"))


def test_a_write_to_a_weight_between_two_updates(recorded):
    first = compare(recorded("eager trained wrong_weight"), recorded("eager trained")).first
    assert first.op == "write" and first.reason.text == "it changes second.weight after the step"


def test_a_debugger_does_not_blame_the_next_reader_either(recorded, variables, tmp_path):
    first = compare(record(tmp_path, [*PROGRAM, "ctypes+wrong"], env=variables)[0], recorded("ctypes")).first
    assert first.op == "write" and len(first.actual_record.extra["between"]) == 2


def test_a_triton_kernel_has_its_name_line_and_arguments(recorded):
    run = recorded("triton wrong")
    made = assert_is_one_operator_a_step(run, "empty")[0]
    operator = run.graph.maker(made)
    assert operator.arguments == {"count": 128, "factor": 0.7, "BLOCK": 64}
    assert [(each.parameter, run.records[each.producer].op) for each in operator.inputs] == [
        ("source", "linear")
    ]
    assert made.source.endswith(line_of("triton_kernels.py", "the launch"))
    assert compare(run, recorded("eager")).first.actual_record.seq == made.seq


def test_an_autotuners_trials_are_left_out(recorded):
    assert_is_one_operator_a_step(run := recorded("autotuned"), "empty")  # though it changes nothing
    assert compare(run, recorded("eager")).same


def test_a_dot_that_may_round_to_tf32_is_found_in_a_helper(tmp_path):
    (file := tmp_path / "kernels.py").write_text(
        "def inner(a, b): return tl.dot(a, b)\n"
        "def rounds(a, b, c): tl.store(c, inner(tl.load(a), tl.load(b)))\n"
        "def exact(a, c): tl.store(c, tl.dot(tl.load(a), tl.load(a), input_precision='ieee'))\n"
    )
    assert [triton_source(str(file), name) for name in ("rounds", "exact")] == [(True, {"c"}), (False, {"c"})]


def test_inductors_triton_kernels(tmp_path):
    file = "torch_triton_inductor.py"
    variables = {
        **interpreted_triton(),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
    }
    runs = []
    for words in (["compiled", "wrong"], ["eager"]):
        (folder := tmp_path / words[0]).mkdir()
        runs.append(
            record(folder, [sys.executable, PROGRAMS / file, *words], debugger=None, env=variables)[0]
        )
    first = compare(*runs).first
    assert runs[0].complete and first.op.startswith("triton_")
    assert first.source.endswith(line_of(file, "the activation"))
