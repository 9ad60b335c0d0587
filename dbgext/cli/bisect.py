"""Find the pass, operator or setting that is to blame.

The enabled candidates reach the program as a comma list, in place of {} or through --env.
A trial is good if it exits with 0, skipped if with 125, and otherwise bad. With --reference
it is also traced and compared. After an interruption, the same command resumes the search.

examples:
  dbgext bisect --candidates fuse_conv_bn,fuse_fc,fold -- python check.py --passes {}
  dbgext bisect --candidates passes.txt --disabled --env SKIP --reference good -- python infer.py
  dbgext bisect --sweep isa -- python infer.py

exit status: 0 found, 1 none, 2 trouble, which includes a flaky verdict
"""

from __future__ import annotations

import argparse
import collections
import functools
import os
import re
import shutil
from pathlib import Path

from dbgext.analyses.bisect.culprits import BAD, FLAKY, FOUND, NONE, Finding, Subset, find_culprits
from dbgext.api.opening import open_run
from dbgext.cli.bisect_sweeps import Sweep, settings_of
from dbgext.cli.bisect_verdicts import by_comparison, by_status
from dbgext.cli.trial_folder import Journal, open_journal
from dbgext.cli.trials import Execution, Runner, add_trial_flags, checked_program, log_tail, tolerance_of
from dbgext.debugger.commands.trace_options import attach_view_flags
from dbgext.report.bisect import Outcome, deciding_outcomes, finding_json, search_text, sweep_text
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_settings

_STATUSES = {FOUND: 0, NONE: 1}
_PLACEHOLDER = "{}"

prepare = attach_view_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "dbgext bisect (--candidates A,B,C|FILE | --sweep isa|threads) [options] -- PROGRAM ARGS..."
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--candidates", metavar="A,B,C|FILE", help="the suspects; a file has one a line")
    add("--sweep", choices=("isa", "threads"), help="trace under each ISA cap or thread count, and compare")
    add = parser.add_argument
    add("--env", metavar="NAME", help="pass the list in this variable, and leave {} alone")
    add("--disabled", action="store_true", help="pass the disabled candidates, not the enabled ones")
    add("--reference", metavar="RUN", help="trace each trial and compare it with this run")
    add_trial_flags(parser, "bisect")


def _read_candidates(text: str) -> list[str]:
    if os.path.exists(text) and not os.path.isdir(text):
        text = re.sub(r"(?m)(^|\s)#.*", "", read_settings(text))
    elif "," not in text and ("/" in text or text.endswith(".txt")):
        raise DbgextError(f"there is no file {text}", "check the path, or give a comma list")
    names = [name.strip() for name in re.split(r"[,\n]", text) if name.strip()]
    if not names:
        raise DbgextError("--candidates names nothing", "give a comma list, or a text file with one a line")
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise DbgextError(f"the candidate '{name}' is listed {count} times", "list each once")
    return names


def _check(arguments: argparse.Namespace, program: list[str]) -> None:
    if arguments.sweep:
        if arguments.env or arguments.disabled:
            raise DbgextError("--env and --disabled are about --candidates", "a sweep sets its own variables")
        return
    if arguments.env is None and not any(_PLACEHOLDER in word for word in program[1:]):
        raise DbgextError("the candidates cannot reach the program", "put {} in its arguments, or add --env")
    if arguments.env is not None and not re.fullmatch(r"[^=\s]+", arguments.env):
        raise DbgextError(f"'{arguments.env}' is not the name of a variable", "write it as --env PASSES")
    if not arguments.reference and (arguments.trace_flags or tolerance_of(arguments).override):
        raise DbgextError("without --reference nothing is traced or compared", "add it, or drop those flags")


def _identity(arguments: argparse.Namespace, program: list[str], candidates: list[str]) -> object:
    """All that the verdicts are known to depend on. Other files in the command may be its outputs."""
    scripts = [word for word in program[1:] if word.endswith((".py", ".sh"))]
    files = filter(None, [shutil.which(program[0]), *scripts, arguments.reference])
    times = [os.stat(path).st_mtime_ns for path in files if os.path.exists(path)]
    flags = {key: value for key, value in vars(arguments).items() if key not in ("json", "output")}
    return os.getcwd(), flags, candidates, times


class _Trials:
    def __init__(self, arguments: argparse.Namespace, journal: Journal, reference: Run | None) -> None:
        self._arguments = arguments
        self._journal = journal
        self._reference = reference
        self._runner = Runner(journal.folder, arguments)
        self._kept: dict[Subset, Execution] = {}

    def _keep_few_runs(self, done: Execution, outcome: Outcome, enabled: Subset) -> None:
        """Runs are large. A bad one is worth a look only until a part of its candidates is bad too."""
        if outcome.verdict != BAD:
            done.discard_run()
            return
        for subset in [subset for subset in self._kept if set(enabled) <= set(subset)]:
            self._kept.pop(subset).discard_run()
        self._kept[enabled] = done

    def _attempt(self, program: list[str], candidates: list[str], enabled: Subset) -> Outcome:
        arguments, chosen = self._arguments, set(enabled)
        listed = ",".join(name for name in candidates if (name in chosen) != arguments.disabled)
        if not arguments.env:
            program = [program[0], *(word.replace(_PLACEHOLDER, listed) for word in program[1:])]
        settings = {arguments.env: listed} if arguments.env else {}
        done = self._runner.execute(program, settings, is_traced=self._reference is not None)
        if self._reference is None:
            return by_status(done)
        outcome = by_comparison(done, self._reference, tolerance_of(arguments))
        self._keep_few_runs(done, outcome, enabled)
        return outcome

    def search(self, program: list[str], candidates: list[str]) -> Finding:
        def judge(enabled: Subset) -> str:
            attempt = functools.partial(self._attempt, program, candidates, enabled)
            label = f"{len(enabled)} of {len(candidates)} enabled"
            return self._journal.trial(list(enabled), label, attempt).verdict

        finding = find_culprits(candidates, judge)
        if finding.verdict == FOUND:
            whole, part = self._journal.outcomes[1], deciding_outcomes(finding, self._journal.outcomes)[0]
            if not (whole.first and part.first) and whole.reason != part.reason:
                finding.notes.append(f"with every candidate enabled it fails in another way: {whole.reason}")
            # A candidate that the program rejects, such as a misspelt pass, fails just as a faulty one does.
            lines = [line for line in log_tail(Path(part.log)) if not line.startswith("dbgext: ")]
            if lines and not part.first:
                finding.notes.append(f"its log ends: {lines[-1].strip()}")
        return finding


def execute(arguments: argparse.Namespace) -> int:
    program = checked_program(arguments)
    _check(arguments, program)
    options = tolerance_of(arguments)
    settings = settings_of(arguments.sweep) if arguments.sweep else []
    candidates = [] if settings else _read_candidates(arguments.candidates)
    reference = open_run(arguments.reference) if arguments.reference else None
    with open_journal(arguments.output, _identity(arguments, program, candidates)) as journal:
        if settings:
            sweep = Sweep(program, Runner(journal.folder, arguments), journal, options)
            finding = sweep.find(settings, reference)
        else:
            finding = _Trials(arguments, journal, reference).search(program, candidates)
    for outcome in journal.outcomes:
        outcome.run = outcome.run if outcome.run and os.path.isdir(outcome.run) else None
    if finding.verdict == FLAKY:
        finding.notes.append("`dbgext repeat` names the operator that varies")
    report = finding, journal.outcomes, str(journal.folder)
    if arguments.json:
        print(finding_json(*report))
    else:
        print(sweep_text(*report) if settings else search_text(*report, arguments.reference))
    return _STATUSES.get(finding.verdict, 2)
