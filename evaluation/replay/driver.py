"""Records a program and checks it, through the command line."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def checked(run: Path, command: Sequence[object]) -> dict[str, Any]:
    words = [sys.executable, "-m", "dbgext", "check", "--json", "--overwrite", "-o", run, "--", *command]
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode > 1 or json.loads((run / "run.json").read_text()).get("exit_status") != 0:
        sys.exit(f"checking {command} failed:\n{done.stderr[-4000:]}")
    run.with_name(f"{run.name}.json").write_text(done.stdout)
    return dict(json.loads(done.stdout))
