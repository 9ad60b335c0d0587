"""The layout of the events that a shim puts in its queue. shared/channel.h and each shim write them."""

from __future__ import annotations

import enum
import mmap
import struct
from typing import Annotated, NamedTuple, get_type_hints

WAITS = 1 << 8  # in an event's kind
IN_DOUBT = -2  # for a tensor that another stream may still be writing


class Event(enum.IntEnum):
    BYTES = 0
    WAIT = 1
    LOCATE = 2
    ENTER = 3
    LEAVE = 4
    STEP = 5
    RESULT = 6
    STARTED = 7  # a collective's Work
    WAITED = 8
    REMARK = 9
    SAVED = 10  # a tensor is being pickled
    MISSED = 11
    UPDATING = 12  # asks whether an optimiser's update begins
    DUE = 13  # the place, in the order of events, of an earlier question
    ARRIVED = 14  # a collective's results, on a GPU
    COMPILE_METER = 15


class Fields:
    """A C struct without padding: each field's name, and its code for `struct`."""

    def __init__(self, **codes: str) -> None:
        self.codes = codes
        whole = struct.Struct("<" + "".join(codes.values()))
        self.size, self.read = whole.size, whole.unpack_from

    def only(self, *names: str, **other_codes: str) -> struct.Struct:
        """Return a reader of some fields, in the struct's order. Another code may read a field's start."""
        parts = []
        for name, code in self.codes.items():
            taken = other_codes.get(name, code if name in names else "")
            parts.append(f"{taken}{struct.calcsize(code) - struct.calcsize(taken)}x")
        return struct.Struct("<" + "".join(parts))


HEADER = Fields(kind="I", length="I")  # the length is that of the whole event


def event(**codes: str) -> Fields:
    """Return the fields with which an event begins. `read` skips its header."""
    return Fields(header=f"{HEADER.size}x", **codes)


BYTES = event(thread="Q", address="Q", length="Q")  # then the bytes
LOCATE = event(  # then JSON
    **dict.fromkeys(("site", "thread", "thread_pointer", "node", "caller", "is_captured"), "Q"),
    **dict.fromkeys(("roles", "arguments", "length"), "Q"),
)
OBJECT = event(thread="Q", thread_pointer="Q", python_object="Q")  # RESULT and SAVED
WORK = event(thread="Q", work="Q")  # STARTED
COMPILE_METER = event(architecture="Q", address="Q", capacity="Q")

# An event with tensors, such as ENTER, is a CALL, a TENSOR for each that it counts, a SITE, and JSON.
CALL = Fields(**HEADER.codes, number="Q", node="q", tensors="I", threw="I")
SITE = Fields(
    site="Q", thread="I", depth="H", is_replayed="H", device="h", architecture="h", stream="i", precision="Q"
)


class Reported(NamedTuple):
    """What an event says of one tensor."""

    address: Annotated[int, "Q"]  # of its storage
    handle: Annotated[int, "Q"]
    epoch: Annotated[int, "Q"]  # see shared/storages.h
    copy: Annotated[int, "Q"]  # where its bytes are kept as they were on entry, or 0
    # The rest is the Measurement of shared/measure.h.
    checksum: Annotated[int, "Q"]
    low: Annotated[bytes, "8s"]
    high: Annotated[bytes, "8s"]
    mean: Annotated[float, "d"]
    nan: Annotated[int, "q"]  # -1 if it was not measured, or IN_DOUBT
    inf: Annotated[int, "q"]
    negative_inf: Annotated[int, "q"]
    first_nan: Annotated[int, "q"]
    norm: Annotated[float, "d"]
    zeros: Annotated[int, "q"]
    outliers: Annotated[int, "Q"]
    sketch: Annotated[bytes, "256s"]


TENSOR = Fields(
    **{name: hint.__metadata__[0] for name, hint in get_type_hints(Reported, include_extras=True).items()}
)


def reported_at(buffer: mmap.mmap | memoryview, offset: int) -> Reported:
    return Reported._make(TENSOR.read(buffer, offset))
