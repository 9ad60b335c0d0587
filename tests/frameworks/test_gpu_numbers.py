"""The verdicts on a GPU's numbers, which the CPU imitates."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_marks import DEFAULTS, mark, operands
from harness import PROGRAMS, dbgext, need_package

from dbgext import compare, open_run
from dbgext.analyses.bisect.variation import begins_with_atomics
from dbgext.capture.calls import Call, Origin
from dbgext.check.replay.backends import aten_cuda
from dbgext.check.replay.checking import check
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runtimes.torch import precision
from dbgext.runtimes.torch.precision import Kernel, Setting, describe, settings_in
from dbgext.verdict.blame.chance import advice_on_chance
from dbgext.verdict.blame.stretches import Half, Stretch
from dbgext.verdict.blame.weights import Weights
from dbgext.verdict.environment import precision_differences
from dbgext.verdict.side import Side

TF32 = DEFAULTS | Setting.MATMUL_TF32


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    need_package("torch")
    folder, found = tmp_path_factory.mktemp("gpu_numbers"), {}
    for name in ("cpu", "gpu", "gpu wrong", "gpu scanned", "gpu adam"):
        flag = "--stop-on=nonfinite" if "scanned" in name else "--inputs"
        program = [sys.executable, PROGRAMS / "torch_gpu_numbers.py", *name.split()]
        done = dbgext("run", flag, "-o", folder / name, "--", *program)
        assert done.returncode == 0, done.stderr
        if name != "cpu":
            mark(folder / name, TF32)
        found[name] = open_run(folder / name)
    return found


def changed(run, **fields):
    return replace(run, records=[replace(each, **fields) for each in run])


def sketched(run):
    return changed(run, file=None, values_in=None)


@pytest.mark.parametrize("by_operator", [False, True])
@pytest.mark.parametrize("kept", [lambda run: run, sketched])
def test_tf32_is_a_remark_and_hides_no_fault(runs, kept, by_operator):
    healthy, wrong = (
        compare(kept(runs[name]), kept(runs["cpu"]), by_operator=by_operator) for name in ("gpu", "gpu wrong")
    )
    verb = "used" if by_operator and kept is not sketched else "may use"
    assert healthy.same, healthy
    assert any(re.match(rf"cuDNN.* {verb} TF32, which explains \de-", each) for each in healthy.remarks)
    assert (wrong.first.actual, wrong.first.reason.name) == ("norm/batch_norm", "eps")


def test_tf32_that_is_only_allowed_gets_no_remark_and_any_other_is_a_fault(runs):
    allowed = compare(changed(runs["cpu"], rounds_to="tfloat32"), runs["cpu"], by_operator=True)
    assert allowed.same and allowed.remarks == []
    assert compare(changed(runs["gpu"], rounds_to=None), runs["cpu"]).first.actual == "conv/conv2d"


def test_trained_weights_are_compared_by_the_records_that_wrote_them(runs):
    def half(side):
        reader = next(each for each in side.steps[1] if each.name == "head/linear")
        return Half(side, [], [reader], [(reader, one) for one in side.given(reader) if one.is_weight])

    gpu, cpu = Side(runs["gpu wrong"]), Side(runs["cpu"])
    assert all(each.hash is None for _, each in half(gpu).weights)
    found = {
        each.ours.name: each for each in Weights(gpu, cpu).differences(Stretch(half(gpu), half(cpu), False))
    }
    ours, theirs = (side.run.kept(half(side).weights[0][1]) for side in (gpu, cpu))
    distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert found["head.weight"].distance == pytest.approx(distance, rel=0.5)
    assert Weights(gpu, gpu).differences(Stretch(half(gpu), half(gpu), False)) == []


def test_check_replays_cudas_own_operators(runs):
    ops = {each.op for each in runs["gpu"]}
    assert {"cudnn_batch_norm_backward", "_fused_rms_norm_backward"} < ops
    healthy, wrong = check(runs["gpu"]), check(runs["gpu wrong"])
    assert healthy.verdict == "sound" and not healthy.remarks
    blamed = {(each.record.op, each.record.slot) for each in wrong.faults}
    assert blamed == {("_scaled_dot_product_efficient_attention_backward", 1)}


def test_fused_adam_may_round_its_betas(runs):
    assert "_fused_adamw_" in {each.op for each in runs["gpu adam"]}
    assert check(runs["gpu adam"]).verdict == "sound"


def test_a_kernels_scratch_memory_is_not_read(runs):
    run = runs["gpu scanned"]
    assert run.complete, run.gaps
    made = [
        each for each in run if each.op == "_scaled_dot_product_efficient_attention" and each.role == "output"
    ]
    assert [bool(each.uninitialized) for each in made] == [False, True, True, True] * 3
    assert not any(each.nan for each in run)


def test_variation_is_put_down_to_atomics_only_if_it_begins_there(runs):
    def varied(op):
        start = next(each.seq for each in run if each.op == op and each.role == "output")
        return replace(run, records=[replace(one, checksum="0") if one.seq >= start else one for one in run])

    run = runs["gpu"]
    assert begins_with_atomics(varied("index_add"), run).op == "index_add"
    assert begins_with_atomics(varied("conv2d"), run) is begins_with_atomics(run, run) is None


def test_no_seed_is_advised_across_devices(runs):
    side, on_gpu, on_cpu = Side(runs["gpu"]), runs["gpu"].find("randn"), runs["cpu"].find("randn")
    assert "no seed gives cuda the numbers of cpu" in advice_on_chance(side, on_gpu, on_cpu)
    assert "the same seed" in advice_on_chance(side, on_gpu, on_gpu)


def replayed(op, kind, arguments, outputs, **tensors):
    case = SimpleNamespace(
        op=op, arguments=arguments, parts=(), operator=SimpleNamespace(kind=kind), outputs=[None] * outputs
    )
    return aten_cuda.computation(case).compute(
        {name: each.numpy(force=True) for name, each in tensors.items()}
    )


def test_gradients_of_attention_with_shared_heads_and_a_bias():
    torch = pytest.importorskip("torch")
    shapes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2, 4, 5, 7)
    inputs = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)
    given = dict(zip(("query", "key", "value", "attn_bias"), inputs), out=out, grad_out=torch.randn_like(out))
    op = "_scaled_dot_product_cudnn_attention_backward"
    found = replayed(op, Kind.ATTENTION, {"is_causal": False}, 4, **given)
    for ours, theirs in zip(found, torch.autograd.grad(out, inputs, given["grad_out"]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_gradients_of_cudnns_lstm():
    torch = pytest.importorskip("torch")
    layer = torch.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True).double()
    shapes = {"input": (2, 5, 3), "hx": (4, 2, 4), "cx": (4, 2, 4)}
    inputs = {
        name: torch.randn(each, dtype=torch.float64, requires_grad=True) for name, each in shapes.items()
    }
    inputs.update({f"weight[{at}]": each for at, each in enumerate(layer.parameters())})
    out, _ = layer(inputs["input"], (inputs["hx"], inputs["cx"]))
    arguments = {"mode": 2, "weight_stride0": 4, "num_layers": 2, "dropout": 0.0, "batch_sizes": []}
    arguments.update(batch_first=True, bidirectional=True)
    found = replayed("_cudnn_rnn_backward", Kind.RECURRENT, arguments, 0, grad_output=out, **inputs)
    for ours, theirs in zip(found, torch.autograd.grad(out, [*inputs.values()], out), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def described(op, bits, given="float32", made=None, architecture=90, variables=None):
    outputs = operands([Input(0, dtype=made or given)])
    call = Call(op, 0, Origin(), outputs=outputs.copy)
    describe(call, operands([Input(0, dtype=given)]), bits, architecture, variables or {})
    return call.implementation, call.rounds_to, call.summation


def test_what_an_operator_may_round_to():
    convolves, multiplies = DEFAULTS | Kernel.CUDNN_CONVOLUTION, TF32 | Kernel.PRODUCT
    assert described("conv2d", convolves) == ("cuDNN", "tfloat32", None)
    assert described("conv2d", convolves, architecture=75) == ("cuDNN", None, None)
    assert described("conv2d", convolves, variables={"NVIDIA_TF32_OVERRIDE": "0"}) == ("cuDNN", None, None)
    assert described("conv2d", DEFAULTS | Kernel.DEPTHWISE_CONVOLUTION) == (None, None, None)
    assert described("convolution_backward", DEFAULTS) == ("cuDNN", "tfloat32", "atomic")
    assert described("linear", DEFAULTS | Kernel.PRODUCT) == ("cuBLAS", None, None)
    assert described("linear", multiplies) == described("addmm.out", TF32) == ("cuBLAS", "tfloat32", None)
    assert described("linear", multiplies, made="bfloat16") == ("cuBLAS", None, "split")
    assert described("mm", TF32 | Setting.TF32_SUSPENDED) == ("cuBLAS", None, None)
    assert described("mm", TF32 | Setting.FLOAT16_ACCUMULATION, "float16") == ("cuBLAS", None, "narrow")
    assert described("mv", TF32) == described("index_add", Setting.DETERMINISTIC) == (None, None, None)
    attention = "scaled_dot_product_attention"
    assert described(attention, TF32 | Kernel.FLASH_ATTENTION, "float16") == ("flash attention", None, None)
    assert described(attention, multiplies | Kernel.MATH_ATTENTION)[:2] == (
        "cuBLAS, math attention",
        "tfloat32",
    )


def test_settings_that_differ_are_told():
    ours, theirs = ({"precision": settings_in(each, {})} for each in (TF32, DEFAULTS))
    told = "the precision settings differ: matmul_tf32 is on, and off in the reference"
    assert precision_differences(ours, theirs) == [told]
    assert precision_differences(ours, ours) == precision_differences(ours, {}) == []


@pytest.mark.parametrize("bits", [Setting, Kernel])
def test_the_header_has_the_same_bits(bits):
    header = (Path(precision.__file__).parent / "shim/precision.h").read_text()
    body = re.search(rf"enum class {bits.__name__} {{(.*?)}}", header, re.DOTALL)[1]
    members = re.findall(r"(\w+)(?: = (\d+))?,", body)
    theirs = {name.upper(): 1 << at for at, (name, _) in enumerate(members, int(members[0][1] or 0))}
    assert theirs == {each.name.replace("_", ""): each.value for each in bits}
