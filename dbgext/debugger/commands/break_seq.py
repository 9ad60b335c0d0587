"""break-seq."""

from __future__ import annotations

import re

from dbgext.debugger.commands.session import Session
from dbgext.debugger.probes.sequence import Sequence, parse_step


def _status(sequence: Sequence | None) -> str:
    if sequence is None:
        return "off"
    waiting = sequence.waiting_for()
    return f"waiting for {waiting}" if waiting else f"all {len(sequence.steps)} steps have happened"


def execute(session: Session, words: list[str]) -> None:
    def say(text: str) -> None:
        session.host.write(f"break-seq: {text}")

    if words not in ([], ["status"]):
        texts = re.split(r"(?:^|\s)then(?=\s|$)", " ".join(words))
        steps = [] if words == ["off"] else [parse_step(text) for text in texts]
        if session.sequence is not None:
            session.sequence.stop()
        session.sequence = None
        if steps:
            sequence = Sequence(session.lifecycle, session.follower, steps, say)
            sequence.start()
            session.sequence = sequence
    say(_status(session.sequence))
