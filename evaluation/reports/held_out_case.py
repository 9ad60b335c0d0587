"""A held-out report: its variants, its right answer, and how dbgext's answer is graded."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reports.case import ROOT, Trial, released

FRAMEWORKS = {"jax_models": "jax", "openvino_models": "openvino"}


class HeldOut(NamedTuple):
    program: str
    name: str
    address: str
    command: str  # diff, check or nan
    cause: str
    place: str  # globs, separated by `|`, for the operator's names, type and lines, joined in lower case
    stage: str = ""  # of training; it counts in place of the operator where the answer names a stage
    update: int = 0
    releases: tuple = ()  # for every variant, after the variant's own
    good: tuple = ()
    bad: tuple = ()
    healthy: tuple = ()

    def right_answer(self):
        place = f"{self.stage} stage of update {self.update}, or {self.place}" if self.stage else self.place
        return f"{self.cause} ({place})"


class HeldOutTrial(Trial):
    """Runs `good` before the other variants, which may resume from its checkpoint."""

    def packages(self, variant):
        folders = released([*getattr(self.report, variant, ()), *self.report.releases])
        if framework := FRAMEWORKS.get(self.report.program):
            folders.append(ROOT / ".deps" / framework / "site-packages")
        return folders

    def prove(self):
        """How far `bad` and `healthy` are off, without dbgext, and whether only `bad` is."""
        good, bad, healthy = map(self._result, ("good", "bad", "healthy"))
        error, noise = (np.linalg.norm(each - good) / np.linalg.norm(good) for each in (bad, healthy))
        fault = f"relative L2 error {error:.2g}" if np.isfinite(error) else "results that are NaN or Inf"
        text = f"{fault}; the healthy variant's error is {noise:.2g}"
        return text, np.isfinite(good).all() and not error <= 1e-3 and noise < 1e-5

    def ask(self):
        """What dbgext says about `bad`, and whether it blames the right stage or operator."""
        answer, result = self._answer("bad")
        if result.get("verdict") in ("same", "sound", "inconclusive"):
            return answer, False
        training = result.get("training") or {}
        if self.report.stage and training.get("stage"):
            return answer, (training["stage"], training["update"]) == (self.report.stage, self.report.update)
        blamed = result.get("first") or result.get("finding") or {}
        names = [str(blamed.get(key) or "") for key in ("actual", "reference", "name", "op")]
        lines = [blamed.get(key) or "" for key in ("source", "reference_source")]
        if began := blamed.get("began_at"):
            name, _, line = began.partition(" at ")
            answer, names, lines = f"{answer}; it began at {began}", [name], [line]
        text = " ".join([*names, *(Path(line).name for line in lines)]).lower()
        return answer, any(fnmatchcase(text, glob) for glob in self.report.place.split("|"))

    def ask_about_healthy(self):
        """What dbgext says about `healthy`, and whether it clears it. An inconclusive answer does not."""
        answer, result = self._answer("healthy")
        if self.report.command == "nan":
            has_finished = (self.folder / "healthy.npy").exists()
            return answer, has_finished and bool(result.get("complete")) and not result.get("finding")
        return answer, result.get("verdict") in ("same", "sound")
