"""Each command's help, kept apart so that loading the extension imports none of the commands."""

from __future__ import annotations

VIEW_FLAGS = ("--shape", "--dtype", "--strides", "--layout", "--as", "--slice", "--scale", "--zero-point")

_TENSOR = """
TENSOR is an expression, quoted if it has spaces, and any of:
  --shape 64,3,7,7 --dtype f32   for a bare pointer or address
  --strides 147,49,7,1           in elements
  --layout nhwc|nChw8c|aBcd16b   the memory order; --shape stays in logical order
  --as paddle|torch|onednn|ggml  the expression is the address of such a tensor
  --slice 0,:,2:5                NumPy indexing
  --scale S --zero-point Z       dequantise as (q - Z) * S
"""

TENSOR_PRINT = f"""Show a tensor's type, shape, layout, statistics and edge values.
Usage: tensor-print TENSOR
{_TENSOR}
Examples:
  tensor-print weights
  tensor-print data[0]@64*3*7*7
  tensor-print $rsi --as torch --slice 0,0"""

TENSOR_DUMP = f"""Write a tensor to a .npy file, or add it to the current run.
Usage: tensor-dump TENSOR [FILE.npy] [--name NAME]

Without FILE it goes into the run that tensor-trace is recording, or else a new
folder dbgext-run-N, under NAME (by default the expression).
{_TENSOR}
Examples:
  tensor-dump *filter filter.npy
  tensor-dump ptr out.npy --shape 1,20,6,6 --layout nChw8c
  tensor-dump hidden --name layer3"""

TENSOR_DIFF = f"""Compare two tensors or files.
Usage: tensor-diff ACTUAL REFERENCE [--atol A] [--rtol R] [--check]

The default tolerance follows the dtype and the reference's scale. With --check a
mismatch is a command error, so a batch script exits non-zero. View flags belong to
the side that they follow; if only the second has any, they serve both sides. A bare
pointer takes its shape from the other side.
{_TENSOR}
Examples:
  tensor-diff output expected.npy --check
  tensor-diff a --shape 8,8 b --shape 8,8 --strides 1,8 --atol 1e-6"""

TENSOR_PLOT = f"""Draw a heat map and a histogram, in the terminal or as a picture.
Usage: tensor-plot TENSOR [FILE.png]
{_TENSOR}
Examples:
  tensor-plot scores --slice 0,0
  tensor-plot scores scores.png"""

FPE_TRAP = """Stop at the instruction that raises a floating-point exception.
Usage: fpe-trap on [KINDS] [--during LOCATION]
       fpe-trap off | status | skip

KINDS is a comma list of invalid, divzero, overflow, underflow, denormal and inexact;
the default is invalid,divzero. With --during, traps are armed only while that function
runs; `executor` stands for the runtime's model run. At a trap, `skip` resumes with the
IEEE result. `off` restores what the program had.

Examples:
  fpe-trap on
  fpe-trap on invalid,overflow --during executor"""
