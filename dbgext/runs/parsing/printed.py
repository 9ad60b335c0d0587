"""A tensor as text: a list, a table, or what a debugger's `print` shows."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import fitted_shape
from dbgext.runs.parsing.numbers import decimals
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.tensor.view import MAX_RANK

_MOST_REPEATED = 1 << 22  # characters that <repeats> may stand for, in all
_PROBED = 1 << 16  # characters that show how a file writes its numbers
# Each pattern is tried only if its mark occurs, since a search costs as much as parsing does.
_NOT_VALUES = {
    "#": r"(?m)^[ \t]*#(?![A-Z/0]+[!?]|N/A).*",  # a comment, but not a spreadsheet's error
    "db)": r"\((?:gdb|lldb)\).*",
    "sep=": r"\Asep=.",
    "$": r"\$\d+ = (?:std::[^$\n]*?= (?=\{))?",
    "] = ": r"\[\d+\] = ",
    "elems": r"(?:_M_elems|__elems_) = ",
    "'": r" '(?:\\.|[^'\\])(?:[0-7]{2})?'",  # the character that follows an int8
    "nan(": r"(?<=nan)\((?:0x[0-9a-f]+|ind)\)",
}
_LLDB_TYPE = re.compile(
    r"\s*\((?!nan|inf|true|false)[a-z_][^=\n]{0,4096}?\) (?:[^\s(]{1,200} = )?", re.IGNORECASE
)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"{}[]"))
_REPEAT = re.compile(r" <repeats ([1-9]\d{0,19}) times>")
_SEPARATORS = str.maketrans('{}[],;"', " " * 7)


def _last_item(text: str) -> int:
    """Where the value or the braced group at the end of the text begins."""
    if not text.endswith("}"):
        return max(text.rfind(mark, max(len(text) - 64, 0)) for mark in "{, \n") + 1
    depth = 0
    for place in reversed(range(len(text))):
        depth += (text[place] == "}") - (text[place] == "{")
        if not depth:
            return place
    return 0


def _with_repeats_spelled_out(path: Path, text: str) -> str:
    done, *rest = _REPEAT.split(text)
    room = _MOST_REPEATED
    for times, following in zip(rest[::2], rest[1::2]):
        item = f", {done[_last_item(done) :]}"
        if (room := room - len(item) * int(times)) < 0:
            raise DbgextError(f"{path} repeats too many values to spell out", "save it with tensor-dump")
        done += item * (int(times) - 1) + following
    return done


def _nested_shape(path: Path, text: str, count: int) -> tuple[int, ...]:
    """The shape that brackets give, if each level's groups are alike."""
    marks = text.encode().translate(bytes.maketrans(b"[]", b"{}"), _NOT_BRACKETS).decode()
    if marks.count("{") != marks.count("}"):
        raise DbgextError(f"{path} has a bracket that is not closed", "it was cut short, so copy it again")
    shape = []
    while marks.startswith("{{"):
        if (depth := len(marks) - len(marks.lstrip("{"))) > MAX_RANK:
            raise DbgextError(f"{path} nests {depth:,} brackets, and the limit on rank is {MAX_RANK}")
        first = marks[1 : marks.index("}" * (depth - 1)) + depth - 1] if "}" * depth in marks else "?"
        shape.append((len(marks) - 2) // len(first))
        if marks != "{" + first * shape[-1] + "}":
            return (count,)
        marks = first
    rows = re.findall(r"[{\[]([^{}\[\]]*)[}\]]", text) if shape else []
    lengths = {len(row.translate(_SEPARATORS).split()) for row in rows}
    is_regular = len(lengths) == 1 and min(lengths) * math.prod(shape) == count
    return (*shape, min(lengths)) if is_regular else (count,)


def _table_shape(words: str, count: int) -> tuple[int, ...]:
    first = words.lstrip().partition("\n")[0]
    if (columns := len(first.split())) in (1, count):
        return (count,)
    lengths = {len(line.split()) for line in words.split("\n")} - {0}
    return (count // columns, columns) if lengths == {columns} else (count,)


def _check_commas(path: Path, text: str, has_shape: bool) -> None:
    gaps = re.finditer(r"[,;][ \t]*[,;][ \t,;]*(\S?)", text)
    if gap := next((each for each in gaps if each[1]), None):  # a row may end in empty cells
        line = text.count("\n", 0, gap.start()) + 1
        raise DbgextError(f"line {line} of {path} has an empty cell", "fill it in, with nan if it is unknown")
    if not (found := re.search(r"[\d.]{0,20}\d,\d[\d.]*", head := text[:_PROBED])):
        return
    is_one_column = not (has_shape or "." in text or re.search(r",.*,", head))
    if is_one_column or re.search(r"\d(?:;|\t| +)-?\d", head) or re.search(r'"-?[\d.]+,\d', text):
        raise DbgextError(
            f"'{found[0][:30]}' in {path} may have a decimal comma or a thousands separator",
            "write plain numbers, with a space after each comma that parts two",
        )


def _check_rows(path: Path, text: str) -> None:
    """A list may wrap anywhere after a comma, but a table's rows must be alike."""
    if "," in text and re.search(r"[^,\s][ \t]*\n\s*\S", text[:_PROBED]):
        counts = {len(line.translate(_SEPARATORS).split()) for line in text.split("\n")} - {0}
        if len(counts) > 1:
            raise DbgextError(
                f"the rows of {path} have from {min(counts)} to {max(counts)} values",
                "fill in the missing cells, or give --shape",
            )


def _check_last_column(path: Path, text: str) -> list[str]:
    """Gives a note. A comma at the end of a table's row is either a habit of its writer or an empty cell."""
    if path.suffix.lower() != ".csv" or not re.search(r"[,;][ \t]*$", text, re.MULTILINE):
        return []
    rows = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip(',; \t"')}
    open_ended = [number for number, row in rows.items() if row.endswith((",", ";"))]
    if len(open_ended) == len(rows):
        return [f"the last column of {path} is empty, and was left out"]
    if open_ended and len({row.count(",") + row.count(";") for row in rows.values()}) == 1:
        raise DbgextError(
            f"line {open_ended[0]} of {path} has an empty cell", "fill it in, with nan if it is unknown"
        )
    return []


def _likely_dtype(words: str, values: Array) -> DType:
    """Text has no type. Nine digits are all that float32 needs."""
    if not re.search(r"[.eEnN]", words) and np.abs(values).max() < 2.0**63:
        return DTYPES["int64"]
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        if np.array_equal(narrow, values, equal_nan=True):
            return DTYPES["float32"]
        is_in_range = not (np.abs(narrow - values) > 1e-6 * np.abs(values) + 1e-45).any()
    is_long = re.search(r"[1-9](?:\.?\d){9}\d*[1-9]", words[:_PROBED])
    return DTYPES["float32" if is_in_range and not is_long else "float64"]


def _typed(path: Path, words: str, values: Array, dtype: DType) -> Array:
    if dtype.kind == "complex":
        raise DbgextError(f"{path} is text, which cannot be read as {dtype}", "read it as f32 pairs")
    if dtype.name in ("int64", "uint64") and np.abs(values).max() >= 2.0**53:
        return decimals(path, words, dtype.stored)
    with np.errstate(all="ignore"):
        typed = values.astype(dtype.stored)
    is_lost = np.isinf(typed) & np.isfinite(values) if dtype.kind == "float" else typed != values
    if is_lost.any():
        raise DbgextError(f"{path} holds {values[is_lost][0]:g}, which {dtype} cannot hold", "check --dtype")
    return typed


def read_numbers(path: Path, hints: Hints, notes: list[str]) -> Tensor:
    """Adds to `notes` what was left out."""
    text = read_text(path)
    has_wrappers = "elems" in text[:_PROBED]  # each std::array adds a level of braces
    for mark, pattern in _NOT_VALUES.items():
        text = re.sub(pattern, "", text) if mark[0] in text and mark in text else text
    if printed := _LLDB_TYPE.match(text):  # it puts a short array in round brackets
        text = re.sub(
            r"size=\d+|(?<=  )\([a-z_][\w :]*\) |\A0x\w+ (?=\{)", "", text[printed.end() :]
        ).translate(str.maketrans("()", "{}"))
    if re.match(r"\s*(tensor|array|Array)\(", text):
        raise DbgextError(
            f"{path} is an array as Python prints it, with few digits", "save it with numpy.save"
        )
    if "..." in text:
        raise DbgextError(
            f"{path} has '...' where values were left out", "in GDB, `set print elements unlimited` first"
        )
    if "<" in text:
        text = _with_repeats_spelled_out(path, re.sub(r"(?<!\s)\s+<", " <", text))
    is_nested = "{" in text or "[" in text
    words = text.translate(_SEPARATORS)
    if any(letter in words for letter in "usUS"):
        words = re.sub(r"(?i)\bfalse\b", "0", re.sub(r"(?i)\btrue\b", "1", words))
    values = decimals(path, words.replace("\N{MINUS SIGN}", "-"))
    if not is_nested and ("," in text or ";" in text):
        _check_commas(path, text, hints.shape is not None)
        notes += _check_last_column(path, text) if hints.shape is None else []
    if not values.size:
        raise DbgextError(f"{path} holds no numbers", "check how it was written")
    shape = _nested_shape(path, text, values.size) if is_nested else _table_shape(words, values.size)
    if has_wrappers:
        shape = tuple(size for size in shape if size > 1) or (1,)
    if hints.shape is None and not is_nested and len(shape) == 1:
        _check_rows(path, text)
    if hints.shape is not None:
        shape = fitted_shape(path, values.size, hints.shape)
    dtype = hints.dtype or _likely_dtype(words, values)
    return ArrayTensor(_typed(path, words, values, dtype).reshape(shape), dtype)
