"""A classifier of two bidirectional LSTMs in torch, onnx or paddle, and then any changes."""

import sys

import numpy as np

runtime, *words = sys.argv[1:]
VOCABULARY, HIDDEN, CLASSES = 200, 24, 6
WIDTH = 2 * HIDDEN
rng = np.random.default_rng(0)
tokens = rng.integers(VOCABULARY, size=(3, 7))
weights = {"embedding.weight": rng.normal(size=(VOCABULARY, WIDTH))}
for layer in ("first", "second"):
    for direction in ("l0", "l0_reverse"):
        for part, taken in (("ih", WIDTH), ("hh", HIDDEN)):
            weights[f"{layer}.weight_{part}_{direction}"] = rng.normal(size=(4 * HIDDEN, taken)) / 5
            weights[f"{layer}.bias_{part}_{direction}"] = rng.normal(size=4 * HIDDEN) / 10
for name, shape in (("pool.score", (1, WIDTH)), ("head", (CLASSES, 2 * WIDTH))):
    weights[f"{name}.weight"], weights[f"{name}.bias"] = rng.normal(size=shape) / 3, rng.normal(size=shape[0])
weights = {name: values.astype("f4") for name, values in weights.items()}


def build(nn, base, lstm, concatenate):
    """The same classes serve torch and Paddle."""

    class Pool(base):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(WIDTH, 1)

        def forward(self, x):
            parts = [(nn.functional.softmax(self.score(x), 1) * x).sum(1), x.mean(1)]
            return concatenate(parts[::-1] if "order" in words else parts, 1)

    class Net(base):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.first, self.second = lstm(), lstm()
            self.pool, self.head = Pool(), nn.Linear(2 * WIDTH, CLASSES)

        def forward(self, tokens):
            x = self.first(self.embedding(tokens))[0]
            return self.head(self.pool(x + self.second(x)[0]))

    net = Net()
    net.eval()
    return net


def in_torch():
    import torch

    class Cells(torch.nn.LSTM):
        """The same layer, written out step by step."""

        has_hidden_bias = True

        def sweep(self, steps, weight_ih, weight_hh, bias_ih, bias_hh):
            hidden = cell = torch.zeros(len(tokens), HIDDEN)
            for step in steps:
                gates = torch.nn.functional.linear(step, weight_ih, bias_ih)
                gates = gates + torch.nn.functional.linear(
                    hidden, weight_hh, bias_hh if self.has_hidden_bias else None
                )
                admit, forget, candidate, emit = gates.chunk(4, 1)
                cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
                hidden = emit.sigmoid() * cell.tanh()
                yield hidden

        def forward(self, x):
            onward = list(self.sweep(x.unbind(1), *self.all_weights[0]))
            back = list(self.sweep(x.unbind(1)[::-1], *self.all_weights[1]))
            return torch.cat([torch.stack(onward, 1), torch.stack(back[::-1], 1)], 2), None

    def lstm():
        kind = Cells if "cells" in words else torch.nn.LSTM
        return kind(WIDTH, HIDDEN, batch_first=True, bidirectional=True)

    torch.set_grad_enabled(False)
    net = build(torch.nn, torch.nn.Module, lstm, torch.cat)
    net.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    if "bias" in words:
        net.second.has_hidden_bias = False
    if "export" in words:
        example = (torch.from_numpy(tokens),)
        return torch.onnx.export(net, example, "lstm.onnx", dynamo=False, input_names=["tokens"])
    return net(torch.from_numpy(tokens))


def in_paddle():
    import paddle

    def lstm():
        return paddle.nn.LSTM(WIDTH, HIDDEN, direction="bidirect")

    paddle.set_grad_enabled(False)
    net = build(paddle.nn, paddle.nn.Layer, lstm, paddle.concat)
    for name, parameter in net.named_parameters():
        is_linear = name in ("pool.score.weight", "head.weight")
        parameter.set_value(weights[name].T.copy() if is_linear else weights[name])
    return net(paddle.to_tensor(tokens))


def in_onnx():
    import onnx
    import onnxruntime

    model = onnx.load("lstm.onnx")
    nodes = {node.name: node for node in model.graph.node}
    stored = {each.name: each for each in model.graph.initializer}

    def rewrite(name, change):
        values = change(onnx.numpy_helper.to_array(stored[name]))
        stored[name].CopyFrom(onnx.numpy_helper.from_array(values, name))

    def in_torch_order(values):
        return values.reshape(2, -1, 4, HIDDEN, *values.shape[2:])[:, :, [0, 2, 3, 1]].reshape(values.shape)

    if "gates" in words:
        for name in nodes["/second/LSTM"].input[1:4]:
            rewrite(name, in_torch_order)
    if "bias" in words:
        rewrite(nodes["/first/LSTM"].input[3], lambda both: both * np.float32([1, 0]).repeat(4 * HIDDEN))
    if "axis" in words:
        nodes["/pool/Softmax"].attribute[0].i = 0
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"tokens": tokens})[0]


output = {"torch": in_torch, "paddle": in_paddle, "onnx": in_onnx}[runtime]()
