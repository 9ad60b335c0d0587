"""Where a part of an optimised x86-64 function, such as an inlined call, begins and ends.

A compiler scatters such a part's instructions among its neighbours'. Tensors lie in memory, so only loads,
stores, calls and branches count. The part is all that lies between those, up to a neighbour's call or branch.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.native.x86 import memory_operand, split_operands
from dbgext.support.errors import DbgextError

_PREFIXES = re.compile(r"^((notrack|bnd|lock|xacquire|xrelease|rep\w*|rex[\w.]*|data16|addr32|[c-gs]s)\s+)+")
_NO_ACCESS = re.compile(r"lea|nop|prefetch")
_ONLY_READS = re.compile(r"cmp[bwlq]?$|test|bt[wlq]?$|push|i?div|i?mul|f(?!i?st|nst)|v?ldmxcsr")
_ONLY_WRITES = re.compile(r"v?(p?mov|p?extr|maskmov|cvtps2ph)|set|stos|fi?st")
_ENDS = re.compile(r"ret|ud2|hlt|int3")
_PADDING = re.compile(r"nop|xchg\w* %ax,\s*%ax")


class Instruction(NamedTuple):
    successors: tuple[int, ...]
    loads: bool = False  # neither of these two counts a fixed slot of the stack, where registers are spilled
    stores: bool = False
    stores_in_frame: bool = False
    calls: bool = False
    branches: bool = False
    returns: bool = False
    is_padding: bool = False

    @property
    def accesses(self) -> bool:
        return self.loads or self.stores or self.calls

    @property
    def directs(self) -> bool:
        return self.calls or self.branches or self.returns


class Piece(NamedTuple):
    """Code that runs without a break."""

    body: frozenset[int]
    entries: list[tuple[int, ...]]  # for each way in, the part's own instructions that lead to the body
    exits: frozenset[int]  # the first instructions after the body


def _decoded(text: str, following: int, frame_registers: tuple[str, ...]) -> Instruction:
    text = _PREFIXES.sub("", text.partition("<")[0].strip())
    mnemonic, operands = split_operands(text)
    if mnemonic.startswith("call"):
        return Instruction((following,), calls=True)
    if _ENDS.match(mnemonic):
        return Instruction((), returns=True)
    if mnemonic.startswith("j"):
        target = (int(operands[0], 16),) if re.fullmatch(r"0x[0-9a-f]+", operands[0]) else ()
        if mnemonic.startswith("jmp"):
            return Instruction(target, branches=not target)
        return Instruction((*target, following), branches=True)
    place = None if _NO_ACCESS.match(mnemonic) else memory_operand(text)
    if place is None:
        return Instruction((following,), is_padding=bool(_PADDING.match(text)))
    stores = memory_operand(operands[-1]) is not None and not _ONLY_READS.match(mnemonic)
    if place.base in frame_registers and not place.index_register:
        return Instruction((following,), stores_in_frame=stores)
    is_constant = place.base == "rip"  # often loaded long before it is needed
    return Instruction((following,), not (is_constant or (stores and _ONLY_WRITES.match(mnemonic))), stores)


def _read_function(process: Debuggee, start: int) -> dict[int, Instruction]:
    module = process.module_at(start)
    symbol = module.symbol_at(start) if module else None
    assert module and symbol
    code: dict[int, Instruction] = {}
    frame_registers: tuple[str, ...] = ("rsp",)
    for part in (symbol, *module.matching(re.escape(symbol.name).replace("\\.", ".") + r".cold.*")):
        pc = part.address
        while pc < part.address + part.size:
            text, length = process.host.instruction(pc)
            frame_registers += ("rbp",) if re.fullmatch(r"movq? %rsp,\s*%rbp", text) else ()
            code[pc] = _decoded(text, pc + length, frame_registers)
            pc += length
    reached: set[int] = {
        each for instruction in code.values() if not instruction.is_padding for each in instruction.successors
    }
    for pc, instruction in list(code.items()):
        inside = tuple(each for each in instruction.successors if each in code)
        if instruction.is_padding and pc not in reached and pc != start:
            del code[pc]
        elif inside != instruction.successors:  # a jump to another function is a tail call
            code[pc] = instruction._replace(successors=inside, calls=True)
        else:
            reached.update(inside)
    return code


def function_around(process: Debuggee, pc: int) -> Mapping[int, Instruction]:
    """The instructions of the function that holds an address, with its cold part."""
    if process.architecture != "x86_64":
        raise DbgextError("its code can be followed only on x86-64")
    module = process.module_at(pc)
    symbol = module.symbol_at(pc) if module else None
    if module is None or symbol is None:
        raise DbgextError("the function around it is not in the symbol table")
    start = module.find(symbol.name.partition(".cold")[0]) if ".cold" in symbol.name else None
    key = ("instructions", start or symbol.address)
    if key not in process.cache:
        process.cache[key] = _read_function(process, key[1])
    code: dict[int, Instruction] = process.cache[key]
    return code


def _reachable(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        new = set(neighbours(waiting.pop())) - seen
        seen |= new
        waiting += new
    return seen


def is_in_loop(code: Mapping[int, Instruction], pc: int) -> bool:
    return pc in _reachable(code[pc].successors, lambda each: code[each].successors)


def _stray_branches(
    code: Mapping[int, Instruction], anchors: set[int], before: Mapping[int, list[int]]
) -> set[int]:
    """Return the branches that debug info gives to a neighbour, although they only lead on inside the part.

    They lie between its instructions with no store or call of a neighbour on the way, are reached from
    nowhere else, and end no loop around it.
    """
    free = {
        pc for pc, each in code.items() if pc in anchors or not (each.stores or each.calls or each.returns)
    }

    def after(starts: Iterable[int]) -> set[int]:
        return _reachable(starts, lambda pc: free.intersection(code[pc].successors))

    def ahead_of(starts: Iterable[int]) -> set[int]:
        return _reachable(starts, lambda pc: free.intersection(before[pc]))

    while True:
        between = after(anchors) & ahead_of(anchors)
        found = {pc for pc in between if code[pc].branches and pc not in anchors}
        loops = {pc: after([pc]) & ahead_of([pc]) for pc in found}
        ends = {
            pc for pc, loop in loops.items() if len(loop) > 1 and not loop.issuperset(code[pc].successors)
        }
        shared = {pc for pc in between - anchors if not between.issuperset(before[pc])} if not ends else set()
        if not (ends or shared):
            return found
        free -= ends or shared


def pieces_of(code: Mapping[int, Instruction], own: set[int], joins: bool = False) -> list[Piece]:
    """The pieces of the part whose instructions are `own`. One that touches no memory is left out.

    With `joins`, a neighbour's branch that merely leads on inside the part does not end a piece.
    """
    before: dict[int, list[int]] = defaultdict(list)
    for pc, instruction in code.items():
        for each in instruction.successors:
            before[each].append(pc)
    anchors = {pc for pc in own if code[pc].accesses or code[pc].branches}
    anchors |= _stray_branches(code, anchors, before) if joins else set()
    passable = {pc for pc, instruction in code.items() if pc in anchors or not instruction.directs}
    between = _reachable(anchors, lambda pc: passable.intersection(code[pc].successors))
    between &= _reachable(anchors, lambda pc: passable.intersection(before[pc]))

    def lead_in(pc: int | None, first: int) -> tuple[int, ...]:
        way = [first]
        while pc in passable and pc not in way and not code[pc].stores:
            way.append(pc)
            pc = before[pc][0] if len(before[pc]) == 1 else None
        while first not in own:  # only at its own instructions are the part's variables in scope
            first = code[first].successors[0]
        return (*(each for each in way[:0:-1] if each in own), first)

    def piece_at(start: int) -> Piece:
        body = _reachable([start], lambda pc: between.intersection([*code[pc].successors, *before[pc]]))
        ways = {lead_in(each, pc) for pc in body for each in before[pc] if each not in body}
        # The function's first instruction, and the cases of a switch, are reached from elsewhere.
        ways |= {(pc,) for pc in body if pc == next(iter(code)) or not before[pc]}
        exits = {each for pc in body for each in code[pc].successors} - body
        return Piece(frozenset(body), sorted(ways), frozenset(exits))

    pieces: list[Piece] = []
    for pc in sorted(own):
        if code[pc].accesses and not any(pc in piece.body for piece in pieces):
            pieces.append(piece_at(pc))
    return pieces
