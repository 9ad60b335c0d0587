"""Getting a shim that has been seen to work with the very library that it is for."""

from __future__ import annotations

import os
import select
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from dbgext.capture.options import Limits, RecordOptions
from dbgext.capture.sources.shim.build import build_shim
from dbgext.capture.sources.shim.session import Session, open_session
from dbgext.capture.sources.shim.shims import shims
from dbgext.capture.sources.shim.writer import Assignment, Writer
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError

_EXERCISE = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); ctypes.CDLL(sys.argv[2]).dbgext_exercise()"


def _passes(is_right: Callable[[Run], bool], library: Path, shim: Path) -> bool:
    from dbgext.api.opening import open_run  # needs NumPy, which a plain start does not wait for

    with open_session() as session:
        command = [sys.executable, "-ISc", _EXERCISE, str(library), str(shim)]
        environment, quiet = {**os.environ, **session.variables()}, subprocess.DEVNULL
        folder, options = session.folder / "run", RecordOptions(limits=Limits(stats_only=True))
        with subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet) as child:
            try:
                while child.poll() is None and not select.select([session.listener], [], [], 0.1)[0]:
                    pass
                if child.returncode is not None or (greeting := session.accept()) is None:
                    return False
                with greeting.connection:
                    Writer(session, greeting, shim, Assignment(options, folder)).write()
            finally:
                child.kill()
        run = open_run(folder)
        return run.complete and is_right(run)


def checked_shim(session: Session, runtime: str, library: Path, say: Callable[[str], None]) -> Path:
    def check(shim: Path) -> None:
        if (is_right := shims()[runtime].check) and not _passes(is_right, library, shim):
            raise DbgextError(f"the shim for {runtime} failed its self-check", "use --recorder debugger")

    return build_shim(runtime, library, session.folder, check, say)
