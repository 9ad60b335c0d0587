"""A run may come from anyone. Each decoy is a file of the test's own, beside the run's folder."""

import csv
import html.parser
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import test_format_mindspore as mindspore
import test_format_onednn as onednn
import test_format_pypto as pypto
from generated.samples import VALUES, write_run
from shell import shell_fixture  # noqa: F401

from dbgext import RunWriter, open_run
from dbgext.analyses.bisect.culprits import FOUND, Finding
from dbgext.report.bisect import Outcome, search_text
from dbgext.support.errors import DbgextError

DECOY = 987654
HOSTILE = '=1+1;@A1\x1b]0;title\x07\x9b2J\u202e\r<img src=x>"$(x)`y`'
PAGES = ("--csv", "out.csv", "--html", "out.html")


@pytest.fixture(autouse=True)
def runs(shell):
    write_run(VALUES * 2, "run")
    write_run(VALUES, "good")
    np.save("decoy.npy", np.full(VALUES.shape[1:], DECOY, "f4"))


def alter(folder="run", **keys):
    manifest = Path(folder, "manifest.jsonl")
    records = [{**json.loads(line), **keys} for line in manifest.read_text().splitlines()]
    manifest.write_text("".join(json.dumps(record) + "\n" for record in records))


def link(path, target):
    Path(path).unlink(missing_ok=True)
    Path(path).symlink_to(Path(target).absolute())


@pytest.mark.parametrize("file", ["../decoy.npy", "{}/decoy.npy", "link.npy", "up/decoy.npy", "..", "a\0"])
def test_a_record_cannot_name_a_file_outside(shell, tmp_path, file):
    link("run/link.npy", "decoy.npy")
    link("run/up", ".")
    alter(file=file.format(tmp_path), nan=None)
    for command in (
        "show run",
        "show run --format simple",
        "diff run good",
        "quant run",
        "export run good -o c",
    ):
        text = shell(*command.split())[1]
        assert re.search("outside run|no float tensor", text) and str(DECOY) not in text


@pytest.mark.parametrize("name", ["manifest.jsonl", "run.json"])
def test_the_runs_own_files_cannot_be_links_out(shell, name):
    link(f"run/{name}", f"good/{name}")
    status, text = shell("show", "run")
    assert status == 2 and "leads outside run" in text


@pytest.mark.parametrize("target", ["good", "ranks"])
def test_a_rank_cannot_be_a_link_out(shell, target):
    os.mkdir("ranks")
    link("ranks/rank_0", target)
    status, text = shell("show", "ranks")
    assert status == 2 and "leads outside ranks" in text
    with pytest.raises(DbgextError, match="leads outside"):
        RunWriter("ranks/rank_0", overwrite=True)


@pytest.mark.parametrize(("stage", "prefix"), [("..", ""), ("x", "../"), ("{}", "")])
def test_a_pypto_report_cannot_name_a_file_outside(shell, tmp_path, stage, prefix):
    pypto.write_verify("verify_result.csv", False)
    np.full(32, DECOY, "f4").tofile(name := "0~0~0~0~0~ADD~0~0~0.data")
    with open("verify/verify_result.csv", "a") as report:
        csv.writer(report).writerow([stage.format(tmp_path), prefix + name, "[4, 8]", "DT_FP32"])
    assert str(DECOY) not in shell("show", "verify")[1]


@pytest.mark.parametrize(
    ("file", "is_quoted"),
    [("model.py", True), ("kernel.cu", True), ("notes.txt", False), (".env", False), ("link.py", False)],
)
def test_only_source_code_is_quoted(shell, file, is_quoted):
    link("link.py", "notes.txt")
    Path(file).write_text("decoy_words\x1b[2J\n")
    alter(source=f"{file}:1")
    texts = [shell("where", "a", "--graph-path", "run")[1], shell("diff", "run", "good", *PAGES)[1]]
    for text in (*texts, Path("out.html").read_text("utf-8")):
        assert f"{file}:1" in text and ("decoy_words" in text) == is_quoted and "\x1b" not in text


def test_overwriting_touches_nothing_outside_and_nothing_that_a_manifest_names():
    Path("run/mine.npy").write_text("mine")
    alter(file="mine.npy")
    RunWriter("run", overwrite=True).close()
    before = Path("decoy.npy").read_bytes()
    for name in ("manifest.jsonl", "run.json", "000000_a_out0.npy"):
        link(f"run/{name}", "decoy.npy")
    with RunWriter("run", overwrite=True) as run:
        run.add("a", [1])
    assert Path("decoy.npy").read_bytes() == before and Path("run/mine.npy").read_text() == "mine"
    assert open_run("run").load("a").tolist() == [1]


def test_names_do_not_shape_file_names(shell):
    with RunWriter("named") as run:
        files = [run.add(name, [1]).file for name in ("../../a", HOSTILE, "-" * 5000)]
    assert files[0] == "000000_.._.._a_out0.npy" and set(files) < set(os.listdir("named"))
    assert all(shlex.quote(file) == file and len(file) < 128 for file in files)
    for folder in ("run", "good"):
        alter(folder, op="../op", scope="../scope")
    before = set(os.listdir())
    assert shell("export", "run", "good", "-o", "case")[0] == 0
    assert set(os.listdir()) - before == {"case"}
    assert sorted(os.listdir("case")) == ["expected_0.npy", "input_0.npy", "operator.json", "output_0.npy"]


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def assert_only_text(text):
    assert "title" in text and text.replace("\n", "").isprintable()


def test_names_stay_text_in_every_report(shell):
    keys = ("name", "op", "scope", "source", "implementation", "layout", "phase", "caller")
    for folder in ("run", "good"):
        alter(folder, **dict.fromkeys(keys, HOSTILE))
    info = json.loads(Path("run/run.json").read_text())
    info.update(gaps=[HOSTILE], notes=[HOSTILE], command=[HOSTILE])
    info["finding"].update(name=HOSTILE, details=[HOSTILE], erased_by=HOSTILE)
    info["environment"].update(cpu=HOSTILE, settings={HOSTILE: HOSTILE}, libraries={HOSTILE: {}})
    Path("run/run.json").write_text(json.dumps(info))
    for command in (
        *("show run", "show run --json", "show run --format md5", "where 1 --graph-path run"),
        *("diff run good --json", "diff run good --csv out.csv --html out.html"),
        *(
            "show run --html nans.html",
            "quant run --html quant.html",
            "quant good run",
            "export run good -o case",
        ),
    ):
        assert_only_text(shell(*command.split())[1])
    for name in ("out.html", "nans.html", "quant.html"):
        assert_only_text(page := Path(name).read_text("utf-8"))
        assert ("img", {"src": "x"}) not in Tags(page).found and "default-src 'none'" in page
    assert_only_text(table := Path("out.csv").read_text("utf-8"))
    for separator in ",;":
        cells = [cell for row in csv.reader(table.splitlines(), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip(' "').startswith(("=", "@"))]


def test_names_in_other_tools_files_stay_text(shell):
    name = "title\x1b[2J\x07"
    for side in "ab":
        os.mkdir(side)
        np.save(f"{side}/{name}.npy", [ord(side)])
        Path(f"{side}.log").write_text("onednn_verbose,exec,cpu," + onednn.CONV.format(side + name))
    mindspore.write_dump("dump", graph=mindspore.NEW_GRAPH.replace("stem(", name).replace("modèle", name))
    for words in (
        *(
            ["show", "a"],
            ["show", f"a/{name}.npy"],
            ["diff", "a", "b"],
            ["diff", "--dir1", "a", "--dir2", "b"],
        ),
        *(["show", "a.log"], ["where", "op9", "--graph-path", "dump"], ["show", name]),
    ):
        assert_only_text(shell(*words)[1])


def test_a_suggested_command_is_quoted_for_the_shell():
    outcome = Outcome("bad", "wrong", "log", "a b/$(x)", {"op": "a"}, ["p"])
    text = search_text(Finding(FOUND, ("p",), ("p",)), [outcome], "folder", "it's; y")
    (line,) = (line for line in text.splitlines() if "details" in line)
    assert shlex.split(line)[1:] == ["dbgext", "diff", "a b/$(x)", "it's; y"]
