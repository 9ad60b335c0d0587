"""The flags that say what another tool's files leave open."""

from __future__ import annotations

import argparse
from pathlib import Path

from dbgext.runs.dump import Hints, parse_shape
from dbgext.tensor.dtypes import dtype_named


def add_hint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", type=dtype_named, help="the type of a raw or text file, such as f32")
    add("--shape", type=parse_shape, help="the shape of a raw or text file, such as 1,3,224,224")
    add("--prototxt", type=Path, metavar="FILE", help="the Caffe model that orders an NNIE dump")
    add("--graph-path", type=Path, metavar="DIR", help="the IR files of a MindSpore dump, if not beside it")


def hints_from(arguments: argparse.Namespace) -> Hints:
    return Hints(arguments.dtype, arguments.shape, arguments.prototxt, arguments.graph_path)
