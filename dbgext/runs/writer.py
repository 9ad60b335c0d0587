"""Writing a run so that it opens, and says that it is incomplete, whenever the writer dies."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import fcntl
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dbgext import __version__
from dbgext.operators.readers import normalize
from dbgext.runs.folder import within
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import OUTPUT, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.lines import LineFile, encode_line
from dbgext.runs.operators import OPERATORS, STEPS, Input, Operator
from dbgext.runs.record import FORMAT_VERSION, MANIFEST, RUN_INFO, Record
from dbgext.runs.steps import encode_results
from dbgext.runs.updates import UPDATES
from dbgext.runs.weights import KEPT_FILE, hash_of, kept_file, kept_part, measure_weight
from dbgext.support.errors import DbgextError
from dbgext.support.files import DiskFull, write_error, write_text
from dbgext.support.reading import PathLike
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.npy import save_npy, stored_bytes
from dbgext.tensor.source import TILE_BYTES, ArrayTensor, Tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dbgext.tensor.measurement import Measurement

_OWN_FILE = re.compile(rf"\d{{6,}}_.*\.npy|{KEPT_FILE.pattern}|\.dbgext-\w+\.partial")
_UNSAFE_IN_FILE_NAME = re.compile(r"[^A-Za-z0-9_.-]+")


def already_a_run(folder: Path) -> DbgextError:
    return DbgextError(f"{folder} already holds a run", "choose another folder, or add --overwrite")


def file_suffix(record: Record) -> str:
    """What follows the seq in the name of its file."""
    stem = _UNSAFE_IN_FILE_NAME.sub("_", record.op)[:100]
    return f"_{stem}_{record.role.removesuffix('put')}{record.slot}.npy"


def own_files(folder: Path) -> list[Path]:
    """Those of the run in a folder, which may hold the user's too."""
    named = (MANIFEST, RUN_INFO, OPERATORS, STEPS, UPDATES)
    return [each for each in folder.iterdir() if each.name in named or _OWN_FILE.fullmatch(each.name)]


def lock_manifest(manifest: int, folder: Path) -> None:
    try:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(manifest)
        raise DbgextError(f"another recording is writing {folder}", "choose another folder") from None
    except OSError:
        pass  # some network file systems have no locks


def _claim(folder: Path, overwrite: bool) -> int:
    """Make the folder ours, and return its manifest, empty and locked."""
    if overwrite and re.fullmatch(r"rank_[0-9]+", folder.name):
        within(folder.parent, folder.name)  # the user named only its parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        found = os.listdir(folder)
        if found and not (overwrite and MANIFEST in found):
            if MANIFEST in found:
                raise already_a_run(folder)
            raise DbgextError(f"{folder} is not empty and holds no run", "choose another folder")
        path = folder / MANIFEST
        if found and (path.is_symlink() or not path.is_file()):
            path.unlink()  # the run may be someone else's, and a link would have us empty its target
        manifest = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if found else os.O_EXCL), 0o666)
    except OSError as error:
        raise write_error(folder, error) from None
    lock_manifest(manifest, folder)
    for name in (RUN_INFO, OPERATORS, STEPS, UPDATES):
        (folder / name).unlink(missing_ok=True)
    os.ftruncate(manifest, 0)
    for name in filter(_OWN_FILE.fullmatch, found):
        (folder / name).unlink()
    return manifest


def _kind(name: str | None) -> Kind:
    if name is not None and name != Kind(name).value:
        raise DbgextError(f"unknown kind '{name}'", f"use one of {', '.join(each.value for each in Kind)}")
    return Kind(name)


class RunWriter:
    """Writes a run folder.

    with RunWriter("reference") as run:
        run.add("conv1", values, op="conv2d")
    """

    def __init__(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        stats_only: bool = False,
        hashes: bool = False,
        info: dict[str, Any] | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self.info = dict(info or {})
        self.stats_only = stats_only
        self.hashes = hashes
        self._gaps: list[Gap] = []
        self._next_seq = 0
        self._unreadable = 0
        self._first_error: str | None = None
        self._pending: Operator | None = None  # `add` may give it further outputs
        self._latest: dict[str, int] = {}  # the seq that each name given to `add` stands for
        self._places: collections.Counter[int] = collections.Counter()  # the outputs of each step so far
        self._manifest = LineFile(self.path / MANIFEST, _claim(self.path, overwrite))
        self._operators = LineFile(self.path / OPERATORS)
        self._results = LineFile(self.path / STEPS)
        self._updates = LineFile(self.path / UPDATES)
        self._is_closed = False
        self._save_info(finished=False)

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._add_gap(Gap(f"the writer was stopped by {kind.__name__}", GapCode.UNFINISHED))
        self.close()

    def add(
        self,
        name: str,
        values: ArrayLike,
        *,
        op: str | None = None,
        role: str = "output",
        slot: int = 0,
        step: int = 0,
        dtype: str | None = None,
        source: str | None = None,
        scope: str | None = None,
        inputs: Iterable[Record | str | ArrayLike | None] | None = None,
        arguments: Mapping[str, Any] | None = None,
        kind: str | None = None,
        is_step_output: bool = False,
    ) -> Record:
        """Append a tensor. `dtype` names the original type of widened values, such as "bf16".

        `inputs`, `arguments` and `kind` describe the operator that made it. An input is a record, the name
        of one, a weight's values, or None if it is unknown. Further outputs follow with `slot` 1 and up.
        With `is_step_output` it is the next of the tensors that the model returns in this step.
        """
        if role not in ("input", "output"):
            raise DbgextError(f"unknown role '{role}'", "use 'input' or 'output'")
        tensor = ArrayTensor(values, dtype_named(dtype) if dtype else None)
        record = Record(0, name, op or name, role, int(slot), int(step), source=source, scope=scope)
        operator = self._pending
        if inputs is not None or arguments is not None or kind is not None:
            given = [
                self._input(number, each) for number, each in enumerate(() if inputs is None else inputs)
            ]
            operator = Operator(
                self._next_seq, record.op, record.step, _kind(kind), dict(arguments or {}), given
            )
        elif not (operator and slot and role == "output" and operator.op == record.op):
            operator = None
        if operator is not self._pending:
            self._flush_pending()
        record.call = operator.call if operator else None
        self._latest[name] = self._add_tensor(record, tensor).seq
        if operator:
            operator.outputs += (record.seq,)
            self._pending = operator
        if is_step_output:
            self._add_results([Result(OUTPUT, record.seq, record.step, name, self._places[record.step])])
            self._places[record.step] += 1
        return record

    def _input(self, slot: int, given: Record | str | ArrayLike | None) -> Input:
        if isinstance(given, str):
            if given not in self._latest:
                raise DbgextError(
                    f"the run has no tensor named '{given}' yet", "add an input before its user"
                )
            return Input(slot, self._latest[given])
        if isinstance(given, Record) and not 0 <= given.seq < self._next_seq:
            raise DbgextError(f"'{given.name}' is no record of this run", "pass what `add` returned")
        if given is None or isinstance(given, Record):
            return Input(slot, given.seq if given else None)
        weight = dataclasses.replace(measure_weight(tensor := ArrayTensor(given)), slot=slot, is_weight=True)
        if not self.stats_only:
            self._check_open()
            weight.file = kept_file(weight)
            if not (self.path / weight.file).exists():
                save_npy(self.path / weight.file, kept_part(tensor))
        return weight

    def _flush_pending(self) -> None:
        operator, self._pending = self._pending, None
        if operator:
            normalize(operator, [])
            self._add_operator(operator)

    def _add_operator(self, operator: Operator) -> None:
        self._check_open()
        self._operators.append(operator.encoded())

    def _add_results(self, results: list[Result]) -> None:
        self._check_open()
        lines = encode_results(results)
        self._results.append(lines, lines.count(b"\n"))

    def close(self) -> None:
        if not self._is_closed:
            try:
                self._flush_pending()
                self._save_info(finished=True)
            finally:
                self._is_closed = True
                for file in (self._operators, self._results, self._updates, self._manifest):
                    file.close()

    def _add_tensor(self, record: Record, tensor: Tensor) -> Record:
        tensor = self._measured(record, tensor)
        return self._append(record) if self.stats_only else self._add_with_file(record, tensor)

    def _measured(self, record: Record, tensor: Tensor, known: Measurement | None = None) -> Tensor:
        """Fill in all that a record says of its values. Return them, in memory if they are few."""
        from dbgext.tensor.measurement import measurement_of  # a program starts without waiting for NumPy

        if not known and 0 < stored_bytes(tensor) <= TILE_BYTES:
            tensor = ArrayTensor(tensor.read(), tensor.dtype)
        record.describe_fully(tensor, known or measurement_of(tensor))
        record.hash = hash_of(tensor) if self.hashes else None
        return tensor

    def _add_with_file(self, record: Record, tensor: Tensor) -> Record:
        self._check_open()
        file = f"{self._next_seq:06d}{file_suffix(record)}"
        save_npy(os.path.join(self.path, file), tensor)
        record.file = file
        try:
            return self._append(record)
        except DbgextError:
            (self.path / file).unlink()
            record.file = None
            raise

    def _check_open(self) -> None:
        if self._is_closed:
            raise DbgextError(f"the run in {self.path} is closed", "open a new one")

    def _append(self, record: Record) -> Record:
        self._check_open()
        record.seq = self._next_seq
        self._manifest.append(encode_line(record.to_json()))
        self._next_seq += 1
        self._unreadable += record.error is not None
        self._first_error = self._first_error or (record.error and f"{record.name}: {record.error}")
        return record

    def _add_gap(self, reason: Gap) -> None:
        """Note something that the run lacks."""
        if reason not in self._gaps:
            self._gaps.append(reason)
            with contextlib.suppress(DiskFull):  # an unfinished run.json already says "incomplete"
                self._save_info(finished=False)

    def _all_gaps(self) -> list[Gap]:
        unreadable = [
            Gap(f"{self._unreadable} of {self._manifest.count} tensors could not be read", GapCode.UNREADABLE)
        ]
        return self._gaps + (unreadable if self._unreadable else [])

    def _save_info(self, finished: bool) -> None:
        gaps = self._all_gaps()
        info = {
            **self.info,
            "format_version": FORMAT_VERSION,
            "dbgext": __version__,
            "finished": finished,
            "complete": finished and not gaps,
            "gaps": gaps,
            "gap_codes": [gap.code for gap in gaps],
            "records": self._manifest.count,
            "operator_lines": self._operators.count,
            "step_lines": self._results.count,
            **({"update_lines": self._updates.count} if self._updates.count else {}),
        }
        write_text(self.path / RUN_INFO, json.dumps(info, indent=1, allow_nan=False) + "\n")
