"""Saves a Paddle model and faulty copies of it, or runs them: paddle_models.py SEED save|run

Each prediction is one step of the trace, and is described in scenarios.json.
"""

import json
import sys

import numpy as np
import paddle
from paddle import inference, nn

SHAPE = [2, 3, 20, 20]


def build(seed, approximate=False):
    rng = np.random.default_rng(seed)
    layers = []
    for inputs in (3, 24, 24):
        layers += [nn.Conv2D(inputs, 24, 3, padding=1), nn.BatchNorm2D(24), nn.ReLU()]
    head = [
        nn.MaxPool2D(4),
        nn.Flatten(),
        nn.Linear(600, 64),
        nn.GELU(approximate),
        nn.Linear(64, 10),
        nn.Softmax(),
    ]
    net = nn.Sequential(*layers, *head)
    for name, tensor in net.state_dict().items():
        if tensor.ndim > 1:
            fan_in = tensor.shape[0] if tensor.ndim == 2 else np.prod(tensor.shape[1:])
            array = rng.normal(size=tensor.shape) * (1.5 / fan_in) ** 0.5
        elif name.endswith(("weight", "variance")):
            array = rng.uniform(0.7, 1.3, tensor.shape)
        else:
            array = rng.normal(size=tensor.shape) / 4
        tensor.set_value(array.astype("f4"))
    net.eval()
    return net


def changed(seed, name, index, value):
    net = build(seed)
    array = net.state_dict()[name].numpy()
    array[index] = value
    net.state_dict()[name].set_value(array)
    return net


def save(seed):
    """`culprits` holds the operator and which use of it, without oneDNN and with."""
    n = seed % 3
    models = [
        ("float32", "healthy", None, build(seed)),
        (
            "negative variance",
            "undefined maths",
            [("batch_norm", n), ("conv2d", n)],
            changed(seed, f"{3 * n + 1}._variance", 5, -0.5),
        ),
        (
            "last filter unwritten",
            "stale memory",
            [("conv2d", n)] * 2,
            changed(seed, f"{3 * n}.weight", -1, 0),
        ),
        (
            "mean not loaded",
            "fusion",
            [("batch_norm", n), ("conv2d", n)],
            changed(seed, f"{3 * n + 1}._mean", ..., 0),
        ),
        ("tanh GELU", "one kernel", [("gelu", 0), ("gelu|fc|matmul", 0)], build(seed, approximate=True)),
    ]
    scenarios = []
    np.savez("weights.npz", **{name: tensor.numpy() for name, tensor in models[0][-1].state_dict().items()})
    for number, (label, kind, culprits, net) in enumerate(models):
        paddle.jit.save(net, f"model{number}", [paddle.static.InputSpec(SHAPE, "float32")])
        for onednn in (False, True):
            scenario = {"label": label + ", oneDNN" * onednn, "model": "cnn", "kind": kind, "causes": []}
            scenarios.append(
                {**scenario, "culprit": culprits and culprits[onednn], "file": number, "onednn": onednn}
            )
    with open("scenarios.json", "w") as file:
        json.dump(scenarios, file)


def run(seed):
    image = np.random.default_rng(seed).standard_normal(SHAPE, "f4")
    with open("scenarios.json") as file:
        scenarios = json.load(file)
    for scenario in scenarios:
        config = inference.Config(f"model{scenario['file']}.json", f"model{scenario['file']}.pdiparams")
        config.disable_glog_info()
        config.enable_mkldnn() if scenario["onednn"] else config.disable_mkldnn()
        predictor = inference.create_predictor(config)
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(image)
        predictor.run()


{"save": save, "run": run}[sys.argv[2]](int(sys.argv[1]))
