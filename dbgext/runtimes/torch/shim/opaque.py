"""Calls that have no schema: a user's Triton kernel, an extension's kernel, and a plain write."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.runs.kinds import Kind
from dbgext.runtimes.torch.compiled.kernels import may_use_tf32
from dbgext.runtimes.torch.compiled.pointers import Accesses
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text

# In the shim's declarations, so that a kernel is never taken for an operator of its name.
NAMESPACE = "kernel::"
_MOST_RESULTS = 1 << 14


class TritonSource(NamedTuple):
    uses_dot: bool = False  # one that may round to TF32
    stored: frozenset[str] = frozenset()  # the parameters that it may store to


@functools.lru_cache(maxsize=1024)
def triton_source(file: str, name: str) -> TritonSource:
    """Read a Triton kernel, and the functions of its file that it calls."""
    try:
        tree = ast.parse(read_text(Path(file)))
    except (DbgextError, OSError, SyntaxError):
        return TritonSource()
    functions = {each.name: each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)}
    if not (kernel := functions.get(name)):
        return TritonSource()
    accesses = Accesses(kernel, [each.arg for each in kernel.args.args], functions, {})
    return TritonSource(may_use_tf32(accesses.reached, {}), frozenset(accesses.stored))


def describe_kernel(call: Call, given: list[Operand]) -> list[Operand]:
    """Give a call its name and kind. Return its inputs, without the memory that held nothing yet."""
    call.op, call.kind = call.op.removeprefix(NAMESPACE), Kind.COMPILED
    return [each for each in given if not each.uninitialized]


def describe_write(call: Call, given: list[Operand], line_of: Callable[[int], str | None]) -> list[Operand]:
    """Do the same for a write. What was overwritten or freed keeps its edge, but its values are gone."""
    after, before = (line_of(call.arguments.pop(name)) for name in ("after", "before"))
    call.origin = call.origin._replace(between=(after, before) if after and before else None)
    marked = [each._replace(is_gone=not (each.parameter or "").startswith("read")) for each in given]
    return describe_kernel(call, marked)


class KernelOutputs:
    """Tells which of its tensors a kernel has written, by their checksums before and after."""

    def __init__(self) -> None:
        self._made: collections.OrderedDict[tuple[str, str], None] = collections.OrderedDict()

    def among(
        self, op: str, before: list[Operand], after: list[Operand], source: TritonSource
    ) -> list[Operand]:
        """Fresh memory often still holds the same result from the step before, and then shows no change.

        A kernel that has changed nothing still gets outputs, since that may be its fault.
        """
        earlier = {each.handle: each for each in before}

        def is_written(found: Operand) -> bool:
            was = earlier[found.handle]
            is_meant = was.parameter in source.stored and not (was.uninitialized or was.is_weight)
            if is_meant or not (was.measured and found.measured):
                return True
            is_made_again = was.uninitialized and (op, found.measured.checksum) in self._made
            return is_made_again or was.measured.checksum != found.measured.checksum

        fresh = [each for each in after if earlier[each.handle].uninitialized]
        others = [each for each in after if not earlier[each.handle].is_weight]
        written = list(filter(is_written, after)) or fresh or others
        for measured in (each.measured for each in written if each.measured):
            self._made[op, measured.checksum] = None
        while len(self._made) > _MOST_RESULTS:
            self._made.popitem(last=False)
        return [each._replace(slot=slot) for slot, each in enumerate(written)]
