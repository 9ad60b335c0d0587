"""Plots, and the HTML report in a real browser."""

import html
import json
import re
import subprocess

import numpy as np
import PIL.Image
import pytest
from harness import need_program

import dbgext
from dbgext import RunWriter
from dbgext.report.pages.diff import comparison_html
from dbgext.report.plot import NAN_COLOUR, picture_of, plot_text, save_plot
from dbgext.support.errors import DbgextError
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import ArrayTensor

HOSTILE = '</td><img src=x onerror="document.title=1"><script>document.title=2</script>'
# Runs in a parent page, so that the report is tested exactly as it was written.
PROBE = """<iframe src="report.html" width=1100 height=800></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const names = () => all("#pairs tbody tr").map((row) => row.cells[1].textContent);
  const heading = all("#pairs th").find((cell) => cell.textContent === "relative L2");
  const found = {title: page.title, names: names(), points: all("#depth circle").length};
  heading.click(); found.falling = names();
  heading.click(); found.rising = names();
  found.images = all("img").map((image) => image.naturalWidth);
  found.line = page.querySelector(".hll").textContent;
  found.environment = all("#environment td").map((cell) => cell.textContent);
  document.querySelector("pre").textContent = JSON.stringify(found);
};</script>"""


@pytest.mark.parametrize("order", ["C", "F"])
def test_one_outlier_and_one_nan_survive_the_reduction(tmp_path, order):
    values = np.random.default_rng(0).normal(size=(4, 300, 1000)).astype("f4", order=order)
    values[1, 10, 555], values[3, 299, 0] = -50, np.nan
    np.save(tmp_path / "a.npy", values)
    picture = picture_of(open_npy(tmp_path / "a.npy"), 12, 10, 16)
    assert picture.cells[3, 5] == -50
    assert np.argwhere(np.isnan(picture.cells)).tolist() == [[11, 0]]
    assert picture.counts.tolist() == np.histogram(values[np.isfinite(values)].astype("f8"), 16)[0].tolist()


def test_the_terminal_plot_shades_from_low_to_high(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    lines = plot_text(ArrayTensor(np.float32([[0, 9], [np.nan, 0]])), "t").splitlines()
    assert lines[:3] == ["t: float32 [2, 2], 0 to 9, 1 NaN", "  |    @@@@|", "  |!!!!    |"]


@pytest.mark.parametrize(
    "values",
    [3.0, [np.nan, np.inf], [True, False], [1j, 2], np.zeros((2, 2)), [-1.7e308, 1.7e308], [2**63 - 1, 0]],
)
def test_odd_tensors_can_be_plotted(tmp_path, values):
    assert plot_text(ArrayTensor(values), "größe").startswith("größe")
    save_plot(tmp_path / "a.png", ArrayTensor(values), "größe")
    pixels = np.asarray(PIL.Image.open(tmp_path / "a.png"))
    assert (pixels == NAN_COLOUR).all(-1).any() == (not np.isfinite(values).all())


def test_an_empty_tensor_is_refused(tmp_path):
    with pytest.raises(DbgextError, match="no elements"):
        save_plot(tmp_path / "a.png", ArrayTensor(np.zeros((0, 3))), "t")
    assert not list(tmp_path.iterdir())


def page_for(tmp_path, source):
    values = np.random.default_rng(0).normal(size=(2, 8, 9)).astype("f4")
    for side, factors in (("actual", (1, 1.01, 1.002, 1.03)), ("reference", (1, 1, 1, 1))):
        with RunWriter(tmp_path / side, info={"environment": {"settings": {HOSTILE: side}}}) as run:
            for name, factor in zip(("a", HOSTILE, "c", "d"), factors):
                run.add(name, values * np.float32(factor), source=f"{source}:2")
    return comparison_html(dbgext.compare(tmp_path / "actual", tmp_path / "reference"))


def test_the_page_works_in_chromium(tmp_path):
    browser = need_program("chromium", "chromium-browser", "google-chrome")
    (tmp_path / "model.py").write_text("\ny = conv(x)  # <b>\nz = 1\n")
    page = page_for(tmp_path, tmp_path / "model.py")
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(|@import""", page)
    (tmp_path / "report.html").write_text(page, "utf-8")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        browser,
        *flags,
        *offline,
        f"--user-data-dir={tmp_path}/profile",
        (tmp_path / "probe.html").as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", document)[1]))
    assert found["title"] == "dbgext diff: different"
    assert found["names"] == ["a", HOSTILE, "c", "d"]
    assert found["falling"] == found["rising"][::-1] == ["d", HOSTILE, "c", "a"]
    assert (found["points"], found["images"]) == (4, [9, 9, 9])
    assert found["line"].strip() == "2y = conv(x)  # <b>"
    assert found["environment"] == [HOSTILE, "actual", "reference"]


def test_the_page_quotes_only_source_code(tmp_path):
    (tmp_path / "notes.txt").write_text("one\nprivate words\n")
    (tmp_path / "link.py").symlink_to("notes.txt")
    assert "private" not in page_for(tmp_path, tmp_path / "link.py")
