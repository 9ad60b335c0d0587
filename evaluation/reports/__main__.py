"""Reproduces public reports of wrong numbers, and prints what dbgext says. Exits with 1 on a miss."""

import argparse
import sys
import tempfile
from pathlib import Path

from reports import peers
from reports.case import Trial
from reports.held_out import HELD_OUT
from reports.held_out_case import HeldOutTrial
from reports.known import REPORTS


def questions(options, report):
    """What to ask about this report: each question's label, and its method of a trial."""
    kind = HeldOutTrial if options.held_out else Trial
    if options.prove:
        return {"proof": kind.prove}
    healthy = {"healthy": kind.ask_about_healthy} if options.held_out or report.command != "diff" else {}
    if options.healthy:
        return healthy
    return {"bad": kind.ask, **(healthy if options.held_out else {})}


def main():
    parser = argparse.ArgumentParser(prog="scripts/reports", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help="a case or a program")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and use them again")
    parser.add_argument(
        "--held-out", action="store_true", help="take the held-out set, with its healthy variants"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--prove", action="store_true", help="show each bug without dbgext")
    modes.add_argument("--healthy", action="store_true", help="look only for false alarms")
    modes.add_argument("--peers", action="store_true", help="print what other tools say instead")
    options = parser.parse_args()
    reports, kind = (HELD_OUT, HeldOutTrial) if options.held_out else (REPORTS, Trial)
    for name in set(options.names) - {*reports, *(each.program for each in reports.values())}:
        parser.error(f"no case '{name}'; choose from {', '.join(reports)}")
    grades = {}
    with tempfile.TemporaryDirectory() as scratch:
        for report in reports.values():
            if options.names and not {report.name, report.program} & set(options.names):
                continue
            folder = (options.keep or Path(scratch)).absolute() / report.name
            folder.mkdir(parents=True, exist_ok=True)
            if options.peers:
                for peer, answer in peers.ask(kind(report, folder)):
                    print(f"{report.name:22} {peer:16} {answer}", flush=True)
                continue
            for label, question in questions(options, report).items():
                try:
                    answer, is_right = question(kind(report, folder))
                except Exception as error:  # whatever goes wrong in one case, the others still count
                    answer, is_right = f"{type(error).__name__}: {error}", False
                print(f"{report.name:22} {label:7} {'ok' if is_right else 'MISS':5} {answer}", flush=True)
                if options.held_out and label == "bad":
                    print(f"{'':30} truth {report.right_answer()}", flush=True)
                grades.setdefault(label, []).append(is_right)
    for label, each in grades.items():
        print(f"{label}: {sum(each)} of {len(each)} ok")
    return 0 if all(map(all, grades.values())) else 1


sys.exit(main())
