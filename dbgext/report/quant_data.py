"""The analysis of quantisation scales, as JSON."""

from __future__ import annotations

import json
from typing import Any

from dbgext.analyses.quant.calibration import Outcome
from dbgext.analyses.quant.result import Analysis, Entry
from dbgext.support.wording import finite


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    scheme = outcome.scheme
    return {
        "type": scheme.code_type,
        "scale": scheme.typical_scale if scheme.axis is None else scheme.scales.tolist(),
        "zero_point": scheme.zero_point,
        "axis": scheme.axis,
        "clipped": outcome.clipped,
        "codes_used": outcome.codes_used,
        "sqnr": finite(outcome.sqnr),
    }


def _entry_fields(entry: Entry) -> dict[str, Any]:
    record, survey, data = entry.record, entry.survey, entry.survey.data
    return {
        "name": record.name,
        "op": record.op,
        "source": record.source,
        "rank": entry.rank,
        "step": record.step,
        "seq": record.seq,
        "reference": entry.float_record and entry.float_record.name,
        "own_error": finite(entry.own_error),
        "error": finite(entry.error),
        "min": data.low if data.finite else None,
        "max": data.high if data.finite else None,
        "sign": data.sign if data.finite else None,
        "outliers": data.outliers,
        "in_use": survey.in_use and {"from": entry.scale_from, **_outcome_fields(survey.in_use)},
        "calibrations": {method: _outcome_fields(each) for method, each in survey.calibrated.items()},
        "findings": [finding._asdict() for finding in entry.findings],
    }


def analysis_json(analysis: Analysis) -> str:
    document = {
        "verdict": analysis.verdict,
        "tensors": list(map(_entry_fields, analysis.entries)),
        "unmatched": [record.name for record in analysis.unmatched],
        "notes": analysis.notes,
    }
    return json.dumps(document, allow_nan=False)
