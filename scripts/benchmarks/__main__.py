import importlib
import sys
import tempfile
from pathlib import Path

missed = False
for name in sys.argv[1:] or (
    "dump",
    "inprocess",
    "decoding",
    "trace",
    "diff",
    "long_runs",
    "sizes",
    "check",
    "text",
    "large",
):
    with tempfile.TemporaryDirectory() as scratch:
        for ratio in importlib.import_module(f"benchmarks.{name}").measure(Path(scratch)):
            print(ratio, flush=True)
            missed |= not ratio.is_met
sys.exit(missed)
