"""A two-layer LLaMA with random quantised weights."""

import gguf
import numpy as np

WIDTH, HIDDEN, WORDS = 64, 128, 64


def write_llama(path, matrices="Q8_0"):
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(2)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("no_vocab")
    shapes = {"token_embd": (WORDS, WIDTH), "output_norm": (WIDTH,), "output": (WORDS, WIDTH)}
    for layer in range(2):
        block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
        block.update(attn_norm=(WIDTH,), ffn_norm=(WIDTH,), ffn_down=(WIDTH, HIDDEN))
        block.update(ffn_gate=(HIDDEN, WIDTH), ffn_up=(HIDDEN, WIDTH))
        shapes.update({f"blk.{layer}.{name}": shape for name, shape in block.items()})
    weights = {}
    for name, shape in shapes.items():
        values = rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        kind = gguf.GGMLQuantizationType[matrices if len(shape) == 2 else "F32"]
        packed = gguf.quants.quantize(values, kind)
        writer.add_tensor(f"{name}.weight", packed, raw_dtype=kind)
        weights[f"{name}.weight"] = gguf.quants.dequantize(packed, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights
