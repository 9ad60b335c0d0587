"""Records each port, and prints what `dbgext diff` says about it, with no flags and no mapping file."""

import argparse
import sys
import tempfile
from pathlib import Path

from ports import known, pretrained, unseen
from ports.case import judge

PORTS = {**known.PORTS, **unseen.PORTS, **pretrained.PORTS}


def main():
    parser = argparse.ArgumentParser(prog="scripts/ports", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PORT[/RUN]", help=", ".join(PORTS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and use them again")
    options = parser.parse_args()
    misses = 0
    print("| Port | Variant | dbgext says | Right |\n|---|---|---|---|", flush=True)
    for name, _, wanted in (each.partition("/") for each in options.names or PORTS):
        if name not in PORTS:
            parser.error(f"no port '{name}'; choose from {', '.join(PORTS)}")
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)).absolute() / name
            folder.mkdir(parents=True, exist_ok=True)
            for case in (each for each in PORTS[name].cases if wanted in ("", each.actual)):
                answer, is_right = judge(PORTS[name], case, folder)
                print(f"| {name} | {case.about} | {answer} | {'yes' if is_right else '**no**'} |", flush=True)
                misses += not is_right
    return 1 if misses else 0


sys.exit(main())
