"""Runs other tools on a report. Each is given the good variant as its reference, even if dbgext is not."""

import sys
from pathlib import Path

from reports.case import PROGRAMS, installed

# The others cannot do the job: none of them reads Paddle, ncnn or ggml.
BY_PROGRAM = {
    "eager": ["msprobe", "debug_mode"],
    "compiled": ["msprobe", "debug_mode"],
    "exported": ["onnx_diagnostic"],
    "onnx_runtime": ["polygraphy"],
}
PACKAGES = ["mindstudio-probe==26.2.0", "onnx-diagnostic==0.9.3", "polygraphy==0.53.6"]
THEIR_NEEDS = ["pandas", "openpyxl", "matplotlib", "psutil", "pytz", "einops", "tensorboard", "scipy"]


def ask(trial):
    """Each peer that can read this report's runtime, with its answer."""
    report = trial.report
    for peer in BY_PROGRAM.get(report.program, []):
        paths = [PROGRAMS, installed("peers", "--no-deps", *PACKAGES), installed("for-peers", *THEIR_NEEDS)]
        script = Path(__file__).with_name("ask_peer.py")
        done = trial.call(
            sys.executable, script, peer, report.program, report.name, report.command, paths=paths
        )
        yield peer, done.stdout.splitlines()[-1]
