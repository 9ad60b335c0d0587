"""Advice for the files that no reader takes."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

from dbgext.runs.parsing.files import head_bytes
from dbgext.runs.parsing.text import head_text
from dbgext.support.errors import DbgextError


def _saved(arrays: str) -> str:
    return f"convert it with `numpy.savez('weights.npz', **{arrays})`"


_AGAIN = "copy or download it again"
_KERAS = "a Keras model", _saved("{w.path: w.numpy() for w in keras.saving.load_model(FILE).weights}")
_PADDLE = "a pickle of Paddle's", _saved("paddle.load(FILE, return_numpy=True)")
_PICKLE = (
    "a pickle, and loading one can run code",
    "if you trust it, load it and save its arrays with numpy.savez",
)
_ARCHIVE = "an archive or a compressed file", "unpack it, and give what it holds"
_TENSORFLOW = "part of a TensorFlow checkpoint", "read it with tf.train.load_checkpoint, and use numpy.savez"
_ENGINE = "a compiled TensorRT engine", "give its .onnx model, or the file of `polygraphy run --save-outputs`"
_CORE_ML = "a Core ML model", "give the checkpoint that it was converted from"

_FLAX = "flax.traverse_util.flatten_dict(flax.serialization.msgpack_restore(BYTES), sep='.')"
_SAVE = "and save them with numpy.savez"

# No file of numbers starts like these.
_BY_CONTENTS = (
    (rb"version https://git-lfs", "only a Git LFS pointer", "fetch the file itself with `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "download the file itself, from its raw link"),
    (rb"\x89HDF\r\n", "an HDF5 file, as Keras and MATLAB write", f"read its arrays with h5py, {_SAVE}"),
    (rb"(?s).\0\0\0TFL3", "a TFLite model", f"take its tensors with the interpreter's get_tensor, {_SAVE}"),
    (rb"MATLAB 5\.0", "a MATLAB file", f"read its arrays with scipy.io.loadmat, {_SAVE}"),
    (rb"(?s)\x89PNG\r\n|\xff\xd8\xff...(JFIF|Exif)", "an image", f"take the pixels of your input, {_SAVE}"),
    (rb"(?s)\xfd7zXZ\0|BZh.1AY&SY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar", *_ARCHIVE),
)
_BY_NAME = (
    (r"\.(gz|tgz)", *_ARCHIVE),
    (r"\.(part|partial|incomplete|crdownload)", "an unfinished download", _AGAIN),
    (r"\.keras", *_KERAS),
    (r"\.(pdparams|pdopt)", *_PADDLE),
    (r"\.(pdiparams|pdmodel)", "part of a Paddle inference model", "give the checkpoint behind it"),
    (r"\.msgpack", "a msgpack file, as Flax writes", _saved(_FLAX)),
    (r"\.(pkl|pickle|joblib)", *_PICKLE),
    (r"\.pt2", "a program of torch.export", "save `torch.export.load(FILE).state_dict` with torch.save"),
    (r"\.(index|data-[0-9]+-of-[0-9]+)", *_TENSORFLOW),
    (r"\.(engine|plan|trt)", *_ENGINE),
    (r"\.mlmodel", *_CORE_ML),
    (r"\.onnx[._]data", "the external data of an ONNX model", "give the .onnx file"),
)
_BY_MEMBER = (
    (
        "*.distcp",
        "a checkpoint of torch.distributed",
        "convert it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER out.pt`",
    ),
    ("_*METADATA", "a checkpoint of Orbax", f"restore it, flatten its arrays, {_SAVE}"),
)
_READ_SUFFIXES = {".pt": "file of torch.save", ".pth": "file of torch.save", ".gguf": "GGUF model"}


def refuse_known_contents(path: Path) -> None:
    head = head_bytes(path, 512)
    for pattern, what, advice in _BY_CONTENTS:
        if re.match(pattern, head):
            raise DbgextError(f"{path} is {what}", advice)


def refuse_known_folder(path: Path) -> None:
    for pattern, what, advice in _BY_MEMBER:
        if any(path.glob(pattern)):
            raise DbgextError(f"{path} is {what}", advice)


def refuse_known_file(path: Path) -> None:
    """Raise if a file that no reader recognises is known to be more than plain numbers."""
    refuse_known_contents(path)
    for pattern, what, advice in _BY_NAME:
        if re.search(f"{pattern}$", path.name, re.IGNORECASE):
            raise DbgextError(f"{path} is {what}", advice)
    head, suffix = head_bytes(path, 4), path.suffix.lower()
    if head == b"PK\3\4":
        try:
            zipfile.ZipFile(path).close()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise DbgextError(f"{path} is cut short or damaged", _AGAIN) from None
        raise DbgextError(f"{path} is {_ARCHIVE[0]}", _ARCHIVE[1])
    if re.match(r'\s*\{\s*"', head_text(path, 512)):
        raise DbgextError(
            f"{path} is JSON of an unknown kind",
            "give Polygraphy's outputs, msprobe's dump.json or an index of shards, as it was written",
        )
    if suffix in (".pt", ".pth", ".ckpt") and head.startswith(b"\x80"):
        raise DbgextError(f"{path} is {_PICKLE[0]}", _PICKLE[1])
    if suffix == ".ckpt":
        raise DbgextError(
            f"{path} is not a file of torch.save", "load it with its framework, and use numpy.savez"
        )
    if suffix in _READ_SUFFIXES:
        raise DbgextError(f"{path} is not a {_READ_SUFFIXES[suffix]}", _AGAIN)
