"""The comparison of two runs, as JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
from typing import Any

from dbgext.numerics.metrics import Extreme
from dbgext.report.diff import passing_tolerance
from dbgext.report.more_values import lines_for_values
from dbgext.runs.operators import argument_value
from dbgext.support.errors import printable
from dbgext.support.wording import finite
from dbgext.tensor.view import shape_text
from dbgext.verdict.result import Comparison, Pair, Reason
from dbgext.verdict.training_summary import Training


def _index(extreme: Extreme | None) -> list[int] | None:
    return list(extreme.at) if extreme else None


def _reason(reason: Reason | None) -> dict[str, Any] | None:
    if reason is None:
        return None
    values = (
        {"actual": reason.actual, "reference": reason.reference}
        if reason.kind in ("argument", "function")
        else {}
    )
    lines = {"between": list(reason.between)} if reason.between else {}
    return {"kind": reason.kind, "text": reason.text, "name": reason.name, **argument_value(values), **lines}


def pair_fields(pair: Pair) -> dict[str, Any]:
    """A measure that is infinite, or that the runs kept too little for, is None."""
    record, result = pair.actual_record, pair.result
    metrics, tolerance = result.metrics, result.tolerance
    values = metrics if pair.basis == "values" else None
    whole = metrics if pair.is_whole else None
    return {
        "actual": pair.actual,
        "reference": pair.reference,
        "op": pair.op,
        "source": pair.source,
        "called_from": pair.actual_record.called_from,
        "forward": pair.actual_record.forward,
        "status": pair.status,
        "cause": pair.cause,
        "evidence": [*pair.evidence, *pair.remarks, *filter(None, [pair.excuse])],
        "role": record.role,
        "rank": pair.rank,
        "step": record.step,
        "seq": record.seq,
        "reference_seq": pair.reference_record.seq,
        "shape": None if pair.basis == "kernel" else list(result.actual_shape),
        "dtype": None if pair.basis == "kernel" else result.actual_dtype.name,
        "basis": pair.basis,
        "relative_l2": whole and finite(whole.relative_l2),
        "cosine": whole and finite(whole.cosine),
        "max_abs": values and finite(values.abs_error),
        "max_abs_index": values and _index(values.max_abs),
        "max_rel": values and finite(values.rel_error),
        "max_rel_index": values and _index(values.max_rel),
        "max_ulps": values and values.max_ulps,
        "out_of_tolerance": values and result.outside + values.nonfinite_mismatches,
        "nan_mismatches": metrics and metrics.nan_mismatches,
        "inf_mismatches": metrics and metrics.inf_mismatches,
        "atol": finite(tolerance.atol) if tolerance and tolerance.is_elementwise else None,
        "rtol": finite(tolerance.rtol) if tolerance and tolerance.is_elementwise else None,
        "error_ratio": values and (result.outside + values.nonfinite_mismatches) / max(values.size, 1),
        "lost_to_zero": result.lost_to_zero,
        "reason": _reason(pair.reason),
        "reference_scope": (pair.their_culprit or pair.reference_record).scope,
        "reference_source": (pair.their_culprit or pair.reference_record).source,
        "token": pair.token,
        "share": pair.share,
    }


def _training(training: Training) -> dict[str, Any]:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(each) for key, each in value.items()}
        return finite(value) if isinstance(value, float) else value

    return {**vars(training), "updates": [strict(each._asdict()) for each in training.updates]}


def comparison_json(result: Comparison) -> str:
    largest = result.largest_jump
    document = {
        "verdict": result.verdict,
        "conclusive": result.conclusive,
        "outputs": {
            "agree": result.outputs.agree,
            "error": finite(result.outputs.error),
            "name": result.outputs.name,
        },
        "results": [
            {**each._asdict(), "error": finite(each.error), "allowed": finite(each.allowed)}
            for each in result.results
        ],
        "origins": list(map(pair_fields, result.origins)),
        "remarks": result.remarks,
        "training": result.training and _training(result.training),
        "first": result.first and pair_fields(result.first),
        "largest_jump": largest and pair_fields(largest),
        "incomplete": result.incomplete,
        "notes": result.notes,
        "for_values": lines_for_values(result),
        "would_pass": dict(zip(("atol", "rtol"), passing_tolerance(result))),
        "environment": [difference._asdict() for difference in result.environment],
        "unmatched": [
            {
                "side": item.side,
                "name": item.name,
                "op": item.record.op,
                "rank": item.rank,
                "seq": item.record.seq,
                "reason": item.reason,
            }
            for item in result.unmatched
        ],
        "unlisted": {"pairs": result.unlisted.pairs, "results": result.unlisted.results},
        "pairs": [pair_fields(pair) for pair in result.pairs],
    }
    return json.dumps(document, allow_nan=False)


def _cell(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        value = value["text"]
    if isinstance(value, list):
        value = "; ".join(value) if key == "evidence" else shape_text(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet runs a cell that starts like a formula, also after a ";" where that is the separator.
    pieces = (
        f"'{piece}" if piece.lstrip(' "').startswith(tuple("=+-@")) else piece for piece in text.split(";")
    )
    return ";".join(pieces)


def comparison_csv(result: Comparison) -> str:
    """One row for each pair, then one for each unmatched tensor."""
    rows = [pair_fields(pair) for pair in result.pairs]
    columns = list(rows[0])
    for item in result.unmatched:
        seq = "seq" if item.side == "actual" else "reference_seq"
        row = {item.side: item.name, seq: item.record.seq, "op": item.record.op, "rank": item.rank}
        rows.append({**row, "status": "unmatched", "evidence": [item.reason]})
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(key, value) for key, value in row.items()} for row in rows)
    return stream.getvalue()
