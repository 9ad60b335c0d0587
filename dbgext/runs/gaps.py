"""Gap: one reason why a run is incomplete."""

from __future__ import annotations

import enum


class GapCode(str, enum.Enum):
    UNFINISHED = "unfinished"  # the recording or the program was cut short
    DAMAGED = "damaged"  # the run's own files are altered or missing
    UNREADABLE = "unreadable"  # some tensors could not be read; each one's record has its `error`
    NO_SPACE = "no_space"  # the disk or the budget ran out
    MISSED = "missed"  # operators went by unseen
    REFUSED = "refused"  # a runtime cannot be followed
    EMPTY = "empty"
    NO_RANK = "no_rank"  # a launcher's process is missing
    UNFOLLOWED = "unfollowed"  # a child process may have run operators unseen
    OF_A_RANK = "of_a_rank"  # repeats a gap of one of the run's ranks
    OTHER = "other"  # the release that wrote it gave no code, or one that this release does not know

    @classmethod
    def _missing_(cls, value: object) -> GapCode:
        return cls.OTHER


class Gap(str):
    """A sentence for people, with a code for programs."""

    code: GapCode

    def __new__(cls, text: str, code: GapCode = GapCode.OTHER) -> Gap:
        gap = super().__new__(cls, text)
        gap.code = code
        return gap
