"""What is read from Inductor's Triton modules, against what their kernels do under the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROGRAMS, TIMEOUT, interpreted_triton, line_of, need_package

from dbgext.runtimes.torch.compiled.graph import parse_graph
from dbgext.runtimes.torch.compiled.launches import launches_in
from dbgext.runtimes.torch.compiled.places import Places
from dbgext.runtimes.torch.compiled.wrapper import Wrapper

PROGRAM = PROGRAMS / "torch_triton_modules.py"


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """What each launch did, and what was read from its line."""
    need_package("torch")
    folder = tmp_path_factory.mktemp("triton")
    variables = {**os.environ, **interpreted_triton(), "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    variables["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    subprocess.run([sys.executable, PROGRAM], cwd=folder, env=variables, check=True, timeout=TIMEOUT)
    seen = json.loads((folder / "launches.json").read_text())
    wrapper = Wrapper(Path(seen[0]["file"]).read_text())
    read = launches_in(wrapper, parse_graph(seen[0]["graph"], Places([str(PROGRAM)], list)))
    assert not wrapper.other_kernels and {"call", "partition_1"} <= {each["function"] for each in seen}
    return [(each, read[each["line"]]) for each in seen]


def test_the_tensors_that_change_are_the_written_ones(launches):
    for seen, launch in launches:
        assert seen["name"].startswith(launch.op)
        assert [at for at, each in enumerate(launch.parameters) if each.is_tensor] == seen["tensors"]
        assert [at for at, each in enumerate(launch.parameters) if each.written] == seen["changed"]


def test_a_users_kernel_keeps_its_name_and_does_not_read_its_empty_result(launches):
    (launch,) = (launch for _, launch in launches if launch.op == "scale")
    assert [each.name for each in launch.parameters if each.read] == ["source", "total"]
    assert [each.name for each in launch.parameters if each.is_none] == ["bias"]


def test_each_result_has_the_line_of_its_last_operator(launches):
    markers = ["product", "start of the total", *["user's kernel"] * 2, "cache", "pool", "result"]
    lines = [Path(result.sources[-1]).name for _, launch in launches for result in launch.results]
    assert lines == [line_of(PROGRAM.name, f"# the {marker}") for marker in markers]
    assert launches[-2][1].fused == ("mul", "exp")
