"""Say whether INT8 scales fit the data, and which layer of a quantised run adds the most error.

With FLOAT alone: each tensor's range, outliers and sign, and the scales that four calibrations give.
With QUANTISED too: the scales in use, and the layers ranked by the error that they add themselves.
Each is a run, a file or a dump, as for `dbgext diff`. A value is (code - zero point) * scale.

examples:
  dbgext quant float/
  dbgext quant relu3.npy --scale 0.05 --type int8
  dbgext quant float/ int8/ --html report.html

exit status: 0 no findings, 1 findings, 2 trouble
"""

from __future__ import annotations

import argparse

from dbgext.analyses.quant.analysis import analyse
from dbgext.analyses.quant.settings import Settings, checked_given, read_scales
from dbgext.api.opening import open_with
from dbgext.cli.hints import add_hint_flags, hints_from
from dbgext.cli.report_paths import check_report_paths
from dbgext.report.quant import analysis_text
from dbgext.report.quant_data import analysis_json
from dbgext.support.errors import DbgextError
from dbgext.support.files import write_text
from dbgext.tensor.dtypes import DTYPES
from dbgext.verdict.pairing.mapping import read_rules


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("floats", metavar="FLOAT", help="the float run or tensor")
    add("quantised", nargs="?", metavar="QUANTISED", help="the quantised model's run on the same input")
    add("--scale", type=float, metavar="S", help="judge this scale, for every tensor")
    add("--zero-point", type=int, metavar="Z", help="with --scale: the code that stands for 0")
    add("--scales", metavar="FILE", help="judge these scales: a JSON object keyed by name or glob")
    add("--type", choices=("int8", "uint8", "int4", "uint4"), help="the codes to calibrate or judge for")
    add("--axis", type=int, metavar="N", help="the axis of per-channel scales")
    add("--map", metavar="FILE", help="pair these tensors: one QUANTISED,FLOAT a line; - leaves one out")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--html", metavar="FILE", help="also write a self-contained report with histograms")
    add_hint_flags(parser)


def _settings(arguments: argparse.Namespace) -> Settings:
    if arguments.zero_point is not None and arguments.scale is None:
        raise DbgextError("--zero-point goes with --scale", "give both")
    if arguments.scale is not None and arguments.scales:
        raise DbgextError("--scale and --scales exclude each other", 'put a default in the file, under "*"')
    if arguments.map and not arguments.quantised:
        raise DbgextError("--map pairs two runs", "give QUANTISED too")
    scales = read_scales(arguments.scales) if arguments.scales else {}
    if arguments.scale is not None:
        scales = {"*": checked_given("--scale", arguments.scale, arguments.zero_point or 0)}
    return Settings(
        scales, arguments.type, arguments.axis, read_rules(arguments.map) if arguments.map else ()
    )


def execute(arguments: argparse.Namespace) -> int:
    inputs = arguments.floats, arguments.quantised, arguments.scales, arguments.map, arguments.prototxt
    check_report_paths([arguments.html], inputs)
    settings, hints = _settings(arguments), hints_from(arguments)
    # With two raw files, --dtype is the codes' type: the float file would be misread with it.
    is_for_codes = arguments.quantised and hints.dtype and hints.dtype.kind != "float"
    floats = open_with(arguments.floats, hints._replace(dtype=DTYPES["float32"]) if is_for_codes else hints)
    quantised = (
        open_with(arguments.quantised, hints._replace(graph_path=None)) if arguments.quantised else None
    )
    analysis = analyse(floats, quantised, settings)
    if arguments.axis is not None and all(entry.survey.data.axis is None for entry in analysis.entries):
        raise DbgextError(f"no tensor has an axis {arguments.axis}", "axes count from 0, or back from -1")
    if arguments.html:
        from dbgext.report.pages.quant import analysis_html  # Jinja2 is slow to import

        write_text(arguments.html, analysis_html(analysis))
    print(analysis_json(analysis) if arguments.json else analysis_text(analysis))
    return 1 if analysis.flagged else 0
