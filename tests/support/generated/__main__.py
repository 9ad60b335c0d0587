"""Runs the generated input for longer than CI does, and prints each distinct failure once."""

import argparse
import contextlib
import io
import itertools
import os
import sys
import tempfile
import time
import traceback

from .cases import TEXTS, try_file, try_text, write_sample
from .limits import TooSlow
from .samples import SAMPLES

parser = argparse.ArgumentParser(prog="python -m generated", description=__doc__)
parser.add_argument("seconds", type=float, help="of CPU time for each kind of input")
parser.add_argument("names", nargs="*", help="the kinds (default: all)")
parser.add_argument("--seed", type=int, default=1000, help="the first")
arguments = parser.parse_args()

count, failures = 0, set()
for name in arguments.names or [*SAMPLES, *TEXTS]:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if name in SAMPLES:
            write_sample(name)
        end = time.process_time() + arguments.seconds
        for seed in itertools.takewhile(
            lambda _, end=end: time.process_time() < end, itertools.count(arguments.seed)
        ):
            count += 1
            try:
                with contextlib.redirect_stdout(io.StringIO()) as case:
                    (try_file if name in SAMPLES else try_text)(name, seed)
            except (Exception, TooSlow) as error:
                frames = traceback.extract_tb(error.__traceback__)
                places = [f"{each.filename}:{each.lineno}" for each in frames if "/dbgext/" in each.filename]
                failure = f"{repr(error)[:300]} {' '.join(places[-2:])}"
                if failure not in failures:
                    print(f"{case.getvalue()[:300].strip()}\n    {failure}", flush=True)
                failures.add(failure)
print(f"{count:,} inputs, {len(failures)} distinct failures")
sys.exit(bool(failures))
