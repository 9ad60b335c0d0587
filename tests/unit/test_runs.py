"""Writing and reading run folders."""

import json

import ml_dtypes
import numpy as np
import pytest

from dbgext import RunWriter, open_run
from dbgext.support.errors import DbgextError


@pytest.fixture
def folder(tmp_path):
    with RunWriter(tmp_path / "run") as writer:
        writer.add("../a b", np.arange(6.0).reshape(2, 3).T)
        writer.add("half", np.array([1.5, -2], ml_dtypes.bfloat16), op="cast", step=1)
    return tmp_path / "run"


def test_files_open_with_plain_numpy(folder):
    first, second = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    assert np.load(folder / first["file"]).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (second["dtype"], np.load(folder / second["file"]).dtype) == ("bfloat16", np.float32)
    assert open_run(folder).complete and open_run(folder).load("half").tolist() == [1.5, -2]


def test_nothing_is_overwritten_unasked(folder):
    with pytest.raises(DbgextError, match="already holds a run"):
        RunWriter(folder)
    with pytest.raises(DbgextError, match="holds no run"):
        RunWriter(folder.parent, overwrite=True)
    (folder / "notes.txt").write_text("mine")
    with RunWriter(folder, overwrite=True), pytest.raises(DbgextError, match="another recording"):
        RunWriter(folder, overwrite=True)
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.jsonl", "notes.txt", "run.json"]


def test_every_cut_of_the_manifest_opens_as_incomplete(folder):
    whole = (folder / "manifest.jsonl").read_bytes()
    for length in range(len(whole) - 1):
        (folder / "manifest.jsonl").write_bytes(whole[:length])
        assert not open_run(folder).complete


def test_a_writer_that_fails_leaves_an_incomplete_run(tmp_path):
    with pytest.raises(ZeroDivisionError), RunWriter(tmp_path) as writer:
        writer.add("a", [1])
        assert not open_run(tmp_path).complete
        raise ZeroDivisionError
    assert open_run(tmp_path).gaps == ["the writer was stopped by ZeroDivisionError"]


@pytest.mark.parametrize("file", ["../outside.npy", "link.npy"])
def test_a_manifest_cannot_reach_outside(folder, file):
    np.save(folder.parent / "outside.npy", [1])
    (folder / "link.npy").symlink_to(folder.parent / "outside.npy")
    (folder / "manifest.jsonl").write_text(json.dumps({"seq": 0, "name": "a", "op": "a", "file": file}))
    with pytest.raises(DbgextError, match="outside"):
        open_run(folder).load("a")


def test_a_newer_format_is_refused(folder):
    (folder / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(DbgextError, match="upgrade dbgext"):
        open_run(folder)
