"""What optimised code still shows of an inlined call or a source line, and refusing when it is too little."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.locations import names_function
from dbgext.debugger.hooks.flow import Instruction, Piece, function_around, pieces_of
from dbgext.support.errors import DbgextError


class InlinedCall(NamedTuple):
    pieces: list[Piece]  # several when the compiler made copies of it
    has_calls: bool
    stray_frame_stores: bool  # so a tensor in the caller's own frame may not be complete at the exits
    own: frozenset[int]  # its instructions
    work: dict[int, Hashable]  # by entry, the lines that its piece runs; if two kinds run, they are halves


def _lines(process: Debuggee, addresses: Iterable[int]) -> frozenset[str | None]:
    return frozenset(process.places(pc)[0].source for pc in addresses)


def _whole_calls(
    process: Debuggee, code: Mapping[int, Instruction], own: set[int], reads: bool, writes: bool
) -> tuple[list[Piece], dict[int, Hashable]]:
    """Return one piece for each version of a call, and InlinedCall.work."""

    def loads(piece: Piece) -> list[int]:
        return [pc for pc in piece.body if code[pc].loads or code[pc].calls]

    def stores(piece: Piece) -> list[int]:
        return [pc for pc in piece.body if code[pc].stores or code[pc].calls]

    def working(pieces: list[Piece]) -> list[Piece]:
        """A piece that only loads was moved out of a loop in which those values do not change."""
        return [each for each in pieces if stores(each)] or ([] if writes else pieces)

    def work_of(piece: Piece) -> Hashable:
        return _lines(process, loads(piece)), _lines(process, stores(piece))

    found = pieces_of(code, own)
    must_load = reads or any(map(loads, found))
    # Copies are alike. A vectorised loop and the loop for its last elements share only their lines.
    if len({(work_of(each), len(loads(each)), len(stores(each))) for each in working(found)}) <= 1:
        others = [
            own.difference(*(each.body for each in found if each is not piece)) for piece in working(found)
        ]
        pieces = [piece for each in others for piece in working(pieces_of(code, each, joins=True))]
    else:
        pieces = working(pieces_of(code, own, joins=True))
    if not pieces or (must_load and not all(map(loads, pieces))):
        raise DbgextError("the optimiser keeps its tensors in registers")
    return pieces, {pc: work_of(piece) for piece in pieces for way in piece.entries for pc in way}


def inlined_calls_of(process: Debuggee, pc: int, location: str) -> list[tuple[int, int]]:
    """An address and a depth for each call of a function that is inlined into the one around `pc`."""
    try:
        addresses: Iterable[int] = function_around(process, pc)
    except DbgextError:
        addresses = [pc]
    found = {}
    for calls, address in {tuple(process.host.inlined_at(each)): each for each in addresses}.items():
        for depth, place in enumerate(process.places(address)[::-1]):
            if depth and names_function(location, place.function or ""):
                found[calls[:depth]] = address, depth
    return list(found.values())


def inlined_call(process: Debuggee, pc: int, depth: int, reads: bool, writes: bool) -> InlinedCall:
    """The call that is inlined at `pc`, `depth` levels inside the real function.

    `reads` and `writes` say whether inputs and outputs are wanted. Raises if their values cannot be known.
    """
    code, inlined_at = function_around(process, pc), process.host.inlined_at
    call = inlined_at(pc)[:depth]
    own = {each for each in code if inlined_at(each)[:depth] == call}
    if any(code[each].branches and not code[each].successors for each in own):
        raise DbgextError("it jumps through a table")
    pieces, work = _whole_calls(process, code, own, reads, writes)
    body = {each for piece in pieces for each in piece.body}
    if any(code[each].stores for each in body - own):
        raise DbgextError("the optimiser has mixed its code with its neighbours'")
    return InlinedCall(
        pieces,
        any(code[each].calls for each in body),
        any(code[each].stores_in_frame for each in own ^ body),
        frozenset(own),
        work,
    )


def _line_at(process: Debuggee, pc: int, depth: int) -> tuple[str, int]:
    """In the function that is `depth` levels inside the real one, if it is the same as at the line."""
    places = process.places(pc)[::-1]
    file, _, line = (places[depth].source or "" if depth < len(places) else "").rpartition(":")
    return file, int(line or 0)


def after_earlier_stores(process: Debuggee, pc: int, depth: int, line: int) -> int:
    """Where to read memory for a line that begins at `pc`: an earlier line's last store may come later."""
    code, call = function_around(process, pc), process.host.inlined_at(pc)[:depth]
    settled = pc
    while not code[pc].directs and code[pc].successors[0] > pc:
        if code[pc].stores or code[pc].stores_in_frame:
            if process.host.inlined_at(pc)[:depth] == call and 0 < _line_at(process, pc, depth)[1] < line:
                settled = code[pc].successors[0]
            elif code[pc].stores:
                break
        pc = code[pc].successors[0]
    return settled


def has_unseen_copies(process: Debuggee, pc: int, depth: int, line: int, seen: Iterable[int]) -> bool:
    """Debuggers stop at only one copy of a line in a loop that was unrolled."""
    code, inlined_at = function_around(process, pc), process.host.inlined_at
    call = inlined_at(pc)[:depth]
    same_call = {each for each in code if inlined_at(each)[:depth] == call}
    own = {each for each in same_call if _line_at(process, each, depth)[1] == line}
    writers = (
        tuple(
            sorted(str(process.places(each)) for each in piece.body if code[each].stores or code[each].calls)
        )
        for piece in pieces_of(code, own)
    )
    return max(Counter(filter(None, writers)).values(), default=0) > len(same_call.intersection(seen))
