"""The four real models, which are healthy."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from replay.driver import checked

MODELS = ("resnet18", "distilgpt2", "smollm2", "minilm")
_PROGRAMS = Path(__file__).parents[1] / "real_models/programs"


def _variants(name: str, folder: Path) -> Iterator[tuple[str, Sequence[object]]]:
    from huggingface_hub import hf_hub_download as download
    from real_models import distilgpt2, minilm, resnet18, smollm2

    if name == "resnet18":
        command = resnet18.prepare(folder).reference
        yield from (("float32", command), ("bfloat16", [*command, "bfloat16"]))
    elif name == "distilgpt2":
        command = distilgpt2.prepare(folder).reference
        yield from (("float32", command), ("bfloat16", [*command, "bfloat16"]))
    elif name == "smollm2":
        (source,) = {
            Path(download("HuggingFaceTB/SmolLM2-135M-Instruct", each)).parent for each in smollm2.FILES
        }
        for kind in ("F32", "BF16", "Q8_0"):
            model = smollm2.convert(source, folder / f"{kind}.gguf", kind)
            fixed = ["-n", "2", "--temp", "0", "-no-cnv", "--no-warmup", "--fit", "off"]
            yield kind, [smollm2.PROGRAM, "-m", model, "-p", smollm2.PROMPT, *fixed]
    else:
        model, tokenizer = (download(minilm.NAME, each) for each in ("onnx/model.onnx", "tokenizer.json"))
        for level in ("DISABLE_ALL", "ENABLE_ALL"):
            yield level, [sys.executable, _PROGRAMS / "embed.py", model, tokenizer, level]


def report(name: str, folder: Path, keep: bool) -> int:
    """Return how many variants were not found sound."""
    misses = 0
    for variant, command in _variants(name, folder):
        result = checked(folder / variant, command)
        answer = f"`{result['first']['name']}`" if result["first"] else result["verdict"]
        print(
            f"| {name} | {variant} | {result['checked']:,} | {result['share']:.1%} | {answer} |", flush=True
        )
        misses += result["verdict"] != "sound"
        if not keep:
            shutil.rmtree(folder / variant)
    return misses
