"""NNIE dumps of a small network, computed here."""

from pathlib import Path

import numpy as np
import pytest
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import RunWriter, open_run

LAYERS = ("data", "conv1", "relu1", "block/conv2", "fc")


def network(swap=False, broken=False, scale=1):
    random = np.random.default_rng(0)
    image = random.uniform(1, 3, (1, 8, 8)) + random.normal(
        0, 0.1, (3, 8, 8)
    )  # colours as alike as a photo's
    data = image[::-1] if swap else image
    conv1 = np.einsum("oc,chw->ohw", random.normal(size=(6, 3)), data - 2)
    weights = random.normal(size=(6, 6))
    conv2 = np.einsum("oc,chw->ohw", weights.T if broken else weights, np.maximum(conv1, 0)) * scale
    return dict(
        zip(LAYERS, (data, conv1, np.maximum(conv1, 0), conv2, random.normal(size=(10, 384)) @ conv2.ravel()))
    )


def write_hex(path, values):
    step = np.abs(values).max() / 127
    codes = np.round(np.round(values / step) * step * 4096).astype("i4").view("u4")
    path.write_text("".join(f"{code:08x}\n" for code in codes.flat))


def name_of(layer, shape):
    return f"{layer.replace('/', '_')}_output0_{'_'.join(map(str, shape))}"


def write_mapper(**fault):
    outputs = network(**fault)
    outputs["conv1"] = outputs.pop("relu1")  # fused
    Path("mapper").mkdir(exist_ok=True)
    for layer in sorted(outputs, reverse=True):
        values = outputs[layer]
        write_hex(Path("mapper", name_of(layer, (*values.shape, 1, 1)[:3]) + "_quant.linear.hex"), values)
    Path("mapper/conv1_bias.hex").write_text("352a8\n")


@pytest.fixture
def diff(shell):
    Path("caffe").mkdir()
    for layer, values in sorted(network().items()):
        np.savetxt(f"caffe/{name_of(layer, values.shape)}_caffe.linear.float", values.ravel(), "%e")
    blocks = (
        f'layer {{\n name: "{name}" # {{\n top: "{name}"\n param {{ name: "fc" }}\n}}\n'
        for name in LAYERS[1:]
    )
    Path("net.prototxt").write_text('name: "net"\ninput: "data"\n' + "".join(blocks))
    return lambda *words: shell.json("diff", *words, "--prototxt", "net.prototxt")


def test_hex_is_signed_fixed_point(tmp_path):
    path = tmp_path / "a_output0_1_2_2_quant.linear.hex"
    path.write_text("00001000\nFFFFF800\n00000001\n00000000\n")
    save_as_windows_would(path)
    assert open_run(path).load("a").tolist() == [[[1, -0.5], [1 / 4096, 0]]]


def test_a_fused_layer_meets_the_last_that_it_replaces(diff):
    write_mapper()
    expected = [("data", "data"), ("conv1", "relu1"), ("block_conv2", "block_conv2"), ("fc", "fc")]
    result = diff("mapper", "caffe")
    assert result["verdict"] == "same"
    assert [(pair["actual"], pair["reference"]) for pair in result["pairs"]] == expected
    assert [(pair["reference"], pair["actual"]) for pair in diff("caffe", "mapper")["pairs"]] == expected


def test_layers_that_the_mapper_inserts_stay_unmatched(diff):
    write_mapper()
    for name, values in (
        ("bridge_0", network()["relu1"]),
        ("permute_2", network()["relu1"].transpose(0, 2, 1)),
    ):
        write_hex(Path("mapper", name_of(name, values.shape) + "_quant.linear.hex"), values)
    for sides in (("mapper", "caffe"), ("caffe", "mapper")):
        result = diff(*sides)
        assert result["verdict"] == "same" and "permute_2" in [each["name"] for each in result["unmatched"]]


def test_the_first_sharp_drop_is_marked(shell, diff):
    write_mapper(broken=True)
    first = diff("mapper", "caffe")["first"]
    ours, theirs = (network(broken=each)["block/conv2"].ravel() for each in (True, False))
    assert first["actual"] == "block_conv2"
    assert first["cosine"] == pytest.approx(
        ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs), abs=0.01
    )
    out = shell("diff", "mapper", "caffe", "--prototxt", "net.prototxt")[1]
    assert [line.split()[0] for line in out.splitlines() if "<- first sharp drop" in line] == ["block_conv2"]


@pytest.mark.parametrize(
    ("fault", "layer", "cause"),
    [({"swap": True}, "data", "channel-order"), ({"scale": 4}, "block_conv2", "scale")],
)
def test_faults_that_a_cosine_misses_are_named(diff, fault, layer, cause):
    write_mapper(**fault)
    first = diff("mapper", "caffe")["first"]
    assert (first["actual"], first["cause"]) == (layer, cause) and first["cosine"] > 0.99


def test_board_files_pair_by_size_and_value(diff):
    Path("board").mkdir()
    write_hex(Path("board/seg0_layer3_output0_inst.linear.hex"), network()["block/conv2"])
    result = diff("board", "caffe")
    assert (result["verdict"], result["pairs"][0]["reference"]) == ("same", "block_conv2")
    write_hex(Path("board/seg0_layer1_output0_inst.linear.hex"), np.arange(1, 8))
    assert "no tensor fits the 7 values" in diff("board", "caffe")["incomplete"][0]
    write_hex(Path("board/seg1_layer10_output0_inst.linear.hex"), network(broken=True)["fc"])
    assert diff("board", "caffe")["first"]["reference"] == "fc"
    assert diff("caffe", "board")["first"]["actual"] == "fc"


def test_a_mapper_dump_compares_with_a_recorded_run(shell, diff):
    write_mapper(broken=True)
    with RunWriter("run") as run:
        for layer, values in network().items():
            run.add(layer, values[None].astype("f4"))
    assert diff("mapper", "run")["first"]["reference"] == "block/conv2"


@pytest.mark.parametrize(("cut", "cause"), [(9, "holds 191 values"), (3, "line 192 of")])
def test_a_cut_file_does_not_hide_the_rest(diff, cut, cause):
    write_mapper(broken=True)
    path = next(Path("mapper").glob("data*"))
    path.write_bytes(path.read_bytes()[:-cut])
    result = diff("mapper", "caffe")
    assert result["first"]["actual"] == "block_conv2"
    assert cause in result["incomplete"][0] and path.name in result["incomplete"][0]


def test_an_input_named_with_another_shape_stays_flat(shell):
    Path("conv_input0_2_1_1_anti_quant.float").write_text("1\n2\n3\n")
    Path("conv_input0_2_1_1_quant.nonlinear.hex").write_text("80\n81\n82\n")
    assert [each["shape"] for each in shell.json("show", ".")["tensors"]] == [[3]]
    assert "internal codes" in shell("show", "conv_input0_2_1_1_quant.nonlinear.hex")[1]
