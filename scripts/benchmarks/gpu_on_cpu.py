"""The GPU's benchmark at a small size on the CPU, to try the script itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu import ratios
from benchmarks.ratio import Ratio


def measure(scratch: Path) -> Iterator[Ratio]:
    packages = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2] / ".deps/models/site-packages")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, packages))
    return ratios("cpu", scratch)
