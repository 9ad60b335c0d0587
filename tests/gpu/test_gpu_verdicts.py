"""Runs on a GPU whose right verdict is known: healthy ones, and ones with a planted fault."""

import re

import pytest
from gpu_tasks import Answer, Recording

from dbgext import open_run

HEALTHY = [
    ("infer cuda", "infer cpu"),
    ("infer cuda tf32", "infer cuda"),
    ("infer cuda bf16", "infer cpu"),
    ("infer cuda bf16", "infer cpu bf16"),
    ("infer cuda fp16", "infer cuda"),
    ("conv cuda", "conv cpu"),
    ("conv cuda nhwc", "conv cpu"),
    ("conv cuda notf32", "conv cpu"),
    ("llama cuda", "llama cpu"),
    ("llama cuda bf16", "llama cpu bf16"),
    ("train cuda", "train cpu"),
    ("train cuda again", "train cuda"),
    ("train cuda fused", "train cuda"),
    ("train cuda autocast", "train cuda"),
    ("infer cuda compile", "infer cuda"),
    ("infer cuda compile graphs", "infer cuda four"),
    ("train cuda compile", "train cuda"),
    ("infer cuda triton", "infer cuda softmax"),
    ("infer cuda raw", "infer cuda"),
    ("graph cuda again", "graph cuda"),
]
FAULTY = [
    ("infer cuda eps", "infer cpu", r"layers\.1\.feed_norm"),
    ("infer cuda tf32 scale", "infer cuda", r"layers\.1/scaled_dot"),
    ("infer cuda bf16 silu", "infer cpu", r"layers\.1/silu"),
    ("conv cuda eps", "conv cpu", r"stages\.1\.norm/batch_norm"),
    ("llama cuda eps", "llama cpu", "input_layernorm"),
    ("train cuda beta", "train cuda", "addcdiv"),  # an optimiser is judged by its update
    ("train cuda fused beta", "train cuda fused", "fused_adamw"),
    ("infer cuda compile eps", "infer cuda", "triton.*layer_norm"),
    ("infer cuda triton padding", "infer cuda softmax", r"layers\.1/row_softmax"),
    ("infer cuda raw tail", "infer cuda", r"layers\.1/raw_gelu"),
    ("graph cuda stale", "graph cuda", "^copy_$"),
    ("streams cuda race", "streams cuda", "add"),
]
OVERFLOWING = [
    ("infer cuda fp16 overflow", r"layers\.1\.(widen|narrow)"),
    ("infer cuda compile fp16 overflow", "mm|triton"),
]
SOUND = [
    "infer cuda",
    "infer cuda tf32",
    "infer cuda bf16",
    "conv cuda",
    "train cuda autocast",
    "train cuda fused",
]


def diff(*jobs):
    return Answer("diff", tuple(map(Recording, jobs)))


@pytest.mark.parametrize("answer", [diff(*jobs) for jobs in HEALTHY], ids=str)
def test_a_healthy_run_is_the_same(tasks, answer):
    said = tasks.said(answer)
    assert said["verdict"] == "same", said.get("first") or said
    for run in map(tasks.run, answer.recordings):
        assert run.complete, run.gaps


@pytest.mark.parametrize(
    ("answer", "culprit"), [(diff(*jobs), culprit) for *jobs, culprit in FAULTY], ids=str
)
def test_a_fault_is_placed(tasks, answer, culprit):
    said = tasks.said(answer)
    assert said["verdict"] == "different"
    assert re.search(culprit, said["first"]["actual"]), said["first"]
    assert (said["first"]["reason"] or {}).get("name") != "step"  # both runs have every step


@pytest.mark.parametrize(
    ("recording", "culprit"),
    [(Recording(job, "--stop-on nonfinite"), culprit) for job, culprit in OVERFLOWING],
    ids=str,
)
def test_an_overflow_is_traced_to_its_operator(tasks, recording, culprit):
    done = tasks.done(recording)
    assert done.returncode == 66, done.stderr[-3000:]
    assert re.search(culprit, open_run(tasks.folder(recording) / "run").info["finding"]["name"])


@pytest.mark.parametrize("answer", [Answer("check", (Recording(job, "--inputs"),)) for job in SOUND], ids=str)
def test_check_finds_a_healthy_run_sound(tasks, answer):
    said = tasks.said(answer)
    assert said["verdict"] == "sound", said
