"""The HTML pages: what they say for each kind of result, and how they behave in a real browser."""

import html
import itertools
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, program, softmax
from harness import need_program
from shell import shell_fixture  # noqa: F401
from test_format_onednn import CONV, NEW
from test_verdict import TOKENS, port, transformer

from dbgext import RunWriter, open_run
from dbgext.report.pages.graph import graph_around
from dbgext.report.pages.marks import Mark
from dbgext.report.pages.modules import module_tree
from dbgext.report.pages.paths import ShortPaths
from dbgext.runs.record import Record
from dbgext.verdict.side import Side

HOSTILE = '</td><img src=x onerror="document.title=1"><script>document.title=2</script>{{7*7}}'
# Runs in a parent page, so that the report is tested exactly as it was written.
PROBE = """<iframe src="page.html" width=360 height=800></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  for (const folded of all("details")) folded.open = true;
  const names = () => all("#pairs tbody tr:not([hidden])").map((row) => row.cells[1].textContent);
  const heading = all("#pairs th").find((cell) => cell.textContent === "relative L2");
  const found = {title: page.title, names: names(), points: all("#depth circle").length};
  heading.click(); found.falling = names();
  heading.click(); found.rising = names();
  const filter = page.querySelector("input");
  filter.value = "Block.11"; filter.dispatchEvent(new Event("input")); found.filtered = names();
  found.images = all("img").slice(0, 3).map((image) => image.naturalWidth);
  found.line = page.querySelector(".line.at").textContent;
  found.environment = all("#environment td").map((cell) => cell.textContent);
  found.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
  found.brokenWords = all("h1, dd, .arguments, .tree").flatMap((part) => {
    const texts = page.createTreeWalker(part, NodeFilter.SHOW_TEXT), broken = [];
    while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/Skip|Layer|Norm|token/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
    return broken;
  });
  document.querySelector("pre").textContent = JSON.stringify(found);
};</script>"""


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def found(pattern, page):
    return [words(each) for each in re.findall(pattern, page, re.DOTALL)]


def answer(page):
    return found("<h1>(.*?)</h1>", page)[0]


def nodes(page):
    """The status of each operator in the first graph."""
    drawing = page.partition('class="drawing"')[2].partition("</section>")[0]
    return {name: status for status, name in re.findall(r'class="node ([\w ]+)" title="(\S+)', drawing)}


@pytest.fixture
def page_of(shell):
    def run(*command):
        assert shell(*command, "--html", "page.html")[0] in (0, 1)
        return Path("page.html").read_text("utf-8")

    return run


def record(path, model=transformer, setting=(), **changes):
    with program(path, "other" if model is port else "one", **dict(setting)) as run:
        model(run, **changes)
    return path


def test_a_wrong_argument(page_of):
    page = page_of("diff", record("actual", scale=0.5), record("reference"))
    assert (
        answer(page)
        == "The runs first differ at attention/attention: scale is 0.5, and 0.35 in the reference."
    )
    assert found('<tr class="differs">(.*?)</tr>', page) == ["scale 0.5 scale 0.35"]
    wanted = {"q/rope": "same", "attention/attention": "origin centre", "o/linear": "inherited"}
    assert wanted.items() <= nodes(page).items() and "q/view" not in nodes(page)
    assert found("<details open><summary[^>]*><span[^>]*>(.*?)</span>", page.replace("  ", "")) == [
        "attention"
    ]
    actual, reference, _ = re.findall('<div class="ends">(.*?)</div>', page)
    values = [open_run(side).load("attention/attention") for side in ("actual", "reference")]
    assert actual == reference
    assert list(map(float, found("<span>(.*?)<", actual))) == pytest.approx(
        [np.min(values), np.max(values)], 0.01
    )


def test_error_by_token(page_of):
    """RoPE does not turn the first token, so its base cannot matter there."""
    page = page_of("diff", record("actual", port, base=10.0), record("reference", port))
    bars = re.findall(r'<rect class="(\w+)"[^>]*>\s*<title>position (\d+)', page)[:TOKENS]
    assert bars == [("origin" if place else "same", str(place)) for place in range(TOKENS)]


@pytest.mark.parametrize(("longer", "has"), [("actual", "actual run"), ("reference", "reference")])
def test_an_operator_that_one_run_lacks(page_of, longer, has):
    def model(run, is_longer):
        x = run.linear("fc", run.input(normal(0, 4, 8)), normal(1, 8, 8), is_output=not is_longer)
        if is_longer:
            run("last/softmax", "softmax", softmax, x, is_output=True)

    page = page_of(
        "diff", *(record(side, model, is_longer=side == longer) for side in ("actual", "reference"))
    )
    assert "last/softmax" in answer(page) and "origin centre" in nodes(page).values()


def test_the_same_and_too_little_seen(page_of):
    assert answer(page_of("diff", record("actual", port), record("reference"))).startswith(
        "The runs are the same"
    )
    info = Path("actual/run.json")
    info.write_text(json.dumps({**json.loads(info.read_text()), "finished": False}))
    page = page_of("diff", "actual", "reference")
    assert "<title>dbgext diff: inconclusive" in page and answer(page).startswith("Too little was seen")


def test_statistics_of_ranks(page_of):
    for side, rank in itertools.product(("actual", "reference"), range(2)):
        eps = 1.0 if (side, rank) == ("actual", 1) else 1e-5
        record(f"{side}/rank_{rank}", setting={"stats_only": True}, eps=eps)
    page = page_of("diff", "actual", "reference")
    assert "norm/layer_norm: eps is 1" in answer(page) and "Modules of rank 1" in page and "<img" not in page
    assert nodes(page)["norm/layer_norm"] == "origin centre"
    assert "no difference at all" in answer(page_of("diff", "actual/rank_0", "reference/rank_0"))


def test_lone_tensors_and_logs(page_of):
    np.save("a.npy", normal(0, 4, 8) * 2)
    np.save("b.npy", normal(0, 4, 8))
    np.save("c.npy", normal(0, 5))
    page = page_of("diff", "a.npy", "b.npy")
    assert answer(page).startswith("The tensors differ: ") and page.count("<img") == 3
    assert answer(page_of("diff", "a.npy", "a.npy")) == "The tensors are equal."
    assert "shape" in answer(page_of("diff", "a.npy", "c.npy"))
    for name, layout in (("a", NEW), ("b", NEW.replace("acdb", "abcd"))):
        Path(name).write_text(f"onednn_verbose,exec,cpu,{CONV.format(layout)}\n")
    page = page_of("diff", "a", "b")
    assert "layout" in answer(page) and "relative L2" not in page


def test_a_nan(page_of):
    def model(run, shift):
        x = run("shift/add", "elementwise", lambda x: abs(x) + shift, run.input(normal(0, 4, 8)))
        with np.errstate(all="ignore"):
            run("head/tanh", "activation", np.tanh, run("root/sqrt", "elementwise", np.sqrt, x))

    page = page_of("show", record("bad", model, shift=-1))
    assert answer(page).startswith("The first NaN was made by root/sqrt")
    assert nodes(page) == {
        "input": "same",
        "shift/add": "same",
        "root/sqrt": "origin centre",
        "head/tanh": "inherited",
    }
    assert answer(page_of("show", record("good", model, shift=0))).startswith(
        "No NaN or Inf is in the 4 tensors"
    )


def test_fused_nodes_take_the_references_modules(page_of):
    def model(run, names, eps):
        x = run.linear(names[0], run.input(normal(0, 4, 8)), normal(1, 8, 8))
        run.linear(names[2], run.norm(names[1], x, eps=eps), normal(2, 8, 8))

    fused = record("actual", model, names=("", "", ""), eps=0.1)
    page = page_of("diff", fused, record("reference", model, names=("a.fc", "b.norm", "b.fc"), eps=1e-5))
    assert "Modules, as the reference names them" in page
    opened = found("<details open><summary[^>]*><span[^>]*>(.*?)</span>", page.replace("  ", ""))
    assert opened == ["b", "norm"]


def test_the_page_is_written_though_the_reader_of_the_text_has_gone(shell):
    reading, writing = os.pipe()
    os.close(reading)
    command = ["diff", record("actual", scale=0.5), record("reference"), "--html", "page.html"]
    subprocess.run([sys.executable, "-u", "-m", "dbgext", *command], stdout=writing)
    os.close(writing)
    assert "scale is 0.5" in answer(Path("page.html").read_text("utf-8"))


def test_paths_are_short_and_stay_apart():
    sources = ["/home/me/a/model.py:1", "/home/me/b/model.py:2", "/home/me/my work/train.py:3"]
    sources.append("/home/me/.venv/lib/site-packages/torch/nn/linear.py:4")
    records = [Record(0, "", "", source=each) for each in sources]
    short = ShortPaths(["/home/me/runs/good", "/home/me/runs/good2"], records)
    assert short.within(", ".join(sources)) == "a/model.py:1, b/model.py:2, train.py:3, torch/nn/linear.py:4"
    assert short.within("/home/me/runs/good2/x.npy at /fc/Gemm") == "runs/good2/x.npy at /fc/Gemm"


@pytest.mark.parametrize("seed", range(5))
def test_no_two_operators_of_a_drawing_overlap(tmp_path, seed):
    choose = random.Random(seed)
    with RunWriter(tmp_path / "run", stats_only=True) as run:
        records = [run.add("x", [0.0], op="input", role="input")]
        for number in range(1, 40):
            inputs = choose.choices(records[-12:], k=choose.randint(1, 5))
            records.append(run.add(f"n{number}", [float(number)], op="add", inputs=inputs))
    side = Side(open_run(tmp_path / "run"))
    for drawing in filter(None, (graph_around(side, each, {}) for each in side.subjects)):
        for one, other in itertools.combinations(drawing.nodes, 2):
            assert one.row != other.row or abs(one.x - other.x) > (one.width + other.width) / 2
            assert one.record not in side.parents(other.record) or one.row < other.row
        assert all(abs(each.x - 50) + each.width / 2 < 100.01 / 2 for each in drawing.nodes)


def test_a_huge_tree_keeps_the_first_wrong_operator():
    records = [
        Record(n, f"net.{n // 500}.{n}/add", "add", scope=f"net.{n // 500}.{n}") for n in range(20_000)
    ]
    first = records[17_777]
    tree = module_tree(((each, Mark("origin" if each is first else "same")) for each in records), first)
    lines, opened = [tree], []
    for module in lines:
        lines += module.children.values()
        opened += [module.name] * module.is_open
    assert opened == ["", "net", "35", "17777", "add"] and len(lines) < 4000


def test_nothing_imports_jinja_before_a_page_is_wanted():
    modules = "dbgext.cli.check, dbgext.cli.diff, dbgext.cli.quant, dbgext.cli.show"
    modules += ", dbgext.debugger.commands.tensor_diff"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('jinja2' in sys.modules)"], check=True
    )


NAMES = ["a", HOSTILE, "c", "d", *(f"block.{n}.{'SkipLayerNorm_token_' * 3}.{'x' * 60}" for n in range(12))]


def graphless_page(page_of, source):
    values = normal(0, 2, 8, 9)
    factors = [1, 1.01, 1.002, 1.03, *(1.04 + n / 100 for n in range(12))]
    for side in ("actual", "reference"):
        with RunWriter(side, info={"environment": {"settings": {HOSTILE: side}}}) as run:
            for name, factor in zip(NAMES, factors):
                run.add(name, values * np.float32(factor if side == "actual" else 1), source=f"{source}:2")
    return page_of("diff", Path("actual").absolute(), Path("reference").absolute())


def test_the_page_works_in_chromium_at_a_phones_width(page_of, tmp_path):
    browser = need_program("chromium", "chromium-browser", "google-chrome")
    Path("model.py").write_text("\ny = conv(x)  # <b>\nz = 1\n")
    page = graphless_page(page_of, tmp_path / "model.py")
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import""", page)
    assert str(tmp_path) not in words(page)
    Path("probe.html").write_text(PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, *flags, f"--user-data-dir={tmp_path}/profile", (tmp_path / "probe.html").as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", document)[1]))
    assert seen["title"] == "dbgext diff: different" and seen["names"] == NAMES
    assert seen["rising"] == seen["falling"][::-1] == ["a", "c", HOSTILE, *NAMES[3:]]
    assert seen["filtered"] == NAMES[-1:]
    assert (seen["points"], seen["images"], seen["overflow"]) == (len(NAMES), [9, 9, 9], 0)
    assert seen["brokenWords"] == []
    assert seen["line"] == "y = conv(x)  # <b>"
    assert seen["environment"] == [HOSTILE, "actual", "reference"]


def test_the_page_quotes_only_source_code(page_of, tmp_path):
    Path("notes.txt").write_text("one\nprivate words\n")
    Path("link.py").symlink_to("notes.txt")
    assert "private" not in graphless_page(page_of, tmp_path / "link.py")
