"""What `dbgext run` says at its end, whichever recorder it took."""

from __future__ import annotations

from pathlib import Path

from dbgext.capture.folders import settle
from dbgext.cli.events import say
from dbgext.runs.gaps import Gap

FINDING = 66  # the exit status


def report(folder: Path | None, status: str, gaps: list[Gap]) -> None:
    """Settles the folder. `status` is the first process's own summary, and `gaps` what no process saw."""
    if folder and settle(folder, gaps):
        from dbgext.api.opening import open_run  # too slow to import before every program

        run = open_run(folder)
        for part in run.ranks.values() or [run]:
            say(f"{len(part)} tensors from {part.info.get('operators', 'some')} operators in {part.path}")
        gaps = run.gaps
    else:
        say(status)
    for gap in gaps:
        say(f"warning: the run is incomplete: {gap}")
