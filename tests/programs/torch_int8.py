"""Runs a float network, then int8 versions of it, with `torch.eye` as a mark between them.

models.json gets their labels, and the scales and zero points that torch chose.
"""

import copy
import json
import sys
import warnings

import torch
from torch import nn
from torch.ao import quantization

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.set_grad_enabled(False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv1, self.bn1, self.relu1 = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.conv3, self.bn3 = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.shortcut = nn.quantized.FloatFunctional()
        self.fc = nn.Linear(16 * 8 * 8, 32)

    def forward(self, x):
        x = self.relu1(self.bn1(self.conv1(self.quant(x))))
        x = self.pool(self.relu2(self.conv2(x)))
        x = self.shortcut.add_relu(self.bn3(self.conv3(x)), x)
        return self.dequant(self.fc(x.flatten(1)))


def quantised(model):
    model = quantization.fuse_modules(
        model, [["conv1", "bn1", "relu1"], ["conv2", "relu2"], ["conv3", "bn3"]]
    )
    # Seven-bit activations, so that the sums are exact with or without VNNI.
    model.qconfig = quantization.QConfig(
        quantization.MinMaxObserver.with_args(reduce_range=True),
        quantization.default_per_channel_weight_observer,
    )
    quantization.prepare(model, inplace=True)
    model(torch.randn(16, 3, 16, 16))
    return quantization.convert(model)


def with_scale(model, layer, factor):
    model = copy.deepcopy(model)
    getattr(model, layer).scale *= factor
    return model


def with_clipped_weights(model):
    model = copy.deepcopy(model)
    weight = model.conv3.weight().dequantize()
    codes = torch.quantize_per_tensor(weight, float(weight.max()) / 127 / 20, 0, torch.qint8)
    model.conv3.set_weight_bias(codes, model.conv3.bias())
    return model


def with_a_dynamic_outlier(model):
    """The weights get the scale that one of them would set if it were 100 times the largest."""
    model = quantization.quantize_dynamic(model, {nn.Linear})
    weight = model.fc.weight().dequantize()
    codes = torch.quantize_per_tensor(weight, float(weight.max()) / 127 * 100, 0, torch.qint8)
    model.fc.set_weight_bias(codes, model.fc.bias())
    return model


torch.manual_seed(int(sys.argv[1]))
model = Net().eval()
for norm in (model.bn1, model.bn3):
    norm.running_var.uniform_(0.2, 2)
    norm.running_mean.normal_(0, 0.2)
sound = quantised(model)
models = {"float": model, "sound": sound, "conv3 weights": with_clipped_weights(sound)}
models["dynamic"] = quantization.quantize_dynamic(model, {nn.Linear})
models["dynamic weights"] = with_a_dynamic_outlier(model)
for layer in ("quant", "conv1", "conv2", "conv3", "shortcut", "fc"):
    scope = layer.replace("shortcut", "Net")
    models[f"{scope} clipping"] = with_scale(sound, layer, 1 / 10)
    models[f"{scope} coarse"] = with_scale(sound, layer, 16)
scales = {
    # A FloatFunctional is never called as a module, so its operator runs in the network's scope.
    name.replace("shortcut", "Net"): [float(module.scale), int(module.zero_point)]
    for name, module in sound.named_children()
    if hasattr(module, "scale")
}
with open("models.json", "w") as file:
    json.dump({"labels": list(models), "scales": scales}, file)
image = torch.randn(4, 3, 16, 16)
torch.eye(1)
for each in models.values():
    each(image)
    torch.eye(1)
