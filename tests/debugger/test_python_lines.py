"""Each CPython that is installed must give the lines that it reports itself."""

import glob
import os
import re
import subprocess
import sys

import pytest
from harness import PROGRAMS
from tracing import record

CANDIDATES = [
    sys.executable,
    *filter(None, os.environ.get("DBGEXT_TEST_PYTHONS", "").split(":")),
    *glob.glob("/usr/bin/python3.*"),
    *glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin/python3.*")),
]
PYTHONS = sorted(
    {
        os.path.realpath(path)
        for path in CANDIDATES
        if re.search(r"python3\.(9|1\d)t?$", os.path.realpath(path))
    }
)


@pytest.mark.parametrize("python", [*PYTHONS, "a copy"])
def test_source_lines(tmp_path, build, python):
    if python == "a copy":  # the system's has no libpython, so no file's name gives the version
        subprocess.run(
            ["/usr/bin/python3", "-m", "venv", "--copies", "--without-pip", tmp_path / "venv"], check=True
        )
        python = tmp_path / "venv/bin/python"
    program = [python, PROGRAMS / "calls_native.py", build("custom.cc", "-shared", "-fPIC")]
    expected = subprocess.check_output(program, text=True).splitlines()
    run, _ = record(tmp_path, program, "--at", "add_one", "--out", "data[0]@n")
    assert [each.source for each in run] == expected and len(expected) == 5
