"""`dbgext run` follows child processes, and they come to no harm."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from harness import DBGEXT, TIMEOUT, dbgext, results
from serving import FILL, family, is_running, started, wait_until

from dbgext import open_run
from dbgext.capture.folders import rank_of
from dbgext.runs.gaps import GapCode


def names(run):
    return [each.name for each in run]


def test_the_one_child_that_runs_a_model_has_the_folder(run, custom):
    script = (
        f"echo a | cat; env -i {custom} steps 2; ls /proc/self/fd; grep Sig[BI] /proc/self/status; exit 7"
    )
    alone = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    done = dbgext(*run, *FILL, "--", "bash", "-c", script)
    assert (done.returncode, done.stdout) == (7, alone.stdout)
    recorded = open_run("run")
    assert [each.max for each in recorded] == [0, 0.5, 1, 1.5] and recorded.complete, recorded.gaps
    assert recorded.info["command"][1:] == ["steps", "2"] and not list(Path("run").glob("*/"))


def test_a_fork_gets_a_folder_beside_its_parents(run, custom):
    done = dbgext(*run, *FILL, "--", custom, "fork")
    assert results(done.stdout) == ["result child 7", "result 0"]
    recorded = open_run("run")
    assert names(open_run("run/process_0")) == ["before", "after", "first", "second"]
    assert names(recorded.ranks[1]) == ["child"] and recorded.complete, recorded.gaps
    assert dbgext(*run, *FILL, "--", custom, "steps", 1).returncode == 125
    dbgext(*run, *FILL, "--overwrite", "--no-children", "--", custom, "fork")
    assert len(open_run("run")) == 4 and not list(Path("run").glob("*/"))
    assert "child processes are not traced" in open_run("run").info["notes"][0]


def test_a_launchers_children_are_ranks_and_one_that_is_killed_is_a_gap(run, custom):
    script = f"export WORLD_SIZE=3; RANK=1 {custom} crash 15 & RANK=0 {custom} steps 2; wait"
    assert dbgext(*run, *FILL, "--", "sh", "-c", script).returncode == 0
    assert [len(open_run(f"run/rank_{rank}")) for rank in (0, 1)] == [4, 2]
    killed, lacking = open_run("run").gaps
    assert killed.startswith("rank 1: the program did not exit") and "2 of 3 ranks" in lacking


def test_a_child_that_cannot_be_followed_is_a_gap(run, custom):
    assert dbgext(*run, *FILL, "--", custom, "raw-fork").returncode == 0
    assert [gap.code for gap in open_run("run").gaps] == [GapCode.UNFOLLOWED]


def test_children_run_on_and_multiply_after_dbgext_is_killed(run, custom):
    script = f"{custom} serve; {custom} fork; echo result end"
    with started(*DBGEXT, *run, *FILL, "--", "sh", "-c", script) as process:
        wait_until(lambda: any(each.stat().st_size for each in Path().glob("run/*/manifest.jsonl")))
        program, *others = family(process.pid)
        helpers = set(others) - set(family(program))
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, helpers)))
        Path("stop").touch()
        printed = results(process.communicate(timeout=TIMEOUT)[0])
    assert printed == ["result 0", "result child 7", "result 0", "result end"]
    assert not open_run("run").complete


def test_slurms_interactive_shell_is_no_rank():
    task = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0"}
    assert rank_of(task) == (0, 4)
    assert rank_of({**task, "SLURM_STEP_ID": "4294967290"}) is None  # salloc's
    pair = os.openpty()
    for stream, expected in ((pair[1], None), (subprocess.PIPE, (0, 4))):  # `srun --pty`, and an srun in it
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=stream) as first:
            assert rank_of({**task, "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(first.pid)}) == expected
            first.kill()
    list(map(os.close, pair))
