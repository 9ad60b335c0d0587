"""Print the source lines behind a dump file or an operator. Yours are marked with >.

examples:
  dbgext where dump/rank_0/Net/0/0/Conv2D.Default_conv_Conv2D-op12.0.0.1623124369613540.output.0.NCHW.npy
  dbgext where op954 --graph-path ir/
  dbgext where good/000012_conv2d_out0.npy
  dbgext where layer1.conv/conv2d --graph-path good/

exit status: 0 found, 1 not found, 2 trouble
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from dbgext.report.source import stack_lines, wants_colour
from dbgext.report.whereabouts import look_up
from dbgext.support.errors import DbgextError, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("what", metavar="FILE|OP", help="a dump file, or an operator such as op954 or Cast-op954")
    add("--graph-path", type=Path, metavar="DIR", help="MindSpore's IR files, or a recorded run")


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.what.strip():
        raise DbgextError("the name is empty", "give a dump file or an operator")
    answers = look_up(arguments.what, arguments.graph_path)
    for answer in answers:
        print(printable(answer.title))
        for line in stack_lines(answer.stack, wants_colour(sys.stdout)):
            print(line)
        for fact in answer.facts:
            print(printable(f"  {fact}"))
    return 0 if any(answer.stack for answer in answers) else 1
