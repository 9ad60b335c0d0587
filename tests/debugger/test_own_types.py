"""The user's own tensor classes, listing a frame's tensors, and functions in conditions."""

import re

import numpy as np
import pytest
from adapters import IN_MAIN, check_adapter, corrupting, dump_all
from harness import ROOT, Debugger, assert_same_bits, clang, line_of
from tracing import outputs, record

from dbgext import open_run

IMAGE = "tensor-type Image --data pixels --shape rows,cols --strides pitch,1"
DESCRIPTIONS = [
    IMAGE,
    "tensor-type nn::Blob --data buffer->ptr+offset --shape dims[0]@rank --byte-strides nb[0]@rank"
    " --dtype kind:kF32=f32,1=i16",
    "tensor-type nn::Dense --data data --shape shape",
    "tensor-type signal_t --data this->in --shape (length+1)/2*2",
    "tensor-type Wrapper --data impl",
    "tensor-type Fixed --data values --shape $2,$3",
    "tensor-type Slice --data storage->data()+offset --shape 1,count",
]
CASES = {
    **{name: name for name in ("image", "blob", "dense", "doubles")},
    "named": "image", "shared": "image", "&named": "image", "signal": "doubles", "wrapper": "dense",
}  # fmt: skip
ADAPTERS = """
import dbgext

@dbgext.adapter("Image")
def image(t):
    return dbgext.TensorView(t.pixels, (t.rows, t.cols), "f32", strides=(t.pitch, 1))

@dbgext.adapter("nn::Dense")
def dense(t):
    return dbgext.TensorView(t.data, t.shape, t.data.dtype, allocation_size=len(t.data) * t.data.dtype.size)

@dbgext.adapter("signal_t")
def signal(t):
    return dbgext.TensorView(t["in"], [t.length], "f64")

@dbgext.adapter("Wrapper")
def wrapper(t):
    return t.impl
"""


@pytest.fixture(params=["g++", "clang"])
def program(request, build):
    return build("own_types.cc", compiler=clang() if request.param == "clang" else "g++")


def test_described_types(debugger, program):
    refusals = {"other": "kind is kOther, which --dtype does not list", "too_small": "allocation of 96"}
    more = ["tensor-type", corrupting("blob", "wrapper")]
    out = check_adapter(
        debugger,
        program,
        {**CASES, "fixed": "image", "slice": "weights"},
        "image",
        refusals,
        *more,
        start=[*DESCRIPTIONS, *IN_MAIN],
    )
    assert out["tensor-type"].split() == [
        "Fixed",
        "Image",
        "Slice",
        "Wrapper",
        "nn::Blob",
        "nn::Dense",
        "signal_t",
    ]


def test_python_adapters_and_the_manuals_example(debugger, build, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/tensors.md").read_text(), re.DOTALL)[1]
    (tmp_path / "mine.py").write_text(example + ADAPTERS)
    load = "source mine.py" if debugger.name == "gdb" else "command script import mine.py"
    refusals = {"other": "mine.py:7 (KeyError: 'kOther')", "too_small": "allocation of 96"}
    start = [*IN_MAIN, "print image", load]  # what `print` knew of the type must not outlive the adapter
    out = debugger.run(build("own_types.cc"), [*start, "print image"])
    assert "pitch" in out["print image"] and "Image float32 [2, 3]" in out.all("print image")[1]
    check_adapter(debugger, build("own_types.cc"), CASES, "blob", refusals, start=[load, *IN_MAIN])


def test_the_proposed_line_works(debugger, build):
    out = debugger.run(
        build("own_types.cc"), [*IN_MAIN, "tensor-print image", "tensor-print dense", "tensor-print blob"]
    )
    assert out["tensor-print image"].endswith(IMAGE)
    assert "nn::Dense is not a known tensor type (its members are shape, data)" in out["tensor-print dense"]
    assert "--data" not in out["tensor-print blob"]  # nothing says what its kind and its nb mean
    line = out["tensor-print dense"].rpartition("run it: ")[2]
    dump_all(debugger, build("own_types.cc"), {"dense": "dense"}, start=[line, *IN_MAIN])


def test_a_bad_description_gets_one_line(debugger, build):
    at_once = {
        "tensor-type Image --shape rows": "--data",
        "tensor-type Image --data pixels --shape height()": "not made of members",
        "tensor-type Image --data (float*)pixels --shape rows": "not made of members",
        "tensor-type Image* --data pixels": "not the name of a class",
        "tensor-type Image --data pixels --shape rows --dtype f33": "unknown dtype",
    }
    on_use = {
        "--data pixel --shape rows": "Image has no member pixel; its members are rows, cols, pitch, pixels",
        "--data pixels --shape pixels": "a pointer has no length",
        "--data pixels --shape rows/(cols-3)": "divides by zero",
        "--data this": "describes itself",
    }
    uses = [line for flags in on_use for line in (f"tensor-type Image {flags}", "tensor-print image")]
    out = debugger.run(build("own_types.cc"), [*at_once, *IN_MAIN, *uses])
    for text, cause in zip(
        [*map(out.__getitem__, at_once), *out.all(uses[1])], [*at_once.values(), *on_use.values()]
    ):
        assert cause in text and "\n" not in text


def test_every_tensor_of_a_frame_is_listed_and_saved(debugger, program, tmp_path):
    commands = [IMAGE, *IN_MAIN, "continue", "up", "tensor-print", "tensor-dump --all saved"]
    out = debugger.run(program, commands)
    expected = {
        "this->weights": "weights", "this->history[0]": "image", "input": "image", 'by_name["conv"]': "image",
        "by_number[7]": "weights", "maybe": "image", "chain[0]": "weights",
    }  # fmt: skip
    lines = [line for line in out["tensor-print"].splitlines() if "DW_TAG" not in line]  # LLDB on GCC's DWARF
    assert lines.pop() == "only the first 1000 items of these were searched: many"
    if lines[-1] == "the debugger cannot open these containers: by_number" and debugger.name == "lldb":
        del lines[-1], expected["by_number[7]"]  # in what GCC compiled
    remark = lines.pop()
    later = {"net[0]->weights": "weights", "trained.second": "image", "trained.second.gradient": "weights"}
    names = [*expected, "rows[0]", "rows[1]", *later, "dangling"]
    assert [line.partition(": ")[0] for line in lines] == names
    assert lines[2] == "input: Image float32 [2, 3], strides [4, 1]  min 0  max 6  mean 3  NaN 0  Inf 0"
    assert "NaN 1" in lines[-5] and lines[-1] == "dangling: <cannot read memory at 0x8>"
    assert remark == "these pointers need --shape: raw"
    run = open_run(tmp_path / "saved")
    for name, file in {**expected, **later}.items():
        assert_same_bits(run.load(name), tmp_path / f"expected_{file}.npy")
    assert [each.name for each in run if each.error] == ["dangling"] and not run.complete
    assert run.records[0].source.endswith(line_of("own_types.cc", "    checkpoint();"))


def test_a_member_that_was_optimised_out_is_not_taken_for_zero(debugger, build):
    out = debugger.run(build("lost_members.cc", "-O2"), [IMAGE, *IN_MAIN, "tensor-print image"])
    assert re.search("optimised out|misplaced this frame", out["tensor-print image"])


def test_a_described_type_is_traced(debugger, build, tmp_path):
    (tmp_path / "types.txt").write_text(IMAGE + "\n")
    flags = ["-x", "types.txt", "--at", "invert", "--out", "image"]
    run, _ = record(tmp_path, [build("own_types.cc")], *flags, debugger=debugger.name)
    np.testing.assert_array_equal([run.load(each)[0, 0] for each in outputs(run)], [0, 1, np.nan, 3])


def test_functions_in_gdbs_conditions(build, tmp_path):
    values = {
        "round": "3",
        "$tensor_inf(image)": "0",
        "$tensor_min(image) + $tensor_max(&image)": "7",
        '$tensor_mean(image, "--slice 1")': "5",
        '$tensor_size("image.pixels --shape image.rows,4")': "8",
        "$tensor_dim(image, -1)": "3",
        "$tensor_nan(image.pixels[0]@3)": "1",
        "$tensor_max(image.pixels[0]@1)": "nan(0x8000000000000)",
    }
    errors = {"$tensor_nan(round, 1)": "not its arguments", "$tensor_dim(image, 2)": "has no axis 2"}
    start = [IMAGE, "break invert if $tensor_nan(image) > 0", "run"]
    out = Debugger("gdb", tmp_path).run(
        build("own_types.cc"), [*start, *(f"output {each}" for each in {**values, **errors})]
    )
    assert {text: out[f"output {text}"] for text in values} == values
    assert all(cause in out[f"output {text}"] for text, cause in errors.items())
