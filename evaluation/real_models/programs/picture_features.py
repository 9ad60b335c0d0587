"""Computes DINOv2's features of a made-up picture with transformers."""

import numpy as np
import torch
from transformers import AutoModel

model = AutoModel.from_pretrained("facebook/dinov2-small")
picture = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
with torch.no_grad():
    features = model(pixel_values=torch.from_numpy(picture.transpose(0, 3, 1, 2).copy()))
print(features.pooler_output[0, :4].numpy())
