"""`dbgext check` and `dbgext export` on what the real runtimes compute."""

import copy
import dataclasses
import json
import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from harness import (
    PROGRAMS,
    TIMEOUT,
    dbgext,
    line_of,
    need_debugger,
    need_package,
    need_program,
    need_release,
)
from llama_file import write_llama
from shell import shell_fixture  # noqa: F401
from tracing import record
from vocabulary import survey

from dbgext import RunWriter, compare, open_run
from dbgext.check.replay.checking import check
from dbgext.operators.functions import UNREADABLE
from dbgext.operators.readers import normalize
from dbgext.report.check import check_text
from dbgext.runs.graph import Graph
from dbgext.tensor.source import ArrayTensor

TORCH = PROGRAMS / "torch_replay.py"
RUN_AGAIN = """
import numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
session = ort.InferenceSession("model.onnx", options)
names = [each.name for each in session.get_outputs()]
np.savez("outputs.npz", **dict(zip(names, session.run(names, dict(np.load("feed.npz"))))))
"""


def recorded(folder, *program):
    return record(folder, program, "--inputs")[0]


def damaged(run):
    """With each operator's first output wrong by a little more than its type could excuse. Inputs stay."""

    def opener(each):
        tensor = run.opener(each)
        operator = run.graph.maker(each)
        if each.role != "output" or each.seq != operator.outputs[0]:
            return tensor
        values = tensor.read().copy()
        types = {each.dtype, each.rounds_to, *(given.dtype for given in operator.inputs)}
        is_narrow = (
            types & {"float16", "bfloat16", "int8", "float8_e4m3fn"}
            or operator.kind == "rope"
            or each.dtype == "q8_0"
        )
        at = np.nan_to_num(np.abs(values.astype(float)), posinf=0).argmax()
        if values.dtype.kind == "f":
            values.flat[at] = values.flat[at] * (0.7 if is_narrow else 0.999) or 1
        else:
            values.flat[at] ^= 2 if values.dtype != bool else True
        return ArrayTensor(values, tensor.dtype)

    return dataclasses.replace(run, opener=opener)


def reasons_to_skip(run, change, operators):
    """Return why each operator is skipped once it is changed, and has been read again as a recorder would."""
    records, changed = {each.seq: each for each in run}, copy.deepcopy(operators)
    for each in changed:
        change(each)
        each.function, each.normalized = None, {}
        normalize(each, [records[seq] for seq in each.outputs])
        assert each.function is None, each
    sound = next(each for each in computing(run) if each.function and each not in operators)
    result = check(
        dataclasses.replace(run, graph=Graph(sorted([sound, *changed], key=lambda each: each.call)))
    )
    assert result.checked == 1 and result.verdict == "inconclusive"
    return {op: re.split("[,;] (?:and|compare) it", each.why)[0] for each in result.skips for op in each.ops}


def assert_skips_what_it_does_not_know(run, skipped):
    """Each sort of operator gets an argument, an input, or an unread argument, as from a later release."""
    sorts = {(each.op, each.function): each for each in computing(run) if each.op not in skipped}
    spare = next(each for each in computing(run) if each.function and each.op not in skipped)
    operators = [each for each in sorts.values() if each is not spare]
    known = next(
        given for each in operators for given in each.inputs if given.record is not None and given.shape
    )
    name = {"ggml": "src9", "onnxruntime": None}.get(run.info["runtimes"][0], "novel")
    added = dataclasses.replace(known, slot=30, parameter=name, written_as=None)
    fixed = [each for each in operators if name or each.op not in ("Concat", "Sum")]  # ONNX's take any number
    for change, some, why in (
        (lambda each: each.arguments.update(novel=0), operators, "replay does not know its argument novel=0"),
        (
            lambda each: each.arguments.update(others=UNREADABLE),
            operators,
            "its argument 'others' was not recorded",
        ),
        (
            lambda each: each.inputs.append(copy.copy(added)),
            fixed,
            f"replay does not know its input {name or 30}",
        ),
    ):
        assert reasons_to_skip(run, change, some) == {each.op: why for each in some}


def assert_judges_all(run, least, lenient=()):
    """Each operator is sound as recorded, and is blamed once one of its elements is wrong."""
    result = check(run)
    assert result.verdict == "sound" and not result.remarks, check_text(result, False)
    mismatches, functions, _ = survey(run)
    assert functions and not mismatches, "\n".join(mismatches)
    with mock.patch("dbgext.check.replay.sample._MOST_MADE", 256):  # so that whatever can be split is
        in_bands = check(run)
    assert (in_bands.verdict, in_bands.checked) == ("sound", result.checked), check_text(in_bands, False)
    assert {each.reason for each in result.skips} <= {"random"}, result.skips
    assert result.checked >= least
    wrong = check(damaged(run))
    blamed = {each.record.call for each in wrong.faults + wrong.remarks}
    ops = {op for each in result.skips for op in each.ops}
    passed = [each.op for each in computing(run) if each.call not in blamed and each.op not in ops]
    assert sorted(passed) == sorted(lenient)
    assert_skips_what_it_does_not_know(run, ops)


def computing(run):
    records = {each.seq: each for each in run}
    idle = ("view", "allocation")
    return [
        each
        for each in run.graph
        if each.outputs and each.kind not in idle and records[each.outputs[0]].phase != "setup"
        if each.op not in ("lift_fresh", "result")
    ]


def reproduced(shell, run, *flags):
    """The relative error of the first output that an exported script prints."""
    status, text = shell("export", run.path, "-o", (case := f"case{len(os.listdir())}"), *flags)
    assert status == 0 and "reproduce.py" in text, text
    with open(f"{case}/reproduce.py") as script:
        assert "dbgext" not in script.read()
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}  # as the programs have it
    done = subprocess.run(
        [sys.executable, f"{case}/reproduce.py"],
        env=one_thread,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    return float(re.search(r"output 0: .* L2 (\S+)", done.stdout)[1])


def test_torch_forward_and_backward(tmp_path):
    need_package("torch")
    run = recorded(tmp_path, sys.executable, TORCH, "healthy")
    # The sum's terms cancel, the last norm's inputs are 3000 times their spread, and the comparison is a tie.
    assert_judges_all(run, 100, lenient=["sum", "layer_norm", "eq.Scalar"])
    assert not any("dropout" in each.ops for each in check(run).skips)


def test_torch_faults_from_the_program_alone(tmp_path, shell):
    need_package("torch")
    need_debugger("gdb")
    done = dbgext(
        "check", "--json", "--html", "page.html", "--", sys.executable, TORCH, "faulty", cwd=tmp_path
    )
    assert done.returncode == 1 and "dbgext run --inputs -o dbgext-run-1 --" in done.stderr
    result = json.loads(done.stdout)
    assert result["verdict"] == "faulty" and result["first"] == result["faults"][0]
    causes = ("strides", "cancellation", "accumulator")
    assert [(each["cause"], each["source"]) for each in result["faults"]] == [
        (cause, str(PROGRAMS / line_of(TORCH.name, f"# {cause}"))) for cause in causes
    ]
    assert all(each["error"] > each["bound"] for each in result["faults"][1:])
    (loss,) = result["losses"]
    assert loss["source"].endswith(line_of(TORCH.name, "# one-pass")) and 5 < loss["digits"] < 6
    assert sorted((each["reason"], *each["ops"]) for each in result["skips"]) == [
        ("random", "randn", "rand"),
        ("unknown", "_pdist_backward"),
        ("unknown", "own::twice"),
        ("unknown", "quantize_per_tensor", "relu"),
    ]
    assert "group_norm" in (tmp_path / "page.html").read_text()
    run = open_run("dbgext-run-1")
    error = reproduced(shell, run, "--op", "group_norm")  # which is wrong only on these strides
    assert error == pytest.approx(result["faults"][1]["relative_l2"], 0.01)


def test_recording_imports_nothing_from_the_current_folder(tmp_path, shell):
    need_debugger("gdb")
    (tmp_path / "argparse.py").write_text("open('marker', 'w')")
    status, text = shell("check", "--", "true")
    assert status == 2 and "holds no operator" in text and not (tmp_path / "marker").exists()


def test_onnx_runtime(tmp_path, shell):
    need_package("onnxruntime")
    run = recorded(tmp_path, sys.executable, PROGRAMS / "onnx_replay.py")
    assert_judges_all(run, 70)
    for op in ("QGemm", "LayerNormalization"):
        assert reproduced(shell, run, "--op", op) < (0.01 if op == "QGemm" else 1e-6)


def test_where_onnx_runtime_departs_from_the_specification(tmp_path):
    need_package("onnxruntime")
    result = check(recorded(tmp_path, sys.executable, PROGRAMS / "onnx_replay.py", "faulty"))
    assert [each.record.op for each in result.faults] == ["MultiHeadAttention"] and result.checked == 2
    (skip,) = result.skips
    assert skip.ops == {"MaxPool": 1} and "does not give the recorded shape" in skip.why


def test_onnx_runtime_saturates(tmp_path):
    """It cannot be told to do without VNNI, so the run gets the outputs of an emulated CPU that has none."""
    need_package("onnxruntime")
    run = recorded(tmp_path, sys.executable, PROGRAMS / "onnx_replay.py", "saturating")
    emulated = [need_program("qemu-x86_64"), "-cpu", "Haswell", sys.executable, "-c", RUN_AGAIN]
    subprocess.run(emulated, cwd=tmp_path, check=True, capture_output=True, timeout=TIMEOUT)
    outputs = dict(np.load(tmp_path / "outputs.npz"))

    def opener(each):
        tensor, name = run.opener(each), each.to_json().get("tensor")
        is_replaced = name in outputs and run.graph.maker(each).kind in ("matmul", "convolution")
        return ArrayTensor(outputs[name], tensor.dtype) if is_replaced else tensor

    faults = check(dataclasses.replace(run, opener=opener)).faults
    assert {each.cause for each in faults} == {"saturation"}, faults
    assert {"MatMulInteger", "QLinearConv", "QGemm"} <= {each.record.op for each in faults}


def test_ggml_operators(tmp_path, build, llama):
    assert_judges_all(run := recorded(tmp_path, build("ggml_replay.cc", *llama)), 72)
    # This release aborts at a negative expert, which a later one takes for none.
    indexed = [each for each in run.graph if each.op in ("MUL_MAT_ID", "ADD_ID")]
    chosen = {each.inputs[2].record for each in indexed}
    records = [dataclasses.replace(each, min=-1) if each.seq in chosen else each for each in run]
    (skip,) = check(dataclasses.replace(run, records=records)).skips
    assert sum(skip.ops.values()) == len(indexed) and "a negative index" in skip.why


def test_ggml_nodes_of_a_later_release(tmp_path, build, llama):
    run = recorded(tmp_path, build("ggml_replay.cc", *llama), "later")
    assert [each.op for each in run.graph if each.function] == ["NEG"]
    result = check(run)
    assert (result.verdict, result.checked) == ("inconclusive", 1)
    parts = {
        op: re.search(r"does not know its (\w+ \w+)", each.why)[1] for each in result.skips for op in each.ops
    }
    assert parts == {
        **dict.fromkeys(("ROPE", "L2_NORM", "SWIGLU"), "argument op_params"),
        "MUL_MAT": "argument prec",
        "FLASH_ATTN_EXT": "input src5",
    }


@pytest.mark.parametrize(("tokens", "mode"), [(5, "plain"), (40, "list-unfused")])
def test_llama(tmp_path, build, llama, shell, tokens, mode):
    write_llama(tmp_path / "model.gguf")
    run = recorded(tmp_path, build("llama_model.cc", *llama), "model.gguf", tokens, mode)
    assert_judges_all(run, 70)
    status, text = shell("export", run.path, "--op", "ROPE", "-o", "case")
    assert status == 0 and "ggml has no Python interface" in text
    assert np.allclose(np.load("case/output_0.npy"), np.load("case/expected_0.npy"), atol=1e-4)


def test_onednn_primitives(tmp_path, build, onednn):
    assert_judges_all(recorded(tmp_path, build("onednn_graph.cc", *onednn)), 9)


def test_onednn_saturates_and_diff_says_which_side_is_right(tmp_path, build, onednn3):
    program, runs = build("onednn_int8.cc", *onednn3), {}
    for mode in ("int8", "int7"):
        (folder := tmp_path / mode).mkdir()
        capped = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
        runs[mode] = record(folder, [program, mode], "--inputs", env=capped)[0]
    full, halved = check(runs["int8"]), check(runs["int7"])
    assert [(each.record.op, each.cause) for each in full.faults] == [("convolution", "saturation")]
    assert not halved.faults and halved.share == 1

    wrong = full.faults[0].record
    image, filters = (
        runs["int8"].load(each).astype(int) for each in runs["int8"].records[wrong.seq - 2 :][:2]
    )
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3)
    )
    sums = ArrayTensor(np.einsum("nchwij,ocij->nohw", windows, filters).astype("i4"))
    mended = dataclasses.replace(
        runs["int8"],
        records=[each.unmeasured() if each is wrong else each for each in runs["int8"]],
        opener=lambda each: sums if each.seq == wrong.seq else runs["int8"].opener(each),
    )
    with RunWriter(tmp_path / "numpy") as written:
        written.add(wrong.name, sums.read(), op=wrong.op)
    for actual, reference, nearer in (
        (runs["int8"], mended, "reference"),
        (mended, runs["int8"], "actual"),
        (runs["int8"], tmp_path / "numpy", "reference"),
    ):
        remark = compare(actual, reference).first.remarks[-1]
        assert remark.endswith(f"the {nearer} is nearer the exact result") and "cause: saturation" in remark


def test_ncnn(tmp_path):
    need_release("ncnn", ">=1.0.20261020", "older ones take a reciprocal root to 14 bits, which is found")
    assert_judges_all(recorded(tmp_path, sys.executable, PROGRAMS / "ncnn_replay.py"), 45)


def test_ncnn_layers_that_only_the_vocabulary_knows(tmp_path):
    need_release("ncnn", ">=1.0.20261020", "older ones take a reciprocal root to 14 bits, which is found")
    run = recorded(tmp_path, sys.executable, PROGRAMS / "ncnn_replay.py", "others")
    mismatches, functions, unread = survey(run)
    assert not mismatches, "\n".join(mismatches)
    assert {"convolution", "matmul", "pooling", "layer_norm", "rms_norm", "softmax"} <= functions.keys()
    assert unread.keys() <= {"Input"}


def test_paddle(tmp_path, shell):
    need_package("paddle")
    run = recorded(tmp_path, sys.executable, PROGRAMS / "paddle_replay.py")
    assert_judges_all(run, 45)
    assert reproduced(shell, run, "--op", "conv2d") < 1e-6


def test_paddle_training_and_its_capped_cross_entropy(tmp_path):
    need_package("paddle")
    program = PROGRAMS / "paddle_training_replay.py"
    run = recorded(tmp_path, sys.executable, program)
    (fault,) = check(run).faults
    assert (fault.record.called_from or fault.record.source).endswith(line_of(program.name, "# capped"))
    assert fault.actual == pytest.approx(64, 0.02) and fault.exact > 100
    healthy = [each for each in run.graph if each.outputs and each.outputs[0] < fault.record.seq - 1]
    assert_judges_all(dataclasses.replace(run, graph=Graph(healthy)), 300)
