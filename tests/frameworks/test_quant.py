import json
import math
import platform
import sys
import tracemalloc

import numpy as np
import pytest
from harness import PROGRAMS, need_package
from shell import shell_fixture  # noqa: F401
from tracing import record

from dbgext import RunWriter, open_run


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def codes_of(values, scale, zero_point=0, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(values.astype(float) / scale) + zero_point, limits.min, limits.max).astype(dtype)


def sqnr(values, scale, zero_point=0, dtype=np.int8):
    noise = (codes_of(values, scale, zero_point, dtype).astype(float) - zero_point) * scale - values
    return 20 * math.log10(np.linalg.norm(values.astype(float)) / np.linalg.norm(noise))


def kinds(tensor):
    return [finding["kind"] for finding in tensor["findings"]]


def flagged(report):
    return {tensor["name"]: kinds(tensor) for tensor in report["tensors"] if tensor["findings"]}


def write(path, **tensors):
    with RunWriter(path) as run:
        for name, values in tensors.items():
            run.add(name, values)


@pytest.fixture
def judge(shell):
    def one_tensor(values, *flags, codes=None):
        np.save("x.npy", values)
        if codes is not None:
            np.save("q.npy", codes)
            flags = ("q.npy", *flags)
        status, text = shell("quant", "x.npy", *flags, "--json", "--html", "report.html")
        (tensor,) = json.loads(text)["tensors"]
        assert status == shell("quant", "x.npy", *flags)[0] == bool(tensor["findings"])
        return tensor

    return one_tensor


@pytest.fixture(scope="module")
def torch_runs(tmp_path_factory):
    """One traced process, cut at its marks into a run folder for each model."""
    need_package("torch")
    folder = tmp_path_factory.mktemp("int8")
    run, _ = record(folder, [sys.executable, PROGRAMS / "torch_int8.py", 0], "--step", "1:")
    told = json.loads((folder / "models.json").read_text())
    ends = [place for place, each in enumerate(run) if each.op.startswith("eye")][-len(told["labels"]) :]
    for label, start, end in zip(told["labels"], [0, *ends], ends):
        records = run.records[start:end]
        first = next(place for place, each in enumerate(records) if each.op == "input")
        with RunWriter(folder / label) as part:
            for each in records[first:]:
                part.add(each.name, run.load(each), op=each.op, role=each.role, scope=each.scope)
    return folder, told["scales"]


def torch_report(shell, torch_runs, label, *flags):
    return shell.json("quant", torch_runs[0] / "float", torch_runs[0] / label, *flags)


def test_a_sound_torch_model_passes_and_its_scales_are_recovered(shell, torch_runs):
    report = torch_report(shell, torch_runs, "sound")
    assert (report["verdict"], flagged(report), report["unmatched"]) == ("fits", {}, [])
    fitted = {
        each["name"].split("/")[0]: each
        for each in report["tensors"]
        if each["in_use"] and each["in_use"]["from"] == "fitted"
    }
    assert fitted.keys() == torch_runs[1].keys()
    for layer, (scale, zero_point) in torch_runs[1].items():
        assert fitted[layer]["in_use"]["scale"] == pytest.approx(scale, rel=0.02)
        assert fitted[layer]["in_use"]["zero_point"] == zero_point
    assert fitted["conv1"]["reference"] == "relu1/relu"


@pytest.mark.parametrize("layer", ["quant", "conv1", "conv2", "conv3", "Net", "fc"])
@pytest.mark.parametrize("fault", ["clipping", "coarse"])
def test_the_torch_layer_with_a_bad_scale_is_first_and_alone(shell, torch_runs, layer, fault):
    report = torch_report(shell, torch_runs, f"{layer} {fault}")
    first = report["tensors"][0]
    assert first["name"].startswith(f"{layer}/")
    assert flagged(report) == {first["name"]: [fault]}


def test_layers_are_found_without_module_names(shell, torch_runs):
    """As in a TorchScript model, where only operators, order and values are left."""
    for label in ("float", "conv3 clipping"):
        named = open_run(torch_runs[0] / label)
        with RunWriter(label) as run:
            for each in named:
                run.add(each.op, named.load(each), op=each.op, role=each.role)
    first, *rest = shell.json("quant", "float", "conv3 clipping")["tensors"]
    assert named.records[first["seq"]].scope == "conv3" and first["reference"] == "batch_norm"
    assert kinds(first) == ["clipping"] and not any(map(kinds, rest))


def test_quantising_a_weight_is_not_paired_with_an_activation(shell):
    values = normal(32, 32)
    write("float", fc=values)
    write("int8", fc=codes_of(values, 0.03), quantize_per_channel=codes_of(normal(32, 32, seed=1), 0.03))
    report = shell.json("quant", "float", "int8")
    assert (report["verdict"], report["unmatched"]) == ("fits", ["quantize_per_channel"])


def test_dynamic_int8_has_no_codes_but_is_ranked(shell, torch_runs):
    assert torch_report(shell, torch_runs, "dynamic")["verdict"] == "fits"
    first = torch_report(shell, torch_runs, "dynamic weights")["tensors"][0]
    assert first["op"] == "quantized::linear_dynamic" and "outliers" in first["findings"][0]["text"]


def test_clipped_torch_weights_are_blamed_on_their_layer(shell, torch_runs):
    report = torch_report(shell, torch_runs, "conv3 weights")
    first = report["tensors"][0]
    assert first["name"].startswith("conv3/") and flagged(report) == {first["name"]: ["unexplained"]}


def test_given_scales_are_taken_and_a_wrong_one_shows(shell, torch_runs, tmp_path):
    given = {f"{name}/quant*": {"scale": s, "zero_point": z} for name, (s, z) in torch_runs[1].items()}
    (tmp_path / "scales.json").write_text(json.dumps(given))
    report = torch_report(shell, torch_runs, "sound", "--scales", "scales.json")
    taken = [each["in_use"] for each in report["tensors"] if (each["in_use"] or {}).get("from") == "given"]
    assert not flagged(report)
    assert sorted([each["scale"], each["zero_point"]] for each in taken) == sorted(torch_runs[1].values())
    given["conv2/quant*"]["scale"] *= 2
    (tmp_path / "scales.json").write_text(json.dumps(given))
    report = torch_report(shell, torch_runs, "sound", "--scales", "scales.json")
    assert report["tensors"][0]["name"].startswith("conv2/")
    assert flagged(report) == {report["tensors"][0]["name"]: ["unexplained"]}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 adds products in 16 bits")
def test_onednn_saturates_without_vnni_unless_activations_have_7_bits(shell, build, onednn3, tmp_path):
    program, runs = build("onednn_int8.cc", *onednn3), {}
    for mode, *flags in (["f32", "--inputs"], ["int8", "--inputs"], ["int7"]):
        (tmp_path / mode).mkdir()
        runs[mode] = record(tmp_path / mode, [program, mode], *flags, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})[0]
    report = shell.json("quant", runs["f32"].path, runs["int8"].path)
    assert report["tensors"][0]["name"] == "convolution"
    assert flagged(report) == {"convolution": ["saturation"]}
    report = shell.json("quant", runs["f32"].path, runs["int7"].path)
    scales = {each["name"]: each["in_use"]["scale"] for each in report["tensors"]}
    assert not flagged(report) and scales["convolution"] == pytest.approx(1 / 127**2, rel=0.01)
    assert scales["input"] == pytest.approx(1 / 127, rel=0.001)


def test_calibrations_agree_with_numpy(judge):
    values = normal(8, 6, 50, 50) * np.float32([1, 2, 3, 1, 2, 3]).reshape(-1, 1, 1)
    tensor = judge(values)
    found, magnitudes = tensor["calibrations"], np.abs(values).astype(float)
    assert (tensor["min"], tensor["max"], tensor["sign"]) == (values.min(), values.max(), "mixed")
    assert found["max"]["scale"] == pytest.approx(magnitudes.max() / 127)
    assert found["per-channel"]["scale"] == pytest.approx(magnitudes.max((0, 2, 3)) / 127)
    assert found["percentile"]["scale"] == pytest.approx(np.percentile(magnitudes, 99.99) / 127)
    assert found.keys() == {"max", "per-channel", "percentile", "kl"} and not tensor["findings"]
    for each in found.values():
        scale = np.reshape(each["scale"], (-1, 1, 1))
        assert each["sqnr"] == pytest.approx(sqnr(values, scale))
        assert each["codes_used"] == len(np.unique(codes_of(values, scale)))
        assert each["clipped"] == np.mean(np.rint(values / scale) != codes_of(values, scale))


def test_kl_cuts_a_thin_tail_and_keeps_a_flat_range(judge):
    tailed = normal(200_000)
    tailed[:3] = 25
    assert 3 < 127 * judge(tailed)["calibrations"]["kl"]["scale"] < 6
    assert 127 * judge(np.linspace(-1, 1, 50_000))["calibrations"]["kl"]["scale"] > 0.99


def test_outliers_squeeze_the_rest(judge):
    values = normal(100, 64)
    values[:, 7] *= 500
    tensor = judge(values)
    assert kinds(tensor) == ["outliers"] and "axis 1" in tensor["findings"][0]["text"]
    values = normal(100, 64)
    values[3, 4] = 900
    assert judge(values)["outliers"] == 1 and kinds(judge(values)) == ["outliers"]
    assert kinds(judge(values, "--scale", 4 / 127)) == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), []),
        (("--type", "int8"), ["signed"]),
        (("--scale", 0.032), ["signed"]),
        (("--scale", 0.032, "--zero-point", 128), ["signed"]),
        (("--scale", 0.016, "--zero-point", -128), []),
        (("--scale", 0.016, "--type", "uint8"), []),
        (("--scale", 0.002, "--type", "uint8"), ["clipping"]),
        (("--scale", 0.5, "--type", "uint8"), ["coarse"]),
    ],
)
def test_a_scale_for_a_relu_is_judged(judge, flags, expected):
    assert kinds(judge(np.maximum(normal(64, 64), 0), *flags)) == expected


@pytest.mark.parametrize(
    ("scale", "zero_point", "dtype", "expected"),
    [
        (0.03, 0, np.int8, []),
        (0.035, 117, np.uint8, []),
        (0.03, -9, np.int8, []),
        (0.002, 0, np.int8, ["clipping"]),
        (0.016, 0, np.uint8, ["clipping"]),
        (1.7, 128, np.uint8, ["coarse"]),
        (1e-6, 0, np.int32, []),
        (5e-5, 0, np.int16, ["saturation"]),
    ],
)
def test_scale_and_zero_point_are_fitted(judge, scale, zero_point, dtype, expected):
    values = normal(64, 128)
    tensor = judge(values, codes=codes_of(values, scale, zero_point, dtype))
    assert tensor["in_use"]["scale"] == pytest.approx(scale, rel=0.003)
    assert (tensor["in_use"]["zero_point"], kinds(tensor)) == (zero_point, expected)


def test_other_kinds_of_quantised_tensor(judge):
    values = normal(2, 16, 9, 7)
    scales = np.linspace(0.03, 0.06, 16).reshape(-1, 1, 1)
    by_channel = judge(values, codes=codes_of(values, scales))["in_use"]
    assert by_channel["axis"] == 1 and by_channel["scale"] == pytest.approx(scales.ravel(), rel=0.01)
    channels_last = judge(values, codes=codes_of(values, 0.03, 128, np.uint8).transpose(0, 2, 3, 1))
    assert channels_last["in_use"]["scale"] == pytest.approx(0.03, rel=0.003)
    simulated = judge(values, codes=codes_of(values, 0.004) * np.float32(0.004))
    assert simulated["in_use"]["scale"] == pytest.approx(0.004) and kinds(simulated) == ["clipping"]
    assert kinds(judge(values, codes=codes_of(values, 100))) == ["coarse"]
    assert kinds(judge(values, codes=codes_of(normal(2, 16, 9, 7, seed=1), 0.03))) == ["unexplained"]
    assert kinds(judge(values, codes=np.where(values > 2, np.nan, values))) == ["nonfinite"]


def test_two_bad_scales_both_show_in_a_chain(shell):
    exact = rough = normal(64, 64)
    floats, codes = {}, {}
    for layer in range(6):
        weights = normal(64, 64, seed=layer + 1) / 8
        exact, rough = exact @ weights, rough @ weights
        scale = np.abs(exact).max() / 127 / {1: 4, 4: 12}.get(layer, 1)
        floats[f"fc{layer}"], codes[f"fc{layer}"] = exact, codes_of(rough, scale)
        rough = codes[f"fc{layer}"] * scale
    write("float", **floats)
    write("int8", **codes)
    report = shell.json("quant", "float", "int8")
    assert [each["name"] for each in report["tensors"][:2]] == ["fc4", "fc1"]
    assert flagged(report) == {"fc4": ["clipping"], "fc1": ["clipping"]}


def test_odd_tensors(judge):
    for values in (np.zeros(40), np.float32(3), np.full((4, 9), -2.0), np.full(4, -np.inf), [1e308, -1e308]):
        assert not judge(values)["findings"]
    masked = np.where(normal(30, 30, seed=1) > 0, normal(30, 30), -np.inf).astype(np.float16)
    assert judge(masked)["min"] == masked[np.isfinite(masked)].min()
    assert kinds(judge(np.append(normal(99), np.nan))) == ["nonfinite"]


def test_steps_are_pooled_and_ranks_are_not(shell):
    for rank in (0, 1):
        with RunWriter(f"job/rank_{rank}") as run:
            for step in (0, 1):
                run.add("fc", np.linspace(-1, 1 + step + 10 * rank, 99), step=step)
    tensors = shell.json("quant", "job")["tensors"]
    assert [(each["rank"], each["max"]) for each in tensors] == [(0, 2), (1, 12)]


def test_calibration_steps_are_not_taken_for_the_quantised_model(shell):
    values = normal(64, 64)
    write("float", fc=values)
    with RunWriter("int8") as run:
        run.add("fc", values)
        run.add("fc", codes_of(values, 0.003), step=1)
    assert flagged(shell.json("quant", "float", "int8")) == {"fc": ["clipping"]}


def test_a_map_overrides_the_pairing(shell, tmp_path):
    first, second = normal(500), normal(500, seed=1)
    np.savez("float.npz", a=first, b=second)
    np.savez("int8.npz", a=codes_of(second, 0.03), b=codes_of(first, 0.03))
    (tmp_path / "map.csv").write_text("a,b\nb,-\n")
    (tensor,) = shell.json("quant", "float.npz", "int8.npz", "--map", "map.csv")["tensors"]
    assert (tensor["name"], tensor["reference"], kinds(tensor)) == ("a", "b", [])


def test_a_large_tensor_is_streamed(shell):
    values = normal(1 << 14, 1 << 10)
    values[-1, -1] = 1000
    np.save("large.npy", values)
    tracemalloc.start()
    try:
        (tensor,) = shell.json("quant", "large.npy")["tensors"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tensor["max"], tensor["outliers"]) == (1000, 1) and peak < values.nbytes / 2


def test_text_and_html(shell, tmp_path):
    name, values = "<b>\x1b[2J", normal(64, 64)
    write("float", good=values + 1, **{name: values})
    write("int8", good=codes_of(values + 1, 0.04), **{name: codes_of(values, 0.005)})
    status, text = shell("quant", "float", "int8", "--html", "report.html")
    assert status == 1 and text.startswith("findings in 1 of 2 layers; <b>\\x1b[2J adds the most error")
    page = (tmp_path / "report.html").read_text()
    assert page.count('aria-label="Histogram"') == 2 and 'class="clipped"' in page and "<b>" not in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.npy", "does not exist"),
        ("q.npy x.npy", "give the float run first"),
        ("empty.npy", "holds no values"),
        ("x.npy short.npy", "pairs with"),
        ("x.npy --scale 0", "positive"),
        ("x.npy --scale nan", "positive"),
        ("x.npy --zero-point 3", "goes with --scale"),
        ("x.npy --scale 1 --zero-point 300", "no uint8 code"),
        ("x.npy --axis 5", "no tensor has an axis 5"),
        ("x.npy --scales x.npy", "is not text"),
        ("x.npy --scales typo.json", "'y' matches no tensor"),
        ("x.npy --scales three.json", "but 3 scales"),
        ("x.npy --html x.npy", "could replace other data"),
    ],
)
def test_bad_input_gets_one_line(shell, tmp_path, words, message):
    values = normal(8, 8)
    for name, each in {
        "x": values,
        "q": codes_of(values, 1),
        "short": values[0],
        "empty": values[:0],
    }.items():
        np.save(name, each)
    (tmp_path / "typo.json").write_text('{"y": 1}')
    (tmp_path / "three.json").write_text('{"*": [1, 2, 3]}')
    status, text = shell("quant", *words.split())
    assert status == 2 and message in text and text.count("\n") == 1
    assert np.array_equal(np.load("x.npy"), values)
