"""tensor-diff."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from dbgext.api.opening import open_with, sole_tensor
from dbgext.commands.operands import readable, tensor_expression
from dbgext.commands.session import Session
from dbgext.commands.syntax import parser_for
from dbgext.native.process import Process
from dbgext.numerics.derived import reshaped
from dbgext.numerics.pair import compare_tensors
from dbgext.report.pair import pair_text
from dbgext.runs.dump import Dump, Hints, tool_of
from dbgext.runs.formats.plain import RAW_SUFFIXES, TEXT_SUFFIXES, NeedsDtype
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType, dtype_named
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView
from dbgext.values.expressions import TensorExpression
from dbgext.values.resolve import Pointer, ViewFlags, apply_flags

_FILE_SUFFIXES = (".npy", ".npz", ".safetensors", ".linear.hex", ".linear.float")
# These could end an expression too, so they count only if the file exists.
_LIKELY_SUFFIXES = (*RAW_SUFFIXES, *TEXT_SUFFIXES, ".data", ".float")


class _Side:
    def __init__(self, session: Session, tensor: TensorExpression) -> None:
        self.word = word = tensor.text
        self.flags = tensor.resolved_flags(session.host.evaluate)
        self._process: Process | None = None
        self._file: Tensor | None = None
        self._path = path = os.path.expanduser(word)
        self._is_shapeless = self._is_plain = False
        self.found: TensorView | Pointer = Pointer(0, None, "file")
        is_likely_file = "/" in word or word.lower().endswith(_LIKELY_SUFFIXES)
        if word.lower().endswith(_FILE_SUFFIXES) or (is_likely_file and os.path.exists(path)):
            with contextlib.suppress(NeedsDtype):  # the other side may lend one
                self._open()
        else:
            self._process = Process(session.host)
            self.found = tensor.find(self._process, session.host.evaluate, self.flags)

    def _open(self) -> None:
        run = open_with(self._path, Hints(self.flags.dtype, self.flags.shape))
        self._file = file = sole_tensor(run)
        self.found = TensorView(1, file.shape, file.dtype)
        self._is_shapeless = isinstance(run, Dump) and bool(run.shapeless)
        self._is_plain = tool_of(run) == "plain"
        if self._is_plain:  # its reader has applied them
            self.flags = replace(self.flags, shape=None, dtype=None)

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
            self.flags = replace(self.flags, scale=None, zero_point=None)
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
            return readable(self._process, apply_flags(self.found, self.flags))
        assert self._file is not None
        if replace(self.flags, runtime=None) == ViewFlags():
            return self._file
        if isinstance(self._file, ViewTensor) and self._file.view.address:  # 0 would read as a null pointer
            return ViewTensor(apply_flags(self._file.view, self.flags), self._file.memory)
        values = self._file.read()
        view = TensorView(1, values.shape, dtype_named(values.dtype.name))
        result = ViewTensor(apply_flags(view, self.flags), BufferMemory(values.tobytes(), 1))
        result.dtype = self._file.dtype if result.dtype == view.dtype else result.dtype
        return result


def execute(session: Session, words: list[str]) -> None:
    parser = parser_for("tensor-diff")
    words = parser.joined(words)
    arguments = parser.parse(words)
    if len(arguments.sides) != 2:
        raise DbgextError("it takes ACTUAL and REFERENCE", "quote an expression that has spaces")
    second = [number for number, word in enumerate(words) if not word.startswith("--")][1]
    before, after = (tensor_expression("", parser.parse(part)) for part in (words[:second], words[second:]))
    shared = before == TensorExpression("")
    actual = _Side(session, (after if shared else before)._replace(text=arguments.sides[0]))
    reference = _Side(session, after._replace(text=arguments.sides[1]))
    pairs = ((actual, reference), (reference, actual))
    for side, other in pairs if shared else ():
        side.keep_fitting_flags(other)
    for side, other in pairs:
        side.borrow_shape(other)
    ours, theirs = actual.tensor(), reference.tensor()
    ours = actual.fit(ours, theirs)
    result = compare_tensors(ours, reference.fit(theirs, ours), atol=arguments.atol, rtol=arguments.rtol)
    session.host.write(pair_text(result, actual.word, reference.word))
    if arguments.check and not result.same:
        raise DbgextError(f"{actual.word} differs from {reference.word}")
