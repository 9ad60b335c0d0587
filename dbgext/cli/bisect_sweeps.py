"""Recording a program under each ISA cap or thread count, and comparing the runs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dbgext.analyses.bisect.culprits import BAD, FLAKY, FOUND, GOOD, INCONCLUSIVE, NONE, SKIP, Finding
from dbgext.api.opening import open_run
from dbgext.cli.bisect_verdicts import by_comparison, by_status
from dbgext.cli.trial_folder import Journal
from dbgext.cli.trials import Runner, Settings, thread_settings
from dbgext.native.runtimes import runtimes
from dbgext.report.bisect import Outcome
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.verdict.options import Options


class _Knob(NamedTuple):
    names: tuple[str, ...]
    caps: dict[str, str]  # each with the flag in /proc/cpuinfo without which it would cap nothing, or crash
    libraries: tuple[str, ...]  # how the names of those that obey it begin


_ONEDNN_CAPS = {
    "SSE41": "sse4_1",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX2_VNNI_2": "avx_vnni",  # Linux does not list its own flag
    "AVX512_CORE": "avx512bw",
    "AVX512_CORE_VNNI": "avx512_vnni",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_FP16": "avx512_fp16",
    "AVX512_CORE_AMX": "amx_tile",
    "AVX512_CORE_AMX_FP16": "amx_tile",
}
_WIDE_CAPS = {"AVX2": "avx2", "AVX512": "avx512bw"}
_WITH_MKL = ("libtorch", "libmkl", "libphi", "libpaddle")
_KNOBS = (
    # Old releases of oneDNN read only the second name, and it may be linked into anything.
    _Knob(("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"), _ONEDNN_CAPS, ()),
    _Knob(("ATEN_CPU_CAPABILITY",), {"default": "sse2", "avx2": "avx2", "avx512": "avx512bw"}, ("libtorch",)),
    _Knob(("MKL_ENABLE_INSTRUCTIONS",), {"SSE4_2": "sse4_2", **_WIDE_CAPS}, _WITH_MKL),
    _Knob(("MKL_CBWR",), {"COMPATIBLE": "sse2", **_WIDE_CAPS}, _WITH_MKL),
    _Knob(("FBGEMM_ENABLE_INSTRUCTIONS",), _WIDE_CAPS, ("libtorch", "libfbgemm")),
)
# Runtimes that may take their thread count from the program alone, and the setting that gives it.
_OWN_THREAD_COUNTS = {"paddle": "Paddle's predictor takes it from set_cpu_math_library_num_threads"}


class Setting(NamedTuple):
    label: str  # empty for the run with no cap
    variables: Settings


_NO_CAP = Setting("", {name: None for knob in _KNOBS for name in knob.names})


def _isa_caps() -> list[Setting]:
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    return [
        Setting(f"{names[0]}={cap}", {**_NO_CAP.variables, **dict.fromkeys(names, cap)})
        for names, caps, _ in _KNOBS
        for cap, flag in caps.items()
        if flag in flags
    ]


def _thread_counts() -> list[Setting]:
    """Three divides few sizes evenly, so it finds faults in the last thread's share."""
    cpus = len(os.sched_getaffinity(0))
    counts = {1, 2, 3, 4, cpus, *(1 << power for power in range(cpus.bit_length()))}
    return [Setting(f"OMP_NUM_THREADS={count}", thread_settings(count)) for count in sorted(counts)]


def settings_of(sweep: str) -> list[Setting]:
    """The first is the baseline."""
    if sweep == "threads":
        return _thread_counts()
    if caps := _isa_caps():
        return [_NO_CAP, *caps]
    raise DbgextError("the ISA sweep knows only the caps of x86", "give your own with --candidates")


def _info(run: Run) -> dict[str, Any]:
    """Under a launcher, the first rank's."""
    return next(iter(run.ranks.values()), run).info


def _recorded(run: Run, key: str) -> dict[str, Any]:
    found: dict[str, Any] = _info(run).get("environment", {}).get(key, {})
    return found


class Sweep:
    def __init__(self, program: Sequence[str], runner: Runner, journal: Journal, options: Options) -> None:
        self._program = program
        self._runner = runner
        self._journal = journal
        self._options = options

    def _attempt(self, setting: Setting, reference: Run | None) -> Outcome:
        done = self._runner.execute(self._program, setting.variables, is_traced=True)
        if reference is None:
            outcome = by_status(done)
            return Outcome(GOOD, "the baseline", outcome.log, str(done.run)) if done.status == 0 else outcome
        outcome = by_comparison(done, reference, self._options)
        name, _, value = setting.label.partition("=")
        if name and outcome.run and (seen := _recorded(open_run(done.run), "settings").get(name)) != value:
            outcome = Outcome(SKIP, f"the program set {name} to {seen or 'nothing'} itself", outcome.log)
        if setting.label and not outcome.first:
            done.discard_run()
            outcome.run = None
        return outcome

    def _trial(self, setting: Setting, reference: Run | None) -> Outcome:
        attempt = functools.partial(self._attempt, setting, reference)
        return self._journal.trial(setting.label.split(), setting.label or "no cap", attempt)

    def _can_matter(self, setting: Setting) -> bool:
        runs = (outcome.run for outcome in self._journal.outcomes if outcome.run)
        knob = next((each for each in _KNOBS if setting.label.startswith(f"{each.names[0]}=")), None)
        if knob and knob.libraries and (run := next(runs, None)):
            return any(name.startswith(knob.libraries) for name in _recorded(open_run(run), "libraries"))
        return True

    def find(self, settings: Sequence[Setting], reference: Run | None) -> Finding:
        notes = []
        if reference is None:
            baseline, *settings = settings
            first = self._trial(baseline, None)
            if not first.run:
                return Finding(INCONCLUSIVE, problem=f"the baseline failed; see {first.log}")
            reference = open_run(first.run)
            # Without this, whatever varies by itself would be blamed on every setting.
            again = self._trial(baseline, reference)
            if again.verdict != GOOD:
                state = "differ" if again.verdict == BAD else "cannot be compared"
                verdict = FLAKY if again.verdict == BAD else INCONCLUSIVE
                return Finding(verdict, problem=f"two runs of the baseline {state}")
            if again.first:
                notes.append("two runs of the baseline differ within tolerance too")
        outcomes = {
            setting.label or "no cap": self._trial(setting, reference)
            for setting in settings
            if self._can_matter(setting)
        }
        culprits = tuple(label for label, outcome in outcomes.items() if outcome.verdict == BAD)
        if len(culprits) == len(self._journal.outcomes):
            return Finding(INCONCLUSIVE, problem="the program is bad under every setting")
        if culprits:
            return Finding(FOUND, culprits, tuple(outcomes[culprits[0]].enabled), notes=notes)
        if skipped := [label for label, outcome in outcomes.items() if outcome.verdict == SKIP]:
            return Finding(INCONCLUSIVE, problem=f"{', '.join(skipped)} could not be judged", notes=notes)
        used = _info(reference).get("runtimes")
        if used and all(name in runtimes() and runtimes()[name].ignores_caps for name in used):
            problem = f"these variables do not reach {used[0]}; give its own settings with --candidates"
            return Finding(INCONCLUSIVE, problem=problem, notes=notes)
        reasons = [_OWN_THREAD_COUNTS[name] for name in used or () if name in _OWN_THREAD_COUNTS]
        if reasons and any("OMP_NUM_THREADS" in setting.variables for setting in settings):
            problem = f"the thread count may never have changed: {reasons[0]}"
            return Finding(INCONCLUSIVE, problem=problem, notes=notes)
        return Finding(NONE, notes=notes)
