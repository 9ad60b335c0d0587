"""The numbers that the writer and PyTorch's shim agree on. state.h and questions.h have the same."""

from __future__ import annotations

import enum

DUE_AT = 32  # a reply has the number of what is due from this bit up


class Mode(enum.IntFlag):
    IDLE = 1
    INPUTS = enum.auto()
    HUNTS = enum.auto()
    ALWAYS_WAITS = enum.auto()
    DROPS_STEPS = enum.auto()
    KEEPS_VALUES = enum.auto()


class Treatment(enum.IntFlag):
    """What the shim is to do at a site."""

    TRANSPARENT = 1  # no operator; those that it calls are at the top
    RECORDED = enum.auto()
    MEASURED = enum.auto()
    VALUES = enum.auto()
    KNOWN = enum.auto()  # for the rest of the step, whoever reads its outputs needs only the edge
    KNOWN_FOR_GOOD = enum.auto()
    WAITS_AT_START = enum.auto()
    WAITS_AT_END = enum.auto()
    BEGAN_STEP = enum.auto()
    SHOWS_INPUTS = enum.auto()
    COMPILING = enum.auto()  # it only serves the compiler, and is left out with all that it calls
    GENERATED = enum.auto()  # a module of torch.compile calls it
    ASKS_AGAIN = enum.auto()  # each time, since the writer reads its stack and must know the thread
    IN_OPTIMISER = enum.auto()  # with either of these the shim asks whether an update begins
    MAY_UPDATE_BY_HAND = enum.auto()
    HIDES_INPUTS = enum.auto()  # not even new weights are described
    COLLECTIVE = enum.auto()
    SCATTERS = enum.auto()  # its indices say which elements it writes
    WRITES_A_PART = enum.auto()  # a generated kernel does, which on the CPU is recorded alone
    READS_NO_VALUES = enum.auto()
    ALLOCATES = enum.auto()
    TAKES_IN_DATA = enum.auto()  # so it is no news that its input was written outside an operator
    OPAQUE = enum.auto()  # only a change in a tensor tells that it was written
    MAY_FINISH_A_LITERAL = enum.auto()


class Caller(enum.IntEnum):
    """What has brought the shim to a site."""

    DISPATCHER = 0
    GENERATED_CODE = 1
    OPAQUE_KERNEL = 2
    WRITE = 3
    REPLAY = 4


class Ask(enum.IntEnum):
    """The writer's questions, which it sends in place of a storage's length."""

    OUTERMOST_CALL = (1 << 64) - 1
    MIRROR = (1 << 64) - 2
    SHOW = (1 << 64) - 3  # to be measured with the Due event
