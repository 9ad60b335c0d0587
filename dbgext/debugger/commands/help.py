"""The prose of each command's help. `syntax.py` adds the flags to it."""

from __future__ import annotations

DBGEXT = """Read, trace and compare the tensors of an unmodified program.
Usage: dbgext [setup]

`dbgext setup` installs NumPy and the other packages for this debugger's own Python.
`help COMMAND` describes each of these:
{commands}

Examples:
  dbgext setup"""

TENSOR_PRINT = """Show a tensor's type, shape, layout, statistics and edge values.
Usage: tensor-print [TENSOR]

Alone, it lists every tensor among the frame's arguments and locals, one line each. Where
`break-seq op:NAME` has stopped, it lists that operator's inputs, outputs and arguments.

Examples:
  tensor-print weights
  tensor-print data[0]@64*3*7*7
  tensor-print w->q --shape d,n --scale w->s --group GS --slice 0:pos+1
  tensor-print $ymm0 --dtype f32
  tensor-print $rsi --as torch --slice 0,0"""

TENSOR_DUMP = """Write a tensor to a .npy file, or add it to the current run.
Usage: tensor-dump TENSOR [FILE.npy] [--name NAME]
       tensor-dump --all [DIR]

Without FILE it goes into the run that tensor-trace is recording, or else a new
folder dbgext-run-N.

Examples:
  tensor-dump *filter filter.npy
  tensor-dump ptr out.npy --shape 1,20,6,6 --layout nChw8c
  tensor-dump hidden --name layer3"""

TENSOR_TYPE = """Describe your own tensor class, so that every command and `print` can read it.
Usage: tensor-type NAME --data EXPR --shape EXPR [--strides EXPR] [--dtype TYPE]
       tensor-type

An EXPR is made of the class's members, indices and arithmetic. A list of sizes may hold
numbers, containers and p[0]@N. Alone, it lists the types that have been described.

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

TENSOR_DIFF = """Compare two tensors or files.
Usage: tensor-diff ACTUAL REFERENCE [--atol A] [--rtol R] [--check]

The default tolerance follows the dtype and the reference's scale. View flags belong to
the side that they follow; if only the second has any, they serve both sides. A bare
pointer takes its shape from the other side.

FILE:NAME is one tensor of an .npz, a .safetensors file or a run. Without a NAME, the
counterpart of the other side is found by its operator, name and step, or else its values.

Examples:
  tensor-diff output expected.npy --check
  tensor-diff filter weights.safetensors:conv2.weight
  tensor-diff a --shape 8,8 b --shape 8,8 --strides 1,8 --atol 1e-6"""

TENSOR_PLOT = """Draw a heat map and a histogram, in the terminal or as a picture.
Usage: tensor-plot TENSOR [FILE.png]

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

Examples:
  fpe-trap on
  fpe-trap on invalid,overflow --during executor
  fpe-trap on --log --ignore libm"""

TENSOR_LOAD = """Write values into a live tensor, through its own layout.
Usage: tensor-load TENSOR FILE[:NAME] [--cast]
       tensor-load TENSOR --pattern ascending|index

The shape and dtype must agree.

Examples:
  tensor-load input image.npy
  tensor-load weights --slice 0,0 --pattern index"""

TENSOR_WATCH = """Stop where one element of a tensor is changed, with a hardware watchpoint.
Usage: tensor-watch TENSOR --slice INDEX [--nonfinite]
       tensor-watch off

Examples:
  tensor-watch output --slice 0,3,5,5
  tensor-watch data --shape 1,20,6,6 --layout nChw8c --slice 0,19,0,0 --nonfinite"""

TENSOR_TRACE = """Record every operator's tensors into a run folder.
Usage: tensor-trace [RUNTIME] [-o DIR] [FLAGS]
       tensor-trace --at LOCATION [--name EXPR] [--in TENSOR]... [--out TENSOR]... [--at ...]...
       tensor-trace off | status | skip

With no RUNTIME, such as torch, it follows any that the program loads. With --at it records any
function, with the memory that each call reads and writes, or with the tensors that --in and
--out name. Those of --out are looked up again on return, and may start from `return`. At
FILE:LINE all is read before that line runs. Each --at takes the flags after it, or else the
next one's. --at-file reads such lines from a file.
After a finding of --stop-on, `skip` passes over it, so that `continue` goes on to the next.

Examples:
  tensor-trace -o good
  tensor-trace torch --op conv* --inputs --step 0
  tensor-trace --at matmul --at softmax
  tensor-trace --at Layer::forward --name name --in x --shape n --out y --shape rows,columns"""

BREAK_SEQ = """Stop at the last of several steps, each armed once the one before has happened.
Usage: break-seq [FLAGS] STEP [then STEP]... [do COMMAND; ...]
       break-seq off | status

A STEP is one of these, with an optional count (x3, x(EXPR)) and condition (if EXPR):
  LOCATION    a function or FILE:LINE
  executor    the runtime starts to run the model
  op:PATTERN  an operator starts; PATTERN is a glob on its name or scope
  throw       a C++ exception is thrown
  return      the function or operator of the step before returns

The sequence stays in the thread of its first step. The commands after `do` run at its
stop, with {n} as the number of the stop. If the last is `continue`, the program goes on.

Examples:
  break-seq naive_executor.cc:58 x3 then mkldnn_reuse.h:950
  break-seq executor then op:conv* x2 then return
  break-seq --repeat op:softmax x3 then return do tensor-dump out0 out-{n}.npy; continue
  break-seq executor then throw"""
