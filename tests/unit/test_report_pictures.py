"""Heat maps and histograms."""

import numpy as np
import PIL.Image
import pytest

from dbgext.report.plot import NAN_COLOUR, picture_of, plot_text, save_plot
from dbgext.support.errors import DbgextError
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import ArrayTensor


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
