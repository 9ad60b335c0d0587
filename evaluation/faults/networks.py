"""Small NumPy networks whose rounding is real: each operator computes in float32 and rounds to a type."""

import math
from dataclasses import dataclass, field
from typing import Callable

import numpy as np

_erf = np.vectorize(math.erf)

# Each operator's kind and arguments, as a recorder would write them.
OPERATORS = {
    "conv": ("convolution", {"stride": [1, 1], "padding": [1, 1]}),
    "batch_norm": ("normalization", {"eps": 0.0}),
    "layer_norm": ("normalization", {"eps": 1e-20}),
    "relu": ("activation", {}),
    "gelu": ("activation", {"approximate": "none"}),
    "softmax": ("softmax", {"dim": -1}),
    "max_pool": ("pooling", {"kernel_size": [2, 2], "stride": [2, 2]}),
    "linear": ("matmul", {}),
    "matmul": ("matmul", {}),
    "add": ("elementwise", {}),
    "masked_fill": ("elementwise", {}),
    "mean": ("reduction", {"dim": [2, 3]}),
    "sum": ("reduction", {}),
}


@dataclass
class Node:
    name: str
    op: str
    function: Callable
    inputs: tuple  # names of earlier nodes
    weights: tuple = ()


@dataclass
class Network:
    make_input: Callable
    nodes: list = field(default_factory=list)

    def add(self, op, function, *weights, inputs=None):
        name = f"{op}{sum(node.op == op for node in self.nodes) + 1}"
        inputs = inputs or (self.nodes[-1].name if self.nodes else "input",)
        self.nodes.append(Node(name, op, function, inputs, weights))
        return name


def conv(x, weight):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.tensordot(windows, weight, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)


def batch_norm(x, mean, variance, shift):
    return (x - mean) / np.sqrt(variance) + shift


def relu(x):
    return np.fmax(x, 0)  # as in many kernels, a NaN becomes 0


def gelu(x):
    return x * (1 + _erf(x / math.sqrt(2)).astype(x.dtype)) / 2


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, epsilon=1e-20):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)


def max_pool(x):
    batch, channels, rows, columns = x.shape
    return x.reshape(batch, channels, rows // 2, 2, columns // 2, 2).max((3, 5))


def dense(rng, inputs, outputs, gain=1.0):
    return rng.normal(size=(inputs, outputs)) * gain / math.sqrt(inputs)


def residual_cnn(rng, scale):
    """Every activation is of the order of `scale`."""
    net = Network(lambda rng: rng.normal(size=(2, 3, 12, 16)) * scale)

    def conv_bn(inputs, outputs):
        net.add("conv", conv, rng.normal(size=(outputs, inputs, 3, 3)) / math.sqrt(9 * inputs))
        mean, shift = rng.normal(size=(2, outputs, 1, 1)) * scale / 4
        return net.add("batch_norm", batch_norm, mean, rng.uniform(0.7, 1.5, (outputs, 1, 1)), shift)

    conv_bn(3, 16)
    skip = net.add("relu", relu)
    for _ in range(3):
        conv_bn(16, 16)
        net.add("relu", relu)
        net.add("add", np.add, inputs=(conv_bn(16, 16), skip))
        skip = net.add("relu", relu)
    net.add("max_pool", max_pool)
    net.add("mean", lambda x: x.mean((2, 3)))
    net.add("linear", np.matmul, dense(rng, 16, 10))
    return net


def transformer(rng, scale, layers=3):
    """The residual stream is of the order of `scale`, and attention scores hold -inf."""
    tokens, width, heads = 16, 32, 4
    net = Network(lambda rng: rng.normal(size=(2, tokens, width)) * scale)
    mask = np.triu(np.full((tokens, tokens), -np.inf), 1)

    def split(x):
        return x.reshape(len(x), tokens, heads, -1).swapaxes(1, 2)

    def scores(query, key):
        return split(query) @ split(key).swapaxes(2, 3) / math.sqrt(width / heads)

    def mix(shares, value):
        return (shares @ split(value)).swapaxes(1, 2).reshape(value.shape)

    stream = "input"
    for _ in range(layers):
        normed = net.add("layer_norm", layer_norm)
        query, key, value = (
            net.add("linear", np.matmul, dense(rng, width, width), inputs=(normed,)) for _ in "qkv"
        )
        net.add("matmul", scores, inputs=(query, key))
        net.add("masked_fill", np.add, mask)
        net.add("matmul", mix, inputs=(net.add("softmax", softmax), value))
        stream = net.add(
            "add", np.add, inputs=(net.add("linear", np.matmul, dense(rng, width, width, scale)), stream)
        )
        net.add("layer_norm", layer_norm)
        net.add("linear", np.matmul, dense(rng, width, 2 * width))
        net.add("gelu", gelu)
        down = net.add("linear", np.matmul, dense(rng, 2 * width, width, scale))
        stream = net.add("add", np.add, inputs=(down, stream))
    return net


def deep_mlp(rng, scale):
    """Eighty operators with no residual path, so rounding builds up, and one number at the end."""
    net = Network(lambda rng: rng.normal(size=(16, 96)) * scale)
    for _ in range(40):
        net.add("linear", np.matmul, dense(rng, 96, 96, math.sqrt(2)))
        net.add("relu", relu)
    net.add("linear", np.matmul, dense(rng, 96, 1))
    net.add("sum", np.sum)
    return net


NETWORKS = (residual_cnn, transformer, deep_mlp)
