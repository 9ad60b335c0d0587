"""Pretrained models in whisper.cpp and llama.cpp, against transformers.

Each place and reason follows from the planted change, and was written down before `dbgext diff` first ran.
"""

import shutil
import sys

import numpy as np

from ports.case import ROOT, Case, Port, call, download, python
from ports.known import llama

WHISPER_PREFIX = ROOT / ".deps/whisper"
WHISPER_CLI = WHISPER_PREFIX / "bin/whisper-cli"
SPEECH = "speech.wav"


def _install_whisper(folder):
    if WHISPER_CLI.exists():
        return
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        sys.exit("The whisper port takes whisper.cpp from conda-forge. Install micromamba, then try again.")
    call([conda, "create", "-y", "-p", str(WHISPER_PREFIX), "-c", "conda-forge", "whisper.cpp=1.8.3"], folder)


def _prepare_whisper(folder):
    from ports.whisper_converter import convert

    def swap(weights):
        query, key = "encoder.blocks.2.attn.query.weight", "encoder.blocks.2.attn.key.weight"
        weights[query], weights[key] = weights[key], weights[query]

    if not shutil.which("flite"):
        sys.exit("The whisper port makes its speech with Flite. Run `apt-get install flite`, then try again.")
    # This voice has the 16 kHz that Whisper needs.
    call(["flite", "-voice", "slt", "-t", "Hello world.", "-o", SPEECH], folder)
    _install_whisper(folder)
    source = download("openai/whisper-tiny", "preprocessor_config.json", "vocab.json")
    convert(source, folder / "good.bin")
    convert(source, folder / "swapped.bin", swap)


def _whisper(model, *flags):
    greedy = ["--beam-size", "1", "--best-of", "1", "--no-fallback"]
    fixed = ["--language", "en", "--no-timestamps", "--threads", "1", *greedy]
    return [str(WHISPER_CLI), "--model", f"{model}.bin", "--file", SPEECH, *fixed, *flags]


def _prepare_gpt2(folder):
    from ports.gpt2_converter import convert

    def shift_positions(weights):
        weights["position_embd.weight"] = np.roll(weights["position_embd.weight"], -1, axis=0)

    def undo_transpose(weights):
        weights["blk.5.attn_output.weight"] = weights["blk.5.attn_output.weight"].T.copy()

    def zero_bias(weights):
        weights["blk.7.ffn_down.bias"] = np.zeros_like(weights["blk.7.ffn_down.bias"])

    source = download("openai-community/gpt2", "tokenizer.json")
    for kind in ("F32", "F16", "Q8_0"):
        convert(source, folder / f"{kind.lower()}.gguf", kind)
    for name, tamper in (("positions", shift_positions), ("transposed", undo_transpose), ("bias", zero_bias)):
        convert(source, folder / f"{name}.gguf", "F16", tamper)


# `generate` calls the encoder as a model of its own, so its layers' names have no prefix.
FIRST_ATTENTION = "layers.0.self_attn/scaled_dot*"
SWAPPED_PRODUCTS = "layers.2.self_attn.[qk]_proj/linear"
PORTS = {
    "whisper": Port(
        {
            "transformers": python("transcribe.py", SPEECH),
            "plain": _whisper("good", "--no-flash-attn"),
            "flash": _whisper("good"),
            "swapped": _whisper("swapped", "--no-flash-attn"),
            "swapped+flash": _whisper("swapped"),
        },
        [
            Case("plain", "transformers", "whisper-tiny in whisper.cpp, without flash attention"),
            # Not planted: it pads 1,500 keys to 1,536 with no mask, and sums the values in float16.
            Case("flash", "transformers", "Fault: flash attention is 1.6% off", FIRST_ATTENTION),
            Case(
                "swapped",
                "transformers",
                "Fault: one layer's Q and K matrices are swapped",
                SWAPPED_PRODUCTS,
            ),
            Case(
                "swapped+flash",
                "transformers",
                "Fault: the same, behind flash attention's smaller error",
                SWAPPED_PRODUCTS,
            ),
        ],
        _prepare_whisper,
    ),
    "gpt2": Port(
        {
            "transformers": python("causal.py", "gpt2-124m", "sample"),
            **{name: llama(name) for name in ("f32", "f16", "q8_0", "positions", "transposed", "bias")},
        },
        [
            Case("f32", "transformers", "GPT-2 in llama.cpp, as F32"),
            Case("f16", "transformers", "As F16"),
            Case("q8_0", "transformers", "As Q8_0"),
            Case(
                "positions",
                "transformers",
                "Fault: the table of positions is shifted by a row",
                "transformer.wpe/*|pos_embd",
                "weights",
            ),
            Case(
                "transposed",
                "transformers",
                "Fault: one square matrix is not transposed",
                "transformer.h.5.attn.c_proj/addmm",
                "weights",
            ),
            Case(
                "bias",
                "transformers",
                "Fault: one bias is zero",
                "transformer.h.7.mlp.c_proj/addmm|ffn_out-7",
                "weights",
            ),
        ],
        _prepare_gpt2,
    ),
}
