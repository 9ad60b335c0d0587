"""Files that PyTorch, ONNX, gguf, Polygraphy and llama.cpp write."""

import collections
import gzip
import json
import os
import pickle
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from harness import line_of, need_dependency, need_package
from llama_file import write_llama
from shell import shell_fixture  # noqa: F401

from dbgext import open_run
from dbgext.support.errors import DbgextError

RNG = np.random.default_rng(0)
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 4


def library(name):
    need_package(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield __import__(name)


@pytest.fixture
def torch():
    yield from library("torch")


@pytest.fixture
def onnx():
    yield from library("onnx")


def contents(path):
    run = open_run(path)
    return {each.name: (each.dtype, run.load(each).tolist()) for each in run}


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save(torch, tmp_path, is_zip):
    base = torch.tensor(GRID)
    tensors = {
        "view": base[1, 1:, ::2].T,
        "shared": base,
        "expanded": base[0, :1].expand(2, 4),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "parameter": torch.nn.Parameter(base[0].clone()),
        "conjugate": torch.complex(base, base).conj(),
    }
    narrow = ["bfloat16", "float16", "bool", "int8", "float64"] + ["float8_e4m3fn", "float8_e5m2"] * is_zip
    tensors.update({name: base.to(getattr(torch, name))[1] for name in narrow})
    saved = {"a": [tensors, (None, "text")], "loss": 0.25, "array": GRID.T, 7: np.int32(4)}
    torch.save(saved, tmp_path / "a.bin", _use_new_zipfile_serialization=is_zip)
    expected = {f"a.0.{name}": (str(each.dtype)[6:], each.tolist()) for name, each in tensors.items()}
    expected.update({"loss": ("float64", 0.25), "array": ("float32", GRID.T.tolist()), "7": ("int32", 4)})
    assert contents(tmp_path / "a.bin") == expected


def test_quantised_and_sparse_tensors(torch, shell):
    values, scales = torch.tensor(GRID[0]), torch.tensor([0.1, 0.2, 0.3])
    tensors = {
        "whole": torch.quantize_per_tensor(values, 0.1, 3, torch.quint8),
        "rows": torch.quantize_per_channel(values, scales, torch.tensor([1, 2, 3]), 0, torch.qint8),
    }
    torch.save({**tensors, "sparse": values.to_sparse()}, "a.pt")
    for name, each in tensors.items():
        assert np.allclose(open_run("a.pt").load(name), each.dequantize())
    assert shell("diff", "a.pt", "a.pt")[1].startswith("inconclusive")
    assert "it is a sparse tensor" in shell("show", "a.pt")[1]


def small_net(torch):
    torch.manual_seed(0)
    nn = torch.nn
    layers = {
        "conv": nn.Conv2d(3, 8, 3), "bn": nn.BatchNorm2d(8), "flat": nn.Flatten(2),
        "fc1": nn.Linear(16, 16), "act": nn.ReLU(), "fc2": nn.Linear(16, 12),
    }  # fmt: skip
    net = nn.Sequential(collections.OrderedDict(layers))
    nn.init.uniform_(net.bn.weight, 0.5, 2)
    net(x := torch.randn(2, 3, 6, 6)).sum().backward()
    return net.eval(), x


def test_modules_scripts_checkpoints_and_shards(torch, shell):
    net, _ = small_net(torch)
    weights = net.state_dict()
    torch.save(weights, "weights.pth")
    torch.save(net, "module.pt")
    torch.jit.script(net).save("script.pt")
    assert contents("module.pt") == contents("script.pt") == contents("weights.pth")
    moments = {"state": {0: {"exp_avg": net.fc1.weight.grad}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    torch.save({"model": weights, "optimizer": moments, "epoch": 3}, "training.ckpt")
    assert shell("diff", "weights.pth", "training.ckpt")[0] == 0
    torch.save({"model": weights, "optimizer": moments, "epoch": 4}, "later.ckpt")
    assert "wrong             epoch" in shell("diff", "later.ckpt", "training.ckpt")[1]

    need_package("safetensors")
    from safetensors.torch import save_file

    os.mkdir("model")
    homes = {name: f"model-{int('fc' in name)}.safetensors" for name in weights}
    for file in set(homes.values()):
        save_file({name: weights[name] for name in homes if homes[name] == file}, f"model/{file}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert contents("model") == contents("weights.pth")
    os.remove("model/model-1.safetensors")
    assert "model-1.safetensors is missing" in shell("show", "model")[1]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_is_run_and_damage_is_named(torch, shell):
    loop = [torch.ones(2)]
    loop.append(loop)
    for is_zip in (False, True):
        torch.save({"payload": Payload(), "x": loop}, "a.pt", _use_new_zipfile_serialization=is_zip)
        assert contents("a.pt") == {"x.0": ("float32", [1, 1])} and not os.path.exists("ran")
        Path("cut.pt").write_bytes(Path("a.pt").read_bytes()[:-5])
        assert "cut short" in shell("show", "cut.pt")[1]
    with zipfile.ZipFile("a.pt") as whole, zipfile.ZipFile("short.pt", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 4 if "/data/" in name else None])
    assert "its entry is damaged" in shell("show", "short.pt")[1]


def test_an_exported_model_has_its_modules_weights(torch, onnx, shell):
    net, x = small_net(torch)
    torch.save(net.state_dict(), "net.pt")
    torch.onnx.export(net, (x,), "net.onnx", dynamo=False)
    status, text = shell("diff", "net.onnx", "net.pt")
    assert status == 0 and "1 batch norm folded" in text and "2 weights are transposed" in text

    model = onnx.load("net.onnx")
    (square,) = (each for each in model.graph.initializer if list(each.dims) == [16, 16])
    square.raw_data = onnx.numpy_helper.to_array(square).T.tobytes()
    onnx.save(model, "bad.onnx", save_as_external_data=True, location="bad.data", size_threshold=0)
    text = shell("diff", "bad.onnx", "net.pt")[1]
    assert text.startswith("different: 1 of 6") and "(for fc1.weight): it is not transposed" in text
    os.remove("bad.data")
    assert "bad.data, which is missing" in shell("show", "bad.onnx")[1]

    need_package("onnxruntime")
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic("net.onnx", "int8.onnx", per_channel=True, op_types_to_quantize=["MatMul"])
    status, text = shell("diff", "int8.onnx", "net.pt")
    assert status == 0 and "codes with a scale (2)" in text


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers_in_onnx(torch, onnx, shell, kind):
    net = torch.nn.Sequential(getattr(torch.nn, kind)(6, 5, 2, bidirectional=True))
    torch.save(net.state_dict(), "net.pt")
    torch.onnx.export(net, (torch.ones(3, 1, 6),), "net.onnx", dynamo=False)
    assert shell("diff", "net.onnx", "net.pt")[1].startswith("same: 16 weights")
    model = onnx.load("net.onnx")
    first = next(each for each in model.graph.initializer if each.dims[-1] == 6)
    first.raw_data = (
        torch.stack([net[0].weight_ih_l0, net[0].weight_ih_l0_reverse]).detach().numpy().tobytes()
    )
    onnx.save(model, "bad.onnx")  # with its gates still in PyTorch's order
    assert shell("diff", "bad.onnx", "net.pt")[1].startswith("different: 2 of 16")


def test_dynamo_names_a_weight_in_the_node_that_reads_it(onnx, shell):
    weights = {f"mlp.{name}.weight": RNG.random((6, 4), np.float32) for name in ("first", "second")}
    np.savez("net.npz", **weights)
    for order, verdict in ((1, "same"), (-1, "different")):
        nodes = [onnx.helper.make_node("MatMul", ["x", f"val_{n}"], [f"y{n}"]) for n in range(2)]
        for node, name in zip(nodes, list(weights)[::order]):
            scopes = ["", "mlp", name.removesuffix(".weight"), "linear"]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
        arrays = [onnx.numpy_helper.from_array(each.T, f"val_{n}") for n, each in enumerate(weights.values())]
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], arrays)), "net.onnx")
        assert shell("diff", "net.onnx", "net.npz")[1].startswith(verdict)


def test_a_sharded_checkpoint_gets_its_converter(shell):
    os.mkdir("saved")
    Path("saved/__0_0.distcp").touch()
    assert "dcp_to_torch" in shell("show", "saved")[1]


def test_quantised_initialisers_are_what_onnx_runtime_computes(onnx, shell):
    need_package("onnxruntime")
    import onnxruntime

    helper = onnx.helper
    arrays = {
        "codes": RNG.integers(-99, 99, (4, 6), np.int8), "rows": RNG.random(4, np.float32),
        "blocks": RNG.integers(0, 255, (5, 3, 8), np.uint8), "scales": RNG.random(15, np.float32),
        "zeros": RNG.integers(0, 255, 10, np.uint8), "eye": np.eye(40, dtype=np.float32),
    }  # fmt: skip
    settings = {"domain": "com.microsoft", "K": 40, "N": 5, "bits": 4, "block_size": 16}
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "rows"], ["a"], axis=0),
        helper.make_node("MatMulNBits", ["eye", "blocks", "scales", "zeros"], ["b"], **settings),
    ]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in "ab"]
    graph = helper.make_graph(
        nodes, "g", [], outputs, [*map(onnx.numpy_helper.from_array, arrays.values(), arrays)]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "a.onnx")
    first, second = onnxruntime.InferenceSession("a.onnx").run(None, {})
    run = open_run("a.onnx")
    assert [each.name for each in run] == ["codes", "blocks", "eye"]
    assert np.allclose(run.load("codes"), first) and np.allclose(run.load("blocks"), second.T, atol=1e-5)


def test_onnx_tensors_and_test_data(onnx, shell, monkeypatch):
    for name in ("float32", "int64", "bool", "bfloat16", "float8_e4m3fn", "int4"):
        values = GRID.astype(getattr(ml_dtypes, name, name))
        onnx.save_tensor(raw := onnx.numpy_helper.from_array(values), "raw.pb")
        onnx.save_tensor(onnx.helper.make_tensor("t", raw.data_type, GRID.shape, values), "typed.pb")
        assert contents("raw.pb")["raw"] == contents("typed.pb")["typed"] == (name, values.tolist())
    for folder, factor in (("good", 2), ("bad", 3)):
        for step in range(2):
            os.makedirs(home := f"{folder}/test_data_set_{step}")
            onnx.save_tensor(onnx.numpy_helper.from_array(GRID), f"{home}/input_0.pb")
            onnx.save_tensor(onnx.numpy_helper.from_array(GRID * factor**step), f"{home}/output_0.pb")
    first = shell.json("diff", "bad", "good")["first"]
    assert (first["actual"], first["step"], first["cause"]) == ("output_0", 1, "scale")
    assert shell("diff", "bad/test_data_set_0", "good/test_data_set_0")[0] == 0
    Path("cut.pb").write_bytes(Path("raw.pb").read_bytes()[:-1])
    assert "not a whole ONNX tensor" in shell("show", "cut.pb")[1]
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in shell("show", "raw.pb")[1]


def test_gguf_whole_and_split(shell):
    weights = write_llama("whole.gguf", "Q4_0")
    tool = need_dependency("llama") / "bin" / "llama-gguf-split"
    subprocess.run([tool, "--split-max-tensors", "12", "whole.gguf", "part"], check=True, capture_output=True)
    for path in ("whole.gguf", "part-00001-of-00002.gguf"):
        run = open_run(path)
        assert len(run) == len(weights) and all(np.array_equal(run.load(k), v) for k, v in weights.items())
    os.remove("part-00002-of-00002.gguf")
    assert "part-00002-of-00002.gguf is missing" in shell("show", "part-00001-of-00002.gguf")[1]
    Path("cut.gguf").write_bytes(Path("whole.gguf").read_bytes()[:-100])
    assert "cut short" in shell("show", "cut.gguf")[1]


def test_polygraphy(torch, shell):
    need_package("polygraphy")
    from polygraphy.comparator import RunResults

    def save(path, **runners):
        results = RunResults()
        for name, factor in runners.items():
            steps = [{"mid": GRID + step, "out": torch.tensor(GRID * factor**step)} for step in range(2)]
            results.add(steps, runner_name=f"{name}-N0-01/02/27-06:00:00")
        results.save(path)

    save("good.json", ort=1)
    save("bad.json", trt=2)
    save("both.json", trt=2, ort=1)
    shell("show", "bad.json")  # also takes what Polygraphy has printed
    run = open_run("bad.json")
    assert [run.load(each).tolist() for each in run] == [v.tolist() for v in (GRID, GRID, GRID + 1, GRID * 2)]
    assert run.tensor(run.records[0]).read((slice(1, 2), slice(1, 2), slice(1, 3))).tolist() == [
        [[4.25, 4.5]]
    ]
    for sides in (["bad.json", "good.json"], ["both.json"]):
        first = shell.json("diff", *sides)["first"]
        assert (first["actual"], first["step"], first["cause"]) == ("out", 1, "scale")
    Path("cut.json").write_text(Path("good.json").read_text()[:-200])
    assert "cut short" in shell("show", "cut.json")[1]


def write_msprobe(torch, folder, has_values, eps=1e-5):
    """As msprobe 26.2 writes it. That package takes too long to load."""
    home = Path(folder, "step0", "proc42")
    os.makedirs(home / "dump_tensor_data")

    def entry(name, tensor):
        figures = {key: getattr(tensor, key.lower())().item() for key in ("Max", "Min", "Mean", "Norm")}
        if has_values:
            torch.save(tensor, home / "dump_tensor_data" / f"{name}.pt")
            figures["data_name"] = f"{name}.pt"
        return {"type": "torch.Tensor", "dtype": str(tensor.dtype), "shape": list(tensor.shape), **figures}

    functions = {
        "relu": torch.relu,
        "layer_norm": lambda x: torch.layer_norm(x, [4], eps=eps),
        "exp": torch.exp,
    }
    calls, x = {}, torch.tensor(GRID)
    for op, function in functions.items():
        name = f"Functional.{op}.0.forward"
        given = [entry(f"{name}.input.0", x), None, {"type": "int", "value": 2}]
        calls[name] = {"input_args": given, "output": [entry(f"{name}.output.0", x := function(x))]}
    (home / "dump.json").write_text(json.dumps({"task": "tensor", "dump_data_dir": "/moved", "data": calls}))
    (home / "stack.json").write_text(
        json.dumps({"0": [list(calls), ["File net.py, line 7, in f, \n y = g(x)"]]})
    )


def test_msprobe(torch, shell):
    for has_values, kind in enumerate(("statistics", "values")):
        write_msprobe(torch, f"good_{kind}", has_values)
        write_msprobe(torch, f"bad_{kind}", has_values, eps=0.1)
        text = shell("diff", f"bad_{kind}", "good_statistics" if not has_values else "good_values")[1]
        assert "Functional.layer_norm.0.forward, net.py:7" in text.splitlines()[0]
        assert ("relative L2" in text) == ("its inputs agreed" in text) == has_values
    assert shell("diff", "good_statistics", "good_values")[1].startswith("same: as far as statistics show")
    assert shell("diff", "good_values", "good_values")[1].startswith("same: 6 pairs, with no difference")
    with pytest.raises(DbgextError, match='dump it with the task "tensor"'):
        open_run("good_statistics/step0/proc42/dump.json").load("Functional.exp.0.forward")
    next(Path("good_values").rglob("*relu*output*")).unlink()
    assert shell("diff", "good_values", "good_values")[1].count("is missing") > 0


# The program may exit while a thread still writes its log.
FLUSH = """
struct common_log;
common_log *common_log_main();
void common_log_pause(common_log *);
extern "C" void llama_backend_free() { common_log_pause(common_log_main()); }
"""


def test_eval_callback_logs(shell, monkeypatch):
    def with_vocabulary(writer, _):
        writer.add_string("tokenizer.ggml.model", "llama")
        writer.add_token_list(["<unk>", "<s>", "</s>", "▁", *(chr(48 + n) for n in range(60))])

    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_model", with_vocabulary)
    weights = write_llama("model.gguf", "F16")

    Path("flush.cc").write_text(FLUSH)
    subprocess.run(["g++", "-shared", "-fPIC", "flush.cc", "-o", "flush.so"], check=True)
    flushing = {**os.environ, "LD_PRELOAD": "./flush.so"}

    def log(path, *flags):
        command = [need_dependency("llama") / "bin" / "llama-eval-callback", "-m", "model.gguf", "-t", "1"]
        with open(path, "w") as file:
            subprocess.run(
                [*command, "-p", "12345678", *flags], stdout=file, stderr=file, check=True, env=flushing
            )
        return path

    text = shell("diff", log("other.log", "-fa", "off"), log("good.log"))[1]
    assert text.startswith("same: as far as the log's digits and sums show") and "relative L2" not in text
    first = shell.json("diff", log("bad.log", "--rope-freq-base", "10"), "good.log")["first"]
    assert (first["actual"], first["op"], first["basis"]) == ("Qcur-0", "ROPE", "digits")

    whole = Path("good.log").read_text()
    Path("windows.log").write_text(whole, encoding="utf-16", newline="\r\n")
    assert shell("diff", "windows.log", "good.log")[0] == 0
    Path("cut.log").write_text(whole[: len(whole) // 2])
    assert shell("diff", "cut.log", "good.log")[1].startswith("inconclusive")
    Path("between.log").write_text(whole[: whole.rindex("\n", 0, whole.index("result_norm")) + 1])
    assert "ends before the model's result" in shell("diff", "between.log", "between.log")[1]
    np.savez("other.npz", hidden=GRID, logits=GRID)
    assert "record llama.cpp with `dbgext run`" in shell("diff", "good.log", "other.npz")[1]

    embedded = weights["token_embd.weight"][[1, 3, *range(5, 13)]]
    for path, change in (("right.npz", 0), ("wrong.npz", 0.5)):
        embedded[5, 30] += change  # where only the sum shows it
        np.savez(path, embd=embedded)
    assert shell.json("diff", "good.log", "right.npz")["pairs"][0]["status"] == "same"
    assert "the sum is" in shell.json("diff", "good.log", "wrong.npz")["pairs"][0]["evidence"][0]


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
        ("pytorch_model.bin", b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
        ("a.gguf", b"\n<!DOCTYPE html>", "a web page"),
        ("a.weights.h5", b"\x89HDF\r\n\x1a\n", "h5py"),
        ("a.keras", b"PK\3\4", "keras.saving.load_model"),
        ("a.tflite", b"\x1c\0\0\0TFL3", "get_tensor"),
        ("a.pdparams", pickle.dumps({}), "paddle.load"),
        ("a.msgpack", b"\x81", "msgpack_restore"),
        ("a.pth", pickle.dumps({}), "can run code"),
        ("a.tar.gz", gzip.compress(b"", mtime=0), "unpack it"),
        ("a.bin", b"PK\3\4\0\0", "cut short"),
        ("a.gguf.incomplete", b"\0", "an unfinished download"),
    ],
)
def test_a_refused_file_gets_advice_that_fits(shell, name, data, advice):
    Path(name).write_bytes(data)
    status, text = shell("show", name)
    assert status == 2 and advice in text and text.count("\n") == 1


def test_tensor_diff_reads_them_in_a_debugger(torch, onnx, debugger, build, tmp_path):
    small = np.float32([[0, 1], [3, 4]])
    torch.save({"layer": {"small": torch.tensor(small).bfloat16()}}, tmp_path / "a.pt")
    onnx.save_tensor(onnx.numpy_helper.from_array(small * 2), tmp_path / "a.pb")
    write_llama(tmp_path / "a.gguf")
    wanted = {
        "tensor-diff small a.pt": "same: small equals",
        "tensor-diff small a.pb": "0.5 * reference",
        "tensor-diff small a.gguf:output.weight": "q8_0 [64, 64]",
    }
    start = ["tensor-type Image --data pixels --shape rows,cols --strides pitch,1"]
    out = debugger.run(build("ide.cc"), [*start, f"break {line_of('ide.cc', 'the stop')}", "run", *wanted])
    assert {command: out[command] for command, text in wanted.items() if text not in out[command]} == {}
