"""From GPT-2 in Hugging Face's files to GGUF."""

import json

import gguf
import numpy as np
from real_models.llama_converter import add_vocabulary, write
from safetensors.numpy import load_file


def convert(folder, target, kind, tamper=None):
    """Write the model with matrices of type `kind`. `tamper` may first change the weights."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "gpt2")
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_vocabulary(writer, folder, "gpt-2")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    weights = {}
    for original, values in load_file(folder / "model.safetensors").items():
        if original.endswith(".attn.bias"):  # the causal mask
            continue
        name = names.get_name(original, try_suffixes=(".weight", ".bias"))
        # The blocks' Conv1D layers hold their matrices as (inputs, outputs).
        weights[name] = np.ascontiguousarray(values.T) if name.startswith("blk.") else values
    if tamper:
        tamper(weights)
    write(writer, weights, kind)
