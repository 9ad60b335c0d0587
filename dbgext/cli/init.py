"""Print the line that loads dbgext from ~/.gdbinit or ~/.lldbinit.

Example:
  dbgext init gdb >> ~/.gdbinit
"""

from __future__ import annotations

import argparse

from dbgext.cli.debuggers import NAMES, load_command


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("debugger", nargs="?", choices=NAMES, help="print only this debugger's line")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.debugger:
        print(load_command(arguments.debugger))
    else:
        print("\n".join(f"# for ~/.{name}init\n{load_command(name)}" for name in NAMES))
    return 0
