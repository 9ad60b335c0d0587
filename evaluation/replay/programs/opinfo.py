"""`opinfo.py FILE SEED COUNT` saves a sample of torch's OpInfo inputs, and `opinfo.py FILE` runs them.

The two are apart so that making the inputs is not recorded.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

TYPES = (torch.float32, torch.bfloat16, torch.float16)
MOST_LOOKED_AT = 60
LEFT_OUT = ("sparse", "empty", "jiterator")  # the last needs a GPU


def tensors_in(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def can_be_saved(values: object) -> bool:
    try:
        torch.save(values, io.BytesIO())
    except (TypeError, AttributeError, pickle.PicklingError):
        return False
    return True


def save(file: str, seed: int, count: int) -> None:
    chance, calls = random.Random(seed), []
    for (number, info), dtype in itertools.product(enumerate(op_db), TYPES):
        if dtype not in info.supported_dtypes("cpu") or any(word in info.name for word in LEFT_OUT):
            continue
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        made = info.sample_inputs("cpu", dtype, requires_grad=has_gradient)
        samples = list(itertools.islice(made, MOST_LOOKED_AT))
        for sample in chance.sample(samples, min(count, len(samples))):
            sample = sample.noncontiguous() if chance.random() < 0.25 else sample
            values = sample.input, sample.args, sample.kwargs
            if all(each.layout is torch.strided for each in tensors_in(values)) and can_be_saved(values):
                calls.append((number, *values))
    torch.save(calls, file)


def run(file: str) -> None:
    torch.manual_seed(0)
    for number, first, arguments, keywords in torch.load(file, weights_only=False):
        # Some samples are meant to fail.
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            results = [
                each
                for each in tensors_in(op_db[number](first, *arguments, **keywords))
                if each.requires_grad
            ]
            leaves = [each for each in tensors_in((first, arguments, keywords)) if each.requires_grad]
            if results and leaves:
                torch.autograd.grad(
                    results, leaves, [torch.randn_like(each) for each in results], allow_unused=True
                )


warnings.simplefilter("ignore")
torch.set_num_threads(1)
save(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[2:] else run(sys.argv[1])
