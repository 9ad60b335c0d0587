"""Session: what the commands of one debugger share."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from dbgext.debugger.host.base import Host, Watchpoint

if TYPE_CHECKING:
    from dbgext.capture.activity import Activity
    from dbgext.capture.recording import Recording
    from dbgext.debugger.control.lifecycle import Lifecycle
    from dbgext.debugger.probes.following import OperatorFollower
    from dbgext.debugger.probes.fpe import FpeTrap
    from dbgext.debugger.probes.recorder import DebuggerRecorder
    from dbgext.debugger.probes.sequence import Sequence


class Session:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.dumps: Recording | None = None
        self.trace: DebuggerRecorder | None = None
        self.sequence: Sequence | None = None
        self.earlier_failure: str | None = None  # of a sequence that has been replaced
        self.detaches_when_done = False  # so the last stop of a sequence must not go on by itself
        self.trap: FpeTrap | None = None
        self.watches: list[Watchpoint] = []

    def sequence_failure(self) -> str | None:
        """Return why a script that ends now has failed."""
        reason = self.earlier_failure or (self.sequence.unmet() if self.sequence else None)
        return reason and f"break-seq failed: {reason}"

    @cached_property
    def activity(self) -> Activity:
        from dbgext.capture.activity import Activity

        return Activity()

    @cached_property
    def follower(self) -> OperatorFollower:
        from dbgext.debugger.probes.following import OperatorFollower

        return OperatorFollower(self.lifecycle)

    @cached_property
    def lifecycle(self) -> Lifecycle:
        from dbgext.debugger.control.lifecycle import Lifecycle

        return Lifecycle(self.host)
