"""The verdicts of InfiniTrain's precision_compare.py, but in execution order."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import paired_tiles
from dbgext.numerics.pair import PairResult, judge
from dbgext.numerics.tolerance import Override, Tolerance, rounding_of
from dbgext.runs.parsing.files import natural_key
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text
from dbgext.vendors.infinitrain.log import read_log
from dbgext.vendors.origins import label_origins
from dbgext.verdict.result import Comparison, Pair, Unmatched

_ATOL, _RTOL = 1e-5, 1e-3


def verdict_of(pair: Pair) -> str:
    return "PASS" if pair.same else "FAIL" if pair.result.metrics else "ERROR"


def _files(folder: Path) -> set[str]:
    if not folder.is_dir():
        raise DbgextError(f"{folder} is not a folder", "check the path")
    return {str(file.relative_to(folder)) for file in folder.rglob("*.npy") if not file.name.startswith("._")}


def _logged_places(folder: Path, names: set[str]) -> dict[str, int]:
    places = {}
    for rank in {(folder / name).parent for name in names}:
        with contextlib.suppress(DbgextError):
            records, _ = read_log(rank.resolve().with_name(f"precision_check_{rank.resolve().name}.log"))
            for record in records:
                for key in (record.name, f"{record.op}_0_{record.phase}"):
                    if key == record.name or record.name == f"{record.op}_{record.phase}":
                        places[str((rank / f"{key}.npy").relative_to(folder))] = record.seq
    return places


def _judged(actual: Tensor, reference: Tensor, tolerance: Tolerance) -> PairResult:
    """NumPy's own test decides, so that even the rounding of the bar is the script's."""
    if (actual.shape, actual.dtype) != (reference.shape, reference.dtype):
        kinds = (f"{side.dtype} {shape_text(side.shape)}" for side in (actual, reference))
        raise DbgextError(" against ".join(kinds))
    result = judge(actual, reference, measure(actual, reference, see_past_masks=False), tolerance)
    with np.errstate(all="ignore"):
        tiles = paired_tiles(actual, reference)
        result.same = all(
            np.allclose(ours, theirs, tolerance.rtol, tolerance.atol) for _, ours, theirs in tiles
        )
    return result


def _pair(seq: int, name: str, folders: tuple[Path, Path], tolerance: Tolerance) -> Pair:
    record, unknown = Record(seq, name, Path(name).stem, file=name), DTYPES["float32"]
    pair = Pair(
        record,
        record,
        PairResult(False, (), (), unknown, unknown),
        lambda: (open_npy(folders[0] / name), open_npy(folders[1] / name)),
    )
    try:
        pair.result = _judged(*pair.open(), tolerance)
    except DbgextError as error:
        pair.basis = "statistics"
        pair.remarks.append(error.cause)
    if pair.result.metrics and pair.result.metrics.shared_nans:
        pair.remarks.append("a NaN fails here even where both sides have it")
    return pair


def compare_folders(first: Path, second: Path, atol: float | None, rtol: float | None) -> Comparison:
    """Files pair by relative path. One that only one side has does not change the verdict."""
    Override(atol, rtol)  # refuses a bad bar
    tolerance = Tolerance(_ATOL if atol is None else atol, _RTOL if rtol is None else rtol)
    ours, theirs = _files(first), _files(second)
    if not ours & theirs:
        raise DbgextError(
            f"nothing was compared: {first} and {second} share no .npy file",
            "give the two timestamped folders",
        )
    places = _logged_places(first, ours) or _logged_places(second, theirs)
    names = sorted(
        ours & theirs,
        key=lambda name: (places.get(name, np.inf), (first / name).stat().st_mtime_ns, natural_key(name)),
    )
    pairs = [_pair(seq, name, (first, second), tolerance) for seq, name in enumerate(names)]
    label_origins(pairs)
    result = Comparison(
        str(first), str(second), pairs, first=next((pair for pair in pairs if not pair.same), None)
    )
    if (pair := result.first) and (metrics := pair.result.metrics) and not metrics.identical:
        dtype = pair.result.actual_dtype
        pair.result.diagnosis = diagnose(*pair.open(), metrics, rounding_of(dtype).fresh, tolerance, dtype)
    if result.first and not places:
        result.notes.append("there is no log, so the order is that of the files' times")
    for side, alone in (("actual", ours - theirs), ("reference", theirs - ours)):
        result.unmatched += [
            Unmatched(side, Record(seq, name, name)) for seq, name in enumerate(sorted(alone))
        ]
    return result
