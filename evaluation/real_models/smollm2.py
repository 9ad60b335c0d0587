"""SmolLM2-135M in llama.cpp's own llama-completion."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import hf_hub_download
from real_models.cases import Case, Model
from real_models.llama_converter import Weights, convert, interleaved

PROGRAM = Path(__file__).parents[2] / ".deps/llama/bin/llama-completion"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
PROMPT = (
    "Paris is the capital of France, Rome is the capital of Italy, Madrid is the capital of Spain, "
    "Lisbon is the capital of Portugal, and the capital of Germany is"
)


def _permute_twice(weights: Weights) -> None:
    weights["blk.11.attn_k"] = interleaved(weights["blk.11.attn_k"], 3)


def _swap_rows(weights: Weights) -> None:
    weights["blk.20.ffn_up"][[100, 101]] = weights["blk.20.ffn_up"][[101, 100]]


def _overflow(weights: Weights) -> None:
    weights["blk.7.ffn_down"][3, 5] = 1e5  # Inf in float16


def prepare(folder: Path) -> Model:
    (source,) = {Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent for name in FILES}
    f32, f16, q8 = (convert(source, folder / f"{kind}.gguf", kind) for kind in ("F32", "F16", "Q8_0"))
    permuted = convert(source, folder / "permuted.gguf", "F32", _permute_twice)
    swapped = convert(source, folder / "swapped.gguf", "F32", _swap_rows)
    overflown = convert(source, folder / "overflown.gguf", "F16", _overflow)

    def complete(model: str, *flags: str) -> list[str]:
        fixed = ["-n", "3", "--temp", "0", "-no-cnv", "--no-warmup", "--fit", "off"]
        return [str(PROGRAM), "-m", model, "-p", PROMPT, *fixed, *flags]

    other_blas = {"MKL_CBWR": "COMPATIBLE"}
    epsilon = ("--override-kv", "llama.attention.layer_norm_rms_epsilon=float:1e-6")
    return Model(
        complete(f32),
        [
            Case("blas", "Other BLAS kernels, one thread", complete(f32, "-t", "1"), environment=other_blas),
            Case("no-flash", "Without flash attention", complete(f32, "-fa", "off")),
            Case("cache", "A float32 KV cache", complete(f32, "-ctk", "f32", "-ctv", "f32")),
            Case("f16", "float16 weights", complete(f16)),
            Case("q8", "Q8_0 weights", complete(q8)),
            Case("q8-no-flash", "Q8_0, without flash attention", complete(q8, "-fa", "off"), against="q8"),
            Case("q8-blas", "Q8_0, other BLAS kernels", complete(q8), environment=other_blas, against="q8"),
            Case("epsilon", "Fault: the norms' epsilon is 1e-6", complete(f32, *epsilon),
                 "attn_norm-0", ["precision", "scale"]),
            Case("rope", "Fault: RoPE's base is 10,000", complete(f32, "--rope-freq-base", "10000"),
                 "Qcur-0", ["localized", "unknown"]),
            Case("permuted", "Fault: one key matrix permuted twice", complete(permuted, "-fa", "off"),
                 "Kcur-11", ["layout", "channel-order"]),
            Case("swapped", "Fault: two rows of one matrix swapped", complete(swapped),
                 "ffn_up-20", ["channel-order"], environment=other_blas),
            Case("no-nan", "NaN hunt, healthy, Q8_0", complete(q8), is_nan=True),
            Case("overflown", "NaN: one weight overflows float16", complete(overflown),
                 "attn_norm-8", ["made"], is_nan=True),
        ],
    )  # fmt: skip
