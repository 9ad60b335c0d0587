"""An engine that decodes token by token, traced with --at, against its PyTorch model."""

import functools
import json
import sys
from dataclasses import replace

import pytest
from harness import PROGRAMS, dbgext, line_of, need_package
from tracing import record, record_variants

from dbgext import compare
from dbgext.runs.graph import Graph

TOKENS = 3
WHOLE = (
    "--at product --in x --shape columns --in w --shape rows,columns --out out --shape rows "
    "--at norm --in x --shape n --in gain --shape n --out out --shape n"
)
BARE = "--at product --out out --shape rows --at norm --out out --shape n"
BUGS = "none rope heads residual bias tail eps layer afterwards"
line = functools.partial(line_of, "decoder.cc")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    need_package("torch")
    program = [sys.executable, PROGRAMS / "decoder.py"]
    return record_variants(tmp_path_factory.mktemp("decoder"), program, "pass growing cache")


def traced(models, program, debugger, flags, bugs):
    folder = models["pass"][1].parent
    return record(folder, [program, *bugs.split()], *flags.split(), debugger=debugger)[0]


def part_of(run, is_kept):
    graph = Graph(filter(is_kept, run.graph))
    return replace(run, records=list(filter(is_kept, run)), graph=graph)


def by_bug(run, bugs):
    names = enumerate(bugs.split())
    return {bug: part_of(run, lambda each, at=at: each.step // TOKENS == at) for at, bug in names}


def place(result):
    """The token and the line of the first wrong tensor, and the lines around the untraced code."""
    first = result.first
    lines = (first.source, *((first.reason and first.reason.between) or ()))
    return first.actual_record.step % TOKENS, *(each and each.rpartition("/")[2] for each in lines)


def test_with_inputs_and_weights(models, build):
    runs = by_bug(traced(models, build("decoder.cc", "-O0"), "gdb", f"--step-at forward {WHOLE}", BUGS), BUGS)
    mix, values, norm = line("// the mix"), line("// the values"), line("// the second norm")
    for way, (model, _) in models.items():
        healthy = compare(runs["none"], model)
        assert healthy.same and len(healthy.results) == (TOKENS if way == "pass" else 2), healthy
        # The first two tokens are equal, so it does not matter how the second attends to them.
        assert place(compare(runs["rope"], model)) == (2, mix, values, mix)
        assert place(compare(runs["eps"], model)) == (0, line("// the first norm"))
    found = {bug: compare(run, models["pass"][0]) for bug, run in runs.items()}
    assert place(found["heads"]) == (0, mix, values, mix)
    assert place(found["residual"]) == (0, norm, mix, norm)
    assert found["heads"].first.reason.text.startswith("its input x is already wrong: the fault lies between")
    assert (place(found["tail"]), found["tail"].first.reason.kind) == ((0, line("// the way down")), "kernel")
    assert place(found["bias"]) == (0, line("// the way down"), norm, line("// the way down"))
    assert place(found["layer"]) == (0, mix) and "layers.0.mix.weight" in found["layer"].first.reason.text
    assert not found["afterwards"].conclusive and line("// the logits") in found["afterwards"].incomplete[0]

    only_norms = compare(part_of(runs["none"], lambda each: each.op == "norm"), models["pass"][0])
    assert not only_norms.conclusive and "head/linear" in only_norms.incomplete[0]
    assert not compare(models["pass"][0], runs["none"]).conclusive
    assert not compare(runs["afterwards"], runs["none"]).same
    short = part_of(runs["none"], lambda each: each.step < 2)
    assert "for token 2" in compare(short, models["pass"][0]).incomplete[0]
    assert compare(short, models["pass"][0], partial=True).same


@pytest.mark.parametrize(("name", "level"), [("gdb", "-O2"), ("lldb", "-O0")])
def test_with_outputs_alone_and_no_steps(models, build, name, level):
    program, (model, _) = build("decoder.cc", level), models["growing"]
    assert compare(traced(models, program, name, BARE, "none"), model).same
    assert not compare(traced(models, program, name, BARE, "afterwards"), model).same
    done = dbgext("diff", traced(models, program, name, BARE, "heads").path, model.path, "--json")
    reason = json.loads(done.stdout)["first"]["reason"]
    assert [each.rpartition("/")[2] for each in reason["between"]] == [
        line("// the values"),
        line("// the mix"),
    ]
    assert reason["kind"] == "untraced" and "or in this call" in reason["text"]
