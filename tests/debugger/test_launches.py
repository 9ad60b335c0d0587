"""The recorder inside the process follows a child whatever its environment, and leaves that as it was."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT, dbgext, need_program

from dbgext import open_run
from dbgext.capture.sources.shim.session import open_session
from dbgext.runs.gaps import GapCode

WAYS = "execl execle execlp execv execve execvp execvpe fexecve posix_spawn posix_spawnp system popen"
IS_PRELOADED = "grep -q dbgext-preload /proc/self/maps && echo preloaded"


@pytest.fixture
def session():
    with open_session() as opened:
        yield opened


def printed(*command, **variables):
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT, "check": True}
    done = subprocess.run(command, env={**os.environ, **variables}, **options)
    return done.stdout + done.stderr


def compile_c(source, output, *flags):
    subprocess.run([need_program("gcc"), "-xc", "-", "-o", output, *flags], input=source.encode(), check=True)
    return str(output)


@pytest.mark.parametrize("way", WAYS.split())
def test_a_child_is_followed_and_sees_its_own_environment(session, build, way):
    script = f"echo $0 'a  b'; env; LD_PRELOAD=libm.so.6 env; LD_PRELOAD= bash -c env; {IS_PRELOADED}; true"
    command = build("launches.c"), way, script
    assert printed(*command, **session.variables()) == printed(*command) + "preloaded\n"
    assert os.path.realpath(shutil.which("env")) in session.noted("loaded") and not session.gaps(None, None)


def test_a_static_launcher_passes_the_variables_on(session, build):
    command = "env", "-i", build("launches.c", "-static"), "inherited", IS_PRELOADED
    assert printed(*command, **session.variables()) == "preloaded\n" and not session.gaps(None, None)


def test_a_static_program_with_a_runtime_is_a_gap(session, tmp_path):
    program = compile_c("const char* GGML_OP_NAME[1]; int main() {}", tmp_path / "engine", "-static")
    printed("env", "-i", program, **session.variables())
    (gap,) = session.gaps(None, None)
    assert "ggml is linked into engine" in gap


def test_a_child_with_a_sanitiser_still_starts(session, tmp_path):
    program = compile_c('int main() { __builtin_puts("ran"); }', tmp_path / "checked", "-fsanitize=address")
    assert printed("env", "-i", program, **session.variables()) == "ran\n"


SLOW_LAUNCHER = """
#include <time.h>
#include <unistd.h>
int main(int count, char** words) {
  while (clock() < CLOCKS_PER_SEC / 4) {}
  execv(words[1], words + 1);
}
"""
WAITS = f"{sys.executable} -c 'import time; time.sleep({TIMEOUT})'"


@pytest.mark.parametrize(
    "child",
    [f"env -i {WAITS}", f"./launcher {WAITS}", "(read line <> pipe; true)"],
    ids=["started", "still starting", "only forked"],
)
def test_a_child_that_may_yet_run_operators_is_a_gap(tmp_path, child):
    compile_c(SLOW_LAUNCHER, tmp_path / "launcher")
    os.mkfifo(tmp_path / "pipe")
    script = f"exec >&- 2>&-; {child} & echo $! > ids; sleep {TIMEOUT} & echo $! >> ids"
    dbgext("run", "--recorder", "inprocess", "-o", "run", "--", "sh", "-c", script, cwd=tmp_path)
    interpreter, sleep = map(int, Path(tmp_path, "ids").read_text().split())
    for pid in (interpreter, sleep):
        os.kill(pid, signal.SIGKILL)
    (gap,) = (each for each in open_run(tmp_path / "run").gaps if each.code == GapCode.UNFOLLOWED)
    assert f"process {interpreter} " in gap
