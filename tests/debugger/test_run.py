"""`dbgext run` and `dbgext show`."""

import itertools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from harness import DBGEXT, TIMEOUT, dbgext, need_debugger
from serving import FILL, has_records, started, wait_until

from dbgext import RunWriter, open_run


def test_streams_environment_and_status_pass_through(run):
    script = "cat; env; echo error >&2; grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd; exit 7"
    options = {"input": "typed\n", "capture_output": True, "text": True, "env": {"PATH": os.environ["PATH"]}}
    bare = subprocess.run(["sh", "-c", script], **options)
    done = subprocess.run([*DBGEXT, *run, "--", "sh", "-c", script], **options)
    assert (done.returncode, done.stdout) == (7, bare.stdout)
    assert done.stderr.startswith("error\n") and "never loaded a known runtime" in done.stderr


def test_a_fatal_signal_passes_through(run, custom):
    assert dbgext(*run, *FILL, "--", custom, "crash", 11).returncode == -signal.SIGSEGV
    assert len(open_run("run")) == 2 and not open_run("run").complete


def test_a_signal_reaches_the_programs_handler(run, custom):
    with started(*DBGEXT, *run, *FILL, "--", custom, "serve") as process:
        wait_until(has_records)
        process.terminate()
        assert process.wait(TIMEOUT) == 42


def test_attach_records_steps_and_detaches(run, custom):
    with started(custom, "serve") as server:
        server.stdout.readline()
        assert dbgext(*run, *FILL, "--step", "1:3", "--pid", server.pid).returncode == 0
        assert "TracerPid:\t0" in Path(f"/proc/{server.pid}/status").read_text()
        time.sleep(0.1)
    assert server.returncode == 0
    assert [(each.step, each.name) for each in open_run("run")] == [
        (1, "first"),
        (1, "second"),
        (2, "first"),
        (2, "second"),
    ]


@pytest.mark.parametrize("state", [[], ["idle"]])
def test_an_attached_process_outlives_an_interrupt(run, custom, state):
    with started(custom, "serve", *state) as server:
        server.stdout.readline()
        with started(*DBGEXT, *run, *FILL, "--step", "0:", "--pid", server.pid) as process:
            wait_until(Path("run/run.json").exists if state else has_records)
            process.send_signal(signal.SIGINT)
            assert process.wait(TIMEOUT) == 0
            time.sleep(0.1)
            assert server.poll() is None
    assert server.returncode == 0 and open_run("run").info["finished"]
    assert "cut short" in open_run("run").gaps[0]


def test_filters_and_limits(custom, tmp_path, monkeypatch):
    need_debugger("gdb"), need_debugger("lldb"), monkeypatch.chdir(tmp_path)
    debuggers = itertools.cycle(["gdb", "lldb"])

    def record(*flags):
        words = ["--debugger", next(debuggers), *FILL, "--overwrite", *flags]
        assert dbgext("run", *words, "--", custom, "steps", 6).stdout == "result 0\n"
        recorded = open_run("run")
        assert sorted(path.name for path in Path("run").glob("*.npy")) == [r.file for r in recorded if r.file]
        return recorded

    assert [each.max for each in record("--op", "sec*", "--step", "2:4")] == [2.5, 3.5]
    assert [(each.max, each.file) for each in record("--stats-only", "--max-ops", 2)] == [
        (0, None),
        (0.5, None),
    ]
    last = record("--keep-last", 2)
    assert [last.load(each)[0] for each in last] == [4, 4.5, 5, 5.5] and last.complete
    limited = record("--budget", "2K")
    assert [each.file is not None for each in limited] == [True] * 3 + [False] * 9
    assert limited.records[-1].max == 5.5 and limited.complete and limited.info["budget"] == 2048


def test_a_full_disk_degrades_and_then_ends_the_recording(run, custom):
    limit = "import ctypes, resource as r; ctypes.CDLL(None).signal(25, 1); "
    limit += "r.setrlimit(r.RLIMIT_FSIZE, (20000,) * 2)"
    Path("script").write_text(f"{'python' if 'gdb' in run else 'script'} {limit}\n")
    done = dbgext(*run, *FILL, "-x", "script", "--", custom, "steps", 99, 9999)
    assert (done.returncode, done.stdout) == (0, "result 0\n")
    recorded = open_run("run")
    assert (
        10 < len(recorded) < 198
        and "only statistics" in recorded.gaps[0]
        and "ended early" in recorded.gaps[1]
    )


def test_run_json_has_settings_but_no_secrets(run, custom):
    settings = {"OMP_NUM_THREADS": "3", "ONEDNN_MAX_CPU_ISA": "AVX2", "FLAGS_x": "1"}
    dbgext(
        *run, *FILL, "--", custom, "steps", 1, env={**settings, "PASSWORD": "hush", "FLAGS_api_key": "hush"}
    )
    info = open_run("run").info
    assert info["command"] == [str(custom), "steps", "1"] and "hush" not in json.dumps(info)
    environment = info["environment"]
    assert settings.items() <= environment["settings"].items()
    assert environment["kernel"] == os.uname().release and "sse2" in environment["isa"]


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
        ("GLOBAL_PROC_RANK", "PROC_WORLD_SIZE"),
    ],
)
def test_each_rank_has_a_folder(custom, tmp_path, rank, size):
    dbgext("run", *FILL, "--", custom, "steps", 1, env={rank: "1", size: "2"}, cwd=tmp_path)
    assert len(open_run(tmp_path / "run/rank_1")) == 2
    assert open_run(tmp_path / "run").gaps == ["only 1 of 2 ranks were recorded"]


def test_script(run, custom):
    Path("script").write_text("break-seq fill x3 then return\ncontinue\ntensor-dump out third.npy\n")
    done = dbgext(*run, "--trace", "none", "-x", "script", "--", custom, "steps", 3, 2)
    assert (done.returncode, done.stdout) == (0, "result 0\n"), done.stderr
    assert np.load("third.npy").tolist() == [1, 1]
    Path("script").write_text("tensor-print nowhere\n")
    assert dbgext(*run, "--trace", "none", "-x", "script", "--", custom, "steps", 1).returncode == 125


def test_own_failures_are_125_and_run_nothing(run):
    RunWriter("taken").close()
    for words, cause in (
        (["--", "no-such-program"], "not an executable program"),
        (["--pid", "99999999"], "no process"),
        ([], "either a program or --pid"),
        (["--", "srun", "x.py"], "not its children"),
        (["-o", "taken", "--", "echo", "ran"], "already holds a run"),
        (["--frobnicate", "--", "echo", "ran"], "unrecognized"),
    ):
        done = dbgext(*run, *words)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (
            125,
            "",
            1,
        ) and cause in done.stderr


def test_show(tmp_path):
    with RunWriter(tmp_path / "run") as writer:
        writer.add("fine", np.int8([1, 2, 6]), source="/a/model.py:3")
        writer.add("bad\x1b[2J", np.float32([[1, np.inf], [np.nan, 3]]))
    lines = dbgext("show", tmp_path / "run").stdout.splitlines()
    assert lines[1].split() == ["0", "0", "fine", "int8", "[3]", "1", "6", "3", "0", "0", "model.py:3"]
    assert lines[3:] == [
        r"first NaN: 1 bad\x1b[2J at [1, 0], step 0",
        r"NaN first shows at bad\x1b[2J, step 0",
        "2 tensors; the run is complete",
    ]
    shown = json.loads(dbgext("show", tmp_path / "run", "--json").stdout)
    assert shown["first_nan"] == shown["tensors"][1] and shown["first_nan"]["mean"] == 2
    file = tmp_path / "run" / shown["first_nan"]["file"]
    assert "NaN 1 (first at [1, 0])" in dbgext("show", file).stdout
    assert json.loads(dbgext("show", file, "--json").stdout)["first_nan"]["inf"] == 1
    assert dbgext("show", tmp_path / "nothing").returncode == 2
