"""Makes cases with known answers from the models of transformers, and scores dbgext diff on them."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from . import corpus
from .ways import WAYS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/generated", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    make = commands.add_parser("make", help="choose and record cases; it resumes where it was stopped")
    make.add_argument("--keep", dest="folder", type=Path, required=True, metavar="DIR")
    make.add_argument("--cases", type=int, default=250, metavar="N", help="about how many (default: 250)")
    make.add_argument("--seed", type=int, default=0, help="of the first round over the architectures")
    make.add_argument("--held-out", action="store_true", help="the half that is only for reporting a score")
    which = make.add_mutually_exclusive_group()
    which.add_argument("--only", choices=("inference", "training"), help="these cases (default: both)")
    on_request = [name for name, way in WAYS.items() if not way.frequency]
    which.add_argument(
        "--way", action="append", default=[], choices=on_request, help="these, which are not drawn"
    )
    record = commands.add_parser("record", help="record the same cases again, with this Python's dbgext")
    record.add_argument("--way", action="append", choices=[*WAYS, "reference"], help="only these runs")
    score = commands.add_parser("score", help="grade this Python's dbgext; exits with 1 on a miss")
    for command in (record, score):
        command.add_argument("folder", type=Path, metavar="DIR")
    for command in (make, score):
        command.add_argument("--architecture", action="append", default=[], metavar="NAME")
    score.add_argument("--way", action="append", choices=WAYS)
    score.add_argument("--case", action="append", metavar="ID", help="such as llama-0/onnx-1, or a glob")
    score.add_argument("--jobs", type=int, default=1, metavar="N")
    score.add_argument("--stats-only", action="store_true", help="take the values out of the runs first")
    score.add_argument("--all", action="store_true", help="also print the cases that are right")
    return parser


def _score(folder: Path, given: argparse.Namespace) -> int:
    from .scoring import score

    cases = [
        case
        for case in map(json.loads, (folder / corpus.CASES).read_text().splitlines())
        if case["way"] in (given.way or WAYS)
        and (not given.architecture or case["architecture"] in given.architecture)
        and any(fnmatchcase(case["id"], glob) for glob in given.case or ["*"])
    ]
    if not cases:
        sys.exit("no case fits")
    if given.stats_only:
        stripped = functools.cache(functools.partial(corpus.without_values, folder))
        cases = [
            {**case, **{side: stripped(case[side]) for side in ("actual", "reference")}} for case in cases
        ]
    return 0 if score(folder, cases, given.jobs, given.all) else 1


def main() -> int:
    given = _parser().parse_args()
    folder = given.folder.absolute()
    if given.command != "make" and not (folder / corpus.CASES).exists():
        sys.exit(f"{folder} has no {corpus.CASES}; run `scripts/generated make --keep {folder}`")
    if given.command == "score":
        return _score(folder, given)
    if given.command == "make":
        from .making import choose  # it imports PyTorch

        choose(folder, given.cases, given.seed, given.held_out, given.architecture, given.only, given.way)
        corpus.record(folder)
    else:
        corpus.record(folder, again=True, ways=given.way)
    print(f"{corpus.write_cases(folder)} cases are in {folder / corpus.CASES}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
