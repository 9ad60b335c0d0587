"""Say whether two runs or files have the same results, and if not, which operator is wrong and why.

Each side is a recorded run, a folder of .npy files, a .npy, .npz, .pt, .pb, raw or text file, a model
(.safetensors, .pt, .onnx or .gguf), a dump of msprobe, Polygraphy, InfiniTrain, PyPTO, MindSpore or NNIE,
or a log of oneDNN or of llama.cpp's eval-callback. Two models are compared weight by weight.
With no flags, the tolerance follows each tensor's type and scale and the error of its inputs.
Two training runs are compared by their gradients and updates, whatever operators lead to those.

examples:
  dbgext diff actual/ reference/
  dbgext diff actual/ reference/ --html report.html
  dbgext diff bf16/ float32/ --noise healthy_bf16/
  dbgext diff actual/ reference/ --explain layers.3.mlp/linear
  dbgext diff int8/ float/ --cosine 0.99 --tolerance 'softmax*:atol=0.02'
  dbgext diff model.gguf model.safetensors
  dbgext diff mapper_quant/ caffe/ --prototxt deploy.prototxt
  dbgext diff verify_20260101/            each PyPTO pass against tensor_graph
  dbgext diff --dir1 A --dir2 B           the verdicts of InfiniTrain's precision_compare.py

exit status: 0 same, 1 different or inconclusive, 2 trouble
"""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path

from dbgext.api.comparing import compare_runs, options_from
from dbgext.api.opening import open_run, open_with
from dbgext.cli.hints import add_hint_flags, hints_from
from dbgext.cli.progress import Progress
from dbgext.cli.report_paths import check_report_paths
from dbgext.numerics.named_rules import RULES
from dbgext.report.diff import comparison_text
from dbgext.report.diff_data import comparison_csv, comparison_json
from dbgext.report.explanation import explanation_text
from dbgext.report.file_by_file import verdict_lines
from dbgext.report.source import wants_colour
from dbgext.runs.folder import is_run_folder
from dbgext.runs.formats import polygraphy
from dbgext.support.errors import DbgextError
from dbgext.support.files import write_text
from dbgext.vendors.infinitrain.file_by_file import compare_folders
from dbgext.vendors.pypto.passes import compare_passes
from dbgext.verdict.long_runs import compare_long_runs
from dbgext.verdict.options import Options
from dbgext.verdict.result import Comparison


def _advice_for_one_run(path: Path) -> str:
    """One script often runs a model in two runtimes, and so is its own reference."""
    info = open_run(path).info if path.exists() else {}
    runtimes, command = info.get("runtimes") or (), shlex.join(info.get("command") or ["PROGRAM"])
    if len(runtimes) != 2:
        return "give two runs: `dbgext diff ACTUAL REFERENCE`"
    steps = [f"dbgext run --trace {each} -o {each}-run -- {command}" for each in runtimes]
    steps.append("dbgext diff {}-run {}-run".format(*runtimes))
    return f"to compare what it ran in {' and in '.join(runtimes)}, record each alone: `{'; '.join(steps)}`"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("actual", nargs="?", metavar="ACTUAL", help="the run under suspicion")
    add("reference", nargs="?", metavar="REFERENCE", help="the run that is trusted")
    add("--atol", type=float, metavar="A", help="pass where |actual - reference| <= A + R * |reference|")
    add("--rtol", type=float, metavar="R", help="with only one of the two, the other is 0")
    add("--cosine", type=float, metavar="C", help="pass tensors whose cosine similarity is at least C")
    add(
        "--tolerance",
        action="append",
        default=[],
        metavar="PATTERN:BARS",
        help="bars such as atol=1e-3,rtol=0.01 or cosine=0.99 for matching names or operators; repeatable",
    )
    add("--rule", choices=list(RULES), help="PyPTO's pass rule; --atol and --rtol set its thresholds")
    add("--map", metavar="FILE", help="pair these tensors: one ACTUAL,REFERENCE a line; - leaves one out")
    add(
        "--noise",
        metavar="RUN",
        help="a healthy run, whose error against the reference is the noise to allow",
    )
    add(
        "--partial", action="store_true", help="the actual run was given only a part of the reference's input"
    )
    parser.add_argument(
        "--by-operator",
        action="store_true",
        help="compare training runs by operator, and not by their updates",
    )
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="PATTERN",
        help="set aside the origins whose name or operator matches, and show the next; repeatable",
    )
    add("--explain", metavar="NAME", help="say why the tensors with this name, or glob, passed or failed")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--csv", metavar="FILE", help="also write one row for each tensor")
    add("--html", metavar="FILE", help="also write a self-contained report")
    add("--dir1", metavar="A", help="with --dir2: pair .npy files by path, as precision_compare.py does")
    add("--dir2", metavar="B", help="the reference; --atol and --rtol are then 1e-5 and 1e-3 unless given")
    add(
        "-v",
        "--verbose",
        action="store_true",
        help="add the metrics, the unmatched tensors and the environment; with --dir1, the files that pass",
    )
    add_hint_flags(parser)


def parse_tolerance(text: str) -> tuple[str, dict[str, float]]:
    pattern, _, bars = text.rpartition(":")
    try:
        parsed = {key.strip(): float(value) for key, value in (bar.split("=") for bar in bars.split(","))}
    except ValueError:
        parsed = {}
    if not (pattern and parsed):
        raise DbgextError(f"cannot read --tolerance '{text}'", "write it as 'softmax*:atol=1e-3,rtol=0.01'")
    return pattern, parsed


def _compare(arguments: argparse.Namespace, options: Options) -> Comparison:
    if arguments.dir1 or arguments.dir2:
        if not (arguments.dir1 and arguments.dir2) or arguments.actual:
            raise DbgextError("--dir1 and --dir2 go together", "give both in place of ACTUAL and REFERENCE")
        if (
            arguments.cosine is not None
            or arguments.rule
            or arguments.tolerance
            or arguments.map
            or arguments.noise
        ):
            raise DbgextError(
                "--dir1 and --dir2 take only --atol and --rtol", "give the folders without flags"
            )
        return compare_folders(Path(arguments.dir1), Path(arguments.dir2), arguments.atol, arguments.rtol)
    if arguments.actual is None:
        raise DbgextError("ACTUAL and REFERENCE are required", "see `dbgext diff --help`")
    if arguments.reference is None:
        if not Path(arguments.actual).exists() or is_run_folder(Path(arguments.actual)):
            raise DbgextError("REFERENCE is required", _advice_for_one_run(Path(arguments.actual)))
        if polygraphy.recognises(path := Path(arguments.actual)):
            return compare_runs(*polygraphy.two_runners(open_with(path, hints_from(arguments))), options)
        return compare_passes(Path(arguments.actual), options)
    if not (arguments.csv or arguments.noise):  # a table has a row for each pair
        by_steps = compare_long_runs(Path(arguments.actual), Path(arguments.reference), options)
        if by_steps is not None:
            return by_steps
    hints = hints_from(arguments)
    # Operators are numbered anew in each compilation, so a graph describes only one of the runs.
    runs = open_with(arguments.actual, hints), open_with(arguments.reference, hints._replace(graph_path=None))
    noise = open_with(arguments.noise, hints._replace(graph_path=None)) if arguments.noise else None
    return compare_runs(*runs, dataclasses.replace(options, noise=noise))


def execute(arguments: argparse.Namespace) -> int:
    inputs = arguments.actual, arguments.reference, arguments.map, arguments.prototxt
    check_report_paths((arguments.csv, arguments.html), inputs)
    if arguments.explain and arguments.json:
        raise DbgextError("--explain and --json both say what to print", "use one of them")
    tolerances = dict(map(parse_tolerance, arguments.tolerance))
    options = options_from(
        arguments.atol, arguments.rtol, arguments.cosine, tolerances, arguments.map, arguments.rule
    )
    options = dataclasses.replace(
        options,
        is_partial=arguments.partial,
        accepted=arguments.accept,
        is_by_operator=arguments.by_operator or bool(arguments.explain),
        measures_all=any(getattr(arguments, each) for each in ("json", "csv", "html", "explain", "verbose")),
    )
    progress = Progress("tensors")
    try:
        result = _compare(arguments, dataclasses.replace(options, progress=progress))
    finally:
        progress.close()
    if arguments.csv:  # before printing, which `| head` may cut short
        write_text(arguments.csv, comparison_csv(result))
    if arguments.html:
        from dbgext.report.pages.diff import comparison_html  # Jinja2 is slow to import

        write_text(arguments.html, comparison_html(result))
    if arguments.json:
        print(comparison_json(result))
    elif arguments.explain:
        print(explanation_text(result, arguments.explain))
    elif arguments.dir1:
        print("\n".join(verdict_lines(result, arguments.verbose)))
    else:
        print(comparison_text(result, wants_colour(sys.stdout), arguments.verbose))
    return 0 if result.same else 1
