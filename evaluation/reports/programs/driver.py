"""What the programs share. `PROGRAM CASE (good | bad)` leaves its result in `good.npy` or `bad.npy`."""

import sys

import numpy as np

# The sizes of a language model in transformers.
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

_bits = np.random.PCG64(0)


def start_again():
    _bits.state = np.random.PCG64(0).state


def noise(*shape, scale=1.0):
    return scale * np.random.Generator(_bits).standard_normal(shape, "f4")


def main(cases):
    """A case is given whether to show its bug, builds its model, and returns a function that runs it."""
    name, variant = sys.argv[1:]
    np.save(variant, cases[name](variant == "bad")())


def run_variant(cases):
    """A held-out case is given `good`, `bad` or `healthy`, and returns its result."""
    name, variant = sys.argv[1:]
    np.save(variant, cases[name](variant))


def with_weights(model):
    """Loads seeded weights into a PyTorch model, since each release initialises them in its own way."""
    import torch

    start_again()
    weights = {}
    for name, weight in sorted(model.named_parameters()):
        values = noise(*weight.shape, scale=weight.shape[1:].numel() ** -0.5 if weight.ndim > 1 else 0.1)
        weights[name] = torch.from_numpy(values + (weight.ndim == 1 and name.endswith("weight")))
    model.load_state_dict(weights, strict=False)
    return model


def tokens(*shape):
    """Numbers from a vocabulary of 64, without the special ones."""
    return np.random.Generator(_bits).integers(4, 64, shape)
