"""Everything that a report says about a trap."""

from __future__ import annotations

import fnmatch
import itertools
import re

from dbgext.capture.activity import Running
from dbgext.capture.sink import OperatorSink
from dbgext.capture.sources.python.origins import Origins
from dbgext.capture.traps import Site, Trap
from dbgext.debugger.host.base import Thread
from dbgext.debugger.probes import fpu
from dbgext.debugger.probes.lanes import guilty_lanes, x87_lane
from dbgext.native.process import Process
from dbgext.native.stack import innermost_frame
from dbgext.support.demangle import short_name
from dbgext.tensor.view import TensorView, shape_text

_CALLERS = 8
_MATH_LIBRARY = re.compile(r"libm(vec)?[.-]|libsleef")
_MATH_HELPER = re.compile(r"intrin\.h:|/include/c\+\+/|^Sleef_|^_ZGV")


def sites_of(process: Process, thread: Thread, pc: int) -> list[Site]:
    frames = [frame.place for frame in itertools.islice(innermost_frame(process, thread).outward(), _CALLERS)]
    if process.function_at(pc) == process.function_at(frames[0]):  # otherwise an x87 trap has come late
        del frames[0]
    sites = []
    for address in (pc, *frames):
        module = process.module_at(address)
        sites += [Site(place, module.name if module else None) for place in process.places(address)]
        if short_name(sites[-1].place.function or "") == "main":
            break
    return sites


def _is_math_helper(site: Site) -> bool:
    names = (site.place.source or "", site.place.function or "")
    return bool(_MATH_LIBRARY.match(site.module or "") or any(map(_MATH_HELPER.search, names)))


def _index_at(view: TensorView, address: int) -> list[int] | None:
    low, high = view.byte_range()
    if not low <= address < high or any(view.blocking) or min(view.strides, default=0) < 0:
        return None
    index, rest = [0] * len(view.shape), (address - low) // view.dtype.size
    for axis in sorted(range(len(index)), key=lambda axis: -view.strides[axis]):
        if view.shape[axis] > 1 and view.strides[axis]:
            index[axis], rest = divmod(rest, view.strides[axis])
    return index if rest == 0 and all(n < size for n, size in zip(index, view.shape)) else None


def describe(process: Process, thread: Thread, trap: Trap, running: Running | None) -> None:
    trap.sites = sites_of(process, thread, trap.pc)
    trap.culprit = next((n for n, site in enumerate(trap.sites) if not _is_math_helper(site)), 0)
    if trap.is_late:
        trap.lanes = x87_lane(process.memory, thread, trap.instruction, fpu.x87_operand(thread))
    else:
        trap.lanes = guilty_lanes(process.memory, thread, trap.pc, trap.instruction, trap.kinds)
    if running is None:
        origins = Origins(process, OperatorSink())
        trap.user_line = origins.in_python(origins.python_stack(thread)).source
        return
    call, address = running.call, trap.lanes[0].address if trap.lanes else None
    trap.operator = f"{call.origin.scope}/{call.op}" if call.origin.scope else call.op
    trap.user_line = call.origin.source
    for each in running.inputs if address else []:
        if each.view and address and (index := _index_at(each.view, address)) is not None:
            trap.element = f"element {shape_text(index)} of input {each.slot}"


def is_ignored(trap: Trap, patterns: list[str]) -> bool:
    """A pattern names an address, or a function or library up to the first one outside libm."""
    names = [hex(trap.pc)]
    for site in trap.sites[: trap.culprit + 1]:
        function = short_name(site.place.function or "")
        names += [
            function,
            function.rpartition("::")[2],
            site.module or "",
            (site.module or "").partition(".")[0],
        ]
    wanted = [hex(int(each, 16)) if re.fullmatch(r"0x[0-9a-fA-F]+", each) else each for each in patterns]
    return any(fnmatch.fnmatchcase(name, pattern) for name in filter(None, names) for pattern in wanted)
