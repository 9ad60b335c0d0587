"""Reading text files of numbers, beside NumPy's own parser."""

from __future__ import annotations

import functools
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from benchmarks.ratio import Ratio

from dbgext.api.opening import open_run

_COUNT = 2_000_000


def _best(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, timer=time.process_time, number=1, repeat=5))


def measure(scratch: Path) -> Iterator[Ratio]:
    values = np.random.default_rng(0).standard_normal(_COUNT, "f4")
    lines = "".join(f"{value:e}\n" for value in values.tolist())
    codes = (values * 4096).astype("i4").view("u4").tolist()
    files = {
        "decimal text": ("values.txt", lines),
        "GDB's print": ("printed.txt", "$1 = {" + lines.rstrip().replace("\n", ", ") + "}\n"),
        "NNIE float": (f"a_output0_{_COUNT}_caffe.linear.float", lines),
        "NNIE hex": (f"a_output0_{_COUNT}_quant.linear.hex", "".join(f"{code:08x}\n" for code in codes)),
    }
    for name, text in files.values():
        (scratch / name).write_text(text)
    numpy = _best(functools.partial(np.loadtxt, scratch / "values.txt"))
    for label, (name, _) in files.items():
        ours = _best(functools.partial(open_run, scratch / name))
        yield Ratio(f"{label}, 2M values, against np.loadtxt", ours / numpy, 2.5, detail=f"{ours:.2f} s")
