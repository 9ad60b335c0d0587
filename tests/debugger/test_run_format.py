"""Every release must open tests/data/run-v1, so never record it again. Release 0.1.0 made it with

dbgext run --hash --step-at run_model --at run_operator --name name --in x --shape 2,3 --out y --shape 2,3

from programs/format_v1.cc. Only the source paths and the kernel's name were shortened.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT
from shell import shell_fixture  # noqa: F401

from dbgext import RunWriter, open_run

RUN = ROOT / "tests/data/run-v1"


def expected():
    """The program's arithmetic: each record's step, operator, role and values."""
    for step, first in enumerate((1, -2)):
        given = np.arange(first, first + 6, dtype="f4").reshape(2, 3)
        signs = np.where(given == 0, np.nan, np.sign(given))
        for op, taken, made in (("halve", given, given / 2), ("signs", given / 2, signs)):
            yield step, op, "input", taken
            yield step, op, "output", made


def test_version_1_opens_whole():
    run = open_run(RUN)
    assert run.complete and len(run) == 8
    assert (run.info["format_version"], run.info["command"]) == (1, ["./format_v1"])
    for seq, (record, (step, op, role, values)) in enumerate(zip(run, expected())):
        assert (record.seq, record.call, record.step, record.op, record.role) == (
            seq,
            seq // 2,
            step,
            op,
            role,
        )
        assert (record.shape, record.dtype, record.extra) == ((2, 3), "float32", {})
        assert record.source == f"tests/programs/format_v1.cc:{14 if op == 'halve' else 15}"
        assert (record.min, record.max) == (np.nanmin(values), np.nanmax(values))
        assert record.mean == pytest.approx(np.nanmean(values))
        assert (record.nan, record.inf) == (np.isnan(values).sum(), 0)
        assert record.hash == hashlib.sha256(run.load(record).tobytes()).hexdigest()[:32]
        np.testing.assert_array_equal(run.load(record), values)


def test_version_1_serves_todays_commands(shell):
    first = shell.json("show", RUN)["first_nan"]
    assert (first["name"], first["step"], first["first_nan"]) == ("signs", 1, [0, 2])
    with RunWriter("today") as run:
        for step, op, role, values in expected():
            if role == "output":
                run.add(op, np.nan_to_num(values), step=step)
    first = shell.json("diff", RUN, "today")["first"]
    assert (first["actual"], first["step"], first["cause"]) == ("signs", 1, "nonfinite")
    assert shell("export", RUN, "today", "-o", "case")[0] == 0
    assert np.load("case/input_0.npy").tolist() == [[-1, -0.5, 0], [0.5, 1, 1.5]]


@pytest.mark.parametrize("command", ["show run", "diff run run", "quant run", "where halve --graph-path run"])
def test_a_newer_version_is_refused_whatever_else_it_changed(shell, command):
    shutil.copytree(RUN, "run")
    Path("run/run.json").write_text('{"format_version": 2, "gaps": 0}')
    message = "dbgext: run has run format 2, and this release reads 1; upgrade dbgext\n"
    assert shell(*command.split()) == (2, message)
