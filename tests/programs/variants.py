"""Runs each of a program's arguments as a variant in a forked child, so that PyTorch is imported once."""

import os
import sys


def words():
    """Return a variant's words, in a folder of its name. The parent never returns."""
    if len(sys.argv) == 2:
        return sys.argv[1].split("+")
    for variant in sys.argv[1:]:
        if not os.fork():
            os.mkdir(variant)
            os.chdir(variant)
            return variant.split("+")
        assert os.wait()[1] == 0, variant
    sys.exit()
