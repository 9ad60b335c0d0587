"""Tensors at a stop inside a kernel: the real cuda-gdb reads a core dump that the test makes up."""

import re
import subprocess

import cuda_core
import numpy as np
import pytest
from harness import PROGRAMS, Debugger, assert_same_bits, line_of, need_dependency, need_program

from dbgext import open_run

HALF = 0x7F00
DATA = HALF << 32 | HALF  # so that any two registers make this pointer
FIRST_SHARED = 0x400  # Hopper keeps the first kilobyte for itself
GLOBAL = np.arange(1 << 17, dtype=np.float32)
SHARED, STACK, OTHER_STACK = (start + np.arange(512, dtype=np.float32) for start in (1e6, 2e6, 3e6))
TABLE, WEIGHTS = np.float32([[70, 71, 72, 73], [80, 81, 82, 83]])


@pytest.fixture
def debugger(tmp_path, monkeypatch):
    """Its folder has `gpu.core`."""
    monkeypatch.setenv("DBGEXT_GDB", str(need_dependency("cuda-gdb") / "bin/cuda-gdb"))
    debugger, cubin = Debugger("gdb", tmp_path), tmp_path / "kernel.cubin"
    cubin.write_bytes(cuda_core.compiled(PROGRAMS / "cuda_kernel.cu"))
    where = f"info line {line_of('cuda_kernel.cu', 'the stop')}"
    listing = subprocess.check_output([debugger.program, "-nx", "-batch", "-ex", where, cubin], text=True)
    dump = cuda_core.core_dump(
        cubin.read_bytes(),
        int(re.search(r"address (0x\w+)", listing)[1], 16),
        parameters=WEIGHTS.tobytes(),
        registers=np.uint32([HALF, cuda_core.STACK, *[HALF] * (cuda_core.REGISTERS - 2)]).tobytes(),
        shared=SHARED.tobytes(),
        stacks=[STACK.tobytes(), OTHER_STACK.tobytes()],
        allocations={
            DATA: GLOBAL.tobytes(),
            cuda_core.VARIABLES: TABLE.tobytes(),
            cuda_core.CONSTANTS: WEIGHTS.tobytes(),
        },
    )
    (tmp_path / "gpu.core").write_bytes(dump)
    return debugger


def printed(text):
    """The numbers of cuda-gdb's own `print`."""
    return np.float32(re.findall(r"\d{7}", text))


def test_every_kind_of_memory(debugger, tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    dumps = {
        "in --shape 512,256": GLOBAL.reshape(512, 256),
        "in --shape 4,blockDim.x --slice 1:,::2": GLOBAL[:8].reshape(4, 2)[1:, ::2],
        "halves --shape 4 --slice 1::2": GLOBAL[:2],
        f'"(float*){cuda_core.SHARED_WINDOW + FIRST_SHARED}" --shape 5': SHARED[256:261],
        f'"(@shared float*){FIRST_SHARED}" --shape 5': SHARED[256:261],
        f'"(float*){cuda_core.LOCAL_WINDOW + cuda_core.STACK}" --shape 5': STACK[:5],
        "weights": WEIGHTS,
        '"(@parameter float*)0x210" --shape 4': WEIGHTS,
        "sum": np.int32(HALF).view(np.float32),
        "{n,2*n}": np.int32([HALF, 2 * HALF]),
    }
    arrays = ["tile", "staging.rows", "tile[1][0]@3", "dynamic[0]@2", "own", "mine.rows"]
    refusals = {
        'tensor-print "(float*)tile" --shape 4': "a cast must keep the kind of memory",
        "tensor-print dynamic --shape 4000": "in shared memory runs past the end",
        "tensor-print in --shape 513,256": "runs past the end",
        "tensor-print dynamic": "add --shape",
        'tensor-print "(@local char*)0x318" --shape 3': "nothing to read at 0x318 in local memory",
        "break-seq kernel": "inside a kernel",
    }
    commands = [
        "target cudacore gpu.core",
        "tensor-print",
        "tensor-print tile",
        "tensor-diff table table.npy",
    ]
    commands += [f"tensor-dump {text} {number}.npy" for number, text in enumerate([*dumps, *arrays])]
    commands += [*(f"output {each}" for each in arrays), *refusals, "tensor-dump --all run"]
    commands += ["cuda thread 1", "tensor-dump own other.npy", "info mem", "output *(@local char*)0x318@3"]
    out = debugger.run(need_program("true"), commands)
    assert "Cannot access" not in out[commands[-1]]  # cuda-gdb itself falls back on the host's file
    for number, expected in enumerate(dumps.values()):
        assert_same_bits(tmp_path / f"{number}.npy", np.array(expected))
    for number, name in enumerate(arrays, len(dumps)):
        assert_same_bits(np.load(tmp_path / f"{number}.npy").ravel(), printed(out[f"output {name}"]))
    own = printed(out["output own"])
    assert np.isin(own, STACK).all() and np.isin(printed(out["output tile"]), SHARED).all()
    assert_same_bits(tmp_path / "other.npy", own + np.float32(1e6))
    assert_same_bits(open_run(tmp_path / "run").load("own"), own)
    for command, expected in refusals.items():
        assert expected in out[command], out
    assert (
        "mine.rows: array float32 [2, 3]" in out["tensor-print"]
        and "need --shape: in," in out["tensor-print"]
    )
    assert "in shared memory" in out["tensor-print tile"] and "same" in out["tensor-diff table table.npy"]
    assert "no memory regions" in out["info mem"]
