"""tensor-diff."""

from __future__ import annotations

import contextlib
import copy
import os
from dataclasses import replace

from dbgext.api.opening import open_with
from dbgext.capture.environment import variables_of
from dbgext.capture.folders import rank_of
from dbgext.debugger.commands.counterpart import (
    Choice,
    Live,
    address_of,
    among,
    counterpart,
    only_one,
    records_named,
    split_member,
)
from dbgext.debugger.commands.operands import (
    find_tensor,
    found_anywhere,
    operand_named,
    readable_anywhere,
    tensor_expression,
)
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.values.expressions import TensorExpression, number_of
from dbgext.debugger.values.resolve import Pointer, ViewFlags, apply_flags, readable
from dbgext.numerics.derived import reshaped
from dbgext.numerics.pair import compare_tensors
from dbgext.report.pair import pair_text
from dbgext.runs.dump import Dump, Hints, tool_of
from dbgext.runs.formats.plain import RAW_SUFFIXES, TEXT_SUFFIXES, NeedsDtype
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError, printable
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView

_FILE_SUFFIXES = (".npy", ".npz", ".safetensors", ".gguf", ".onnx", ".linear.hex", ".linear.float")
# These could end an expression too, so they count only if the file exists.
_LIKELY_SUFFIXES = (
    *RAW_SUFFIXES,
    *TEXT_SUFFIXES,
    ".data",
    ".float",
    ".pt",
    ".pth",
    ".ckpt",
    ".pb",
    ".json",
    ".log",
)


def _is_file(word: str, path: str) -> bool:
    is_likely = "/" in path or path.lower().endswith(_LIKELY_SUFFIXES) or path != os.path.expanduser(word)
    is_marked = word.startswith("op:")
    return not is_marked and (path.lower().endswith(_FILE_SUFFIXES) or (is_likely and os.path.exists(path)))


class _Side:
    def __init__(self, session: Session, tensor: TensorExpression) -> None:
        self._session = session
        self.word = word = tensor.text
        self.flags = tensor.resolved_flags(session.host, session.host.evaluate)
        self._process: Debuggee | None = None
        self._file: Tensor | None = None
        self._run: Run | None = None  # until one of its tensors has been chosen
        self._path, self._member = split_member(word)
        self._is_shapeless = self._is_plain = False
        self.found: TensorView | Pointer = Pointer(0, None, "file")
        if not _is_file(word, self._path):
            try:
                process = Debuggee(session.host)
                self.found = found_anywhere(
                    session, lambda: find_tensor(session, process, tensor, self.flags)
                )
                self._process = process
                return
            except DbgextError:
                if not os.path.isdir(self._path):  # a variable hides a folder of the same name
                    raise
        with contextlib.suppress(NeedsDtype):  # the other side may lend one
            self._open()

    def _open(self) -> None:
        run = open_with(self._path, Hints(self.flags.dtype, self.flags.shape))
        if run.ranks:
            run = self._own_rank(run)
        records = run.records if self._member is None else records_named(run, self._member)
        if len(records) == 1:
            self._take(run, records[0])
        else:
            self._run = run

    def _own_rank(self, run: Run) -> Run:
        host = self._session.host
        rank = rank_of(variables_of(Debuggee(host))) if host.is_live else None
        if rank is None or rank[0] not in run.ranks:
            raise DbgextError(
                f"{run.path} holds several ranks", f"name one, as {run.path}/rank_{min(run.ranks)}"
            )
        return run.ranks[rank[0]]

    def _take(self, run: Run, record: Record) -> None:
        self._file = file = run.tensor(record)
        self.found = TensorView(1, file.shape, file.dtype)
        self._is_shapeless = isinstance(run, Dump) and record.seq in run.shapeless
        self._is_plain = tool_of(run) == "plain"
        if self._is_plain:  # its reader has applied them
            self.flags = replace(self.flags, shape=None, dtype=None)

    def _whole(self) -> Tensor:
        """Without the slice, which the tensors of a run do not have."""
        whole = copy.copy(self)
        whole.flags = replace(self.flags, index=None)
        return whole.tensor()

    def _as_live(self) -> Live:
        process = self._process
        found = operand_named(self._session, process, self.word) if process else None
        if not (found and process):
            return Live(self._member or self.word, self._whole)
        stop, named = found

        def inputs() -> list[Tensor]:
            readable_inputs: list[Tensor] = []
            for each in stop.tensors:
                with contextlib.suppress(DbgextError):
                    if (each.role, named.role) == ("input", "output"):
                        readable_inputs.append(readable(process, stop.view(each)))
            return readable_inputs

        return Live(self.word, self._whole, stop, named, inputs)

    def choose(self, other: _Side) -> None:
        """If this side holds several tensors, take the one that goes with the other side."""
        run, self._run = self._run, None
        if run is None:
            return
        records = run.records if self._member is None else records_named(run, self._member)
        if other._run is not None or (other._process is None and other._file is None):
            choice = Choice(only_one(run, records), "")
        elif self._member is None:
            choice = counterpart(run, other._as_live())
        else:
            choice = among(run, other._as_live(), records, "by name")
        self.word = address_of(run, choice.record)
        if choice.reason:
            step = f" (step {choice.record.step})" if any(each.step for each in run) else ""
            self._session.host.write(printable(f"counterpart: {self.word}{step}, found {choice.reason}"))
        self._take(run, choice.record)

    @property
    def value_dtype(self) -> DType | None:
        return self.found.dtype if isinstance(self.found, Pointer) else self.found.value_dtype

    def keep_fitting_flags(self, other: _Side) -> None:
        """Of flags given once for both sides, drop those that can only have been meant for the other."""
        if isinstance(self.found, Pointer):
            return
        if other._is_plain or self._is_shapeless:
            self.flags = replace(self.flags, dtype=None)
        is_shaped_file = self._file is not None and not (self._is_shapeless or self._is_plain)
        if is_shaped_file or (self._file is None and isinstance(other.found, Pointer)):
            self.flags = replace(self.flags, shape=None, dtype=None, strides=None, layout=None)
        if (self.flags.dtype or self.found.dtype).kind not in ("int", "uint"):
            self.flags = replace(self.flags, scale=None, zero_point=None, axis=None, group=None)
        if self._file is not None and other._file is None:
            whole = other.flags.shape or (None if isinstance(other.found, Pointer) else other.found.shape)
            if whole not in (None, self._file.shape):  # the file holds just the slice
                self.flags = replace(self.flags, index=None)

    def borrow_shape(self, other: _Side) -> None:
        if self._process is None and self._file is None:  # raw values
            self.flags = replace(self.flags, dtype=other.flags.dtype or other.value_dtype)
            self._open()
            other.borrow_shape(self)
        if isinstance(self.found, Pointer) and isinstance(other.found, TensorView):
            shape = other.found.shape if self.flags.shape is None else self.flags.shape
            dtype = self.flags.dtype or self.found.dtype or (None if other._is_plain else other.found.dtype)
            self.flags = replace(self.flags, shape=shape, dtype=dtype)

    def fit(self, tensor: Tensor, other: Tensor) -> Tensor:
        """A file that has no shape takes the other side's."""
        is_loose = self._is_shapeless and len(tensor.shape) == 1 and tensor.size == other.size
        return (reshaped(tensor, other.shape) if is_loose else None) or tensor

    def tensor(self) -> Tensor:
        if self._process is not None:
            return readable_anywhere(self._session, self._process, apply_flags(self.found, self.flags))
        assert self._file is not None
        if replace(self.flags, runtime=None, field=None) == ViewFlags():
            return self._file
        if isinstance(self._file, ViewTensor) and self._file.view.address:  # 0 would read as a null pointer
            return ViewTensor(apply_flags(self._file.view, self.flags), self._file.memory)
        values = self._file.read()
        view = TensorView(1, values.shape, dtype_named(values.dtype.name))
        result = ViewTensor(apply_flags(view, self.flags), BufferMemory(values.tobytes(), 1))
        result.dtype = self._file.dtype if result.dtype == view.dtype else result.dtype
        return result


def _tolerance(session: Session, given: float | str | None) -> float | None:
    number = None if given is None else number_of(given, session.host.evaluate)
    if number is not None and number < 0:
        raise DbgextError(f"a tolerance of {number:g} is negative", "give 0 or more")
    return number


def execute(session: Session, words: list[str]) -> None:
    parser = parser_for("tensor-diff")
    words = parser.joined(words)
    arguments = parser.parse(words)
    if len(arguments.sides) != 2:
        raise DbgextError("it takes ACTUAL and REFERENCE", "quote an expression that has spaces")
    atol, rtol = _tolerance(session, arguments.atol), _tolerance(session, arguments.rtol)
    second = [number for number, word in enumerate(words) if not word.startswith("--")][1]
    before, after = (tensor_expression("", parser.parse(part)) for part in (words[:second], words[second:]))
    shared = before == TensorExpression("")
    actual = _Side(session, (after if shared else before)._replace(text=arguments.sides[0]))
    reference = _Side(session, after._replace(text=arguments.sides[1]))
    pairs = ((actual, reference), (reference, actual))
    for side, other in pairs:
        side.choose(other)
    for side, other in pairs if shared else ():
        side.keep_fitting_flags(other)
    for side, other in pairs:
        side.borrow_shape(other)
    ours, theirs = actual.tensor(), reference.tensor()
    ours = actual.fit(ours, theirs)
    result = compare_tensors(ours, reference.fit(theirs, ours), atol=atol, rtol=rtol)
    session.host.write(pair_text(result, actual.word, reference.word))
    if arguments.check and not result.same:
        raise DbgextError(f"{actual.word} differs from {reference.word}")
