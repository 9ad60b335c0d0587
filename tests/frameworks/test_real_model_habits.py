"""What pretrained models do that small random ones do not. scripts/real-models runs the models themselves."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import PROGRAMS, line_of, need_package
from harness import dbgext as run_dbgext
from llama_file import write_llama
from test_compare_runs import noisy, normal, traced, write  # noqa: F401
from tracing import outputs, record

import dbgext
from dbgext.capture.calls import Operand
from dbgext.capture.replace import Replacer
from dbgext.report.diff import comparison_text, difference_text
from dbgext.runs.record import Record
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.view import TensorView
from dbgext.verdict.environment import Difference

# ruff: noqa: F811 (the imported fixture)

LIBRARY = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(8, 8) for _ in range(2) if self])
        self.register_buffer("noise", self.layers[0](torch.randn(8)).detach())
    def forward(self, x):
        x = self.layers[0](x).tanh()
        return self.layers[1](x)
"""


def compare(write, ours, theirs):
    return dbgext.compare(write("actual", traced(*ours)), write("reference", traced(*theirs)))


def test_building_a_model_and_where_its_operators_come_from(tmp_path):
    need_package("torch")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text(LIBRARY)
    run, _ = record(tmp_path, [sys.executable, PROGRAMS / "torch_pretrained.py"])
    setup = outputs(run, phase="setup")
    assert {"uniform_", "randn", "linear", "copy_"} == {each.op for each in setup}
    assert all(each.file is None and each.max is not None for each in setup)
    assert run.complete and {each.step for each in run} == {0}
    (tanh,) = outputs(run, op="tanh")
    assert tanh.source.endswith("library.py:8")
    assert tanh.called_from.endswith(line_of("torch_pretrained.py", "the user's call"))
    (slope,) = outputs(run, op="tanh_backward")
    assert (slope.forward, slope.forward_source) == ("Net/tanh", tanh.source)
    assert [each.scope for each in outputs(run, op="mul.Tensor")] == [None, "DoubleBackward"]
    products = [each.forward for each in outputs(run, op="mm", phase="backward")]
    assert products == ["layers.1/linear", "layers.1/linear", "layers.0/linear"]


def built(seed, *loaded):
    rows = [("uniform_", normal(seed, (8, 8))), *(("copy_", each) for each in loaded)]
    return [(*row, {"phase": "setup"}) for row in rows]


def test_random_weights_count_only_if_nothing_replaced_them(write, tmp_path):
    weights, result = normal(9, (8, 8)), [("linear", normal(3))]
    assert compare(write, built(1, weights) + result, built(2, weights) + result).same
    wrong = [("linear", normal(4))]
    loaded, unloaded = (
        dbgext.compare(
            write(f"a{len(more)}", traced(*built(1, *more), *wrong)),
            write(f"r{len(more)}", traced(*built(2, *more), *result)),
        )
        for more in ([weights], [])
    )
    assert loaded.first.op == "linear"
    assert unloaded.first.op == "uniform_" and "same seed" in comparison_text(unloaded)


def test_llama_records_only_the_rows_that_it_caches(tmp_path, build, llama):
    write_llama(tmp_path / "model.gguf")
    run, _ = record(tmp_path, [build("llama_model.cc", *llama), "model.gguf", 5])
    for step in (0, 1):
        keys = run.load(outputs(run, name="Kcur-0", op="ROPE", step=step)[0])
        cached = run.load(outputs(run, op="SET_ROWS", step=step)[0])
        assert np.array_equal(cached.ravel(), keys.astype("f2").ravel())
    assert outputs(run, op="FLASH_ATTN_EXT")[0].rounds_to == "float16"
    assert outputs(run, op="MUL_MAT")[0].rounds_to == "int8"


def test_another_attention_kernel_has_other_indices_and_rounding(write):
    values, mixed = normal(0, (6, 32)), normal(1, (6, 32))

    def layer(indices, *attention):
        given = ("input", np.arange(indices), {"role": "input", "op": "input", "call": None})
        return traced(("MUL_MAT", values), given, ("SET_ROWS", values.astype("f2")), *attention)

    flash = write("flash", layer(6, ("FLASH_ATTN_EXT", mixed, {"rounds_to": "float16"})))
    for name, error, first in (("healthy", 1e-3, None), ("wrong", 0.1, "FLASH_ATTN_EXT")):
        plain = layer(192, ("SOFT_MAX", normal(2, (6, 6))), ("MUL_MAT", noisy(mixed, error)))
        result = dbgext.compare(flash, write(name, plain))
        assert (result.first and result.first.op) == first and result.same == (first is None)


def test_kernels_that_round_alike_magnify_noise_but_make_none(write):
    def run(name, before, error):
        product = ("MUL_MAT", noisy(normal(1), error), {"rounds_to": "int8"})
        return write(name, traced(("ADD", noisy(normal(0), before)), product))

    reference = run("reference", 0, 0)
    assert dbgext.compare(run("noisy", 2e-7, 1e-4), reference).same
    assert not dbgext.compare(run("exact", 0, 1e-4), reference).same


def test_a_loud_element_has_more_noise_than_the_rest(write):
    loud = normal(0, (2000, 256))
    loud[7] *= 300
    loud[:, 9] *= 30
    loud[7, 9], moved = 1, loud.copy()
    moved[7, 9] = 1.01
    reference = write("reference", traced(("mm", loud)))
    assert dbgext.compare(write("loud", traced(("mm", moved))), reference).same
    moved[100, 100] += 0.5
    assert not dbgext.compare(write("quiet", traced(("mm", moved))), reference).same


def test_adam_on_a_gradient_that_is_only_rounding(write):
    terms, bias = normal(0, (32, 64)), normal(1, (64,))

    def training(seed, other_update=0.0):
        gradient = 1e-7 * normal(seed, (64,))
        backward = [("mm", noisy(terms, seed * 1e-7)), ("sum", gradient)]
        adam = [("lerp_", gradient / 10), ("sqrt", abs(gradient)), ("addcdiv_", bias + 1e4 * gradient)]
        other = [("lerp_", normal(5, (64,))), ("addcdiv_", normal(6, (64,)) + np.float32(other_update))]
        return [(*row, {"phase": "backward"}) for row in backward] + adam + other

    assert compare(write, training(2), training(3)).same
    assert not dbgext.compare(write("a", traced(*training(2, 1e-2))), write("r", traced(*training(3)))).same


def test_two_columns_swapped_among_thousands_in_every_step(write):
    values = normal(0, (8, 3000))
    swapped = values.copy()
    swapped[:, [100, 2000]] = values[:, [2000, 100]]
    steps = [[("relu", normal(1), {"step": step}), ("mm", values, {"step": step})] for step in (0, 1)]
    wrong = [steps[0][0], ("mm", swapped), steps[1][0], ("mm", swapped, {"step": 1})]
    result = compare(write, wrong, steps[0] + steps[1])
    assert result.first.evidence == ("indices 100 and 2000 of axis 1 are swapped",)
    assert result.largest_jump is result.first


def test_a_view_of_another_shape_is_no_second_fault(write):
    first, second = normal(0, (4, 6, 8)), normal(1, (4, 6, 8))
    ours = [("gelu", 1.01 * first), ("reshape", 1.01 * second.reshape(24, 8)), ("mm", 1.01 * normal(2))]
    theirs = [("gelu", first), ("reshape", second), ("softmax", normal(3, (5, 5))), ("mm", normal(2))]
    assert [pair.op for pair in compare(write, ours, theirs).origins] == ["gelu"]


def test_replacing_past_an_inserted_operator_and_a_folded_norm(write):
    raw, normed = normal(0, (4, 8)), normal(1, (4, 8))
    reference = write("reference", traced(("relu", raw), ("conv2d", raw), ("batch_norm", normed)))
    replacer, memory = Replacer(reference, None), bytearray(noisy(normed, 1e-3).tobytes())
    view = TensorView(64, raw.shape, "f32")
    for op in ("relu", "pad", "conv2d"):
        replacer.plan(Record(0, op, op), Operand(0, view), is_view=op != "conv2d")

    def store(address, data):
        memory[address - 64 : address - 64 + len(data)] = data

    replacer.apply(SimpleNamespace(memory=BufferMemory(bytes(memory), 64), write=store))
    assert memory == normed.tobytes()


def test_another_thread_passes_a_trap_before_an_avx512_constant(tmp_path, build):
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    program = build("trap_beside_a_thread.cc", "-O1", "-pthread")
    done = run_dbgext("run", "--trace", "none", "--fpe", "--", program, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "result 0\n") and "40 traps" in done.stderr


def test_long_command_lines_show_where_they_differ():
    shared = "llama-completion -m " + "folder/" * 30
    text = difference_text(Difference("command", f"{shared} -fa off -n 3", f"{shared} -fa on -n 3"))
    assert text == "command: ... off ... against ... on ..."
