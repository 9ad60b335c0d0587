"""gpu_job.py JOB WORD...: runs a job, prints a hash of its result, and saves that as result.npy.

Jobs       infer, train, conv, llama, tensors, profile, reduce; and, not on the CPU, graph and streams
Devices    cpu, cuda, standin
Numbers    bf16, fp16, autocast, tf32, notf32
Ways       softmax, triton, raw (on a real GPU), compile, graphs, four, fused, nhwc
Faults     eps, scale, silu, overflow, padding, tail, beta, stale, race
Any other word, such as `again`, only names a run.
"""

import functools
import hashlib
import os
import sys

import numpy as np
import torch
from gpu_models import VOCABULARY, Classifier, Transformer
from torch.nn import functional

JOB, WORDS = sys.argv[1], set(sys.argv[2:])
if "standin" in WORDS:
    import torch_cuda_standin  # noqa: F401
DEVICE = "cuda" if WORDS & {"cuda", "standin"} else "cpu"
IS_REAL = DEVICE == "cuda" and "standin" not in WORDS
DTYPE = torch.bfloat16 if "bf16" in WORDS else torch.float16 if "fp16" in WORDS else torch.float32


def transformer():
    """Return the model and its input. The faults are in the middle layer."""
    model, tokens = Transformer(), torch.randint(VOCABULARY, (2, 24))
    middle = model.layers[1]
    for layer in model.layers:
        if "softmax" in WORDS:
            layer.softmax = functools.partial(torch.softmax, dim=-1)
        if "triton" in WORDS:
            from gpu_triton_softmax import softmax

            layer.softmax = functools.partial(softmax, is_wrong=layer is middle and "padding" in WORDS)
        if "raw" in WORDS:
            from gpu_raw_gelu import gelu

            layer.activation = functools.partial(gelu, is_wrong=layer is middle and "tail" in WORDS)
    if "eps" in WORDS:
        middle.feed_norm.eps = 0.01
    if "scale" in WORDS:
        middle.scale *= 1.5
    if "silu" in WORDS:
        middle.activation = functional.silu
    if "overflow" in WORDS:
        with torch.no_grad():
            middle.widen.weight *= 2e4
            middle.narrow.weight *= 100
    model, tokens = model.to(DEVICE, DTYPE), tokens.to(DEVICE)
    if "compile" in WORDS:
        model = torch.compile(model, mode="reduce-overhead" if "graphs" in WORDS else "default")
    return model, tokens


def infer():
    model, tokens = transformer()
    for _ in range(4 if WORDS & {"graphs", "four"} else 1):  # a warm-up, a capture and two replays
        logits = model(tokens)
    return logits


@torch.enable_grad()
def train():
    model, tokens = transformer()
    betas = (0.8 if "beta" in WORDS else 0.9, 0.999)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, betas, fused="fused" in WORDS or None)
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16, enabled="autocast" in WORDS):
            loss = functional.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return loss


def conv():
    model, pictures = Classifier().eval(), torch.randn(2, 3, 24, 24)
    if "eps" in WORDS:
        model.stages[1].norm.eps = 0.02
    layout = {"memory_format": torch.channels_last} if "nhwc" in WORDS else {}
    return model.to(DEVICE, DTYPE, **layout)(pictures.to(DEVICE, DTYPE, **layout))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    eps = 1e-3 if "eps" in WORDS else 1e-6
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.08, rms_norm_eps=eps))
    prompt = torch.randint(3, 256, (1, 12)).to(DEVICE)
    return model.eval().to(DEVICE, DTYPE).generate(prompt, max_new_tokens=2, do_sample=False)


def graph():
    model, tokens = transformer()
    warm_up, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(warm_up):
        model(tokens)
    torch.cuda.synchronize()
    with torch.cuda.graph(captured):
        logits = model(tokens)
    batch = tokens
    for _ in range(2):
        batch = (batch + 1) % VOCABULARY
        if "stale" not in WORDS:
            tokens.copy_(batch)
        captured.replay()
    return logits


def streams():
    """Add a tensor that another stream fills late. With `race` nothing waits for it, so it is still zero."""
    x, other = torch.randn(256, 256).to(DEVICE), torch.cuda.Stream()
    for is_a_warm_up in (True, False):  # loading a kernel would wait for the other stream
        late = torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            torch.cuda._sleep(1 if is_a_warm_up else 2_000_000_000)
            late.copy_(x)
        if is_a_warm_up or "race" not in WORDS:
            torch.cuda.current_stream().wait_stream(other)
        total = x + late
        torch.cuda.synchronize()
    return total


def tensors():
    """Negate tensors of many types and layouts where they lie, and save the program's own copies."""
    floats = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    made = []
    for dtype in (*floats, torch.int8, torch.int16, torch.int32, torch.int64):
        whole = (torch.randn(5, 33, 67) * 20).to(dtype).to(DEVICE)
        made += [whole, whole.permute(2, 0, 1), whole[1:, ::2, 3:], whole.flatten()[1:], whole[2, 3, 4]]
    made.append(torch.tensor([1.0, float("nan"), float("inf"), -2.0]).to(DEVICE))
    made.append(torch.randn(10_000_019 if IS_REAL else 100_003).to(DEVICE))
    copies = []

    class Negate(torch.nn.Module):
        def forward(self):
            for tensor in made:
                tensor.neg_()
                copies.append(tensor.to("cpu", torch.float64, copy=True).numpy())
            return tensor

    last = Negate()()
    np.savez("tensors.npz", *copies)
    return last


def profile():
    model, tokens = transformer()
    with torch.profiler.profile() as profiler:
        logits = model(tokens)
        logits.sum().item()
    for event in profiler.events():
        if event.device_type.name.lower() == DEVICE:
            print("profiled", event.name)
    return logits


def reduce():
    model, tokens = transformer()
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    distributed, backend = torch.distributed, "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    logits = model(tokens)
    distributed.all_reduce(logits)
    doubled = logits * 2
    distributed.all_reduce(doubled, async_op=True).wait()
    doubled.sum().item()
    distributed.destroy_process_group()
    return doubled


torch.manual_seed(0)
torch.set_num_threads(2)
if "tf32" in WORDS:
    torch.set_float32_matmul_precision("high")
if "notf32" in WORDS:
    torch.backends.cudnn.allow_tf32 = False
jobs = {job.__name__: job for job in (infer, train, conv, llama, graph, streams, tensors, profile, reduce)}
with torch.no_grad():
    result = jobs[JOB]().detach().cpu().double().numpy()
np.save("result.npy", result)
print("result", hashlib.sha256(result.tobytes()).hexdigest())
