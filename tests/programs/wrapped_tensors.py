"""Passes each of a wheel's tensors to a native function: the C++ object, and its Python wrapper."""

import ctypes
import sys

import numpy as np

random = np.random.default_rng(0)


def onnxruntime_cases():
    import onnxruntime

    for dtype in ("float32", "float16", "int64", "uint8"):
        values = (random.standard_normal((2, 3, 4)) * 50).astype(dtype)
        yield dtype, onnxruntime.OrtValue.ortvalue_from_numpy(values)._ortvalue, values


def ncnn_cases():
    import ncnn

    def converted(convert, mat, *arguments):
        result = ncnn.Mat()
        convert(mat, result, *arguments, ncnn.Option())
        return result

    # Odd sizes leave a gap after each channel.
    for name, shape, pack in (
        ("plain", (3, 5, 7), 1),
        ("line", (24,), 8),
        ("rows", (8, 3), 4),
        ("volume", (32, 3, 5, 7), 16),
    ):
        values = random.standard_normal(shape, "f4")
        mat = converted(ncnn.convert_packing, ncnn.Mat(values).clone(), pack)
        assert mat.elempack == pack
        yield name, mat, values
    half = converted(ncnn.cast_float32_to_float16, mat)
    yield "f16", half, values.astype("f2")
    brain = converted(ncnn.cast_float32_to_bfloat16, mat)
    widened = converted(ncnn.convert_packing, converted(ncnn.cast_bfloat16_to_float32, brain), 1)
    yield "bf16", brain, widened.numpy()
    values = random.standard_normal((2, 8, 5, 7), "f4")
    yield "batch", converted(ncnn.convert_packing, ncnn.Mat(values, batch_index=0), 4), values


inspect = ctypes.CDLL(sys.argv[2]).inspect
for name, wrapper, expected in globals()[f"{sys.argv[1]}_cases"]():
    np.save(f"expected_{name}.npy", expected)
    native = ctypes.c_void_p.from_address(id(wrapper) + object.__basicsize__)  # where pybind11 keeps it
    inspect(native, ctypes.py_object(wrapper))
