"""Checks dbgext on pretrained models, and prints its verdicts and its cost."""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from real_models.cases import Model
from real_models.driver import judge, measure

MODELS = ("resnet18", "distilgpt2", "smollm2", "minilm", "dinov2", "dinov2_flax")


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/real-models")
    parser.add_argument("names", nargs="*", metavar="MODEL[/VARIANT]", help=", ".join(MODELS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs in this folder")
    options = parser.parse_args()
    wanted: dict[str, set[str]] = {}
    for name, _, variant in (each.partition("/") for each in options.names or MODELS):
        if name not in MODELS:
            parser.error(f"no model '{name}'; choose from {', '.join(MODELS)}")
        wanted.setdefault(name, set()).update(filter(None, [variant]))

    costs, misses = [], 0
    print(_row("Model", "Variant", "dbgext says", "Right"), "|---|---|---|---|", sep="\n", flush=True)
    for name, variants in wanted.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            model: Model = importlib.import_module(f"real_models.{name}").prepare(folder)
            known = [case.name for case in model.cases]
            if unknown := variants.difference(known):
                parser.error(f"{name} has no variant '{min(unknown)}'; choose from {', '.join(known)}")
            variants |= {case.against for case in model.cases if case.name in variants}
            cases = [case for case in model.cases if case.name in variants or not variants]
            cost = measure(model, folder)
            seconds = (
                f"{each:.1f} s" for each in (cost.bare_seconds, cost.recording_seconds, cost.diff_seconds)
            )
            costs.append(_row(name, f"{cost.operators:,}", *seconds, f"{cost.bytes / 2**20:,.0f} MiB"))
            for verdict in judge(cases, folder, bool(options.keep)):
                print(
                    _row(name, verdict.about, verdict.answer, "yes" if verdict.is_right else "**no**"),
                    flush=True,
                )
                misses += not verdict.is_right
    print("", _row("Model", "Operators", "Bare", "Recorded", "Diff", "Disk"), sep="\n")
    print("|---|--:|--:|--:|--:|--:|", *costs, sep="\n")
    return 1 if misses else 0


sys.exit(main())
