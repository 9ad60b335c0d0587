"""What to say when a program loaded no runtime that can be traced."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "busybox")
_UNTRACED = {
    "TensorFlow Lite": r"tensorflowlite|/tflite_runtime/|/ai_edge_litert/",
    "TensorFlow": r"/libtensorflow",
    "TVM": r"/libtvm",
    "MindSpore": r"/libmindspore",
    "MNN": r"/libMNN|/_mnncengine",
    "TensorRT": r"/libnvinfer",
    "CTranslate2": r"/libctranslate2",
}


def why_nothing_ran(
    wanted: str | None, program: str, libraries: Sequence[str], has_followed: bool = False
) -> str:
    """`wanted` is the runtime that the user asked for, and the rest are the paths of the files seen."""
    start, name = f"the program never loaded {wanted or 'a known runtime'}", os.path.basename(program)
    if seen := next(
        (each for each, mark in _UNTRACED.items() if any(re.search(mark, path) for path in libraries)), None
    ):
        return f"{start}; it uses {seen}, which cannot be traced, so save its tensors with dbgext.RunWriter"
    if name in _SHELLS and has_followed:
        return f"{start}, and nor did a child of this {name} script; name a model's own kernels with --at"
    if name in _SHELLS:
        return (
            f"{start}; it is a script of {name}, whose children are not traced, so have it `exec` the model"
        )
    return f"{start}; if {name or 'it'} runs its own kernels, name them with --at"
