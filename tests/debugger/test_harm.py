"""The program comes first: its signals, its handlers and its life. DBGEXT_TEST_MISHAPS=200 runs more."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import DBGEXT, TIMEOUT, dbgext, need_debugger, results
from serving import children, family, has_records, is_running, started, wait_until

from dbgext import open_run
from dbgext.runs.gaps import GapCode

FILL = ["-o", "run", "--at", "fill", "--out", "out", "--shape", "1"]
ATTACH = [*FILL, "--step", "0:", "--pid"]
SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "USR1", "ALRM", "RTMIN")]


@pytest.fixture
def signals(build):
    return build("signals.cc", "-O2")


def was_cut():
    return GapCode.UNFINISHED in [gap.code for gap in open_run("run").gaps]


def last_words(process):
    Path("stop").touch()
    return results(process.communicate(timeout=TIMEOUT)[0]), process.returncode


def python_line(run, code):
    return f"{'python' if 'gdb' in run else 'script'} {code}\n"


def test_each_signal_comes_once_whether_sent_to_dbgext_or_to_its_group(run, signals):
    command = [*DBGEXT, *run, *FILL, "--", signals, "serve"]
    with started(*command, start_new_session=True) as process:
        wait_until(has_records)
        for send in (os.killpg, os.kill):
            for number in SIGNALS:
                send(process.pid, number)
            wait_until(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text())
            time.sleep(0.5)
        counts = [f"result signal {number} came 2 times" for number in sorted(map(int, SIGNALS))]
        assert last_words(process) == ([*counts, "result done"], 0)
    assert open_run("run").complete


def test_a_suspended_dbgext_goes_on_and_sends_no_signal_of_its_own(run, signals):
    with started(*DBGEXT, *run, *FILL, "--", signals, "serve") as process:
        wait_until(has_records)
        for number in (signal.SIGUSR1, signal.SIGSTOP, signal.SIGCONT):
            time.sleep(0.7)  # longer than it waits for a signal
            os.kill(process.pid, number)
        time.sleep(0.2)
        assert last_words(process) == ([f"result signal {signal.SIGUSR1:d} came 1 times", "result done"], 0)


def test_the_programs_own_sigtraps_reach_its_handler(run, signals):
    done = dbgext(*run, *FILL, "--", signals, "sigtrap")
    assert results(done.stdout) == ["result signal 5 came 3 times", "result done"]
    assert [each.max for each in open_run("run")] == [1, 2, 3, 4] and open_run("run").complete


@pytest.mark.parametrize("closed", ["2>&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_streams_that_are_closed_stay_closed_and_stop_nothing(run, closed):
    program = ["sh", "-c", "exec 9>listing; ls /proc/$$/fd >&9; exit 7"]
    listings = []
    for command in (program, [*DBGEXT, *run, "--", *program]):
        assert (
            subprocess.run(["sh", "-c", f'exec "$@" {closed}', "-", *command], timeout=TIMEOUT).returncode
            == 7
        )
        listings.append(Path("listing").read_text())
    assert listings[0] == listings[1]


def test_a_killed_dbgext_leaves_the_program_running_and_the_run_cut(run, signals):
    with started(*DBGEXT, *run, *FILL, "--fpe", "--", signals, "serve") as process:
        wait_until(has_records)
        _program, *others = family(process.pid)
        process.kill()
        wait_until(lambda: not any(map(is_running, others)))
        assert last_words(process)[0] == ["result done"] and was_cut()


def test_an_idle_process_that_blocks_every_signal_is_let_go(run, signals):
    with started(signals, "deaf") as server:
        server.stdout.readline()
        with started(*DBGEXT, *run, *ATTACH, server.pid) as process:
            wait_until(Path("run/run.json").exists)
            time.sleep(0.3)
            os.kill(children(process.pid)[0], signal.SIGTERM)
            assert process.wait(TIMEOUT) == 0
        assert last_words(server) == (["result done"], 0) and was_cut()


def test_a_signal_to_a_debugger_that_is_still_starting_is_not_lost(run, signals):
    with started(signals, "serve") as server:
        server.stdout.readline()
        with started(*DBGEXT, *run, *ATTACH, server.pid) as process:
            wait_until(lambda: children(process.pid))
            os.kill(children(process.pid)[0], signal.SIGTERM)
            assert process.wait(TIMEOUT) == 0
        assert last_words(server) == (["result done"], 0) and was_cut()


def test_a_program_that_dies_during_a_stop_ends_the_debugger(run, signals):
    """GDB's `continue` then fails for ever, without noticing the death."""
    pid = "gdb.selected_inferior().pid" if "gdb" in run else "lldb.debugger.GetSelectedTarget().process.id"
    kill = python_line(run, f"import os, time; os.kill({pid}, 9); time.sleep(0.3)")
    Path("script").write_text(f"break-seq fill x9\ncontinue\n{kill}")
    done = dbgext(*run, *FILL, "-x", "script", "--", signals, "serve")
    assert done.returncode == -signal.SIGKILL and "hung" not in done.stderr and was_cut()


@pytest.mark.parametrize("hang", ["time.sleep(999)", "ctypes.PyDLL(None).sleep(999)"])
def test_the_watchdog_ends_a_hung_debugger_and_the_process_lives(run, signals, hang, monkeypatch):
    monkeypatch.setenv("DBGEXT_WATCHDOG", "1")
    Path("script").write_text(python_line(run, f"import ctypes, time; open('hung', 'w'); {hang}"))
    with started(signals, "serve") as server:
        server.stdout.readline()
        with started(*DBGEXT, *run, "-x", "script", *ATTACH, server.pid) as process:
            wait_until(Path("hung").exists)
            debuggers = family(process.pid)
            process.terminate()
            assert process.wait(TIMEOUT) == 125
            wait_until(lambda: not any(map(is_running, debuggers)))
            time.sleep(0.1)
        assert last_words(server) == (["result done"], 0) and was_cut()


def test_fpe_leaves_long_double_code_as_it_was(run, signals):
    done = dbgext(*run, "--fpe", "--", signals, "x87")
    assert (done.returncode, done.stdout) == (0, subprocess.check_output([signals, "x87"], text=True))
    assert "long double code raised invalid" in done.stderr


def test_fpe_keeps_the_handler_of_a_thread_that_blocks_or_ignores_sigfpe(run, signals):
    done = dbgext(*run, "--fpe", "--", signals, "blocked")
    assert results(done.stdout) == ["result signal 8 came 1 times", "result done"]
    assert (
        "1 traps at 1 sites" in done.stderr and "when_unblocked" in done.stderr and "not armed" in done.stderr
    )


@pytest.mark.parametrize(("level", "mode"), [("-O0", ""), ("-O2", ""), ("-O2", "stored"), ("-O2", "summed")])
def test_a_nan_in_a_vector_is_a_finding_only_if_it_is_used(run, build, level, mode):
    program = [build("lanes.cc", level), *mode.split()]
    done = dbgext(*run, "--fpe", "--", *program)
    assert (done.returncode, done.stdout) == (66 if mode else 0, subprocess.check_output(program, text=True))
    assert done.stderr.partition("nothing was seen to use")[2].count("invalid operation") == 3


@pytest.mark.parametrize("seed", range(int(os.environ.get("DBGEXT_TEST_MISHAPS", "4"))))
def test_a_seeded_kill_or_signal(signals, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, name, is_attached = random.Random(seed), ("gdb", "lldb")[seed % 2], seed // 2 % 2 == 0
    need_debugger(name)
    victim = chance.choice(["dbgext", "debugger", "program"])
    number = chance.choice([*SIGNALS, signal.SIGQUIT, signal.SIGSEGV])
    if victim == "program" or (victim == "dbgext" and (not is_attached or chance.random() < 0.4)):
        number = signal.SIGKILL
    command = [*DBGEXT, "run", "--debugger", name, *chance.choice([[], ["--fpe"]])]
    with contextlib.ExitStack() as stack:
        if is_attached:
            owner = stack.enter_context(started(signals, "serve"))
            owner.stdout.readline()
            process = stack.enter_context(started(*command, *ATTACH, owner.pid))
        else:
            process = owner = stack.enter_context(started(*command, *FILL, "--", signals, "serve"))
        if is_attached and victim != "program" and chance.random() < 0.4:  # perhaps while it attaches
            wait_until(lambda: children(process.pid))
            time.sleep(chance.uniform(0, 1))
        else:
            wait_until(has_records)
            time.sleep(chance.uniform(0, 0.2))
        program, debugger = ([owner.pid] * is_attached + children(process.pid))[:2]
        helpers = set(family(process.pid)) - {program}
        os.kill({"dbgext": process.pid, "debugger": debugger, "program": program}[victim], number)
        wait_until(lambda: not is_running(debugger))
        time.sleep(0.05)
        assert last_words(owner)[0] == ([] if victim == "program" else ["result done"])
        assert process.wait(TIMEOUT) in (0, -signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, helpers)))
    assert was_cut()
