"""Seeded property tests: views decode as NumPy indexes the same bytes."""

import ml_dtypes
import numpy as np
import pytest

from dbgext.support.errors import DbgextError
from dbgext.tensor import gather
from dbgext.tensor.layouts import describe_layout, with_layout
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.npy import open_npy, save_npy, save_tiles
from dbgext.tensor.source import ArrayTensor, ViewTensor
from dbgext.tensor.stats import Statistics, statistics_of
from dbgext.tensor.view import TensorView

BASE = 0x10000
TYPES = [
    "uint8", "int16", "int64", "float16", "float32", "float64", "complex64", "complex128", "bfloat16",
    "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz", "int4", "uint4", "int2", "uint2", "float4_e2m1fn",
]  # fmt: skip


def random_values(rng, name, count):
    """Values as NumPy would store them, and the bytes that hold them in memory."""
    if name in ("int4", "uint4", "int2", "uint2", "float4_e2m1fn"):
        bits = 2 if name.endswith("2") else 4
        codes = rng.integers(1 << bits, size=(-(-count * bits // 8), 8 // bits), dtype=np.uint8)
        raw = (codes << np.arange(0, 8, bits)).sum(axis=1).astype(np.uint8).tobytes()
        stored = {"i": np.int8, "u": np.uint8, "f": np.float32}[name[0]]
        return codes.ravel()[:count].view(getattr(ml_dtypes, name)).astype(stored), raw
    element = np.dtype(getattr(ml_dtypes, name, name))
    raw = rng.bytes(count * element.itemsize)
    values = np.frombuffer(raw, element)
    with np.errstate(all="ignore"):
        return (values.astype(np.float32) if hasattr(ml_dtypes, name) else values), raw


def random_index(rng, shape):
    def item(size):
        if size and rng.random() < 0.2:
            return int(rng.integers(-size, size))
        start, stop = (None if rng.random() < 0.7 else int(rng.integers(-size - 1, size + 2)) for _ in "ab")
        return slice(start, stop, int(rng.choice([1, 1, 2, 3, -1, -2])))

    return tuple(item(size) for size in shape[: rng.integers(len(shape) + 1)])


def check(rng, monkeypatch, tmp_path, view, raw, expected):
    memory = BufferMemory(raw, BASE)
    memory.cheap_gap = int(rng.choice([0, 16, 4000]))
    monkeypatch.setattr(gather, "_SCRATCH_BYTES", int(rng.choice([600, 1 << 20])))
    for _ in range(2):
        index = random_index(rng, view.shape)
        view, expected = view.sliced(index), expected[(*index, ...)]
        view.check_extent()
        tensor = ViewTensor(view, memory)
        save_npy(tmp_path / "whole.npy", tensor)
        tiles = tensor.tiles(int(rng.choice([64, 512, 4096])), in_order=rng.random() < 0.5)
        save_tiles(tmp_path / "tiled.npy", tensor, ((box, tensor.read(box)) for box in tiles))
        for got in (tensor.read(), np.load(tmp_path / "whole.npy"), np.load(tmp_path / "tiled.npy")):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", TYPES)
def test_any_strides(name, monkeypatch, tmp_path):
    rng = np.random.default_rng(TYPES.index(name))
    for _ in range(60):
        shape = tuple(int(size) for size in rng.integers(1, 7, rng.integers(0, 5)))
        strides = tuple(int(rng.choice([0, 1, -1, 2, 7, -13, 50, 311])) for _ in shape)
        offset = sum((1 - size) * stride for size, stride in zip(shape, strides) if stride < 0) + 3
        count = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if stride > 0)
        values, raw = random_values(rng, name, count)
        byte_strides = [stride * values.itemsize for stride in strides]
        expected = np.lib.stride_tricks.as_strided(values[offset:], shape, byte_strides)
        view = TensorView(BASE, shape, name, strides, offset, allocation_size=len(raw))
        check(rng, monkeypatch, tmp_path, view, raw, expected)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int4"])
def test_any_blocking(name, monkeypatch, tmp_path):
    rng = np.random.default_rng(len(name))
    for _ in range(150):
        rank = int(rng.integers(1, 5))
        shape = tuple(int(size) for size in rng.integers(1, 12, rank))
        order = rng.permutation(rank)
        inner = [(int(rng.integers(rank)), int(rng.choice([2, 3, 4, 8]))) for _ in range(rng.integers(4))]
        block = [int(np.prod([n for axis, n in inner if axis == a])) for a in range(rank)]
        outer = [-(-size // length) for size, length in zip(shape, block)]
        physical = [outer[axis] for axis in order] + [length for _, length in inner]
        values, raw = random_values(rng, name, int(np.prod(physical)))
        owners = [*order, *(axis for axis, _ in inner)]
        logical = values.reshape(physical).transpose(np.argsort(owners, kind="stable"))
        expected = logical.reshape(np.multiply(outer, block))[tuple(map(slice, shape))]
        tag = "".join("ABCD"[axis] if block[axis] > 1 else "abcd"[axis] for axis in order)
        tag += "".join(f"{length}{'abcd'[axis]}" for axis, length in inner)
        view = with_layout(TensorView(BASE, shape, name, allocation_size=len(raw)), tag)
        check(rng, monkeypatch, tmp_path, view, raw, expected)


@pytest.mark.parametrize(
    ("named", "generic"),
    [("nhwc", "acdb"), ("NHWC", "acdb"), ("nChw8c", "aBcd8b"), ("OIhw8i8o", "ABcd8b8a"), ("hwio", "cdba")],
)
def test_named_tags_equal_onednn_generic_ones(named, generic):
    view = TensorView(BASE, (9, 20, 3, 5), "f32")
    first, second = with_layout(view, named), with_layout(view, generic)
    assert (first.strides, first.blocking) == (second.strides, second.blocking)


@pytest.mark.parametrize("tag", ["nhwq", "nnhw", "nChw8x", "nChw0c", "", "nchw8"])
def test_unknown_tags_are_refused(tag):
    with pytest.raises(DbgextError, match="unknown layout"):
        with_layout(TensorView(BASE, (1, 2, 3, 4), "f32"), tag)


def test_layouts_are_named():
    view = TensorView(BASE, (2, 3, 4, 5), "f32")
    assert describe_layout(view) == "contiguous"
    assert describe_layout(TensorView(BASE, view.shape, "f32", (60, 1, 15, 3))) == "nhwc"
    assert describe_layout(view.sliced((0, 0, slice(None), 1))) == "strides [5]"


def test_statistics_do_not_depend_on_tiling():
    values = np.random.default_rng(0).normal(size=(300, 40)).astype(np.float32)
    values[7, 30] = values[200, 1] = np.nan
    values[3, 3], values[4, 4] = np.inf, -np.inf
    memory = BufferMemory(values.T.tobytes(), BASE)
    tensor = ViewTensor(TensorView(BASE, values.shape, "f32", (1, 300)), memory)
    found = Statistics()
    for box in tensor.tiles(2048):
        found.add(box, tensor.read(box))
    finite = values[np.isfinite(values)]
    assert (found.min, found.max) == (finite.min(), finite.max())
    assert found.mean == pytest.approx(finite.mean(dtype=np.float64))
    assert (found.nan, found.inf, found.negative_inf, found.first_nan) == (2, 2, 1, (7, 30))


def test_statistics_of_extremes():
    assert statistics_of(ArrayTensor([1.5e308, 1.5e308])).mean == 1.5e308
    assert statistics_of(ArrayTensor([2**63 - 1])).max == 2**63 - 1
    assert statistics_of(ArrayTensor(np.float32("nan"))).first_nan == ()
    assert statistics_of(ArrayTensor(np.zeros((0, 3)))).mean is None


@pytest.mark.parametrize("element", ["<f4", ">f4", "<c8", "?", ">i2"])
@pytest.mark.parametrize("order", "CF")
def test_files_open_in_any_order(tmp_path, element, order):
    values = np.arange(24).reshape(2, 3, 4).astype(element, order=order)
    np.save(tmp_path / "a.npy", values)
    np.testing.assert_array_equal(open_npy(tmp_path / "a.npy").read(), values)


def test_bad_files_are_refused(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.zeros(10))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DbgextError, match="79 bytes of data"):
        open_npy(path)
    np.save(path, np.array([{}]))
    with pytest.raises(DbgextError, match="not plain numbers"):
        open_npy(path)
    path.write_text("1 2 3")
    with pytest.raises(DbgextError, match=r"not a \.npy"):
        open_npy(path)
