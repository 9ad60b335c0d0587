"""The user's own pairing, from a file or a dict."""

from __future__ import annotations

import collections
import csv
import difflib
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.reading import PathLike, read_settings

NameMap = Mapping[str, Optional[str]]

_FORM = "write one `ACTUAL,REFERENCE` a line, or a JSON object"
_NOTHING = "-"
_MOST_TITLE_ROWS = 10


class Rule(NamedTuple):
    actual: str | None  # None: leave the other one out
    reference: str | None
    origin: str  # for messages


def _cells(line: str) -> list[str]:
    """Spreadsheets choose their own separator."""
    for separator in "\t,; ":
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        if len(cells) > 1:
            return [cell for cell in cells if cell not in ("->", "=")]
    return cells


def _rule(actual: str | None, reference: str | None, origin: str) -> Rule:
    return Rule(None if actual == _NOTHING else actual, None if reference == _NOTHING else reference, origin)


def _is_title(line: str, following: str) -> bool:
    """Several words in one cell, above a row of a table."""
    title = line.strip('\t,; "')
    is_one_cell = " " in title and not re.search(r"[\t,;=]|->| -$|^- ", title)
    return is_one_cell and re.search(r"[\t,;]", following) is not None


def _read_lines(path: PathLike, text: str) -> list[Rule]:
    rows: list[tuple[int, str, list[str]]] = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not (line.lstrip(' \t"').startswith("#") or re.fullmatch(r"sep=.", line)):
            try:
                rows.append((number, line, _cells(line.strip(" "))))
            except csv.Error:
                rows.append((number, line, [line]))
    columns: list[int] = []  # a header row says where the two names are, among any others
    for place, (_, _, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        titles = [cell.lower() for cell in cells]
        if "actual" in titles and "reference" in titles:
            columns, rows = [titles.index("actual"), titles.index("reference")], rows[place + 1 :]
            break
    if not columns and len(rows) > 1 and _is_title(rows[0][1], rows[1][1]):
        del rows[0]
    rules: list[Rule] = []
    for number, line, cells in rows:
        wanted = [cells[column] for column in columns if column < len(cells)] if columns else cells
        if len(names := list(filter(None, wanted))) == 2:
            rules.append(_rule(names[0], names[1], f"line {number} of {path}"))
        elif any(cells):
            raise DbgextError(
                f"line {number} of {path} does not hold two names: {line[:60].strip()!r}", _FORM
            )
    return rules


def read_rules(mapping: PathLike | NameMap) -> list[Rule]:
    if isinstance(mapping, Mapping):
        return [_rule(actual, reference, "the mapping") for actual, reference in mapping.items()]
    text = read_settings(mapping)
    if not text.lstrip().startswith("{"):
        rules = _read_lines(mapping, text)
    else:
        try:
            items = json.loads(text, object_pairs_hook=list)
        except (ValueError, RecursionError) as error:
            raise DbgextError(f"{mapping} is not valid JSON: {error}", _FORM) from None
        if not all(reference is None or isinstance(reference, str) for _, reference in items):
            raise DbgextError(f"{mapping} has a value that is neither a name nor null", _FORM)
        rules = [_rule(actual, reference, str(mapping)) for actual, reference in items]
    if not rules:
        raise DbgextError(f"{mapping} pairs nothing", _FORM)
    return rules


class _Names:
    def __init__(self, records: Sequence[Record], side: str) -> None:
        self._side = side
        self._used: set[int] = set()
        self._places: dict[str, list[int]] = collections.defaultdict(list)
        for place, record in enumerate(records):
            file = record.file or record.name
            for name in {record.name, file, file.removesuffix(".npy")}:
                self._places[name].append(place)

    def take(self, name: str | None, origin: str) -> list[int]:
        """Every tensor with a name, or with `NAME#N` the Nth of them, from 1."""
        if name is None:
            return []
        places = self._places.get(name)
        if not places and (match := re.fullmatch(r"(.*)#([1-9][0-9]{0,17})", name)):
            places = self._places.get(match[1], [])[int(match[2]) - 1 : int(match[2])]
        if not places:
            close = difflib.get_close_matches(name[:200], list(self._places)[:5000], 1)
            hint = f"did you mean '{close[0]}'?" if close else "list the names with `dbgext show`"
            raise DbgextError(f"{origin}: the {self._side} run has no tensor '{name}'", hint)
        if self._used.intersection(places):
            raise DbgextError(f"{origin}: '{name}' is already mapped", "give each tensor one line")
        self._used.update(places)
        return places


def resolve(
    rules: Sequence[Rule], ours: Sequence[Record], theirs: Sequence[Record]
) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """The forced pairs, and each side's tensors that are to be left out."""
    links: list[tuple[int, int]] = []
    our_ignored: list[int] = []
    their_ignored: list[int] = []
    if rules:
        our_names, their_names = _Names(ours, "actual"), _Names(theirs, "reference")
        for actual, reference, origin in {rule[:2]: rule for rule in rules}.values():
            rows, columns = our_names.take(actual, origin), their_names.take(reference, origin)
            if actual is None or reference is None:
                our_ignored += rows
                their_ignored += columns
            elif len(rows) == len(columns):
                links += zip(rows, columns)
            else:
                raise DbgextError(
                    f"{origin}: {len(rows)} tensors are named '{actual}', but {len(columns)} '{reference}'",
                    "choose one with NAME#N",
                )
    return links, our_ignored, their_ignored
