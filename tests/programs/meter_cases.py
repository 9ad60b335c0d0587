"""Runs the meter on the stand-in driver. It takes meter_calls.cc's library, and the names of cases."""

import base64
import ctypes
import math
import sys
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

import ml_dtypes
import numpy as np

from dbgext.capture.sources.shim.measurements import measurement_in
from dbgext.capture.sources.shim.wire import TENSOR, reported_at
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.measurement import measurement_of
from dbgext.tensor.sketch import stored_type
from dbgext.tensor.source import ArrayTensor
from dbgext.tensor.view import TensorView

ELEMENTS = [
    "other", "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip
TYPES = ELEMENTS[1:]
FLOATS = [name for name in TYPES if "float" in name]
PROCESSORS = 132  # an H100's
RING_SIZE = 1 << 16
BEFORE_MEASUREMENT = 32  # bytes of a TENSOR

cuda, calls = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(sys.argv[1])
calls.meter_open.restype = calls.meter_measure.restype = calls.meter_take.restype = c_char_p
calls.meter_takes.restype = c_bool
random = np.random.default_rng(0)
np.seterr(all="ignore")


class Strided(ctypes.Structure):
    _fields_ = (
        ("first", c_void_p),
        ("element", c_int),
        ("rank", c_int),
        ("sizes", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
    )


def strided(first, name, sizes, strides):
    numbers = c_int64 * len(sizes)
    return Strided(first, ELEMENTS.index(name), len(sizes), numbers(*sizes), numbers(*strides))


def described(view, shift=0):
    strides = [stride // view.itemsize for stride in view.strides]
    return strided(view.ctypes.data + shift, view.dtype.name, view.shape, strides)


def made(function, *arguments):
    handle = c_void_p()
    assert not (failure := function(byref(handle), *arguments)), failure
    return handle


def new_stream():
    return made(cuda.cuStreamCreate, 1)


def uploaded(view):
    """Return the same view of a copy on the device, which ends where the device's memory does."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    size = -(-(whole.nbytes + 1) // 4096) * 4096
    start = made(cuda.cuMemAlloc_v2, c_size_t(size)).value + (size - whole.nbytes) // 16 * 16
    source = c_void_p(whole.ctypes.data)
    assert cuda.cuMemcpyHtoDAsync_v2(c_void_p(start), source, c_size_t(whole.nbytes), stream) == 0
    assert cuda.cuStreamSynchronize(stream) == 0
    return described(view, start - whole.ctypes.data)


def launch(tensor, on, tag=0, is_captured=False):
    return calls.meter_measure(meter, byref(tensor), on, c_uint64(tag), is_captured)


def take():
    """Return a tag and the bytes of a TENSOR, or None."""
    is_taken, tag, record = c_bool(), c_uint64(), ctypes.create_string_buffer(TENSOR.size)
    failure = calls.meter_take(meter, byref(is_taken), byref(tag), byref(record, BEFORE_MEASUREMENT))
    if failure:
        raise RuntimeError(failure.decode())
    return (tag.value, record.raw) if is_taken else None


def all_results():
    assert cuda.cuCtxSynchronize() == 0
    return list(iter(take, None))


def on_device(view):
    assert not launch(uploaded(view), stream, 7)
    ((tag, record),) = all_results()
    assert tag == 7
    return record


def on_cpu(view):
    record = ctypes.create_string_buffer(TENSOR.size)
    calls.measure_on_cpu(byref(described(view)), byref(record, BEFORE_MEASUREMENT))
    return record.raw


def assert_right(record, view):
    """Compare with the measurement in Python, which is NumPy's."""
    dtype, what = dtype_named(view.dtype.name), (view.dtype.name, view.shape, view.strides)
    ours = measurement_in(reported_at(memoryview(record), 0), TensorView(0, view.shape, dtype))
    expected = measurement_of(ArrayTensor(view))
    for name in ("checksum", "zeros", "outliers"):
        assert getattr(ours, name) == getattr(expected, name), (name, what)
    for name in ("min", "max", "finite", "nan", "inf", "negative_inf", "first_nan"):
        assert getattr(ours.statistics, name) == getattr(expected.statistics, name), (name, what)
    if (statistics := expected.statistics).finite:
        extent = max(abs(statistics.min), abs(statistics.max))
        assert abs(ours.statistics.mean - statistics.mean) <= 1e-14 * extent, what
    assert math.isclose(ours.norm, expected.norm, rel_tol=1e-12), what
    stored = stored_type(dtype)
    one, other = (np.frombuffer(base64.b64decode(found.sketch), stored) for found in (ours, expected))
    assert np.allclose(one, other, np.finfo(stored).eps, 1e-14 * expected.norm, equal_nan=True), what


def check(view):
    assert_right(record := on_device(view), view)
    assert_right(on_cpu(view), view)
    return record


def random_bits(name, count):
    return random.integers(0, 256, count * np.dtype(name).itemsize, np.uint8).view(name)


def ordinary(name, count):
    values = random.normal(size=count).astype(name) if name in FLOATS else random_bits(name, count)
    values[random.integers(0, count or 1, count // 5)] = 0
    return values


def sizes():
    for name in TYPES:
        check(ordinary(name, 1).reshape(()))
        for count in (0, 1, 31, 32, 33, 40, 511, 1024, 1025, 4096, 8199, 40_001):
            check(ordinary(name, count))


def large_tensors():
    """Two teams of blocks, the second of one; a whole grid; and more pages than a warp has lanes."""
    global meter
    check(ordinary("float32", 33 * 8192))
    check(ordinary("float64", 528 * 4096 + 5))
    usual, meter = meter, made(calls.meter_open, 0, 1)
    check(ordinary("bfloat16", 16 * 1024 * 70 + 9))
    meter = usual


def layouts():
    for name in TYPES:
        values = ordinary(name, 12_288)
        matrix, heads = values.reshape(96, 128), values.reshape(2, 24, 4, 64)
        for view in (
            values[1:],
            values[::-3],
            matrix.T,
            matrix[:, :72],
            matrix[:, 3:70],
            matrix[:4, :6].T,
            matrix[:, :2],
            heads.transpose(0, 2, 1, 3),
            heads.transpose(0, 2, 3, 1)[:, None],
            np.broadcast_to(values[:64], (50, 64)),
            np.broadcast_to(values[:50, None], (50, 64)),
            values.reshape(3, 4, 4, 4, 4, 4, 2, 2).T,
        ):
            assert check(view) == on_device(view.copy()), (name, view.shape, view.strides)


def special_values():
    for name in TYPES:
        size = np.dtype(name).itemsize
        every = np.arange(256**size, dtype=f"u{size}").view(name) if size <= 2 else random_bits(name, 9000)
        check(every)
    for name in FLOATS:
        lowest, least = ml_dtypes.finfo(name).min, ml_dtypes.finfo(name).smallest_subnormal
        for value in (np.nan, np.inf, -np.inf, -0.0, lowest / 2, least, 1e-30, 2.0**60):
            values = ordinary(name, 10_000)
            values[[2500, 9999]] = value
            spread = np.repeat(values, 2)[::2]
            assert check(values) == on_device(spread), (name, value)
            check(np.full(3000, value).astype(name))
            check(values[-5:])
    for name in ("float32", "bfloat16"):
        check((ordinary("float64", 5000) * 1e-30).astype(name))
        check(
            (ordinary("float64", 5000) * 2.0**57).astype(name)
        )  # no outliers, but their squares add up to one


def streams():
    """Launches are queued behind gates, and then run at once, in a new order of blocks each time."""
    views = [ordinary("bfloat16", 30_000), ordinary("float64", 20_000), ordinary("int64", 3)]
    expected, tensors = [check(view) for view in views], [uploaded(view) for view in views]
    others, waits = [new_stream() for _ in range(4)], cuda.standin_waits(0)
    assert not any(cuda.standin_close_gate(other) for other in others)
    for tag in range(300):
        assert not launch(tensors[tag % 3], others[tag % 4], tag)
    assert take() is None and cuda.standin_waits(0) == waits
    assert cuda.standin_open_gates() == 0
    results = all_results()
    assert all(record == expected[tag % 3] for tag, record in results)
    for place in range(4):
        assert [tag for tag, _ in results if tag % 4 == place] == list(range(place, 300, 4))


def captured(tensor, count, action=lambda: None):
    graph = c_void_p()
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    action()
    assert not any(launch(tensor, stream, tag, True) for tag in range(count))
    assert cuda.cuStreamEndCapture(stream, byref(graph)) == 0
    return made(cuda.cuGraphInstantiateWithFlags, graph, c_uint64(0))


def graphs():
    """A meter is made in the middle of a capture, on either device, while another stream is held up."""

    def open_meters():
        global meter
        meter = made(calls.meter_open, 0, PROCESSORS)
        made(calls.meter_open, 1, 1)

    tensor = uploaded(ordinary("float32", 20_000))
    assert cuda.standin_close_gate(new_stream()) == 0
    graph = captured(tensor, 3, open_meters)
    captured(tensor, RING_SIZE + 10)
    assert cuda.standin_open_gates() == 0 and all_results() == []
    for _ in range(3):
        values = ordinary("float32", 20_000)
        source = c_void_p(values.ctypes.data)
        assert cuda.cuMemcpyHtoDAsync_v2(c_void_p(tensor.first), source, c_size_t(values.nbytes), stream) == 0
        assert cuda.cuGraphLaunch(graph, stream) == 0
        results, expected = all_results(), check(values)
        assert results == [(tag, expected) for tag in range(3)]


def refusals():
    first = uploaded(np.zeros(4096, "f4")).first
    assert calls.meter_architecture(0) == 90
    for tensor in (
        strided(first, "float32", [2] * 9, [2**axis for axis in range(9)]),
        strided(first + 2, "float32", [64], [1]),
        strided(first, "float32", [2**40, 2**40], [0, 0]),
        strided(first, "other", [64], [1]),
    ):
        assert not calls.meter_takes(byref(tensor)) and b"cannot read" in launch(tensor, stream)
    assert calls.meter_takes(byref(strided(first, "float32", [2] * 12, [2048 >> axis for axis in range(12)])))
    assert not launch(strided(None, "other", [3, 0], [1, 1]), stream, 5)
    assert [tag for tag, _ in all_results()] == [5]
    assert b"CUDA_ERROR_INVALID_DEVICE" in calls.meter_open(byref(c_void_p()), 5, 1)


def full_ring():
    """The ring wraps around, and a caller that lets it overflow is told so. The meter is then of no use."""
    graph = captured(strided(None, "float32", [0], [1]), 256)
    assert not any(cuda.cuGraphLaunch(graph, stream) for _ in range(RING_SIZE // 256 - 1))
    assert cuda.cuCtxSynchronize() == 0 and take()[0] == 0
    assert cuda.cuGraphLaunch(graph, stream) == cuda.cuCtxSynchronize() == 0
    assert take()[0] == 1
    assert cuda.cuGraphLaunch(graph, stream) == 0
    try:
        all_results()
    except RuntimeError as error:
        assert "faster than they were read" in str(error)
    else:
        raise AssertionError("the overflow was not seen")


assert cuda.cuInit(0) == 0
meter = made(calls.meter_open, 0, PROCESSORS)
assert cuda.cuCtxPushCurrent_v2(made(cuda.cuDevicePrimaryCtxRetain, 0)) == 0
stream = new_stream()
for case in sys.argv[2:]:
    globals()[case]()
    print(case)
