"""Tensors and dbgext's own breakpoints as an IDE sees them, through MI and DAP."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import TIMEOUT, line_of, need_debugger, need_dependency, need_program
from ide import DapClient

from dbgext.cli.debuggers import load_command

DESCRIBE = "tensor-type Image --data pixels --shape rows,cols --strides pitch,1"
PROBES = [
    "fpe-trap on",
    "tensor-trace --at show --in wide",
    f"break-seq main then {line_of('ide.cc', 'the stop')}",
]
TOP = ["[shape]", "[dtype]", "[layout]", "[statistics]", "[0]", "[1]", "rows", "cols", "pitch", "pixels"]
STATISTICS = "min 0  max 549  mean 274.5  NaN 0  Inf 0"


@pytest.mark.parametrize("release", ["system", "gdb39"])
def test_mi(release, build, tmp_path):
    program = need_debugger("gdb") if release == "system" else need_dependency(release) / "bin/gdb"
    start = [word for line in (load_command("gdb"), DESCRIBE) for word in ("-iex", line)]
    lines = [
        "-enable-pretty-printing", *PROBES, "run", "1-var-create t @ wide",
        "2-var-list-children --all-values t",
        "3-var-list-children --all-values t.[1]", "4-var-list-children --all-values t.[1].[200:250]",
        "5-data-evaluate-expression wide", "6-break-list", "break-seq show", "continue",
        "7-var-update --all-values t", "-gdb-exit",
    ]  # fmt: skip
    text = subprocess.run(
        [program, "-nx", "-q", "-i=mi", *start, build("ide.cc")],
        input="\n".join(lines) + "\n", capture_output=True, text=True, cwd=tmp_path, timeout=TIMEOUT,
    ).stdout  # fmt: skip
    replies = dict(re.findall(r"^(\d)\^(.*)", text, re.M))
    top, row, values = (dict(re.findall(r'exp="(.*?)".*?value="(.*?)"', replies[each])) for each in "234")
    assert list(top) == TOP and (top["[shape]"], top["[statistics]"]) == ("[2, 250]", STATISTICS), text
    assert list(row) == ["[0:100]", "[100:200]", "[200:250]"] and top["pitch"] == "300"
    assert len(values) == 50 and values["[207]"] == "507.0"
    assert replies["5"].endswith('strides [300, 1] = {0, 1, 2, 3, 4, 5, ...}"')  # printing stays one line
    assert 'name="t.[1].[200:250].[207]",value="-1.0"' in replies["7"], text
    # A signal's catchpoint is the one kind that GDB cannot make internal.
    assert set(re.findall(r'bkpt={number="\S+?",type="(\w+)"', text)) <= {"catchpoint"}, text


@pytest.mark.parametrize("name", ["gdb", "lldb"])
def test_dap(name, build, tmp_path):
    setup = [load_command(name), DESCRIBE]
    if name == "gdb":
        start = [word for line in setup for word in ("-iex", line)]
        command, launch = [need_dependency("gdb39") / "bin/gdb", "-nx", "-q", *start, "-i=dap"], {}
    else:
        command = [need_program(Path(need_debugger("lldb")).resolve().with_name("lldb-dap"), "lldb-dap")]
        launch = {"initCommands": setup, "preRunCommands": PROBES}
    with DapClient(command, tmp_path) as ide:
        ide.request("initialize", adapterID=name)
        for line in PROBES if name == "gdb" else []:
            ide.request("evaluate", expression=line, context="repl")
        ide.send("launch", program=str(build("ide.cc")), **launch)
        ide.wait_for(event="initialized")
        ide.request("configurationDone")
        thread = ide.wait_for(event="stopped")["body"]["threadId"]
        frame = ide.request("stackTrace", threadId=thread)["stackFrames"][0]["id"]
        variables = ide.children(ide.request("scopes", frameId=frame)["scopes"][0])
        top = ide.children(variables["wide"])
        values = ide.children(ide.children(top["[1]"])["[200:250]"])
        small = ide.children(variables["small"])
        small = small if "[1]" in small else ide.children(*small.values())  # GDB shows the pointer first
        assert list(top) == TOP and "Image float32 [2, 250]" in variables["wide"]["value"]
        assert (top["[shape]"]["value"], top["[statistics]"]["value"]) == ("[2, 250]", STATISTICS)
        assert (values["[207]"]["value"], values["[207]"]["variablesReference"]) == ("507.0", 0)
        assert (small["[1]"]["value"], top["pitch"]["value"]) == ("{3, 4}", "300")
        assert [each for each in ide.messages if each.get("event") == "breakpoint"] == []


def test_print_and_members_are_as_before(debugger, build):
    commands = [DESCRIBE, f"break {line_of('ide.cc', 'the stop')}", "run", "print wide", "print small->pitch"]
    out = debugger.run(build("ide.cc"), [*commands, "tensor-print wide.pixels[0]@3", "tensor-print wide[7]"])
    assert "--slice" in out["tensor-print wide[7]"]  # which is no member, wherever an IDE lists those
    assert out["print wide"].endswith("= {0, 1, 2, 3, 4, 5, ...}") and out["print small->pitch"].endswith(
        "= 3"
    )
    assert "max 2" in out["tensor-print wide.pixels[0]@3"]
