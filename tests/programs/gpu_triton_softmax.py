"""A user's Triton kernel, for gpu_job.py."""

import torch
import triton
import triton.language as tl


@triton.jit
def row_softmax(scores, weights, length, BEYOND: tl.constexpr, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * length, tl.arange(0, BLOCK)
    row = tl.load(scores + start + columns, columns < length, BEYOND)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(weights + start + columns, powers / tl.sum(powers, 0), columns < length)


def softmax(scores, is_wrong):
    """The wrong one reads zeros beyond the end of a row, and they count in its sum."""
    weights, length = torch.empty_like(scores), scores.shape[-1]
    beyond, block = 0.0 if is_wrong else -1e30, triton.next_power_of_2(length)
    row_softmax[(scores.numel() // length,)](scores, weights, length, beyond, block)
    return weights
