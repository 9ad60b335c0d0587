"""ResNet-18 with timm's weights, on one picture. Each argument names a change."""

from __future__ import annotations

import sys

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        y += self.downsample(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def picture() -> Tensor:
    """Coloured clouds, whose spectrum falls off as a photograph's does."""
    noise = np.fft.fft2(np.random.default_rng(0).normal(size=(1, 3, 224, 224)))
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(224)] * 2))
    clouds = np.fft.ifft2(noise / np.maximum(frequency, 1 / 224) ** 1.3).real
    pixels = (0.45 + 0.22 * clouds / clouds.std()).clip(0, 1)[:, :: -1 if "bgr" in changes else 1]
    return torch.from_numpy(((pixels - 0.45) / 0.225).astype("float32"))


def fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:]):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


weights_file, *changes = sys.argv[1:]
torch.set_grad_enabled(False)
weights = load_file(weights_file)
if "filters" in changes:
    weights["layer2.1.conv1.weight"].numpy()[[5, 6]] = weights["layer2.1.conv1.weight"].numpy()[[6, 5]]
if "variance" in changes:
    weights["layer3.1.bn1.running_var"].numpy()[17] *= -1
model = ResNet().eval()
model.load_state_dict(weights)
image = picture()
if "epsilon" in changes:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-3  # Keras's default
if "padding" in changes:
    model.layer1[1].conv2.padding_mode = "replicate"
if "folded" in changes:
    fold_batch_norms(model)
if "channels-last" in changes:
    model, image = (each.to(memory_format=torch.channels_last) for each in (model, image))
torch.backends.mkldnn.enabled = "native" not in changes
with torch.autocast("cpu", enabled="bfloat16" in changes):
    logits = model(image)
print(logits.argmax().item(), logits.max().item())
