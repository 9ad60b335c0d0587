"""Plain files and folders open as runs, with the values that their own libraries wrote."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest

from dbgext import open_run
from dbgext.support.errors import DbgextError

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "zeta": GRID.astype("f4"),
    "column major": np.asfortranarray(GRID.astype("f8")),
    "big/endian": GRID.astype(">i4"),
    "größe": GRID > 5,
    "scalar": np.array(2 + 3j),
    "empty": np.zeros((0, 3), "f2"),
}


def names(run):
    return [record.name for record in run]


def save_at(folder, name, second):
    np.save(folder / name, np.float32([second]))
    os.utime(folder / name, (second, second))


def test_a_folder_is_ordered_by_leading_number_not_text_or_time(tmp_path):
    for second, name in enumerate(["10_relu.npy", "9-conv.npy", "100.npy", "011 relu.npy"]):
        save_at(tmp_path, name, second)
    (tmp_path / "._9-conv.npy").write_bytes(b"resource fork")
    run = open_run(tmp_path)
    assert names(run) == ["conv", "relu", "relu", "100"]
    assert [run.load(record)[0] for record in run] == [1, 0, 3, 2]
    assert run.complete


def test_a_folder_without_numbers_is_ordered_by_time(tmp_path):
    for second, name in [(1, "stem.npy"), (2, "3d_conv.npy"), (3, "layer10.npy"), (3, "layer2.npy")]:
        save_at(tmp_path, name, second)
    assert names(open_run(tmp_path)) == ["stem", "3d_conv", "layer2", "layer10"]


def test_one_bad_file_is_a_gap_and_the_rest_still_open(tmp_path):
    for name in ("0_a.npy", "1_b.npy"):
        np.save(tmp_path / name, GRID)
    os.truncate(tmp_path / "0_a.npy", 140)
    run = open_run(tmp_path)
    assert "0_a.npy" in run.gaps[0]
    assert np.array_equal(run.load("b"), GRID)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_keeps_order_and_values(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    run = open_run(tmp_path / "a.npz")
    assert names(run) == list(ARRAYS)
    for name, values in ARRAYS.items():
        np.testing.assert_array_equal(run.load(name), values)


def test_damage_inside_a_compressed_npz_is_reported(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).normal(size=50_000))
    data = bytearray(path.read_bytes())
    data[200_000] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(DbgextError, match="damaged"):
        open_run(path).load("x")


def test_safetensors_gives_what_torch_saved(tmp_path):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("safetensors.torch")
    types = ["bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "int8", "int64", "bool"]
    tensors = {f"layer{5 * n}": (torch.randn(3, 5) * 9).to(getattr(torch, t)) for n, t in enumerate(types)}
    library.save_file(tensors, tmp_path / "a.safetensors", {"format": "pt"})
    run = open_run(tmp_path / "a.safetensors")
    assert [(record.name, record.dtype) for record in run] == list(zip(tensors, types))
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(run.load(name), tensor.double().numpy())


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}, "ends before"),
        ({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}, "damaged"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}, "damaged"),
        ({"dtype": "F32", "shape": "2", "data_offsets": [0, 8]}, "damaged"),
        ({"dtype": "F6_E2M3", "shape": [2], "data_offsets": [0, 8]}, "unknown type"),
        ([], "damaged"),
    ],
)
def test_a_bad_safetensors_entry_is_refused(tmp_path, entry, message):
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(DbgextError, match=message):
        open_run(tmp_path / "a.safetensors")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    payload = np.array([MakesAFolder(tmp_path / "ran")], object)
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "a.npz", x=payload)
    (tmp_path / "a.pt").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "a.npz", "a.pt"):
        with pytest.raises(DbgextError, match=r"not plain numbers|pickle"):
            open_run(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.dat"])
@pytest.mark.parametrize("contents", [b"", b"version https://example.invalid/spec\n"])
def test_a_file_of_another_kind_is_named(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(DbgextError, match=f"{name} is not a"):
        open_run(tmp_path / name)


def test_a_file_with_no_suffix_and_an_empty_archive(tmp_path):
    with open(tmp_path / "no_suffix", "wb") as file:
        np.save(file, GRID)
    assert np.array_equal(open_run(tmp_path / "no_suffix").load("no_suffix"), GRID)
    zipfile.ZipFile(tmp_path / "none.npz", "w").close()
    assert len(open_run(tmp_path / "none.npz")) == 0
