"""Each command's help, kept apart so that loading the extension imports none of the commands."""

from __future__ import annotations

VIEW_FLAGS = ("--shape", "--dtype", "--strides", "--layout", "--as", "--slice", "--scale", "--zero-point")

_TENSOR = """
TENSOR is an expression, quoted if it has spaces, and any of:
  --shape 64,3,7,7 --dtype f32   for a bare pointer or address
  --strides 147,49,7,1           in elements
  --layout nhwc|nChw8c|aBcd16b   the memory order; --shape stays in logical order
  --as paddle|torch|ggml|...     the expression is the address of such a tensor
  --slice 0,:,2:5                NumPy indexing
  --scale S --zero-point Z       dequantise as (q - Z) * S
"""

TENSOR_PRINT = f"""Show a tensor's type, shape, layout, statistics and edge values.
Usage: tensor-print [TENSOR]

Alone, it lists every tensor among the frame's arguments and locals, one line each.
{_TENSOR}
Examples:
  tensor-print weights
  tensor-print data[0]@64*3*7*7
  tensor-print $rsi --as torch --slice 0,0"""

TENSOR_DUMP = f"""Write a tensor to a .npy file, or add it to the current run.
Usage: tensor-dump TENSOR [FILE.npy] [--name NAME]
       tensor-dump --all [DIR]

Without FILE it goes into the run that tensor-trace is recording, or else a new
folder dbgext-run-N, under NAME (by default the expression). --all saves every
tensor that `tensor-print` lists, into that run or into a new one in DIR.
{_TENSOR}
Examples:
  tensor-dump *filter filter.npy
  tensor-dump ptr out.npy --shape 1,20,6,6 --layout nChw8c
  tensor-dump hidden --name layer3"""

TENSOR_TYPE = """Describe your own tensor class, so that every command and `print` can read it.
Usage: tensor-type NAME --data EXPR --shape EXPR [--strides EXPR] [--dtype TYPE]
       tensor-type

An EXPR is made of the class's members, indices and arithmetic. A list of sizes may hold
numbers, containers and p[0]@N. Alone, it lists the types that have been described.
  --data EXPR          a pointer, a container or another tensor
  --strides EXPR       in elements; or --byte-strides, or --layout nhwc
  --dtype f32          by default the pointer's; MEMBER:VALUE=TYPE,... follows a member

Examples:
  tensor-type Image --data pixels --shape rows,cols --strides pitch,1
  tensor-type nn::Blob --data buffer->ptr+offset --shape dims[0]@rank --dtype kind:kF32=f32,kF16=f16"""

_FUNCTION = """
Usage: ${name}(TENSOR{more} [, "VIEW FLAGS"]), as in `break f if $tensor_nan(x) > 0`.
TENSOR may also be a string that holds an expression and its flags."""

FUNCTIONS = {
    name: summary + _FUNCTION.format(name=name, more=", AXIS" if name == "tensor_dim" else "")
    for name, summary in {
        "tensor_nan": "The number of NaNs in a tensor.",
        "tensor_inf": "The number of infinities in a tensor.",
        "tensor_min": "A tensor's smallest finite value, or NaN if it has none.",
        "tensor_max": "A tensor's largest finite value, or NaN if it has none.",
        "tensor_mean": "The mean of a tensor's finite values, or NaN if it has none.",
        "tensor_size": "The number of elements in a tensor.",
        "tensor_dim": "The size of one axis of a tensor.",
    }.items()
}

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
Usage: fpe-trap on [KINDS] [--during LOCATION] [--ignore PATTERN]... [--log]
       fpe-trap off | status | skip

KINDS is a comma list of invalid, divzero, overflow, underflow, denormal and inexact;
the default is invalid,divzero. With --during, traps are armed only while that function
runs; `executor` stands for the runtime's model run. At a trap, `skip` resumes with the
IEEE result. `off` restores what the program had.
  --ignore PATTERN  go on at traps in this function, library or address
  --log             never stop, and end with a table by site

Examples:
  fpe-trap on
  fpe-trap on invalid,overflow --during executor
  fpe-trap on --log --ignore libm"""

TENSOR_LOAD = f"""Write values into a live tensor, through its own layout.
Usage: tensor-load TENSOR FILE.npy [--cast]
       tensor-load TENSOR --pattern ascending|index

The shape and dtype must agree; --cast allows rounding. `ascending` is 1, 2, 3 and
`index` is 11, 12, 21, 22.
{_TENSOR}
Examples:
  tensor-load input image.npy
  tensor-load weights --slice 0,0 --pattern index"""

TENSOR_WATCH = f"""Stop where one element of a tensor is changed, with a hardware watchpoint.
Usage: tensor-watch TENSOR --slice INDEX [--nonfinite]
       tensor-watch off

With --nonfinite it stops only when the element becomes NaN or Inf.
{_TENSOR}
Examples:
  tensor-watch output --slice 0,3,5,5
  tensor-watch data --shape 1,20,6,6 --layout nChw8c --slice 0,19,0,0 --nonfinite"""

TENSOR_TRACE = """Record every operator's tensors into a run folder.
Usage: tensor-trace [torch|paddle|onednn|ggml|onnxruntime|ncnn|...] [-o DIR] [FLAGS]
       tensor-trace --at LOCATION [--name EXPR] [--in TENSOR]... [--out TENSOR]... [-o DIR]
       tensor-trace off | status

With no runtime named, it follows whichever the program loads. With --at it records any
function: expressions are resolved on entry, and --out data is read on return.
  --inputs            each operator's inputs too
  --op PATTERN        only operators or scopes that match; may be repeated
  --step N|A:B        only these steps, counted from 0
  --depth N           also operators nested this deep
  --max-ops N         end after N operators
  --stats-only        statistics but no values
  --hash              a hash of each tensor's values
  --keep-last N       only the last N steps
  --budget SIZE       only statistics once the files reach SIZE, such as 2G
  --step-at LOCATION  a step begins each time the program gets here
  --stop-on KIND      stop at the first operator that makes a nan, an inf, or either (nonfinite)
  --replace-from RUN  after recording each output, overwrite it with that run's
  --overwrite         replace the run in DIR

Examples:
  tensor-trace -o good
  tensor-trace torch --op conv* --inputs --step 0
  tensor-trace --at Layer::forward --name name --in x --shape n --out y --shape rows,columns"""

TRACE_WORDS = (
    "off", "status", "--output", "--overwrite", "--inputs", "--op",
    "--step", "--depth", "--max-ops", "--stats-only", "--hash", "--keep-last", "--budget", "--step-at",
    "--replace-from", "--stop-on", "--at", "--name", "--in", "--out", *VIEW_FLAGS,
)  # fmt: skip

BREAK_SEQ = """Stop at the last of several steps, each armed once the one before has happened.
Usage: break-seq STEP [then STEP]...
       break-seq off | status

A STEP is one of these, with an optional count (x3) and condition (if EXPR):
  LOCATION    a function or FILE:LINE
  executor    the runtime starts to run the model
  op:PATTERN  an operator starts; PATTERN is a glob on its name or scope
  throw       a C++ exception is thrown
  return      the function or operator of the step before returns

Examples:
  break-seq naive_executor.cc:58 x3 then mkldnn_reuse.h:950
  break-seq executor then op:conv* x2 then return
  break-seq executor then throw"""
