"""Record every operator of a program, unattended.

The exit status is the program's, 66 on a finding, or 125 if dbgext itself fails.

Examples:
  dbgext run -o good -- python infer.py
  dbgext run --stop-on nan --fpe -- python train.py
  dbgext run --stats-only --step 10:12 --pid 4242
  dbgext run -o job -- torchrun --nproc-per-node 2 train.py
"""

from __future__ import annotations

import argparse
import os
import shutil

from dbgext.cli.attachment import choose_limit
from dbgext.cli.debuggers import NAMES, installed_debuggers, python_session
from dbgext.cli.recorder_choice import RECORDERS, records_in_process
from dbgext.cli.supervisor import supervise
from dbgext.debugger.commands.trace_options import add_trace_flags, attach_view_flags, check_trace_flags
from dbgext.native.runtimes import traced_runtimes
from dbgext.support.background import one_blas_thread
from dbgext.support.errors import DbgextError

prepare = attach_view_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dbgext run [options] (-- PROGRAM ARGS... | --pid N)"
    parser.add_argument(
        "--trace", choices=(*traced_runtimes(), "none"), help="only this runtime (default: any found)"
    )
    parser.add_argument(
        "--pid",
        type=int,
        help="attach to this process, record three steps (with --at alone, 100 calls) and detach",
    )
    parser.add_argument(
        "--recorder",
        choices=RECORDERS,
        default="auto",
        help="inprocess is far faster and needs no ptrace (default: that, where it can be used)",
    )
    parser.add_argument("--debugger", choices=NAMES, help="default: gdb if it is installed")
    parser.add_argument(
        "--fpe", action="store_true", help="log floating-point traps, and judge each by its operator"
    )
    parser.add_argument("-x", dest="script", metavar="SCRIPT", help="debugger commands to run first")
    parser.add_argument(
        "--no-children", dest="children", action="store_false", help="leave child processes alone"
    )
    add_trace_flags(parser)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _check(arguments: argparse.Namespace, program: list[str]) -> None:
    check_trace_flags(arguments, arguments.trace)
    if bool(program) == (arguments.pid is not None):
        raise DbgextError("it takes either a program or --pid", "as in `dbgext run -- python infer.py`")
    if program and os.path.basename(program[0]) == "srun":
        raise DbgextError("srun's tasks are not its children", "run `srun ... dbgext run -o DIR -- PROGRAM`")
    if program and shutil.which(program[0]) is None:
        raise DbgextError(
            f"{program[0]} is not an executable program", "check the path, or name its interpreter"
        )
    if arguments.pid is not None and not os.path.exists(f"/proc/{arguments.pid}"):
        raise DbgextError(f"there is no process {arguments.pid}", "check the id")
    if arguments.script and not os.path.isfile(arguments.script):
        raise DbgextError(f"{arguments.script} does not exist", "check the path")


def execute(arguments: argparse.Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    _check(arguments, program)
    if not program:
        choose_limit(arguments)
    with one_blas_thread():
        if is_inside := records_in_process(arguments, program):
            from dbgext.cli.preloading import record_in_process  # needs NumPy, which a debugger does not
    if is_inside:
        return record_in_process(arguments, program)
    name = arguments.debugger or next(
        (n for n, at in installed_debuggers().items() if isinstance(at, str)), "gdb"
    )
    python_session(name, "")  # fails now if the debugger is missing
    return supervise(name, arguments, program)
