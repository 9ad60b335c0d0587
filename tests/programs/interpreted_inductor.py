"""Makes Inductor generate Triton kernels for the CPU, and Triton's interpreter run them."""

import torch._inductor.config
import torch.utils._triton
import triton.language as tl
from triton.language.extra import libdevice

torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.compile_threads = 1
torch.utils._triton.triton_hash_with_backend = lambda: "INTERPRETER"  # Triton has no driver to ask
# The interpreter lacks libdevice, which is compiled for a GPU. It replaces `tl`'s functions during a launch.
for name in ("erf", "exp", "exp2", "log", "rsqrt", "sqrt"):
    setattr(libdevice, name, lambda x, name=name: getattr(tl.math, name)(x))
libdevice.tanh = lambda x: 2 / (1 + tl.math.exp(-2 * x)) - 1
