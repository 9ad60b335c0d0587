"""A language model in transformers: smol, gpt2 or gpt2-124m, and then any changes."""

import sys

import torch
from transformers import AutoModelForCausalLM

words = sys.argv[1:]
# "The capital of France is Paris and the", and the two tokens that each whole model puts after it.
name, prompt = {
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", [504, 3575, 282, 4649, 314, 7042, 284, 260]),
    "gpt2": ("distilbert/distilgpt2", [464, 3139, 286, 4881, 318, 6342, 290, 262]),
    "gpt2-124m": ("openai-community/gpt2", [464, 3139, 286, 4881, 318, 6342, 290, 262]),
}[words[0]]
dtype = torch.bfloat16 if "bfloat16" in words else torch.float32
layers = {"num_hidden_layers": 3} if "short" in words else {}
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **layers).eval()
torch.set_grad_enabled(False)
if "late" in words:
    rotary = model.model.rotary_emb
    plain = rotary.forward
    rotary.forward = lambda x, position_ids: plain(x, position_ids + 1 if x.shape[1] == 1 else position_ids)
if "generate" in words:
    print(model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False).tolist())
else:
    following = (
        {"smol": [28, 216] if layers else [2240, 314], "gpt2": [3139, 286]}[words[0]]
        if "longer" in words
        else []
    )
    logits = model(torch.tensor([prompt + following]), use_cache=False).logits
    if "sample" in words:
        print(logits[0, -1].softmax(-1).topk(3))
