"""tensor-diff and tensor-load with one tensor of an archive or a run."""

import json

import numpy as np
from harness import line_of

from dbgext import RunWriter

SMALL = np.float32([[0, 1], [3, 4]])
STOP = [
    "tensor-type Image --data pixels --shape rows,cols --strides pitch,1",
    f"break {line_of('ide.cc', 'the stop')}",
    "run",
]


def write_files(folder):
    np.savez(folder / "named.npz", small=SMALL * 2, other=SMALL, flat=np.float32([0, 1, 2]))
    np.savez(folder / "clear.npz", a=SMALL * 1.001, b=SMALL * 2, c=SMALL.ravel())
    np.savez(folder / "unclear.npz", a=SMALL * 1.01, b=SMALL * 0.98)
    np.savez(folder / "far.npz", a=SMALL + 9, b=SMALL.ravel())
    entry = {"dtype": "F32", "shape": [2, 2]}
    header = json.dumps({"a:0": {**entry, "data_offsets": [0, 16]}, "b": {**entry, "data_offsets": [16, 32]}})
    body = header.encode() + SMALL.tobytes() + (-SMALL).tobytes()
    (folder / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + body)
    for name in ("steps", "wide"):
        with RunWriter(folder / name) as run:
            for step, values in enumerate((SMALL + 1, SMALL)):
                run.add("ns::layer", values, step=step)


def test_choosing_one_tensor(debugger, build, tmp_path):
    write_files(tmp_path)
    wanted = {
        "tensor-diff small named.npz:other": "same: small equals named.npz:other",
        "tensor-diff named.npz:other small": "same: named.npz:other equals small",
        "tensor-diff small named.npz:other --slice 1": "same",
        "tensor-diff wide.pixels named.npz:flat": "same",
        "tensor-diff named.npz:other w.safetensors:a:0": "same",
        "tensor-diff small w.safetensors:b": "different",
        "tensor-diff small named.npz": "by name, though the values are those of named.npz:other\ndifferent",
        "tensor-diff small clear.npz --slice 1": "clear.npz:a, found by its values alone\ndifferent",
        "tensor-diff small unclear.npz": "counterpart of small; name one, such as unclear.npz:a",
        "tensor-diff small far.npz": "is clearly the counterpart",
        "tensor-diff small named.npz:othre": "has no tensor named 'othre'; it has other",
        "tensor-diff small absent.npz:a": "absent.npz does not exist",
        "tensor-diff small steps": "steps:ns::layer#1 (step 1), found by its values alone\nsame",
        "tensor-diff small steps:ns::layer": "of 2 such the one with close values\nsame",
        "tensor-diff small steps:#0": "different",
        "tensor-diff wide wide": "same: wide equals wide",  # the variable, not the folder
        "tensor-diff clear.npz steps": "could be meant; name one",
        "tensor-load small steps:ns::layer": "2 tensors of steps could be meant",
        "tensor-load small steps:ns::layer#0": "wrote",
        "tensor-print small": "min 1  max 5",
    }
    out = debugger.run(build("ide.cc"), [*STOP, *wanted])
    assert {command: out[command] for command, text in wanted.items() if text not in out[command]} == {}
