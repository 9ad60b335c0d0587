"""What `dbgext run` says at its end, whichever recorder it took."""

from __future__ import annotations

from pathlib import Path

from dbgext.capture.folders import settle
from dbgext.cli.events import say
from dbgext.runs.gaps import Gap
from dbgext.support.wording import size_text

FINDING = 66  # the exit status


def report(folder: Path | None, status: str, gaps: list[Gap]) -> None:
    """Settles the folder. `status` is the first process's own summary, and `gaps` what no process saw."""
    if folder and settle(folder, gaps):
        from dbgext.api.opening import open_run  # too slow to import before every program

        run = open_run(folder)
        for part in run.ranks.values() or [run]:
            size = size_text(sum(each.stat().st_size for each in part.path.iterdir()))
            operators = part.info.get("operators", "some")
            say(f"{len(part)} tensors from {operators} operators in {part.path} ({size})")
        gaps = run.gaps
    else:
        say(status)
    for gap in gaps:
        say(f"warning: the run is incomplete: {gap}")
