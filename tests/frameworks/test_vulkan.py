"""Device memory for real: llama.cpp's Vulkan back end, on lavapipe."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAMS, assert_same_bits, line_of, missing, need_dependency, need_release, results
from llama_file import write_llama
from tracing import assert_same_run, bare, outputs, record

from dbgext import compare

LAVAPIPE = "/usr/share/vulkan/icd.d"


@pytest.fixture(scope="module")
def vulkan():
    """The variables that put the model on lavapipe, whose compiler is much quicker without its optimiser."""
    need_release("ggml", ">=0.12", "conda-forge's older builds for the CPU have no Vulkan back end")
    driver = next(Path(LAVAPIPE).glob("lvp_icd*.json"), None) or missing("mesa-vulkan-drivers")
    return {"VK_ICD_FILENAMES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0", "GALLIVM_PERF": "nopt"}


@pytest.fixture(scope="module")
def program(build, llama, tmp_path_factory):
    write_llama(model := tmp_path_factory.mktemp("vulkan") / "model.gguf")
    return [build("llama_model.cc", PROGRAMS / "vulkan_fault.cc", "-rdynamic", *llama), model, 5]


@pytest.fixture(scope="module")
def healthy(program, vulkan):
    return record(program[1].parent, program, "--inputs", debugger=None, env=vulkan)


def test_every_recorder_copies_the_same_run(debugger, program, vulkan, healthy, tmp_path):
    run, printed = record(tmp_path, program, "--inputs", debugger=debugger.name, env=vulkan)
    assert_same_run(run, healthy[0])
    assert printed == healthy[1] == bare(tmp_path, *program, env={**os.environ, **vulkan})
    assert run.complete and "vulkan back end were copied by ggml" in run.info["notes"][0]


def test_the_values_are_the_devices(program, vulkan, healthy, tmp_path):
    bare(tmp_path, *program, "save", env={**os.environ, **vulkan})  # this undoes every fusion
    on_device = [each for each in outputs(healthy[0], implementation="vulkan") if each.dtype == "float32"]
    files = {f"expected_{each.step}_{each.name}_{each.op.split('+')[-1]}.npy": each for each in on_device}
    assert len(files) > 40
    for file, each in files.items():
        np.testing.assert_allclose(healthy[0].load(each), np.load(tmp_path / file), atol=1e-2, err_msg=file)


def test_it_is_the_same_as_on_the_cpu_until_a_kernel_is_wrong(program, vulkan, healthy, tmp_path_factory):
    cpu, faulty = (
        record(tmp_path_factory.mktemp("run"), program, debugger=None, env=variables)[0]
        for variables in ({}, {**vulkan, "WRONG_EPSILON": "3"})
    )
    assert not outputs(cpu, implementation="vulkan")
    assert compare(healthy[0], cpu).same
    assert compare(faulty, cpu).first.actual == "attn_norm-1"


def test_commands_at_a_breakpoint(debugger, program, vulkan, tmp_path):
    expected = "expected_0_l_out-0_ADD.npy"
    copies = {
        "tensor-print node": "float32 [5, 64]",
        "tensor-dump node part.npy --slice 1:,::2": "wrote",
        f"tensor-diff node {expected}": "same",
    }
    stop = f"break {line_of('llama_model.cc', 'the first block')}"
    commands = [stop, "run", *copies, "print *node", "delete", "continue"]
    out = debugger.run([*program, "save"], commands, env=vulkan)
    for command, text in copies.items():
        assert text in out[command] and "copied from the device by ggml" in out[command], out
    assert "is in vulkan memory" in out["print *node"], out
    assert_same_bits(tmp_path / "part.npy", np.load(tmp_path / expected)[1:, ::2].copy())
    assert results(out.text) == bare(tmp_path, *program, "save", env={**os.environ, **vulkan})


def test_cudas_fusions_stay_whole(build, llama, vulkan, tmp_path):
    """Under CUDA's name, Vulkan's back end is given the pieces that CUDA's would be."""
    library = shutil.copy(need_dependency("llama") / "lib/libggml-vulkan.so", tmp_path / "libggml-cuda.so")
    program = build("ggml_fusions.cc", "-Wl,--as-needed", *llama)
    (on_cpu := tmp_path / "cpu").mkdir()
    cpu, _ = record(on_cpu, [program], debugger=None)
    variables = {**vulkan, "LD_LIBRARY_PATH": str(need_dependency("llama") / "lib")}
    run, _ = record(tmp_path, [program, library], debugger=None, env=variables)
    assert run.complete and [each.op for each in outputs(run, slot=0)] == [
        "MUL_MAT", "SOFT_MAX+ARGSORT+GET_ROWS+SUM_ROWS+CLAMP+DIV", "MUL_MAT_ID", "MUL",
        "MUL_MAT", "ARGSORT+GET_ROWS+SOFT_MAX", "MUL_MAT_ID", "MUL",
        "GATED_DELTA_NET+CPY", "NEG", "MUL_MAT+ADD+MUL_MAT+ADD+SWIGLU", "MUL_MAT", "ADD", "SIGMOID+MUL",
        "RELU+SQR", "SCALE+TANH+SCALE", "SSM_CONV+ADD+SILU", "ADD+ADD+ADD", "MUL+SIN+SQR+MUL+ADD",
        "RMS_NORM+MUL+ROPE+SET_ROWS", "RELU", "SQR", "SUB",
    ]  # fmt: skip
    for file in tmp_path.glob("expected_*.npy"):
        assert_same_bits(file, run.load(file.stem.removeprefix("expected_")).ravel())
    ids, late_ids, attention = outputs(run, slot=1)
    for chosen, ranking in zip((ids, late_ids), outputs(cpu, op="ARGSORT")):
        assert run.load(chosen).ravel().tolist() == cpu.load(ranking).ravel()[:2].tolist()
    assert_same_bits(-run.load(attention), run.load("delta"))
    readers = [run.graph.maker(each.seq) for each in outputs(run, op="MUL_MAT_ID")]
    assert [each.inputs[2].producer for each in readers] == [ids.seq, late_ids.seq]
    assert compare(run, cpu).same
