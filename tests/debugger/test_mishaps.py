"""Kills, interrupts and rivals at random moments. DBGEXT_TEST_SEEDS runs more of them."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import DBGEXT, TIMEOUT, cold_cache, dbgext
from serving import FILL, children, has_records, is_running, started, wait_until

from dbgext import open_run

SEEDS = range(int(os.environ.get("DBGEXT_TEST_SEEDS", "1")))


def manifest_lines():
    return Path("run/manifest.jsonl").read_bytes().count(b"\n")


def check_values():
    recorded = open_run("run")
    assert not any(each.error for each in recorded.records[:-1])  # the program may die under the last read
    values = [recorded.load(each)[0] for each in recorded if not each.error]
    assert values == [n / 2 for n in range(len(values))]
    return recorded


def is_untouched(server):
    """No breakpoint is left in it, so it runs on and ends well."""
    status = Path(f"/proc/{server.pid}/status")
    wait_until(lambda: "TracerPid:\t0" in status.read_text())
    time.sleep(0.1)
    Path("stop").touch()
    return server.wait(TIMEOUT) == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("victim", ["program", "debugger"])
def test_a_kill_loses_nothing_that_was_written(run, custom, victim, seed):
    with started(*DBGEXT, *run, *FILL, "--", custom, "serve") as process:
        wait_until(has_records)
        time.sleep(random.Random(seed).uniform(0, 0.2))
        written = manifest_lines()
        os.kill(children(process.pid)[victim == "debugger"], signal.SIGKILL)
    assert process.returncode == (125 if victim == "debugger" else -signal.SIGKILL)
    assert len(check_values()) >= written
    assert "INCOMPLETE" in dbgext("show", "run").stdout


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_attached_process_outlives_dbgext_at_any_moment(run, custom, name, seed):
    with started(custom, "serve") as server:
        server.stdout.readline()
        with subprocess.Popen([*DBGEXT, *run, *FILL, "--step", "0:", "--pid", str(server.pid)]) as process:
            wait_until(lambda: children(process.pid))
            debugger = children(process.pid)[0]
            time.sleep(random.Random(seed).uniform(0, 1.5))
            process.send_signal(signal.Signals[name])
            assert process.wait(TIMEOUT) == {"SIGINT": 0, "SIGKILL": -signal.SIGKILL}[name]
        wait_until(lambda: not is_running(debugger))
        assert is_untouched(server)


@pytest.mark.parametrize("flags", [["-o", "/dev/null/run"], ["-x", "script"], ["--replace-from", "script"]])
def test_an_attached_process_outlives_an_error(run, custom, flags):
    Path("script").write_text("no-such-command\n")
    with started(custom, "serve") as server:
        server.stdout.readline()
        assert dbgext(*run, *FILL, "--fpe", *flags, "--pid", server.pid).returncode == 125
        assert is_untouched(server)


@pytest.mark.parametrize("seed", SEEDS)
def test_of_two_recordings_into_one_folder_one_is_refused(run, custom, seed):
    command = [*DBGEXT, *run, *FILL, "--overwrite", "--", custom, "serve"]
    with started(*command) as one, started(*command) as other:
        wait_until(lambda: has_records() and (one.poll(), other.poll()) != (None, None))
    assert sorted([one.returncode, other.returncode]) == [0, 125]
    assert check_values().complete


def test_recordings_share_a_cold_cache_and_take_a_folder_each(run, build, llama, tmp_path):
    program = build("ggml_graph.cc", "-g0", *llama)
    environment = {**os.environ, **cold_cache(tmp_path / "cache")}
    rivals = [subprocess.Popen([*DBGEXT, *run, "--", program], env=environment) for _ in range(3)]
    assert [each.wait(TIMEOUT) for each in rivals] == [0, 0, 0]
    for number in (1, 2, 3):
        recorded = open_run(f"dbgext-run-{number}")
        assert recorded.complete and recorded.load("sum").tolist() == [6] * 4
    assert list(Path("cache/dbgext/facts").iterdir()) and not list(Path("cache").rglob("*.partial"))
