"""Recording a program that keeps running."""

import contextlib
import subprocess
import time
from pathlib import Path

from harness import TIMEOUT

FILL = ["-o", "run", "--at", "fill", "--name", "name", "--out", "out", "--step-at", "model"]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_records():
    return Path("run/manifest.jsonl").exists() and Path("run/manifest.jsonl").stat().st_size > 2000


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            Path("stop").touch()
            try:
                process.wait(TIMEOUT)
            finally:
                process.kill()


def children(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid):
    with contextlib.suppress(OSError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def family(pid):
    """Every descendant."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return found + [each for child in found for each in family(child)]
