"""oneDNN verbose logs: each generation's spelling, and the real libraries' own output."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import open_run

OLD = "src_f32::blocked:aBcd8b:f0 bia_undef::undef::f0 dst_f32::blocked:acdb:f0"
NEW = "src:f32:a:blocked:aBcd8b::f0 dst:f32::blocked:acdb::f0"
CONV = "convolution,jit:avx2,forward_inference,{},,alg:convolution_direct,mb1_ic8oc8,0.25"


@pytest.mark.parametrize(
    "line",
    [
        "mkldnn_verbose,exec,convolution,jit:avx2,forward_inference,src:f32_aBcd8b dst:f32_acdb,"
        "alg:x,mb1_ic8oc8,0.2",
        "mkldnn_verbose,exec,cpu," + CONV.format(OLD).replace(",,", ","),
        "dnnl_verbose,1607393146348.66,exec,cpu," + CONV.format(OLD),
        "onednn_verbose,exec,gpu:0," + CONV.format(OLD),
        "onednn_verbose,primitive,exec,cpu," + CONV.format(OLD.replace(":f0", "::f0")),
        "step 1 onednn_verbose,v1,1693533460193.3,primitive,exec,cpu," + CONV.format(NEW),
    ],
)
def test_every_generation_reads_alike(tmp_path, line):
    (tmp_path / "log").write_text(f"loading\nonednn_verbose,create:cache_miss,cpu,{CONV}\n{line}\n")
    save_as_windows_would(tmp_path / "log")
    (record,) = open_run(tmp_path / "log")
    assert (record.op, record.implementation, record.extra["problem"]) == (
        "convolution",
        "jit:avx2",
        "mb1_ic8oc8",
    )
    assert record.layout == "src:f32:aBcd8b dst:f32:acdb"


def test_an_inserted_reorder_does_not_shift_the_pairs(shell):
    start, conv = "dnnl_verbose,exec,cpu,", CONV.format(OLD)
    reorder = f"reorder,jit:uni,undef,{OLD},,,1x8,0.1"
    for name, lines in (("a", [conv, reorder, conv.replace("acdb", "abcd")]), ("b", [conv, conv])):
        Path(name).write_text("".join(f"{start}{line}\n" for line in lines))
    first = shell.json("diff", "a", "b")["first"]
    assert (first["seq"], first["cause"], first["evidence"]) == (
        2,
        "layout",
        ["dst layout: abcd against acdb"],
    )
    Path("c").write_text(Path("b").read_text() + start + conv[:50])
    status, out = shell("diff", "c", "b", "--html", "report.html", "--csv", "report.csv")
    assert status == 1 and "line 3 of c is cut short" in out
    np.save("x.npy", np.ones(3))
    assert shell("diff", "a", "x.npy")[0] == 2


def test_real_logs_differ_where_the_isa_cap_changes_a_kernel(shell, build, onednn):
    program = build("onednn_logged.cc", *onednn)
    kernels = {}
    for name, isa in (("old", "SSE41"), ("new", "AVX2"), ("again", "AVX2")):
        env = {**os.environ, "ONEDNN_VERBOSE": "1", "ONEDNN_MAX_CPU_ISA": isa}
        out = subprocess.run(
            [program], env=env, capture_output=True, text=True, timeout=60, check=True
        ).stdout
        Path(name).write_text(out)
        kernels[name] = out.partition("kernel ")[2].split()[0]
    assert kernels["new"] in shell("show", "new")[1]
    assert shell("diff", "new", "again")[0] == 0
    status, out = shell("diff", "old", "new", "--html", "report.html")
    assert status == 1 and f"implementation: {kernels['old']} against {kernels['new']}" in out
