"""A public report: how to run its program, prove its bug, and ask dbgext about it."""

import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
LLAMA = ROOT / ".deps/llama"
SECONDS_FOR_A_COMMAND = 300


class Failure(Exception):
    """A command crashed or took too long."""


def installed(name, *requirements):
    """A folder under .deps that holds these packages. Its last part makes dbgext count them as libraries."""
    packages = ROOT / ".deps/reports" / name / "site-packages"
    if not packages.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--target", packages, *requirements], check=True)
    return packages


def released(releases):
    """A folder for each of these releases, without what they depend on."""
    return [installed(each.replace("==", "-"), "--no-deps", each) for each in releases]


class Report(NamedTuple):
    program: str
    name: str
    address: str
    command: str  # diff, check or nan
    place: str  # globs for the operator's name or type, separated by `|`
    releases: tuple = ()  # older than those that the tests use


class Trial:
    """One report in its own folder. Whatever the folder holds already is used again."""

    def __init__(self, report, folder):
        self.report, self.folder = report, folder
        if report.program in ("exported", "openvino_models") and not (folder / "x.npy").exists():
            self.call(*self.program("prepare"))
        if report.program == "ggml_graphs" and not (folder.parent / "ggml_graphs").exists():
            linking = [f"-L{LLAMA}/lib", f"-Wl,-rpath,{LLAMA}/lib", "-lggml", "-lggml-base", "-lggml-cpu"]
            self.call(
                "g++", "-g", PROGRAMS / "ggml_graphs.cc", "-o../ggml_graphs", f"-I{LLAMA}/include", *linking
            )

    def program(self, variant):
        if self.report.program == "ggml_graphs":
            return ["../ggml_graphs", self.report.name, variant]
        return [sys.executable, PROGRAMS / f"{self.report.program}.py", self.report.name, variant]

    def packages(self, variant):
        """The folders that this variant imports from, before all others."""
        return released(self.report.releases)

    def call(self, *command, variant="bad", allowed=(0,), paths=()):
        search = os.pathsep.join(map(str, [*self.packages(variant), os.environ["PYTHONPATH"], *paths]))
        done = subprocess.run(
            # Unlike Python's own limit, this one also ends the command's children.
            ["timeout", "--verbose", "--kill-after=10", str(SECONDS_FOR_A_COMMAND), *command],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": search},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode not in allowed:
            words = " ".join(map(str, command))
            raise Failure(f"{words} exited with {done.returncode}:\n{done.stderr[-4000:]}")
        return done

    def prove(self):
        """How far the program's own result is off, without dbgext, and whether that shows the bug."""
        good, bad = self._result("good"), self._result("bad")
        if np.isnan(bad).any():
            return f"{np.isnan(bad).sum()} of {bad.size} results are NaN", np.isfinite(good).all()
        error = np.linalg.norm(bad - good) / np.linalg.norm(good)
        return f"relative L2 error {error:.2g}", error > 1e-3

    def _result(self, variant):
        self.call(*self.program(variant), variant=variant)
        if self.report.program == "ggml_graphs":
            return np.fromfile(self.folder / f"{variant}.f32", "f4")
        return np.load(self.folder / f"{variant}.npy")

    def ask(self):
        """What dbgext says, and whether it blames the right operator."""
        answer, result = self._answer("bad")
        blamed = result.get("first") or result.get("finding") or {}
        if began := blamed.get("began_at"):
            answer, names = f"{answer}; it began at {began}", [began.partition(" at ")[0]]
        else:
            names = [str(blamed.get(key)) for key in ("actual", "reference", "name", "op")]
        is_there = any(fnmatchcase(name, glob) for name in names for glob in self.report.place.split("|"))
        reason = blamed.get("reason") if self.report.command == "diff" else None
        is_absent = reason and reason["kind"] in ("missing", "extra")  # which none of these operators is
        return answer, is_there and not is_absent

    def ask_about_healthy(self):
        """What `check` or the scan says about the good variant, and whether it raises no alarm."""
        answer, result = self._answer("good")
        return answer, not (result.get("first") or result.get("finding"))

    def _answer(self, variant):
        """Its leading line, and its JSON. `said-VARIANT.txt` and `said-VARIANT.json` keep them whole."""
        if self.report.command == "diff":
            reference = self._record("good")
            words = ["diff", self._record(variant), reference]
        elif self.report.command == "check":
            words = ["check", self._record(variant, "--inputs")]
        else:
            words = ["show", self._record(variant, "--stop-on", "nan")]
        text = self._dbgext(variant, *words)
        (self.folder / f"said-{variant}.txt").write_text(text.stdout + text.stderr)
        lines = (text.stdout or text.stderr).splitlines()
        leading = lines[-1] if self.report.command == "nan" else lines[0]
        result = self._dbgext(variant, *words, "--json").stdout or "{}"
        (self.folder / f"said-{variant}.json").write_text(result)
        return next((line for line in lines if line.startswith("NaN")), leading), json.loads(result)

    def _record(self, variant, *flags):
        if not (self.folder / variant / "run.json").exists():
            done = self._dbgext(variant, "run", "-o", variant, *flags, "--", *self.program(variant))
            (self.folder / f"recording-{variant}.txt").write_text(done.stdout + done.stderr)
        return variant

    def _dbgext(self, variant, *words):
        return self.call(sys.executable, "-m", "dbgext", *words, variant=variant, allowed=(0, 1, 2, 66))
