"""Two checkpoints, weight by weight: what converters do passes, and what they get wrong is named."""

import os
import re
import shlex

import gguf
import ml_dtypes
import numpy as np
import pytest
from harness import need_package
from shell import shell_fixture  # noqa: F401

from dbgext import compare

WIDTH, HIDDEN, HEAD, LAYERS = 32, 64, 8, 3
MATRICES = {
    "self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (16, WIDTH), "self_attn.v_proj": (16, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}  # fmt: skip


def llama():
    """Its norms are all ones, and its embeddings are tied."""
    rng = np.random.default_rng(0)
    weights = {"model.embed_tokens.weight": rng.normal(size=(96, WIDTH)), "model.norm.weight": np.ones(WIDTH)}
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            weights[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, 0.1, shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = np.ones(WIDTH)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return {name: values.astype(np.float32) for name, values in weights.items()}


def save(path, weights):
    need_package("safetensors")
    from safetensors.numpy import save_file

    save_file({name: np.ascontiguousarray(values) for name, values in weights.items()}, path)
    return path


@pytest.fixture
def diff(shell):
    def run(actual, *flags, reference=None):
        path = actual if isinstance(actual, str) else save("actual.safetensors", actual)
        return shell("diff", path, save("reference.safetensors", reference or llama()), *flags)[1]

    return run


def change(name, function):
    return lambda weights: weights.update({name: function(weights[name])})


def swap(first, second):
    def tamper(weights):
        for name in [each for each in weights if first in each]:
            other = name.replace(first, second)
            weights[name], weights[other] = weights[other], weights[name]

    return tamper


def everywhere(part, function):
    return lambda weights: weights.update({k: function(v) for k, v in weights.items() if part in k})


def interleaved(rows, size=HEAD):
    return rows.reshape(-1, 2, size // 2, WIDTH).swapaxes(1, 2).reshape(rows.shape)


def as_gguf(kind, tamper=None, reorder=interleaved, architecture="llama"):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    weights = {table.get_name(name, [".weight"]): values for name, values in llama().items()}
    del weights["output.weight"]
    for part in ("attn_q", "attn_k"):
        everywhere(part, reorder)(weights)
    if tamper:
        tamper(weights)
    writer = gguf.GGUFWriter("model.gguf", architecture)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(WIDTH // HEAD)
    writer.add_token_list(["a", "b"])
    for name, values in weights.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quants.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return "model.gguf"


def as_flax(tamper=None):
    """Other names, layers from 1, and transposed kernels."""
    weights = {}
    for name, values in llama().items():
        for layer in reversed(range(LAYERS)):
            name = name.replace(f"model.layers.{layer}.", f"block_{layer + 1}/")
        is_kernel = "_proj" in name
        weights[name.replace("_proj.weight", "/kernel")] = values.T if is_kernel else values
    if tamper:
        tamper(weights)
    return weights


def fused(order="qkv"):
    weights = llama()
    for layer in range(LAYERS):
        parts = [weights.pop(f"model.layers.{layer}.self_attn.{each}_proj.weight") for each in order]
        weights[f"model.layers.{layer}.self_attn.qkv.weight"] = np.concatenate(parts)
    return weights


def with_one_wrong(values):
    values = values.copy()
    values[3, 5] += 1
    return values


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_a_sound_gguf_conversion(diff, shell, kind):
    text = diff(as_gguf(kind))
    assert text.startswith("same: 30 weights") and "6 weights are interleaved in heads of 8 rows" in text
    assert "token_embd.weight for lm_head.weight" in text
    assert shell("diff", "reference.safetensors", "model.gguf")[0] == 0


@pytest.mark.parametrize(
    ("tamper", "wrong", "words"),
    [
        (change("blk.1.attn_output.weight", np.transpose), 1, "transposed, but in 2 other layers it is"),
        (everywhere("attn_output", np.transpose), 3, "it is transposed, but 18 other matrices are not"),
        (change("blk.0.ffn_up.weight", lambda v: v.reshape(WIDTH, -1)), 1, "from [64, 32] to [32, 64]"),
        (change("blk.0.ffn_up.weight", lambda v: v * 1.1), 1, "its norm is 1.1"),
        (change("blk.2.attn_v.weight", with_one_wrong), 1, "does not explain 1 value, first at [3, 5]"),
        (change("blk.1.ffn_norm.weight", np.zeros_like), 1, "blk.1.ffn_norm.weight (for model.layers.1.post"),
        (lambda w: w.pop("blk.1.attn_norm.weight"), 1, "missing           model.layers.1.input_layernorm"),
        (swap("blk.0", "blk.2"), 14, "7 weights each of the reference's layers 0 and 2 are swapped"),
        (swap("ffn_gate", "ffn_up"), 6, "it holds the reference's model.layers.0.mlp.gate_proj.weight"),
        (everywhere("attn_v", interleaved), 3, "which only Q and K should be"),
    ],
)  # fmt: skip
def test_a_faulty_gguf_conversion(diff, tamper, wrong, words):
    text = diff(as_gguf("Q8_0", tamper))
    assert text.startswith(f"different: {wrong} of 30 weights") and words in text


def test_the_rows_of_q_and_k_follow_the_architecture(diff):
    assert "not interleaved within each head, as llama needs" in diff(as_gguf("F16", reorder=np.array))
    assert "the model's heads have 8" in diff(as_gguf("F16", reorder=lambda rows: interleaved(rows, 16)))
    assert "which qwen2 must not be" in diff(as_gguf("F16", architecture="qwen2"))
    assert diff(as_gguf("F16", reorder=np.array, architecture="qwen2")).startswith("same")
    plus_one = everywhere("norm", lambda values: values + 1)
    assert diff(as_gguf("F16", plus_one, np.array, "gemma")).startswith("same")
    assert diff(as_gguf("F16", None, np.array, "gemma")).startswith("different: 7 of 30")


@pytest.mark.parametrize("loaded", [300, 1 << 20])
def test_other_names_and_transposed_kernels(diff, monkeypatch, loaded):
    for module in ("forms", "weights"):
        monkeypatch.setattr(f"dbgext.verdict.checkpoints.{module}.SLAB_ELEMENTS", loaded)
    monkeypatch.setattr("dbgext.numerics.metrics.TILE_ELEMENTS", 200)
    text = diff(as_flax())
    assert text.startswith("same: 30 weights, with equal values") and "21 weights are transposed" in text
    assert diff(as_gguf("Q4_0")).startswith("same")
    assert diff({k: v.T if "layers" in k else v for k, v in fused().items()}).startswith("same")


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (change("block_2/self_attn.q/kernel", np.transpose), "not transposed, but in 2 other layers it is"),
        (everywhere("self_attn.o/", np.transpose), "it is not transposed, but 18 other matrices are"),
        (swap("block_1/mlp.down", "block_3/mlp.down"), "holds the reference's model.layers.2.mlp.down_proj"),
        (lambda w: w.pop("block_2/input_layernorm.weight"), "  model.layers.1.input_layernorm"),
        (swap("self_attn.k/", "self_attn.v/"), "its name says value, but it holds"),
        (change("block_3/mlp.up/kernel", lambda values: values * 2), "2 * reference"),
        (change("block_3/mlp.up/kernel", lambda values: values[::-1, ::-1]), "(for model.layers.2.mlp.up"),
        (change("model.embed_tokens.weight", lambda values: values[:90]), "192 of its 3,072 values are"),
    ],
)  # fmt: skip
def test_faults_under_other_names(diff, tamper, words):
    text = diff(as_flax(tamper))
    assert text.startswith("different") and words in text


def test_names_must_show_that_weights_of_one_shape_are_in_their_places(diff):
    rng = np.random.default_rng(4)
    values = rng.normal(size=(2, LAYERS, WIDTH))

    def named(first, second):
        return {
            f"h.{n}.{name}.weight": values[i, n]
            for i, name in enumerate((first, second))
            for n in range(LAYERS)
        }

    for ours, theirs in (
        (("LayerNorm_0", "LayerNorm_1"), ("norm1", "norm2")),
        (("selfAttn.ln", "crossAttn.ln"), ("self_attention.norm", "cross_attention.norm")),
    ):
        assert diff(named(*ours), reference=named(*theirs)).startswith("same")
        assert diff(named(*ours[::-1]), reference=named(*theirs)).startswith("inconclusive")
    reference = named("input_layernorm", "post_attention_layernorm")
    for ours in (("attention_norm", "ffn_norm"), ("ffn_norm", "attention_norm")):
        text = diff(named(*ours), reference=reference)
        assert text.startswith("inconclusive") and "whether they have changed places" in text
    advice = shlex.split(text[text.index("--accept") :].partition("\n")[0])
    assert diff(named(*ours), *advice, reference=reference).startswith("same")


def test_stacked_layers(diff):
    def stacked(order=range(LAYERS), turned="_proj"):
        weights = {name: values for name, values in llama().items() if "_proj" not in name}
        for name in MATRICES:
            layers = [llama()[f"model.layers.{each}.{name}.weight"] for each in order]
            stack = np.stack([each.T if re.search(turned, name) else each for each in layers])
            weights[f"blocks/{name}/kernel"] = (
                stack.reshape(LAYERS, WIDTH, -1, HEAD) if "q_" in name else stack
            )
        return weights

    assert diff(stacked()).startswith("same: 30 weights")
    assert diff(stacked(order=(1, 0, 2))).startswith("inconclusive")
    assert diff(stacked(turned="[^o]_proj")).startswith("different: 3 of 30")


def test_two_gguf_files_whose_settings_differ(shell):
    os.rename(as_gguf("F16"), "first.gguf")
    gguf.GGUFReader(as_gguf("F16"), "r+").fields["llama.attention.head_count"].parts[-1][0] = 2
    text = shell("diff", "model.gguf", "first.gguf")[1]
    assert text.startswith(
        "inconclusive: the setting llama.attention.head_count is 2, and the reference's is 4"
    )


def test_fused_and_split_weights(diff):
    assert "9 weights are fused in the actual file" in (text := diff(fused())) and text.startswith("same")
    assert "9 weights are split in the actual file" in (text := diff(llama(), reference=fused()))
    assert text.startswith("same")
    assert "not the order in that weight's name" in diff(fused("qvk"))
    for word, order, verdict in (
        ("query_key_value", "qkv", "same"),
        ("c_attn", "qkv", "same"),
        ("c_attn", "qvk", "inconclusive"),
    ):
        assert diff({k.replace("qkv", word): v for k, v in fused(order).items()}).startswith(verdict)
    swap("0.self_attn.qkv", "1.self_attn.qkv")(swapped := fused())
    assert "lies in model.layers.1.self_attn.qkv.weight, and not in model.layers.0" in diff(swapped)
    short = llama()
    del short["model.layers.1.self_attn.v_proj.weight"]
    assert "512 of its 2,048 values are missing" in diff(short, reference=fused())


def test_heads_that_are_fused_one_by_one_with_biases_of_zero(diff):
    rng = np.random.default_rng(1)
    split = {f"h.{n}.{role}.weight": rng.normal(size=(24, 20)) for n in range(2) for role in "qkv"}
    split.update({f"h.{n}.{role}.bias": np.zeros(24) for n in range(2) for role in "qkv"})
    joined = {f"h.{n}.qkv.bias": np.zeros(72) for n in range(2)}
    for n in range(2):
        heads = [split[f"h.{n}.{role}.weight"].reshape(3, 8, 20) for role in "qkv"]
        joined[f"h.{n}.qkv.weight"] = np.stack(heads, axis=1).reshape(72, 20)
    assert diff(joined, reference=split).startswith("same: 12 weights")


def test_narrow_types_get_only_their_own_rounding(diff):
    def stored_as(dtype, factor=1):
        return {name: (values * factor).astype(dtype) for name, values in llama().items()}

    assert "within the rounding of bfloat16" in diff(stored_as(ml_dtypes.bfloat16))
    assert diff(stored_as(ml_dtypes.bfloat16, 1.004)).startswith("different")
    assert diff(stored_as(np.float16, 1.001)).startswith("different")
    assert diff(stored_as(np.float16, 1.001), "--cosine", "0.999").startswith("same")
    widened = {name: values.astype(np.float32) for name, values in stored_as(np.float16).items()}
    assert "rounded to float16, but stored wider" in (text := diff(widened)) and text.startswith("same")


def test_what_only_one_file_has(diff):
    rng = np.random.default_rng(2)
    more = {**llama(), "pooler.weight": rng.normal(size=(5, 7))}
    assert diff(more).startswith("inconclusive: only the actual file has 1 weight: pooler.weight")
    assert "missing           pooler.weight" in diff(llama(), reference=more)
    assert diff(llama(), "--accept", "pooler*", reference=more).startswith("same")
    buffers = {"ids": np.arange(9)[None], "mask": np.tril(np.ones((9, 9))), "rope.inv_freq": rng.random(4)}
    assert diff(llama(), reference={**llama(), **buffers}).startswith("same")
    table = rng.normal(size=(601, 6))
    cut = {**llama(), "first": table[:1], "rest": table[1:]}
    assert diff(cut, reference={**llama(), "positions.weight": table}).startswith("same")
    padded = llama()
    change("lm_head.weight", lambda values: np.pad(values, ((0, 32), (0, 0))))(padded)
    assert "lacks 1,024 of the 4,096 values of lm_head.weight, at its end" in diff(padded)


def test_codes_whose_meaning_is_unknown_are_not_called_wrong(diff):
    packed = llama()
    del packed["model.layers.0.mlp.up_proj.weight"]
    packed["model.layers.0.mlp.up_proj.qweight"] = np.arange(256, dtype=np.int32).reshape(4, 64)
    assert diff(packed).startswith("inconclusive: actual.safetensors holds codes that dbgext cannot decode")


def test_kernels_and_a_lone_square_matrix(diff):
    rng = np.random.default_rng(3)
    convolutions = {f"conv{n}.weight": rng.normal(size=(8, 4, 3, 3)) for n in range(2)}
    for axes, verdict in (((2, 3, 1, 0), "same"), ((3, 2, 1, 0), "different")):
        actual = {name: values.transpose(axes) for name, values in convolutions.items()}
        assert diff(actual, reference=convolutions).startswith(verdict)
    square = {"stem.weight": rng.normal(size=(8, 4, 3)), "conv.weight": rng.normal(size=(8, 8, 3))}
    swapped = {**square, "conv.weight": square["conv.weight"].swapaxes(0, 1)}
    assert "conv.weight: its axes are in the order (1, 0, 2)" in diff(swapped, reference=square)
    layer = {"fc.weight": rng.normal(size=(8, 8)), "fc.bias": rng.normal(size=8)}
    turned = {**layer, "fc.weight": layer["fc.weight"].T}
    assert diff(turned, reference=layer).startswith("inconclusive: fc.weight is transposed")


def test_the_other_reports_and_a_mapping(diff, shell, tmp_path):
    def tamper(weights):
        del weights["block_1/mlp.up/kernel"]
        weights["block_2/mlp.up/kernel"] = with_one_wrong(weights["block_2/mlp.up/kernel"])
        weights["block_3/mlp.up/kernel"] = np.ones((3, 3), np.float32)

    assert "it has the shape [3, 3], and the reference's [64, 32]" in diff(
        as_flax(tamper), "--html", "a.html", "--csv", "a.csv", "--verbose"
    )
    assert "block_2/mlp.up/kernel" in (tmp_path / "a.html").read_text()
    assert "[3, 5]" in diff(as_flax(tamper), "--explain", "block_2/mlp.up/kernel")
    wrong = shell.json("diff", "actual.safetensors", "reference.safetensors")["results"]
    assert [each["name"][13:] for each in wrong if not each["agree"]] == [
        f"{layer}.mlp.up_proj.weight" for layer in range(3)
    ]
    assert compare(as_flax(), "reference.safetensors")
    assert not compare(as_flax(), "reference.safetensors", mapping={"model.norm.weight": "lm_head.weight"})


def test_activations_keep_their_own_tolerance(diff):
    outputs = {"hidden": np.linspace(1, 2, 64), "logits": np.linspace(2, 5, 32)}
    noisy = {name: (values * 1.002).astype(np.float16) for name, values in outputs.items()}
    assert diff(noisy, reference=outputs).startswith("same: 2 pairs within tolerance")
