"""The vocabulary: what an operator computes, in the same words for every runtime.

`functions.py` lists the words, `readers/` finds them in each runtime's operators, and `kernels/` computes
them in float64. Only `kernels/` needs NumPy.
"""

from dbgext.operators.functions import LAYOUT_ARGUMENTS

__all__ = ["LAYOUT_ARGUMENTS"]
