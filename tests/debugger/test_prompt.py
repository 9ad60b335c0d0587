"""Expressions in flags, scales, registers, plain structs, and the lines that dbgext proposes."""

import re

import numpy as np
import pytest
from adapters import check_refusals, dump_all, prints
from harness import assert_same_bits, line_of

from dbgext import open_run

IN_MAIN = ["break checkpoint", "run", "up 2"]
ROW_SCALES, ROW_ZEROS = np.float32([[1], [2], [4], [8]]), np.float32([[0], [1], [-2], [3]])
PROPOSED = {
    "view": lambda load: load("grid")[1:3, 1:4],
    "range": lambda load: load("grid")[1],
    "plane": "grid",
    "ranked": "grid",
}
ADAPTER = """
import dbgext, numpy

@dbgext.adapter("Quantized")
def quantized(t):
    return dbgext.TensorView(t.q, (4, 8), "i8", scale=t.s, group=4)

@dbgext.adapter("Packed")
def packed(t):
    return dbgext.TensorView(t.codes, (t.rows, t.cols), "i8", scale=numpy.array(list(t.scales)))
"""


@pytest.fixture
def program(build):
    return build("prompt.cc")


def spread(scales, rows, columns):
    return scales.repeat(rows, 0).repeat(columns, 1)[:4, :8]


def test_expressions_structs_and_what_is_refused(debugger, program, tmp_path):
    cases = {
        "x --shape 0x10 --slice 0:pos+1": lambda load: load("grid")[0, :3],
        "x --shape to_dims[0]@2 --slice config::rows,pos::step": lambda load: load("grid")[2, 2::2],
        "x --shape (pos)*(pos),flat.size()/4 --slice ...,:dims[0]": lambda load: load("grid")[:, :4],
        "&grid": "grid",
        "layers[pos]->weights --shape dims": "grid",
        "(*current)->weights[8]@8": lambda load: load("grid")[1],
        "by_number.at(7) --shape dims": "grid",
        "(int*)flat.data()+8 --shape 8": lambda load: load("grid")[1].view("i4"),
        **dict.fromkeys(
            ["points", "padded", "to_points[0]@2", "scored --field place"],
            lambda load: load("grid")[0, :6].reshape(2, 3),
        ),
        **dict.fromkeys(["hiding --field y", "by_number[1]"], lambda load: np.float32([8, 9])),
        "x --shape hiding.size() --scale hiding.back().y": lambda load: np.float32([0, 9]),
        "x --shape 1+(pos>=2)+(pos==2)": lambda load: load("grid")[0, :3],
        "pairs": lambda load: load("grid")[0, :4].reshape(2, 2),
        "view": PROPOSED["view"],
        "scored --field id": lambda load: np.int32([7, 9]),
    }
    refusals = {
        "counting.data() --shape 3": "would run code",
        "x --shape counting.rows()": "would run code",
        "counting[1]": "would run code",
        **{
            f"x --shape {size}": "would change the program"
            for size in ("pos=3", "pos++", "2*--pos", "pos<<=1")
        },
        "flat --slice :tolerance": "is 0.25, which is not an integer",
        "flat --slice flat.size()/(pos-2)": "divides by zero",
        "scored": "--field",
        "scored --field rank": "one of id, score, place",
        "flat --field x": "drop --field",
        "bits": "not a number",
        "w --shape 4 --dtype i8": "Quantized is not a known tensor type",
        "padded --dtype i8": "already float32 [2, 3] with strides [4, 1]",
        "$ymm0": "add --dtype",
    }
    rows = ["rows --shape 2,3 --dtype f32", "untyped --shape 2,3 --dtype f32"]
    inner = {**dict.fromkeys(rows, "separate rows"), "grid": "add --shape"}
    near = "tensor-diff x+1 x --shape 8 --atol tolerance*"
    own_call = (
        "set $x = counting.rows()" if debugger.name == "gdb" else "expression auto $x = counting.rows()"
    )
    more = [*prints(refusals), "print counting.calls", near + "4", near + "3", own_call]
    more += ["tensor-dump x --shape $x,8 called.npy", "tensor-print flat --dtype i8", "down", *prints(inner)]
    row = "tensor-print row --shape 8"
    more += ["break one_line", "continue", row, "tensor-print GS"]
    described = "tensor-type View --data storage+offset --shape shape --strides strides"
    out = dump_all(debugger, program, cases, *more, start=[described, *IN_MAIN])
    answer = "min 8  max 15 " if debugger.name == "gdb" else "before the function stores its parameter row"
    assert answer in out[row]
    assert "min 4 " in out["tensor-print GS"]
    check_refusals(out, {**refusals, **inner})
    assert "the bytes of float32 [32]" in out["tensor-print flat --dtype i8"]
    assert out["print counting.calls"].endswith("= 0")
    assert out[near + "4"].startswith("same") and out[near + "3"].startswith("different")
    assert f"`{own_call}`" in out["tensor-print x --shape counting.rows()"]
    assert_same_bits(tmp_path / "called.npy", np.load(tmp_path / "expected_grid.npy")[:2])


def test_scales(debugger, program, tmp_path):
    (tmp_path / "mine.py").write_text(ADAPTER)
    load = "source mine.py" if debugger.name == "gdb" else "command script import mine.py"
    codes = "w->q --shape 4,8"
    cases = {
        f"{codes} --scale w->s[0] --zero-point pos": lambda load: (load("codes") - 2) * load("scales")[0:1],
        f"{codes} --scale 1.0/GS": lambda load: np.float32(load("codes") / 4),
        f"{codes} --scale w->s --group GS": "restored",
        f"{codes} --scale scales --group GS --slice ::-2,3:6": lambda load: load("restored")[::-2, 3:6],
        f"{codes} --scale by_row --zero-point zeros": lambda load: (load("codes") - ROW_ZEROS) * ROW_SCALES,
        f"{codes} --scale w->s --axis -1": lambda load: load("codes") * load("scales"),
        f"{codes} --scale w->s --group 3,3": lambda load: (
            load("codes") * spread(load("scales")[:6].reshape(2, 3), 3, 3)
        ),
        "w->q --shape 8,4 --strides 1,8 --scale 'w->s --shape 2,4 --strides 1,2' --axis 0 --group GS": (
            lambda load: load("restored").T
        ),
        "w": "restored",
        "packed": lambda load: load("codes") * ROW_SCALES,
    }
    refusals = {
        f"{codes} --scale w->s": "add --axis or --group",
        f"{codes} --scale scales": "add --axis 1 or --group 4",
        f"{codes} --scale by_row --group GS": "need [4, 2] scales, not [4]",
        f"{codes} --scale w->s[0] --group GS": "there is only one",
        f"{codes} --strides 1,4 --scale w->s --group GS": "add --axis",
        f"{codes} --scale 1/127": "this division gives 0; divide floats",
        f"{codes} --scale 1/GS*w->s[0]": "this division gives 0; divide floats",
        f"{codes} --scale 255/127": "this division gives 2; divide floats",
        f"{codes} --scale nowhere": "--scale nowhere: cannot evaluate",
    }
    np.save(tmp_path / "ones.npy", ROW_SCALES.repeat(8, 1))
    described = "tensor-type Packed --data codes --shape rows,cols --scale scales --axis 0"
    diff = f"tensor-diff {codes} --scale w->s --group GS expected_restored.npy --atol 0 --rtol 0"
    place = line_of("prompt.cc", 'expect("restored"')
    trace = (
        f"tensor-trace -o run --max-ops GS/4 --at {place} --out {codes} --scale w->s --group GS --slice pos:"
    )
    more = [
        *prints(refusals),
        diff,
        described,
        "tensor-load packed ones.npy",
        "tensor-dump packed.codes ones.npy",
    ]
    start = [load, "break main", "run", trace, "break checkpoint", "continue", "up 2"]
    out = dump_all(debugger, program, cases, *more, start=start)
    check_refusals(out, refusals)
    assert out[diff].startswith("same")
    assert np.load(tmp_path / "ones.npy").tolist() == [1] * 32
    run = open_run(tmp_path / "run")
    assert_same_bits(run.load(run.records[-1]), np.load(tmp_path / "expected_restored.npy")[2:])


def test_proposed_lines_and_registers_at_a_trap(debugger, program, tmp_path):
    doubtful = ["flagged", "in_bytes", "byte_steps", "planar", "quantized"]
    registers = {
        "$ymm0": np.s_[1],
        "$ymm1 --dtype f32": np.s_[0],
        "$xmm1.v4_float": np.s_[0, :4],
        "held": np.s_[0, :4],
    }
    dumps = [f"tensor-dump {name} lanes{number}.npy" for number, name in enumerate(registers)]
    diff, write = "tensor-diff $ymm0 $ymm1", "tensor-load $ymm0 --pattern index"
    trap = ["fpe-trap on", "continue", *dumps, "tensor-print $xmm1 --dtype i16", diff, write]
    out = debugger.run(program, [*IN_MAIN, *prints([*PROPOSED, *doubtful]), *trap])
    for number, part in enumerate(registers.values()):
        assert (tmp_path / f"lanes{number}.npy").exists(), out
        assert_same_bits(tmp_path / f"lanes{number}.npy", np.load(tmp_path / "expected_grid.npy")[part])
    assert "register int16 [8]" in out and "actual = reference + 8" in out[diff]
    assert "can only be read" in out[write]
    assert not any("--data" in out[f"tensor-print {name}"] for name in doubtful)
    lines = [re.search("tensor-type .*", out[f"tensor-print {name}"])[0] for name in PROPOSED]
    dump_all(debugger, program, PROPOSED, start=[*lines, *IN_MAIN])
