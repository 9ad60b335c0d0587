"""A small sound sample of each kind of file, and the commands that read it.

Each writer fills the current folder. In a command, `bad` is the damaged copy and `good` a sound one.
"""

import json
import os
from pathlib import Path

import numpy as np
import test_format_infinitrain as infinitrain
import test_format_mindspore as mindspore
import test_format_nnie as nnie
import test_format_onednn as onednn
import test_format_pypto as pypto

from dbgext import RunWriter

VALUES = np.random.default_rng(0).normal(size=(3, 2, 3, 4)).astype("f4")
FINDING = {
    "kind": "nan",
    "origin": "made",
    "seq": 1,
    "name": "a",
    "op": "conv",
    "step": 0,
    "source": "a.py:1",
}
INFO = {
    "debugger": "gdb",
    "command": ["model", "-v"],
    "world_size": 2,
    "notes": ["a note"],
    "finding": {**FINDING, "erased_by": "relu", "details": ["a detail"]},
    "environment": {
        "cpu": "x",
        "isa": ["avx2"],
        "threads": 2,
        "libraries": {"libm": {"version": "1", "build_id": "ab"}},
        "settings": {"DNNL_MAX_CPU_ISA": "AVX2"},
    },
}
OPTIONAL = {
    "call": 0,
    "scope": "net",
    "phase": "forward",
    "thread": 1,
    "depth": 0,
    "implementation": "jit_int8",
    "layout": "nhwc",
    "first_nan": None,
    "negative_inf": 0,
    "uninitialized": None,
    "replaced": None,
    "error": None,
    "caller": "main",
}


def write_run(values, folder="x", **options):
    with RunWriter(folder, info=INFO, hashes=True, **options) as run:
        for name, role, array in zip("iab", ("input", "output", "output"), (VALUES[0], *values[1:])):
            run.add(name, array, op="relu" if name == "b" else "conv", role=role, source="a.py:1")
    manifest = Path(folder, "manifest.jsonl")
    records = [{**OPTIONAL, **json.loads(line)} for line in manifest.read_text().splitlines()]
    records[-1]["call"] = 1
    manifest.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_ranks(values):
    for rank in range(2):
        write_run(values, f"x/rank_{rank}", stats_only=True)


def write_folder(values):
    os.mkdir("x")
    for number, array in enumerate(values):
        np.save(f"x/{number}_layer{number}.npy", array)


def write_safetensors(values):
    entries = {
        f"t{n}": {"dtype": "F32", "shape": [2, 3, 4], "data_offsets": [96 * n, 96 * n + 96]} for n in range(3)
    }
    header = json.dumps(entries).encode()
    Path("x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values.tobytes())


def write_mindspore(values, graph=mindspore.NEW_GRAPH):
    mindspore.write_dump("x", (abs(values[1].max()),), graph)
    folder = Path("x/rank_0/Net/0/2")
    values.tofile(folder / "Default--Add-op3_output_0_shape_1_1_3_3_8_kNumberTypeFloat32_NC1HWC0.bin")
    np.save(folder / "1234.npy", values)
    (folder / "mapping.csv").write_text(f"1234.npy,{mindspore.npy_name('Default/Abs-op4')}\n")


def write_nnie(values):
    os.mkdir("x")
    for layer, array in zip("ab", values):
        nnie.write_hex(Path(f"x/{layer}_output0_2_3_4_quant.linear.hex"), array)
    np.savetxt("x/c_output0_2_3_4_caffe.linear.float", values[2].ravel(), "%e")
    layers = (f'layer {{\n name: "{name}"\n type: "ReLU" # why\n top: "{name}"\n}}\n' for name in "bc")
    Path("net.prototxt").write_text('input: "a"\n' + "".join(layers))


def write_onednn(values):
    lines = [
        "info,oneDNN v3.5.0",
        "info,cpu,runtime:OpenMP,nthr:2",
        "primitive,info,template:operation,engine,primitive,implementation,prop_kind,memory_descriptors",
        "v1,1.5,primitive,exec,cpu," + onednn.CONV.format(onednn.NEW),
        "exec,cpu," + onednn.CONV.format(onednn.OLD if values is VALUES else "src:f32_nchw"),
    ]
    Path("x.log").write_text("".join(f"onednn_verbose,{line}\n" for line in lines))


def text_file(name, text):
    return lambda values: Path(name).write_text(text)


def beside_a_run(name, text):
    return lambda values: (write_run(values), Path(name).write_text(text))


def reading(name, flags=""):
    commands = [
        *("show {0}", "show {0} --json", "show {0} --format simple", "quant {0}", "quant {1} {0} --json"),
        *(
            "diff {0} {1}",
            "diff {1} {0} --json",
            "diff {0} {0}",
            "diff {0} {1} --csv out.csv --html out.html",
        ),
        *("quant {0} --html out.html", "show {0} --html out.html"),
    ]
    return [f"{command.format(f'bad/{name}', f'good/{name}')} {flags}" for command in commands]


RUN = [*reading("x"), "export bad/x good/x -o case", "where a --graph-path bad/x"]
WHERE = ["where op9 --graph-path bad/x", "where bad/x/rank_0/Net/0/2/1234.npy"]
MAP = ["diff bad/x good/x --map bad/map", "quant good/x bad/x --map bad/map"]
GDB = """(gdb) p x
$1 = std::vector of length 3 = {{1.5, 0 <repeats 3 times>} <repeats 2 times>, {7 'a', -nan(0x4), 1, 2}}
"""

# The writer, the files to damage, and the commands.
SAMPLES = {
    "run.json": (write_run, "x/run.json", RUN),
    "manifest": (write_run, "x/manifest.jsonl", RUN),
    "run's files": (write_run, "x/*.npy", RUN),
    "statistics": (lambda values: write_run(values, stats_only=True), "x/manifest.jsonl", RUN),
    "ranks": (write_ranks, "x/**/*", RUN),
    "npy": (lambda values: np.save("x.npy", values[1]), "*", reading("x.npy")),
    "npy folder": (write_folder, "**/*", [*reading("x"), "diff --dir1 bad/x --dir2 good/x"]),
    "npz": (lambda values: np.savez_compressed("x.npz", *values), "*", reading("x.npz")),
    "safetensors": (write_safetensors, "*", reading("x.safetensors")),
    "raw": (lambda values: values.tofile("x.bin"), "*", reading("x.bin", "--dtype f32")),
    "printed": (text_file("x.txt", GDB), "*", reading("x.txt")),
    "table": (text_file("x.csv", "# values\n1.5,2,3e1\n4,5,-6\n"), "*", reading("x.csv")),
    "infinitrain": (
        lambda values: infinitrain.write_check("x", None if values is VALUES else (1, 1)),
        "**/*",
        [*reading("x"), "diff --dir1 bad/x --dir2 good/x"],
    ),
    "infinitrain log": (
        lambda values: infinitrain.write_check("x", has_files=False),
        "**/*.log",
        reading("x"),
    ),
    "pypto": (lambda values: pypto.save("x", "a", 1), "**/*", reading("x")),
    "pypto verify": (
        lambda values: pypto.write_verify("verify_result_metadata.csv", True, values is not VALUES),
        "verify/*",
        [
            "show bad/verify",
            "diff bad/verify",
            "diff bad/verify --json",
            "diff bad/verify/Pass_01_Tile good/verify",
        ],
    ),
    "mindspore": (write_mindspore, "**/*", [*reading("x"), *WHERE]),
    "mindspore csv": (write_mindspore, "**/*.csv", ["show bad/x", WHERE[1]]),
    "mindspore ir": (write_mindspore, "**/*.ir", ["show bad/x", *WHERE]),
    "old ir": (lambda values: write_mindspore(values, mindspore.OLD_GRAPH), "**/*.ir", WHERE),
    "nnie": (write_nnie, "x/*", reading("x")),
    "prototxt": (write_nnie, "*.prototxt", ["show bad/x --prototxt bad/net.prototxt"]),
    "onednn": (write_onednn, "*", reading("x.log")),
    "mapping": (beside_a_run("map", "# pairs\nactual,reference\na#1,a\nb -> b\n"), "map", MAP),
    "json mapping": (beside_a_run("map.json", '{"a": "a", "b": null}'), "*.json", [MAP[0] + ".json"]),
    "scales": (
        beside_a_run("s.json", '{"a": [0.1, 0.2], "*": {"scale": 0.1, "zero_point": 9, "type": "uint8"}}'),
        "s.json",
        ["quant good/x --scales bad/s.json --json", "quant good/x --scales bad/s.json --html out.html"],
    ),
    "candidates": (
        text_file("passes.txt", "# passes\nfuse, fold\ninline  # last\n"),
        "*",
        ["bisect --candidates bad/passes.txt -- true {}"],
    ),
}
