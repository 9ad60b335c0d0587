"""Compiling meter.cu with the NVRTC that came with the program's CUDA libraries."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dbgext.support.errors import DbgextError
from dbgext.support.files import cached

SOURCE = Path(__file__).with_name("meter.cu")
# The kernel's two paths must round alike, so only it may say where a product and a sum are fused.
_OPTIONS = ("--std=c++17", "--fmad=false")
_CUDA_LIBRARY = re.compile(r"lib(nvrtc|cudart|cublas|torch_cuda|ggml-cuda)\b")
# Conda, a toolkit and pip's CUDA 13 keep NVRTC beside those. These are for nvidia/*/lib and torch/lib.
_FOLDERS = ("../../cuda_nvrtc/lib", "../../nvidia/cuda_nvrtc/lib", "../../nvidia/cu[0-9]*/lib")
_NVRTC = re.compile(r"libnvrtc(-[0-9a-f]{8})?\.so(\.\d+)*")  # a wheel may add a hash to the name
_ADVICE = "install NVRTC for the program's release of CUDA, or set CUDA_HOME to a toolkit"


def _folders(near: Sequence[Path]) -> Iterator[Path]:
    libraries = [path for path in near if _CUDA_LIBRARY.match(path.name)]
    for library in sorted(libraries, key=lambda path: not _NVRTC.fullmatch(path.name)):
        yield library.parent
        for pattern in _FOLDERS:
            yield from sorted(library.parent.glob(pattern))
    for toolkit in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if toolkit:
            yield Path(toolkit, "lib64")


def find_nvrtc(near: Sequence[Path]) -> Path:
    """Return the NVRTC that the program has loaded, or else the nearest to its CUDA libraries."""
    beside = (path for folder in _folders(near) for path in sorted(folder.glob("libnvrtc*"), reverse=True))
    for paths in (near, beside):
        for path in paths:
            if _NVRTC.fullmatch(path.name) and path.is_file():
                return path.resolve()
    raise DbgextError("there is no libnvrtc.so near the program's CUDA libraries", _ADVICE)


def _load(path: Path) -> ctypes.CDLL:
    try:
        nvrtc = ctypes.CDLL(str(path))
        major, minor = ctypes.c_int(), ctypes.c_int()
        nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise DbgextError(f"cannot load NVRTC ({error})", _ADVICE) from None
    # NVRTC opens these by name, which fails in a folder that the loader does not search.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(path.with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")))
    return nvrtc


def _output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{name}")(program, data)
    return data.raw


def _compile(path: Path, source: bytes, architecture: int) -> bytes:
    nvrtc, program = _load(path), ctypes.c_void_p()
    words = [word.encode() for word in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    try:
        status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, SOURCE.name.encode(), 0, None, None)
        options = (ctypes.c_char_p * len(words))(*words)
        status = status or nvrtc.nvrtcCompileProgram(program, len(words), options)
        if not status:
            return _output(nvrtc, program, "CUBIN")
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace").splitlines()
        error = next((line for line in log if "error" in line), nvrtc.nvrtcGetErrorString(status).decode())
        raise DbgextError(f"{path} cannot compile the meter for sm_{architecture} ({error})", _ADVICE)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def meter_image(architecture: int, near: Sequence[Path]) -> bytes:
    """Return the meter's kernels for an architecture such as 90. Raises DbgextError if they cannot be made.

    `near` has the paths of the libraries that the program has loaded.
    """
    path, source = find_nvrtc(near), SOURCE.read_bytes()
    file = path.stat()
    key = hashlib.sha256(repr([source, _OPTIONS, path.name, file.st_size, file.st_mtime_ns]).encode())
    name = f"cuda/meter-sm_{architecture}-{key.hexdigest()[:16]}"
    return cached(name, lambda: _compile(path, source, architecture))
