"""From Whisper in Hugging Face's files to whisper.cpp's model file, with float16 matrices."""

import json

import numpy as np
from safetensors.numpy import load_file

MAGIC = 0x67676D6C
GGML_TYPES = {"float32": 0, "float16": 1}
SIZES = (
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
)
# Replaced in this order.
RENAMED = {
    "model.": "",
    "layers": "blocks",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def _integers(*numbers):
    return np.array(numbers, "<i4").tobytes()


def _tokens(folder):
    """Return each token's bytes. The vocabulary spells unprintable bytes as the characters from 256 on."""
    unprintable = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    spelled = dict(enumerate(unprintable, 256))
    numbers = json.loads((folder / "vocab.json").read_text())
    return [token.translate(spelled).encode("latin-1") for token in sorted(numbers, key=numbers.get)]


def _weights(folder):
    weights = {}
    for name, values in load_file(folder / "model.safetensors").items():
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        if values.ndim > 1 and name.endswith(".weight"):
            values = values.astype(np.float16)
        is_column = name in ("encoder.conv1.bias", "encoder.conv2.bias")
        weights[name] = values[:, None] if is_column else values
    return weights


def convert(folder, target, tamper=None):
    """Write the model. `tamper` may first change the weights, by whisper.cpp's names."""
    config = json.loads((folder / "config.json").read_text())
    filters = np.array(json.loads((folder / "preprocessor_config.json").read_text())["mel_filters"], "<f4")
    tokens, weights = _tokens(folder), _weights(folder)
    if tamper:
        tamper(weights)
    with open(target, "wb") as file:
        file.write(_integers(MAGIC, *(config[size] for size in SIZES), GGML_TYPES["float16"]))
        file.write(_integers(*filters.shape) + filters.tobytes())
        file.write(_integers(len(tokens)) + b"".join(_integers(len(token)) + token for token in tokens))
        for name, values in weights.items():
            file.write(_integers(values.ndim, len(name), GGML_TYPES[values.dtype.name], *values.shape[::-1]))
            file.write(name.encode() + values.tobytes())
