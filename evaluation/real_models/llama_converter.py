"""From a LLaMA-like model in Hugging Face's files to GGUF."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Weights = dict[str, NDArray[np.float32]]


def interleaved(rows: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring features, where transformers rotates a head's two halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, splitter: str) -> None:
    """Add a byte-pair vocabulary. `splitter` is llama.cpp's name for how text is cut into words."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    numbers, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(sorted(numbers, key=numbers.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(numbers))])
    writer.add_token_merges(tokenizer["model"]["merges"])


def write(writer: gguf.GGUFWriter, weights: Weights, kind: str) -> None:
    """Finish the file, with the matrices stored as `kind`. Vectors and a table of positions stay float32."""
    for name, values in weights.items():
        is_narrowed = values.ndim == 2 and name != "position_embd.weight"
        stored = gguf.GGMLQuantizationType[kind if is_narrowed else "F32"]
        with np.errstate(over="ignore"):
            writer.add_tensor(name, gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(
    folder: Path, target: Path, kind: str = "F32", tamper: Callable[[Weights], None] | None = None
) -> str:
    config = json.loads((folder / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_vocabulary(writer, folder, "smollm")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights: Weights = {}
    for original, values in load_file(folder / "model.safetensors").items():
        name = names.get_name(original.removesuffix(".weight"))
        count, values = heads.get(name.rpartition(".")[2]), values.astype(np.float32)
        weights[name] = interleaved(values, count) if count else values
    if tamper:
        tamper(weights)
    write(writer, {f"{name}.weight": values for name, values in weights.items()}, kind)
    return str(target)
