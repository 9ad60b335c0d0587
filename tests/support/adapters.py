"""The checks that every adapter goes through."""

import os
import re

import numpy as np
from harness import PROGRAMS, assert_same_bits

ROUNDS = int(os.environ.get("DBGEXT_TEST_ROUNDS", "40"))
IN_MAIN = ["break checkpoint", "run", "up"]


def dump_all(debugger, program, cases, *more, start=IN_MAIN, **options):
    """`cases` maps a TENSOR to its expected file's name, or to a function of a loader of those files."""
    commands = [f"tensor-dump {case} {number}.npy" for number, case in enumerate(cases)]
    out = debugger.run(program, [*start, *commands, *more], **options)

    def load(name):
        return np.load(debugger.folder / f"expected_{name}.npy")

    for number, (case, expected) in enumerate(cases.items()):
        assert (debugger.folder / f"{number}.npy").exists(), f"{case}: {out}"
        assert_same_bits(
            debugger.folder / f"{number}.npy", expected(load) if callable(expected) else load(expected)
        )
    for command in more:
        if "corrupt_headers" in command:
            assert re.search(r"survived, and refused [1-9]", out[command]), out[command]
    return out


def check_refusals(out, causes):
    for name, cause in causes.items():
        assert cause in out[f"tensor-print {name}"] and "\n" not in out[f"tensor-print {name}"]


def prints(causes):
    return [f"tensor-print {name}" for name in causes]


def corrupting(*tensors):
    """A command that reads each tensor many times over, with its header damaged in a new way each time."""
    script = str(PROGRAMS / "corrupt_headers.py")
    return f"python __import__('runpy').run_path({script!r})['corrupt']({ROUNDS}, *{tensors!r})"


def check_adapter(debugger, program, cases, main, refusals, *more, **options):
    """Dumps every case, and puts the one called `main` through the other commands."""
    cases = {**cases, f"{main} --slice ::-1,1:": lambda load: load(cases[main])[::-1, 1:]}
    diff = f"tensor-diff {main} expected_{cases[main]}.npy --atol 0 --rtol 0 --check"
    load = [f"tensor-load {main} --pattern ascending", f"tensor-dump {main} loaded.npy"]
    commands = [*prints(refusals), f"print {main}", diff, *more, corrupting(main), *load]
    out = dump_all(debugger, program, cases, *commands, **options)
    check_refusals(out, refusals)
    expected = np.load(debugger.folder / f"expected_{cases[main]}.npy")
    assert re.search(
        rf"{expected.dtype} {re.escape(str(list(expected.shape)))}, .* = {{", out[f"print {main}"]
    )
    assert out[diff].startswith("same")
    assert np.load(debugger.folder / "loaded.npy").ravel().tolist() == list(range(1, expected.size + 1))
    return out
