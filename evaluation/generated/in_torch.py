"""The recorded program for PyTorch and JAX: runs each folder's recipe in a process, and saves its outputs.

It forks after its imports, which take longer than all the rest.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

from . import running
from .architectures import model_class
from .corpus import CHECKPOINT
from .training import Trainer


def _run(folder: Path, recipe: running.Recipe) -> None:
    model = running.build(recipe, torch.load(folder / "weights.pt"))
    inputs = dict(np.load(folder / "inputs.npz"))
    with running.changed(model, recipe.change), torch.set_grad_enabled(bool(recipe.training)):
        if recipe.way == "compile":
            model.compile()
        if recipe.training:
            outputs = Trainer(model, recipe, inputs).run(folder.parent / CHECKPOINT)
        elif recipe.way == "jax":
            outputs = sys.modules[f"{__package__}.in_jax"].run(model, inputs)
        else:
            outputs = running.run(model, inputs, recipe.way)
        np.savez(folder / "saved.npz", **outputs)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.PreTrainedModel  # noqa: B018 (it is imported on first use)
    gc.freeze()
    for folder in map(Path, sys.argv[1:]):
        recipe = running.Recipe(**json.loads((folder / "recipe.json").read_text()))
        model_class(recipe.architecture)
        if recipe.way == "jax":
            from . import in_jax  # noqa: F401
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            _run(folder, recipe)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main()
