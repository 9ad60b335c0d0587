"""Recompute each operator of one run in float64 from its own inputs, and name the first that is wrong.

It needs no reference. RUN must have been recorded with --inputs; a program is recorded first.
Any run, even a watch, is searched for faults of training, such as gradients that are never cleared.
The exit status is 0 if the run is sound: the program finished, its results are finite, and every
operator on the way to them was checked and is right. It is 1 if the run is faulty or inconclusive,
and 2 for trouble.

examples:
  dbgext check -- python infer.py
  dbgext check --step 0 -o run -- python train.py
  dbgext check run --html check.html
"""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from dbgext.capture.folders import unused_folder
from dbgext.cli.debuggers import NAMES
from dbgext.cli.progress import Progress
from dbgext.cli.recorder_choice import RECORDERS
from dbgext.cli.report_paths import check_report_paths
from dbgext.debugger.commands.trace_options import byte_size
from dbgext.runs.record import MANIFEST
from dbgext.support.errors import DbgextError, printable
from dbgext.support.files import write_text
from dbgext.support.this_python import START_DBGEXT

_RUN_FAILED = 125
_PASSED_ON = ("op", "step", "max_ops", "depth", "trace", "recorder", "debugger")
_REPLAY_SETTINGS = {
    # Operators are checked side by side, each on one thread.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # the program has already given its warnings
}


def prepare(words: Sequence[str]) -> list[str]:
    """argparse cannot tell RUN from the first word after `--`."""
    own = list(itertools.takewhile(lambda word: word != "--", words))
    return [*own, *(f"--program={word}" for word in words[len(own) + 1 :])]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dbgext check [options] (RUN | -- PROGRAM ARGS...)"
    parser.add_argument("run", metavar="RUN", nargs="?")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--memory", type=byte_size, metavar="SIZE", help="the most to use (default: 1.75G)")
    parser.add_argument("--program", action="append", default=[], help=argparse.SUPPRESS)
    add = parser.add_argument_group("when it records a program, as for `dbgext run`").add_argument
    add("-o", "--output", metavar="DIR", help="the run's folder (default: dbgext-run-N)")
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add("--op", action="append", metavar="PATTERN", help="only these operators or scopes")
    add("--step", metavar="N|A:B", help="only these steps, counted from 0")
    add("--max-ops", metavar="N", help="end the recording after N operators")
    add("--depth", metavar="N", help="also operators nested this deep")
    add("--trace", metavar="RUNTIME", help="only this runtime")
    add("--recorder", choices=RECORDERS)
    add("--debugger", choices=NAMES)


def _recording_flags(arguments: argparse.Namespace) -> list[str]:
    flags = ["--overwrite"] * arguments.overwrite
    for name in _PASSED_ON:
        given = getattr(arguments, name)
        for value in given if isinstance(given, list) else filter(None, [given]):
            flags += [f"--{name.replace('_', '-')}", value]
    return flags


def _record(arguments: argparse.Namespace) -> str:
    """Gives the run's folder."""
    folder: str = os.path.expanduser(arguments.output or str(unused_folder()))
    words = ["run", "--inputs", *_recording_flags(arguments), "-o", folder, "--", *arguments.program]
    print(printable(f"dbgext: recording with: dbgext {shlex.join(words)}"), file=sys.stderr, flush=True)
    # What the program prints must not mix with the JSON.
    output = sys.stderr if arguments.json else None
    with subprocess.Popen([sys.executable, "-c", START_DBGEXT, *words], stdout=output) as recorder:
        status = recorder.wait()
    if status == _RUN_FAILED or not any(Path(folder).rglob(MANIFEST)):
        raise DbgextError("the program could not be recorded", "see the lines above")
    if status:
        print(f"dbgext: the program ended with status {status}; checking what it ran", file=sys.stderr)
    return folder


def execute(arguments: argparse.Namespace) -> int:
    if bool(arguments.program) == (arguments.run is not None):
        raise DbgextError("it takes either a run or a program", "as in `dbgext check -- python infer.py`")
    if arguments.run is not None and (arguments.output or _recording_flags(arguments)):
        raise DbgextError(
            f"{arguments.run} is recorded already", "leave out the flags that are for recording"
        )
    check_report_paths([arguments.html], [arguments.run, arguments.output])
    folder = _record(arguments) if arguments.program else arguments.run
    if "numpy" not in sys.modules:
        os.environ.update(_REPLAY_SETTINGS)

    from dbgext.api.opening import open_run
    from dbgext.check.replay.checking import DEFAULT_MEMORY, check
    from dbgext.check.replay.result import SOUND
    from dbgext.report.check import check_json, check_text
    from dbgext.report.source import wants_colour

    run, progress = open_run(folder), Progress("operators")
    try:
        result = check(
            run,
            memory=arguments.memory or DEFAULT_MEMORY,
            progress=lambda done, total: progress("checking", done, total),
        )
    finally:
        progress.close()
    if arguments.html:
        from dbgext.report.pages.check import check_html

        write_text(arguments.html, check_html(result, run))
    print(check_json(result) if arguments.json else check_text(result, wants_colour(sys.stdout)))
    return int(result.verdict != SOUND)
