"""DistilBERT in transformers. Each argument names a change; a number scales one layer's attention."""

import sys

import torch
from sentences import TOKENS
from transformers import AutoModel

words = sys.argv[1:]
tokens = torch.tensor([[each for each in TOKENS[0] if each]] if "one" in words else TOKENS)
mask = torch.ones_like(tokens) if "unmasked" in words else (tokens > 0).long()
model = AutoModel.from_pretrained(
    "distilbert/distilbert-base-uncased",
    dtype=torch.bfloat16 if "bfloat16" in words else torch.float32,
    attn_implementation="eager" if "eager" in words else "sdpa",
).eval()
for factor in (float(each) for each in words if each[0].isdigit()):
    model.transformer.layer[3].attention.scaling *= factor
if "int8" in words:
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8, inplace=True)
torch.set_grad_enabled(False)
torch.set_num_threads(2 if "again" in words else 1)


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


if "export" in words:
    for exporter in ("legacy", "dynamo"):
        options = {"dynamo": exporter == "dynamo", "input_names": ["tokens", "mask"], "opset_version": 18}
        torch.onnx.export(Exported().eval(), (tokens, mask), f"{exporter}.onnx", **options)
else:
    model(input_ids=tokens, attention_mask=mask)
