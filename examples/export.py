"""A small text classifier: `torch` runs it, `export` writes classifier.onnx, and `onnx` runs that."""

import sys

import numpy as np

TOKENS = np.array([[3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32]])


def classifier():
    import torch
    from torch import nn

    class Pool(nn.Module):
        def forward(self, x):
            return x.mean(1) if "--fixed" in sys.argv else x.sum(1) / len(x[0])

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = nn.Sequential()
    model.embed, model.norm, model.mix = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 32)
    model.act, model.pool, model.head = nn.GELU(), Pool(), nn.Linear(32, 4)
    return torch, model.eval()


if sys.argv[1] == "onnx":
    import onnxruntime

    print(onnxruntime.InferenceSession("classifier.onnx").run(None, {"tokens": TOKENS})[0])
elif sys.argv[1] == "export":
    torch, model = classifier()
    options = {"input_names": ["tokens"], "dynamic_axes": {"tokens": {1: "length"}}, "dynamo": False}
    torch.onnx.export(model, torch.tensor(TOKENS[:, :8]), "classifier.onnx", **options)
else:
    torch, model = classifier()
    print(model(torch.tensor(TOKENS)))
