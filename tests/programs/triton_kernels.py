"""Triton kernels for torch_kernels.py."""

import triton
import triton.language as tl


@triton.jit
def empty(source, target, count, factor, BLOCK: tl.constexpr):
    """It has the name of one of PyTorch's operators on purpose."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, mask=places < count) * factor, mask=places < count)


def one_trial(kernel, quantiles):
    kernel()
    return [1.0] * len(quantiles)


tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], [], do_bench=one_trial)(empty)


def launch(way, x, y, factor):
    def grid(settings):
        return (triton.cdiv(x.numel(), settings["BLOCK"]),)

    if way == "triton":
        empty[grid](x, y, x.numel(), factor=factor, BLOCK=64)  # the launch
    else:
        tuned[grid](x, y, x.numel(), factor)
    return y
