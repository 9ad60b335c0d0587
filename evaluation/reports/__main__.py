"""Reproduces public reports of wrong numbers, and prints what dbgext says. Exits with 1 on a miss."""

import argparse
import sys
import tempfile
from pathlib import Path

from reports import peers
from reports.case import Trial
from reports.known import REPORTS


def main():
    parser = argparse.ArgumentParser(prog="scripts/reports", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"a case or a program: {', '.join(REPORTS)}")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and use them again")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--prove", action="store_true", help="show each bug without dbgext")
    modes.add_argument("--healthy", action="store_true", help="look for false alarms in the good variants")
    modes.add_argument("--peers", action="store_true", help="print what other tools say instead")
    options = parser.parse_args()
    for name in set(options.names) - {*REPORTS, *(each.program for each in REPORTS.values())}:
        parser.error(f"no case '{name}'; choose from {', '.join(REPORTS)}")
    misses = 0
    with tempfile.TemporaryDirectory() as scratch:
        for report in REPORTS.values():
            if options.names and not {report.name, report.program} & set(options.names):
                continue
            if options.healthy and report.command == "diff":
                continue
            folder = (options.keep or Path(scratch)).absolute() / report.name
            folder.mkdir(parents=True, exist_ok=True)
            trial = Trial(report, folder)
            if options.peers:
                for peer, answer in peers.ask(trial):
                    print(f"{report.name:22} {peer:16} {answer}", flush=True)
                continue
            question = (
                trial.prove if options.prove else trial.ask_about_healthy if options.healthy else trial.ask
            )
            answer, is_right = question()
            print(f"{report.name:22} {'ok' if is_right else 'MISS':5} {answer}", flush=True)
            misses += not is_right
    return 1 if misses else 0


sys.exit(main())
