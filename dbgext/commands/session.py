"""Session: what the commands of one debugger share."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from dbgext.host.base import Host, Watchpoint

if TYPE_CHECKING:
    from dbgext.native.lifecycle import Lifecycle
    from dbgext.probes.following import OperatorFollower
    from dbgext.probes.fpe import FpeTrap
    from dbgext.probes.recorder import DebuggerRecorder
    from dbgext.probes.sequence import Sequence
    from dbgext.record.activity import Activity
    from dbgext.record.recording import Recording


class Session:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.dumps: Recording | None = None
        self.trace: DebuggerRecorder | None = None
        self.sequence: Sequence | None = None
        self.trap: FpeTrap | None = None
        self.watches: list[Watchpoint] = []

    @cached_property
    def activity(self) -> Activity:
        from dbgext.record.activity import Activity

        return Activity()

    @cached_property
    def follower(self) -> OperatorFollower:
        from dbgext.probes.following import OperatorFollower

        return OperatorFollower(self.lifecycle)

    @cached_property
    def lifecycle(self) -> Lifecycle:
        from dbgext.native.lifecycle import Lifecycle

        return Lifecycle(self.host)
