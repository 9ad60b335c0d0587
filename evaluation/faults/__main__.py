"""Scores dbgext diff on the fault set, beside np.allclose(rtol=1e-3, atol=1e-5) and a cosine of 0.99."""

import argparse
import collections
import functools
import importlib.util
import tempfile
from pathlib import Path

from harness import ROOT, linking

from faults import recorded, simulated
from faults.case import JUDGES, score


def recorded_sources():
    """Each yields cases, given a folder and a seed."""
    for package, cases in (("torch", recorded.torch_cases), ("paddle", recorded.paddle_cases)):
        if importlib.util.find_spec(package):
            yield cases
        else:
            print(f"left out: {package} is not installed")
    newer = ROOT / ".deps" / "onednn3"
    builds = {Path("/usr"): ["-ldnnl"], newer: [f"-I{newer}/include", *linking(newer / "lib", "dnnl")]}
    for root, flags in builds.items():
        if (root / "include" / "dnnl.hpp").exists():
            yield lambda folder, seed, flags=flags: recorded.onednn_cases(folder, seed, flags)
        else:
            print(f"left out: no oneDNN in {root}")


def print_table(title, outcomes, is_counted):
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.case.group].append(outcome)
    print(f"\n| {title} | Cases | {' | '.join(JUDGES)} |\n|---|{'--:|' * (len(JUDGES) + 1)}")
    for group, members in (*groups.items(), ("all", outcomes)):
        counts = [sum(is_counted(member.right[judge]) for member in members) for judge in JUDGES]
        cells = [
            f"{count} ({count / len(members):.1%})" if group == "all" else str(count) for count in counts
        ]
        print(f"| {group} | {len(members)} | {' | '.join(cells)} |")


def report(sources, seeds):
    outcomes = []
    for source in sources:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                outcomes += map(score, source(Path(folder), seed))
    faulty = [outcome for outcome in outcomes if outcome.case.is_culprit]
    print_table("Faults placed at the right operator", faulty, bool)
    print_table(
        "False alarms",
        [outcome for outcome in outcomes if not outcome.case.is_culprit],
        lambda right: not right,
    )
    known = [outcome for outcome in faulty if outcome.right["dbgext"] and outcome.case.causes]
    right = sum(outcome.cause in outcome.case.causes for outcome in known)
    unknown = sum(outcome.cause == "unknown" for outcome in known)
    print(
        f"\nCauses: {right} right, {unknown} unknown, {len(known) - right - unknown} other, of {len(known)}"
    )
    for outcome in outcomes:
        if not outcome.right["dbgext"]:
            print(f"missed: {outcome.summary}")
    for outcome in known:
        if outcome.cause not in (*outcome.case.causes, "unknown"):
            print(f"other cause: {outcome.summary}")


def main():
    parts = {
        "edges": ("Simulated, with edges", [functools.partial(simulated.cases, has_edges=True)]),
        "no-edges": ("Simulated, without edges", [simulated.cases]),
        "recorded": ("Recorded from real runtimes", recorded_sources()),
    }
    parser = argparse.ArgumentParser(prog="scripts/fault-scores", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[200, 201], metavar="SEED")
    parser.add_argument("--only", action="append", choices=parts, help="one part of the set; repeatable")
    given = parser.parse_args()
    for title, sources in map(parts.get, given.only or parts):
        print(f"\n# {title}", flush=True)
        report(sources, given.seeds)


main()
