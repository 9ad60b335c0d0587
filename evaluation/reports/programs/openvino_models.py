"""Bugs of OpenVINO on the CPU. `prepare` writes the models, and `good` runs ONNX Runtime or PyTorch."""

import driver
import numpy as np
from driver import noise, with_weights


def in_openvino(path):
    import openvino

    # The default is bfloat16 on some CPUs.
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model(np.load("x.npy"))[0]


def onnx_model(variant, graph, x, **weights):
    """Only the release differs between `bad` and `healthy`."""
    if variant == "prepare":
        import onnx.parser

        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 12]> net {graph}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[name], name) for name in weights)
        onnx.save(model, "model.onnx")
        return np.save("x", x)
    if variant == "good":
        import onnxruntime

        return onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0]
    return in_openvino("model.onnx")


def slope_axis(variant):
    graph = """(float[1, 3, 8, 10] x) => (float[1, 2, 6, 8] y) {
        [first] features = Conv(x, filters)
        [leak] leaked = PRelu(features, slopes)
        [last] mixed = Conv(leaked, mixer)
        [bound] y = Tanh(mixed)
    }"""
    filters, mixer = noise(8, 3, 3, 3, scale=0.2), noise(2, 8, 1, 1, scale=0.3)
    return onnx_model(variant, graph, noise(1, 3, 8, 10), filters=filters, slopes=noise(8), mixer=mixer)


def log_sum_overflow(variant):
    graph = """(float[4, 6, 8] x) => (float[4, 3] y) {
        [first] scores = MatMul(x, scorer)
        [pool] pooled = ReduceLogSumExp<axes = [1], keepdims = 0>(scores)
        [act] active = Relu(pooled)
        [last] y = MatMul(active, head)
    }"""
    return onnx_model(variant, graph, noise(4, 6, 8), scorer=noise(8, 16, scale=15), head=noise(16, 3))


def recurrent_net(positive):
    """A small rate, times a large number, decays a state."""
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rate, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            state = self.embed(x)
            for _ in range(3):
                state = state * torch.sigmoid(-positive(self.rate(state) - 18) * 1e7)
            return self.head(state)

    return with_weights(Net()).eval()


def softplus_tail(variant):
    """No release mends this, so `healthy` has `exp`, which equals softplus this far below zero."""
    if variant in ("bad", "healthy"):
        return in_openvino(f"{variant}.xml")
    import torch

    net, x = recurrent_net(torch.nn.functional.softplus), torch.from_numpy(noise(4, 6))
    if variant == "good":
        with torch.no_grad():
            return net(x).numpy()
    import openvino

    for name, model in {"bad": net, "healthy": recurrent_net(torch.exp)}.items():
        converted = openvino.convert_model(model, example_input=x)
        openvino.save_model(converted, f"{name}.xml", compress_to_fp16=False)
    return np.save("x", x.numpy())


if __name__ == "__main__":
    driver.run_variant(globals())
