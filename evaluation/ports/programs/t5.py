"""T5 in transformers, cut to two layers a side. Each argument names a change."""

import sys

import torch
from t5_tokens import SOURCE, TARGET
from transformers import T5ForConditionalGeneration

words = sys.argv[1:]
dtype = torch.bfloat16 if "bfloat16" in words else torch.float32
model = T5ForConditionalGeneration.from_pretrained(
    "google-t5/t5-small", dtype=dtype, num_layers=2, num_decoder_layers=2
).eval()
torch.set_grad_enabled(False)
source, target = torch.tensor(SOURCE), torch.tensor(TARGET)
if "residual" in words:
    layer = model.decoder.block[0].layer[2]

    def from_the_norm(x):
        normed = layer.layer_norm(x)
        return normed + layer.dropout(layer.DenseReluDense(normed))

    layer.forward = from_the_norm


class Exported(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, source, target):
        return self.model(input_ids=source, decoder_input_ids=target, use_cache=False).logits


if "export" in words:
    names = ["source", "target"]
    torch.onnx.export(Exported().eval(), (source, target), "t5.onnx", dynamo=False, input_names=names)
else:
    output = model(input_ids=source, decoder_input_ids=target, use_cache=False).logits
