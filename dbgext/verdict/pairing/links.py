"""What pairing gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dbgext.runs.record import Record
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement
from dbgext.verdict.pairing.windows import Offsets

LEFT_OUT = "left out by the mapping"


class Link(NamedTuple):
    """Two records that correspond."""

    ours: Record
    theirs: Record
    arrangement: Arrangement | None = AS_IT_IS  # None when no arrangement gives them one shape
    is_firm: bool = True  # names or structure say that these are one quantity, whatever their values
    is_mapped: bool = False  # the user said so
    is_extra: bool = False  # two results correspond, though the actual one has another partner by its values

    @property
    def is_part(self) -> bool:
        return self.arrangement is not None and self.arrangement.is_part

    @property
    def key(self) -> tuple[int, int]:
        return self.ours.seq, self.theirs.seq


class Placement(NamedTuple):
    """One step of a run whose input is a part of the input of a step of the other run."""

    our_step: int
    their_step: int
    link: Link  # of the two inputs
    offsets: Offsets


@dataclass(frozen=True)
class Pairing:
    links: tuple[Link, ...]  # in the actual run's order
    placements: tuple[Placement, ...] = ()
    # For each side, by seq: why a record has no pair although it might have had one.
    left_out: tuple[Mapping[int, str], Mapping[int, str]] = field(default_factory=lambda: ({}, {}))

    def without(self, reasons: Mapping[tuple[int, int], str]) -> Pairing:
        """Less some links, each given by its key."""
        ours, theirs = ({key[side]: why for key, why in reasons.items()} for side in (0, 1))
        return replace(
            self,
            links=tuple(link for link in self.links if link.key not in reasons),
            left_out=({**self.left_out[0], **ours}, {**self.left_out[1], **theirs}),
        )
