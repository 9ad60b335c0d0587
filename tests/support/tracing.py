"""Recording real programs."""

import subprocess

from harness import TIMEOUT, dbgext, need_debugger, results

from dbgext import open_run


def bare(folder, *program, env=None):
    done = subprocess.run(
        list(map(str, program)), cwd=folder, capture_output=True, text=True, timeout=TIMEOUT, env=env
    )
    assert done.returncode == 0, done.stderr
    return results(done.stdout)


def record(folder, program, *flags, debugger="gdb", env=None):
    """The run, and the results that the program printed."""
    need_debugger(debugger)
    command = ["run", "--debugger", debugger, "-o", debugger, "--overwrite", *flags, "--", *program]
    done = dbgext(*command, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return open_run(folder / debugger), results(done.stdout)


def record_in_both(folder, program, *flags, env=None):
    """Both debuggers must give the same complete manifest, hashes included, and the same results."""
    (run, printed), (other, other_printed) = (
        record(folder, program, "--hash", *flags, debugger=name, env=env) for name in ("gdb", "lldb")
    )
    assert run.complete, run.gaps
    assert [{**each.to_json(), "thread": 0} for each in run] == [
        {**each.to_json(), "thread": 0} for each in other
    ]
    assert printed == other_printed and other.complete
    return run, printed


def outputs(run, **fields):
    wanted = {"role": "output", **fields}
    return [each for each in run if all(getattr(each, key) == value for key, value in wanted.items())]
