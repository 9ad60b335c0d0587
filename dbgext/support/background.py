"""Running jobs on a second thread, such as a file's writes beside the reads that feed them."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
from collections.abc import Callable, Iterator

IN_FLIGHT = 3
Submit = Callable[[Callable[[], None]], None]


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that is started in here never takes the SIGCHLD that GDB waits for, nor the user's Ctrl-C."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGINT, signal.SIGWINCH})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Have NumPy load without threads, which would only spin. The program must not inherit that setting."""
    before = dict(os.environ)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def background_jobs() -> Iterator[Submit]:
    """Jobs run in order on another thread. When `submit` returns, fewer than IN_FLIGHT are unfinished."""
    from concurrent.futures import Future, ThreadPoolExecutor  # too slow to import for every load

    pending: collections.deque[Future[None]] = collections.deque()
    with ThreadPoolExecutor(1) as pool:

        def submit(job: Callable[[], None]) -> None:
            pending.append(pool.submit(job))
            if len(pending) == IN_FLIGHT:
                pending.popleft().result()

        with signals_blocked():
            submit(lambda: None)
        yield submit
        for job in pending:
            job.result()
