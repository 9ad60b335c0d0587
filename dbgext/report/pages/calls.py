"""One call of an operator: its arguments and inputs, beside its counterpart's, and its source."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pygments.lexers
from pygments.token import Comment, Keyword, Number, String, is_token_subtype
from pygments.util import ClassNotFound

from dbgext.report.run import argument_text
from dbgext.report.source import place_of, quotable_lines
from dbgext.runs.operators import Input, argument_value
from dbgext.runs.record import Record
from dbgext.tensor.view import shape_text
from dbgext.verdict.blame.arguments import own_differences
from dbgext.verdict.result import Pair
from dbgext.verdict.side import Side, share_a_runtime

_CONTEXT_LINES = 3
_MOST_INPUTS, _MOST_ARGUMENTS = 8, 40
_STYLES = {"comment": Comment, "keyword": Keyword, "literal": String, "number": Number}


class Cell(NamedTuple):
    name: str
    value: str
    detail: str = ""


class Row(NamedTuple):
    cells: Sequence[Cell | None]  # one for each run
    differs: bool = False


class Call(NamedTuple):
    records: Sequence[Record]
    arguments: list[Row]
    tensors: list[Row]


class Excerpt(NamedTuple):
    role: str
    place: str
    line: int
    lines: list[tuple[int, list[tuple[str, str]]]]  # each one's number, and its words with their styles


def _value_text(value: object) -> str:
    """A number that was kept in float32 is given in the digits that it was typed in."""
    with np.errstate(all="ignore"):
        if isinstance(value, float) and float(np.float32(value)) == value:
            value = float(str(np.float32(value)))
    return argument_text(argument_value(value))


def _arguments(side: Side, record: Record) -> dict[str, Cell]:
    operator = side.operator(record)
    given = itertools.islice(operator.arguments.items() if operator else (), _MOST_ARGUMENTS)
    return {name: Cell(name, _value_text(value)) for name, value in given if value is not None}


def _type_text(tensor: Record | Input) -> str:
    return " ".join(filter(None, (tensor.dtype, None if tensor.shape is None else shape_text(tensor.shape))))


def _input_cell(side: Side, given: Input) -> Cell:
    source = side.source_of(given)
    is_number = given.shape is not None and set(given.shape) <= {1} and given.min is not None
    origin = given.name or (source and source.name) or ("a weight" if given.is_weight else "")
    details = [
        origin,
        f"is {given.min:.7g}" if is_number else "",
        f"strides {shape_text(given.strides)}" if given.strides else "",
    ]
    return Cell(given.parameter or f"input {given.slot}", _type_text(given), ", ".join(filter(None, details)))


def _inputs(side: Side, record: Record, are_weights: bool) -> list[Cell]:
    operator = side.operator(record)
    given = [each for each in (operator.inputs if operator else []) if bool(each.is_weight) == are_weights]
    more = [Cell("", f"and {len(given) - _MOST_INPUTS:,} more")] * (len(given) > _MOST_INPUTS)
    return [_input_cell(side, each) for each in given[:_MOST_INPUTS]] + more


def _tensor_rows(*calls: tuple[Side, Record]) -> list[Row]:
    """Weights stand beside weights, even if a fused operator has more inputs before them."""
    inputs = [
        Row(cells)
        for are_weights in (False, True)
        for cells in itertools.zip_longest(*(_inputs(*call, are_weights) for call in calls))
    ]
    return [*inputs, Row([Cell("output", _type_text(record)) for _, record in calls])]


def call_of(side: Side, record: Record) -> Call | None:
    """None in a run with no graph."""
    if side.operator(record) is None:
        return None
    arguments = [Row([cell]) for cell in _arguments(side, record).values()]
    return Call([record], arguments, _tensor_rows((side, record)))


def calls_of(pair: Pair, ours: Side, theirs: Side) -> Call | None:
    """Only what the verdict counts as a difference is marked: two runtimes spell much in their own ways."""
    one, other, reason = pair.actual_record, pair.reference_record, pair.reason
    if ours.operator(one) is None and theirs.operator(other) is None:
        return None
    first, second = _arguments(ours, one), _arguments(theirs, other)
    differing = {}
    if one.op == other.op and share_a_runtime(ours, theirs):
        differing = {
            each.name: (each.actual, each.reference) for each in own_differences(ours, theirs, one, other)
        }
    if reason and reason.kind == "argument" and reason.name:
        differing[reason.name] = reason.actual, reason.reference
    rows = []
    for name, (actual, reference) in differing.items():
        wanted = _value_text(reference)
        spellings = (
            [name] if name in second else [key for key, cell in second.items() if cell.value == wanted]
        )
        their_name = spellings[0] if len(spellings) == 1 else name
        rows.append(Row([Cell(name, _value_text(actual)), Cell(their_name, wanted)], differs=True))
        first.pop(name, None)
        second.pop(their_name, None)
    rows += [Row([first.pop(name), second.pop(name)]) for name in list(first) if name in second]
    rows += map(Row, itertools.zip_longest(first.values(), second.values()))
    return Call([one, other], rows, _tensor_rows((ours, one), (theirs, other)))


def _excerpt(role: str, place: str) -> Excerpt | None:
    file, line = place_of(place) or ("", 0)
    first = max(1, line - _CONTEXT_LINES)
    lines = quotable_lines(file, first, line + _CONTEXT_LINES)
    if not first <= line < first + len(lines):
        return None
    try:
        lexer = pygments.lexers.get_lexer_for_filename(file)
    except ClassNotFound:
        lexer = pygments.lexers.get_lexer_by_name("cpp")

    def words(code: str) -> list[tuple[str, str]]:
        """A line at a time, since an excerpt may begin inside a string."""
        return [
            (
                next((style for style, kind in _STYLES.items() if is_token_subtype(token, kind)), ""),
                word.rstrip("\n"),
            )
            for _, token, word in lexer.get_tokens_unprocessed(f"{code}\n")
        ]

    codes = textwrap.dedent("\n".join(lines)).split("\n")
    return Excerpt(role, place, line, list(enumerate(map(words, codes), first)))


def places_of(record: Record, role: str = "") -> list[tuple[str, str | None]]:
    """Each with what it is to the operator."""
    return [
        (role or "Source", record.source),
        (f"{role}, called from" if role else "Called from", record.called_from),
        ("Backward of", record.forward_source),
    ]


def excerpts_of(places: Iterable[tuple[str, str | None]]) -> list[Excerpt]:
    """Of those whose files are on this machine, each once."""
    roles: dict[str, str] = {}
    for role, place in places:
        roles.setdefault(place or "", role)
    return list(filter(None, (_excerpt(role, place) for place, role in roles.items())))
