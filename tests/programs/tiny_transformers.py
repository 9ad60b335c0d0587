"""Runs tiny random models of transformers. `export` writes them as ONNX, and `onnx` runs those."""

import sys
from pathlib import Path

import numpy as np


def models(names, attention):
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
    text, mask = {"vocab_size": 50, **sizes}, torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    tokens = {"input_ids": torch.randint(3, 50, (2, 6)), "attention_mask": mask}
    decoded, image = (
        {"decoder_input_ids": torch.randint(3, 50, (2, 3))},
        {"pixel_values": torch.randn(2, 3, 16, 16)},
    )
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder")
              for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))}  # fmt: skip
    speech = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "pad_token_id": 0, **halves}
    for name, settings, inputs in (
        ("Llama", {**text, "num_key_value_heads": 2}, tokens),
        (
            "GPT2",
            {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2},
            {"input_ids": tokens["input_ids"]},
        ),
        ("Bert", text, tokens),
        ("T5", {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1}, tokens | decoded),
        ("Whisper", {"vocab_size": 50, **speech}, {"input_features": torch.randn(2, 8, 12), **decoded}),
        ("ViT", {**sizes, "image_size": 16, "patch_size": 8}, image),
        ("Mixtral", {**text, "num_key_value_heads": 2, "num_local_experts": 4}, tokens),
        ("Mamba", {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, tokens),
        ("ResNet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    ):
        if names and name not in names:
            continue
        kind = getattr(transformers, f"{name}Model")
        config = kind.config_class(**settings, use_cache=False)
        config._attn_implementation = attention if kind._supports_sdpa else "eager"
        model = kind(config).eval().requires_grad_(False)
        for weight in model.parameters():  # no bias stays 0, and no norm's weight 1
            weight += torch.randn_like(weight) / 10
        yield name, model, inputs


def forward(attention, *names):
    for _, model, inputs in models(names, attention):
        model(**inputs)


def export(folder, *names):
    import torch

    for name, model, inputs in models(names, "sdpa"):
        torch.onnx.export(model, (), f"{folder}/{name}.onnx", kwargs=inputs, verbose=False)
        np.savez(f"{folder}/{name}.npz", **inputs)


def onnx(folder):
    import onnxruntime

    for path in sorted(Path(folder).glob("*.onnx")):
        for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
            onnxruntime.InferenceSession(path, options).run(None, dict(np.load(path.with_suffix(".npz"))))


globals()[sys.argv[1]](*sys.argv[2:])
