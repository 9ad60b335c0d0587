"""Plain C++ values, on every kind of build and target."""

import json
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
from adapters import corrupting
from harness import Debugger, assert_same_bits, clang

IN_MAIN = ["break checkpoint", "run", "up"]
BUILDS = {
    "gcc-O0": ("g++", "-O0"),
    "gcc-O2": ("g++", "-O2"),
    "clang-O0": ("clang", "-O0"),
    "clang-O2": ("clang", "-O2"),
    "clang-libc++": ("clang", "-O1", "-stdlib=libc++"),
}
AS_THEMSELVES = ["cube", "array", "pairs", "flags", "codes", "big", "complexes", "halves", "scalar", "empty"]
AS_THE_VECTOR = [
    "vector", "shared", "unique", "span", "fixed_span", "layer.weights", "to_vector", "*to_vector",
    "pointer[0]@120", "*pointer@count*4", "pointer --shape 120", "owned --shape=120",
    "opaque --shape 120 --dtype f32", "number --shape [120] --dtype float32",
    '"(float *) opaque" --shape 120', "valarray",
]  # fmt: skip


@pytest.fixture
def program(build):
    return build("containers.cc", "-O0")


def dumps(cases):
    return [f"tensor-dump {case} {number}.npy" for number, case in enumerate(cases)]


def check_dump(folder, number, case, transcript):
    assert (folder / f"{number}.npy").exists(), f"{case}: {transcript}"
    name = case if case in AS_THEMSELVES else "vector"
    assert_same_bits(folder / f"{number}.npy", folder / f"expected_{name}.npy")


def check_dumps(folder, cases, transcript):
    for number, case in enumerate(cases):
        check_dump(folder, number, case, transcript)


@pytest.mark.parametrize("name", BUILDS)
def test_every_container(debugger, build, name, tmp_path):
    compiler, *flags = BUILDS[name]
    program = build("containers.cc", *flags, compiler=clang() if compiler == "clang" else compiler)
    cases = [*AS_THEMSELVES, *AS_THE_VECTOR, "by_reference", "by_value"]
    commands = dumps(cases)
    unused = "tensor-print unused --shape 1 --dtype f32"
    out = debugger.run(program, [*IN_MAIN, *commands[:-2], "continue", "up", *commands[-2:], unused])
    # The debug info or the debugger can lose a variable. That must be a refusal, never wrong values.
    may_lose = {"clang-libc++": cases[-2:], "clang-O2": cases[-2:], "gcc-O2": cases[:-2]}.get(name, [])
    for number, case in enumerate(cases):
        lost = re.search("optimised out|misplaced this frame", out[commands[number]])
        if not (lost and debugger.name == "lldb" and case in may_lose):
            check_dump(tmp_path, number, case, out)
    if name == "clang-O2":
        assert "optimised out" in out[unused]


def test_inlined_accessors_and_containers_of_sizes(debugger, program, tmp_path):
    cases = [
        "vector.data()",
        "shared->data()",
        "owned.get() --shape layer.weights.size()",
        "pointer[0]@span.size()",
    ]
    shaped, refused = (
        "tensor-dump pointer --shape pairs[1],count/3 shaped.npy",
        "tensor-print pointer --shape unknown",
    )
    out = debugger.run(program, [*IN_MAIN, *dumps(cases), shaped, refused])
    check_dumps(tmp_path, cases, out)
    assert_same_bits(tmp_path / "shaped.npy", np.load(tmp_path / "expected_vector.npy").reshape(3, 4, 10))
    assert "'unknown' is not an integer" in out[refused]


def test_damaged_containers_are_refused(debugger, program):
    out = debugger.run(program, [*IN_MAIN, corrupting("vector", "shared", "span", "layer.weights")])
    assert "survived" in out


def test_view_flags(debugger, program, tmp_path):
    out = {
        "pointer --shape count,4": lambda v: v.reshape(30, 4),
        "pointer --shape 2x3x4x5": lambda v: v.reshape(2, 3, 4, 5),
        "pointer --shape [10, 12] --strides 1,10": lambda v: v.reshape(12, 10).T,
        "pointer+119 --shape 120 --strides -1": lambda v: v[::-1],
        "pointer --shape 3,4 --strides 0,1": lambda v: np.tile(v[:4], (3, 1)),
        "vector --shape 2,3,4,5 --layout nhwc": lambda v: v.reshape(2, 4, 5, 3).transpose(0, 3, 1, 2),
        "vector --shape 1,6,3,5 --layout nChw8c": lambda v: v.reshape(1, 3, 5, 8).transpose(0, 3, 1, 2)[
            :, :6
        ],
        "vector --shape 4,-1,5 --slice -1,::-2,2:5": lambda v: v.reshape(4, 6, 5)[-1, ::-2, 2:5],
        "vector --shape 4,6,5 --slice ...,0": lambda v: v.reshape(4, 6, 5)[..., 0],
        "vector --dtype u16": lambda v: v.view(np.uint16),
        "sealed --shape 120": lambda v: v,
        "codes --scale 0.5 --zero-point 3": lambda v: np.float32([-65.5, -1.5, 0, 62]),
        "brain --dtype bf16": lambda v: np.float32([1.5, -123.5]),
        "bytes --dtype f8e4m3": lambda v: np.uint8([0x38, 0xF1]).view(ml_dtypes.float8_e4m3fn).astype("f4"),
        "bytes --dtype i4": lambda v: np.int8([-8, 3, 1, -1]),
    }
    transcript = debugger.run(program, [*IN_MAIN, *dumps(out)])
    vector = np.load(tmp_path / "expected_vector.npy")
    for number, (case, expected) in enumerate(out.items()):
        assert (tmp_path / f"{number}.npy").exists(), (case, transcript)
        assert_same_bits(tmp_path / f"{number}.npy", expected(vector))


def test_print_and_read(debugger, program, tmp_path):
    read = "python import numpy; numpy.save('read.npy', dbgext.read('(float *) opaque --shape 10,12'))"
    out = debugger.run(program, [*IN_MAIN, "tensor-print holes", "tensor-print vector", read])
    assert "array float32 [2, 3], contiguous" in out["tensor-print holes"]
    assert "min 1  max 6  mean 3  NaN 1 (first at [1, 1])  Inf 1 (first at [1, 0])" in out
    vector = np.load(tmp_path / "expected_vector.npy")
    shown = re.findall(r"-?\d+\.\d*", out["tensor-print vector"].split("\n", 2)[2])
    np.testing.assert_allclose(np.float32(shown), [*vector[:5], *vector[-5:]], atol=1e-4)
    assert_same_bits(tmp_path / "read.npy", vector.reshape(10, 12))


def test_dumps_without_a_file_make_a_run(debugger, program, tmp_path):
    (tmp_path / "dbgext-run-1").mkdir()
    debugger.run(program, [*IN_MAIN, "tensor-dump cube", "tensor-dump vector --name weights"])
    run = tmp_path / "dbgext-run-2"
    first, second = map(json.loads, (run / "manifest.jsonl").read_text().splitlines())
    assert (first["name"], first["max"], second["name"]) == ("cube", 19.5, "weights")
    assert_same_bits(run / second["file"], tmp_path / "expected_vector.npy")
    assert json.loads((run / "run.json").read_text())["complete"]


def test_diff(debugger, program, tmp_path):
    subprocess.run([program], cwd=tmp_path, check=True)
    wrong = np.load(tmp_path / "expected_vector.npy")
    wrong[77] += 1
    np.save(tmp_path / "wrong.npy", wrong)
    np.save(tmp_path / "part.npy", wrong[:10])
    verdicts = {
        "vector expected_vector.npy": "same",
        "pointer expected_vector.npy": "same",
        "opaque vector": "same",
        "vector wrong.npy": "different",
        "vector wrong.npy --atol 1.5": "same",
        "vector wrong.npy --slice :70": "same",
        "vector part.npy --slice :10": "same",
        "vector --slice :10 part.npy": "same",
        "pointer --shape 2,2 pointer --shape 2,2 --strides 1,2": "different",
        "cube expected_vector.npy": "different",
    }
    out = debugger.run(program, [*IN_MAIN, *(f"tensor-diff {case}" for case in verdicts)])
    assert {case: re.match(r"\w+", out[f"tensor-diff {case}"])[0] for case in verdicts} == verdicts
    assert "[77]" in out["tensor-diff vector wrong.npy"]
    assert debugger.batch(program, [*IN_MAIN, "tensor-diff vector wrong.npy"]).returncode == 0
    assert debugger.batch(program, [*IN_MAIN, "tensor-diff vector span --check"]).returncode == 0
    assert debugger.batch(program, [*IN_MAIN, "tensor-diff vector wrong.npy --check"]).returncode != 0


def test_bad_input_gets_one_line_and_loses_nothing(debugger, program, tmp_path):
    causes = {
        "null --shape 3": "null",
        "dangling --shape 3": "cannot read memory at 0x",
        "reserved --shape 3": "GPU memory",
        "pointer": "add --shape",
        "opaque --shape 3": "add --dtype",
        "pointer --shape 100000,100000": "past the end",
        "pointer --shape 9999999999,9999999999": "not plausible",
        "pointer --shape 3,,4": "not a list of sizes",
        "pointer --shape 3 --strides 1,2": "do not fit",
        "vector --shape 121": "allocation of 480",
        "vector --slice 120": "outside axis 0",
        "vector --slice ::0": "not an index",
        "vector --dtype f7": "unknown dtype",
        "vector --shape 1,2,3,4 --layout nhwq": "unknown layout",
        "vector --frobnicate": "unrecognized",
        "unknown": "Unknown is not a known tensor type (its members are rows, values)",
        "&pointer --shape 2,3": "separate rows",
        "bits": "packs bits",
        "ragged": "not a number",
        "nowhere": "cannot evaluate 'nowhere'",
        "pointer --as torch": "not a live torch tensor",
        "pointer --as paddle": "not a live Paddle tensor",
        "pointer --as onednn": "not a live oneDNN tensor",
        "'vector": "never closed",
    }
    commands = {f"tensor-dump {case} kept.npy": cause for case, cause in causes.items()}
    commands["tensor-dump vector missing/a.npy"] = "No such file or directory"
    (tmp_path / "kept.npy").write_text("earlier")
    out = debugger.run(program, ["tensor-print vector", *IN_MAIN, *commands, "delete", "continue"])
    assert "there is no process" in out["tensor-print vector"]
    for command, cause in commands.items():
        assert cause in out[command] and "; " in out[command] and "\n" not in out[command], command
    assert (tmp_path / "kept.npy").read_text() == "earlier"
    assert not list(tmp_path.glob(".dbgext*"))
    assert subprocess.check_output([program], cwd=tmp_path, text=True).strip() in out


def test_a_failed_write_keeps_the_earlier_file(debugger, program, tmp_path):
    (tmp_path / "kept.npy").write_text("earlier")
    limit = (
        "python import resource, signal, ctypes; ctypes.CDLL(None).signal(signal.SIGXFSZ, 1); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))"
    )
    out = debugger.run(program, [*IN_MAIN, "tensor-print cube", limit, "tensor-dump vector kept.npy"])
    assert "no space left to write kept.npy; free some space" in out
    assert (tmp_path / "kept.npy").read_text() == "earlier"
    assert not list(tmp_path.glob(".dbgext*"))


def test_attached_process_is_untouched(debugger, program, tmp_path):
    with subprocess.Popen([program, "wait"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "waiting\n"
        try:
            start = [f"attach {child.pid}", "break checkpoint", "continue", "up"]
            out = debugger.run(None, [*start, *dumps(["vector", "cube"]), "detach"])
        finally:
            (tmp_path / "go").touch()
        rest = child.communicate(timeout=60)[0]
    check_dumps(tmp_path, ["vector", "cube"], out)
    assert rest == subprocess.check_output([program], cwd=tmp_path, text=True)


def test_core_file(debugger, program, tmp_path):
    Debugger("gdb", tmp_path).run(program, [*IN_MAIN, "gcore saved.core"])
    cases = [*AS_THEMSELVES, "vector", "shared", "pointer[0]@120"]
    out = debugger.run(program, ["up", *dumps(cases), "fpe-trap on"], core="saved.core")
    check_dumps(tmp_path, cases, out)
    assert "a core file cannot run" in out["fpe-trap on"]


def test_over_gdbserver(debugger, program, tmp_path):
    cases = ["cube", "vector", "pointer+119 --shape 120 --strides -1 --slice ::-1"]
    with debugger.server(program) as connect:
        out = debugger.run(program, [connect, "break checkpoint", "continue", "up", *dumps(cases)])
    check_dumps(tmp_path, cases, out)
