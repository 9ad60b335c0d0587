"""One AdamW step of DistilGPT2 on a padded batch, and the loss after it. Each argument names a change."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = [
    "The debugger stopped at the first operator whose output was wrong, and printed its source line.",
    "Rounding errors grow slowly, but faults jump.",
]


class WrongGelu(torch.autograd.Function):
    """GPT-2's tanh GELU, with a derivative that forgets the 3 of the cubic term."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x, root = context.saved_tensors[0].detach().numpy(), math.sqrt(2 / math.pi)
        tanh = np.tanh(root * (x + 0.044715 * x**3))
        slope = 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh**2) * root * (1 + 0.044715 * x**2)
        return gradient * torch.from_numpy(slope)


class Activation(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


folder, *changes = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
model = AutoModelForCausalLM.from_pretrained(
    folder,
    dtype=torch.bfloat16 if "bfloat16" in changes else torch.float32,
    attn_implementation="eager" if "eager" in changes else "sdpa",
    activation_function="gelu_new" if "unfused" in changes else "gelu_pytorch_tanh",
    layer_norm_epsilon=1e-6 if "epsilon" in changes else 1e-5,
    attn_pdrop=0,
    embd_pdrop=0,
    resid_pdrop=0,
    use_cache=False,
).train()
blocks = model.transformer.h
if "checkpointing" in changes:
    model.gradient_checkpointing_enable()
if "gelu" in changes:
    blocks[3].mlp.act = nn.GELU()
if "backward" in changes:
    blocks[4].mlp.act = Activation(WrongGelu.apply)
if "root" in changes:  # finite on the way forward; its slope at 0 is not
    blocks[1].mlp.act = Activation(lambda x: (x * (x > 0)).square().sqrt())
optimiser = torch.optim.AdamW(
    [*blocks[4:].parameters(), model.transformer.wpe.weight],  # all would add gigabytes to each run
    lr=5e-5,
    betas=(0.9, 0.999),
    eps=0 if "no-epsilon" in changes else 1e-6 if "adam-epsilon" in changes else 1e-8,
    foreach="foreach" in changes,
)

loss = model(**batch, labels=labels).loss
loss.backward()
optimiser.step()
with torch.no_grad():
    print(loss.item(), model(**batch, labels=labels).loss.item())
