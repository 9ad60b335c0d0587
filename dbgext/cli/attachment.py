"""When a recording under `dbgext run --pid` ends, since its process may never."""

from __future__ import annotations

import argparse
import time
from typing import TYPE_CHECKING

from dbgext.support.errors import DbgextError

if TYPE_CHECKING:
    from dbgext.capture.feed import CallFeed

_STEPS = (0, 4)  # the rest of the step under way, and three whole ones
_CALLS = 100
_QUIET_SECONDS = 10
_CALLS_IN_A_STEP = 10_000  # far more than a hand-written engine makes


def _has_steps(arguments: argparse.Namespace) -> bool:
    return bool(arguments.step_at or not arguments.at)


def choose_limit(arguments: argparse.Namespace) -> None:
    """Give the flags a limit if they have none, and refuse one that cannot be reached."""
    first, end = arguments.step or (0, None)
    if not _has_steps(arguments) and (first or (end and not arguments.max_ops)):
        raise DbgextError("with --at alone no step ever begins or ends", "add --step-at, or use --max-ops")
    arguments.has_default_limit = not (arguments.step or arguments.max_ops)
    if arguments.has_default_limit:
        arguments.step, arguments.max_ops = (_STEPS, None) if _has_steps(arguments) else (None, _CALLS)


def is_endless(arguments: argparse.Namespace) -> bool:
    return not (arguments.max_ops or arguments.step[1])


def announcement(arguments: argparse.Namespace) -> str:
    """Return a line that says how long the recording will last."""
    if is_endless(arguments):
        return f"recording process {arguments.pid} until Ctrl-C"
    limits = [f"{arguments.max_ops} operators have run"] if arguments.max_ops else []
    limits += [f"step {arguments.step[1]} begins"] if arguments.step and arguments.step[1] else []
    hint = "; --step-at records whole steps" if arguments.has_default_limit and arguments.max_ops else ""
    return f"recording process {arguments.pid} until {' or '.join(limits)}, or Ctrl-C{hint}"


class Patience:
    """Gives up on a default limit for --at that the process shows no sign of reaching."""

    def __init__(self, arguments: argparse.Namespace, feed: CallFeed) -> None:
        self._arguments, self._feed = arguments, feed
        self._calls, self._time = 0, time.monotonic()

    def lost(self) -> str | None:
        """Return the reason to end the recording now, if there is one."""
        arguments, feed = self._arguments, self._feed
        if not (arguments.at and arguments.has_default_limit) or arguments.script:
            return None
        if feed.calls != self._calls or feed.open_calls:
            self._calls, self._time = feed.calls, time.monotonic()
        if arguments.step_at:
            is_lost = feed.calls > _CALLS_IN_A_STEP * (feed.steps_begun + 1)
            return (
                f"{_CALLS_IN_A_STEP:,} calls came without a step at {arguments.step_at}" if is_lost else None
            )
        is_lost = self._calls > 0 and time.monotonic() - self._time > _QUIET_SECONDS
        return f"no call came for {_QUIET_SECONDS} seconds" if is_lost else None
