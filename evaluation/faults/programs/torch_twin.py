"""The model of paddle_models.py in torch, on the weights that it saved: torch_twin.py SEED"""

import sys

import numpy as np
import torch
from torch.nn import functional

weights = {name: torch.from_numpy(array) for name, array in np.load("weights.npz").items()}
x = torch.from_numpy(np.random.default_rng(int(sys.argv[1])).standard_normal((2, 3, 20, 20), "f4"))
for conv in (0, 3, 6):
    x = functional.conv2d(x, weights[f"{conv}.weight"], weights[f"{conv}.bias"], padding=1)
    x = functional.batch_norm(
        x, *(weights[f"{conv + 1}.{part}"] for part in ("_mean", "_variance", "weight", "bias"))
    )
    x = x.relu()
x = functional.max_pool2d(x, 4).flatten(1)
x = functional.gelu(torch.addmm(weights["11.bias"], x, weights["11.weight"]))
torch.addmm(weights["13.bias"], x, weights["13.weight"]).softmax(-1)
