"""The time and memory within which any input must be read or refused."""

import contextlib
import gc
import resource
import signal
import warnings
from pathlib import Path

CPU_SECONDS = 1
WAITING_SECONDS = 10  # by the clock, for what blocks without using the CPU
MEMORY = 512 << 20


class TooSlow(BaseException):
    """Not an Exception, so that nothing on the way catches it."""


def _give_up(number, frame):
    raise TooSlow


@contextlib.contextmanager
def limited():
    """A warning would reach the user's terminal with a line of our source, so it fails too."""
    timers = [
        (signal.ITIMER_VIRTUAL, signal.SIGVTALRM, CPU_SECONDS),
        (signal.ITIMER_REAL, signal.SIGALRM, WAITING_SECONDS),
    ]
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY
    with contextlib.ExitStack() as undo:
        gc.freeze()  # collecting what other tests left behind is not the parser's time
        undo.callback(gc.unfreeze)
        resource.setrlimit(resource.RLIMIT_AS, (cap if before[0] < 0 else min(cap, before[0]), before[1]))
        undo.callback(resource.setrlimit, resource.RLIMIT_AS, before)
        for timer, number, seconds in timers:
            undo.callback(signal.signal, number, signal.signal(number, _give_up))
            undo.callback(signal.setitimer, timer, 0)
            signal.setitimer(timer, seconds)
        caught = undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield
    shown = [each for each in caught if each.category in (RuntimeWarning, SyntaxWarning, UserWarning)]
    assert not shown, str(shown[0])
