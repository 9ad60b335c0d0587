"""A CUDA kernel that is launched through the driver, past PyTorch's dispatcher, for gpu_job.py."""

import functools

import torch

THREADS = 1000
SOURCE = """
extern "C" __global__ void raw_gelu(const float* in, float* out, int size) {
  int at = threadIdx.x + blockDim.x * blockIdx.x;
  if (at < size) out[at] = in[at] * normcdff(in[at]);
}
"""


@functools.cache
def kernel():
    return torch.cuda._compile_kernel(SOURCE, "raw_gelu")


def gelu(x, is_wrong):
    """The wrong one leaves out the last block, which is not full."""
    y, blocks = torch.zeros_like(x), x.numel() // THREADS + (not is_wrong)
    kernel()(grid=(blocks, 1, 1), block=(THREADS, 1, 1), args=[x, y, x.numel()])
    return y
