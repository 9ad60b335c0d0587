"""Commands that run side by side. A test has them as parameters, and they start when the session does."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cuda_standin
from harness import DBGEXT, PROGRAMS, PYTHONPATH

from dbgext import open_run

# With `cpu` or `standin`, the tests themselves can be tried without a GPU.
DEVICE = os.environ.get("DBGEXT_TEST_DEVICE", "cuda")
MOST_SECONDS = 540 if DEVICE == "cuda" else 3600


def _program(job: str) -> list[str]:
    return [sys.executable, str(PROGRAMS / "gpu_job.py"), *job.replace("cuda", DEVICE).split()]


@dataclass(frozen=True)
class Recording:
    job: str  # the words of gpu_job.py
    flags: str = ""

    def __str__(self) -> str:
        return "-".join(f"{self.job} {self.flags}".replace("--", "").split())

    def command(self, tasks: "Tasks") -> list[str]:
        return [*DBGEXT, "run", "-o", "run", *self.flags.split(), "--", *_program(self.job)]


@dataclass(frozen=True)
class Bare:
    """A recording's program, without dbgext."""

    recording: Recording

    def __str__(self) -> str:
        return f"bare-{self.recording}"

    def command(self, tasks: "Tasks") -> list[str]:
        tasks.done(self.recording)  # so that it finds the kernels that autotuning chose there
        return _program(self.recording.job)


@dataclass(frozen=True)
class Answer:
    """What `diff` or `check` says."""

    verb: str
    recordings: tuple[Recording, ...]

    def __str__(self) -> str:
        return "-".join([self.verb, "-with-".join(map(str, self.recordings))])

    def command(self, tasks: "Tasks") -> list[str]:
        return [*DBGEXT, self.verb, "--json", *(str(tasks.run(each).path) for each in self.recordings)]


Task = Recording | Bare | Answer


class Tasks:
    def __init__(self, folder: Path) -> None:
        self._folder, self._deadline = folder, time.monotonic() + MOST_SECONDS
        self._cores = threading.Semaphore(max(1, len(os.sched_getaffinity(0)) - 2))
        self._threads = ThreadPoolExecutor(1000)  # most only wait
        self._started: dict[Task, Future] = {}
        self._starting = threading.Lock()
        self._running: set[int] = set()
        paths = os.pathsep.join([PYTHONPATH, os.environ["PYTHONPATH"]])
        self._variables = {**os.environ, "PYTHONPATH": paths}
        self._variables.update(cuda_standin.torch_environment() if DEVICE == "standin" else {})

    def folder(self, task: Task) -> Path:
        return self._folder / str(task)

    def start(self, task: Task) -> Future:
        with self._starting:
            if task not in self._started:
                self._started[task] = self._threads.submit(self._execute, task)
            return self._started[task]

    def _execute(self, task: Task) -> subprocess.CompletedProcess:
        for recording in getattr(task, "recordings", ()):
            self.start(recording)
        command, folder = task.command(self), self.folder(task)
        folder.mkdir()
        cache = self.folder(getattr(task, "recording", task)) / "inductor"
        variables = {**self._variables, "TORCHINDUCTOR_CACHE_DIR": str(cache)}
        with self._cores, open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as errors:
            assert time.monotonic() < self._deadline, f"no time was left for {task}"
            process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=out, stderr=errors, start_new_session=True
            )
            self._running.add(process.pid)
            try:
                process.wait(self._deadline - time.monotonic())
            finally:
                self._end(process.pid)
        printed = ((folder / name).read_text(errors="replace") for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(command, process.returncode, *printed)

    def _end(self, group: int) -> None:
        self._running.discard(group)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def close(self) -> None:
        self._deadline = 0
        for group in list(self._running):
            self._end(group)

    def done(self, task: Task) -> subprocess.CompletedProcess:
        return self.start(task).result()

    def printed(self, task: Task) -> str:
        done = self.done(task)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    @functools.cache  # noqa: B019
    def run(self, recording: Recording):
        self.printed(recording)
        return open_run(self.folder(recording) / "run")

    def said(self, answer: Answer) -> dict:
        done = self.done(answer)
        assert done.stdout, done.stderr[-3000:]
        return json.loads(done.stdout)
