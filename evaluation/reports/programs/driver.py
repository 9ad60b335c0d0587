"""What the programs share. `PROGRAM CASE (good | bad)` leaves its result in `good.npy` or `bad.npy`."""

import sys

import numpy as np

_bits = np.random.PCG64(0)


def start_again():
    _bits.state = np.random.PCG64(0).state


def noise(*shape, scale=1.0):
    return scale * np.random.Generator(_bits).standard_normal(shape, "f4")


def main(cases):
    """A case is given whether to show its bug, builds its model, and returns a function that runs it."""
    name, variant = sys.argv[1:]
    np.save(variant, cases[name](variant == "bad")())
