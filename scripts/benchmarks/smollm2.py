"""One pass of SmolLM2-135M over 32 tokens, in transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Paris is the capital of France, Rome is the capital of Italy, and Madrid is the capital of Spain. " * 2
)

tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids[:, :32]
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
with torch.no_grad():
    print(model(tokens).logits[0, -1].argmax())
