"""Prints how often `dbgext check` blames operators that should be right."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from replay import models, sweep


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/replay-scores")
    names = ("opinfo", *models.MODELS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--seed", type=int, default=0, help="which of torch's samples to take")
    parser.add_argument("--samples", type=int, default=2, help="for each operator and type")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the runs in this folder")
    options = parser.parse_args()
    if unknown := set(options.names).difference(names):
        parser.error(f"no such name as '{min(unknown)}'; choose from {', '.join(names)}")
    misses = 0
    for name in options.names or names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            if name == "opinfo":
                sweep.report(folder, options.seed, options.samples)
            else:
                misses += models.report(name, folder, bool(options.keep))
    return 1 if misses else 0


sys.exit(main())
