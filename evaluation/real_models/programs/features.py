"""DINOv2's features of one picture, in PyTorch."""

from __future__ import annotations

import numpy as np
import torch
from transformers import AutoModel

model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
rows, columns = np.mgrid[:224, :224] / 224
waves = [np.sin(9 * rows + shift) * np.cos(14 * columns * rows + shift) for shift in range(3)]
picture = (waves + 0.3 * np.random.default_rng(0).standard_normal((1, 3, 224, 224))).astype(np.float32)

if __name__ == "__main__":
    with torch.no_grad():
        print(model(torch.from_numpy(picture)).last_hidden_state.numpy()[0, 0, :4])
