"""A branching network, run by dygraph and then by an executor, or by a legacy predictor.

graph.json gets the static program's own account of each output, as a tree:
[operator, slot, attributes, [[parameter, tree], ...]], with a weight's or a fed tensor's name at each leaf.
"""

import json
import os

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

IS_LEGACY = os.environ.get("FLAGS_enable_pir_api") == "0"  # noqa: SIM112
FEEDS = {
    "image": np.random.default_rng(0).normal(size=(2, 4, 9, 9)).astype("f4"),
    "mask": np.eye(3, dtype="f4"),
}


def legacy_call(op, attributes, **inputs):
    block = paddle.static.default_main_program().global_block()
    result = block.create_var(dtype="float32")
    block.append_op(type=op, inputs=inputs, outputs={"Out": result}, attrs=attributes)
    return result


if IS_LEGACY:  # these functions no longer build legacy programs
    paddle.matmul = lambda x, y, transpose_y=False: legacy_call(
        "matmul_v2", {"trans_y": transpose_y}, X=x, Y=y
    )
    paddle.add = lambda x, y: legacy_call("elementwise_add", {}, X=x, Y=y)
    functional.gelu = lambda x, **attributes: legacy_call("gelu", attributes, X=x)


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(
            4, 6, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=2, bias_attr=False
        )
        self.norm = nn.LayerNorm(15, epsilon=5e-4)
        self.mix = self.create_parameter([15, 15])

    def forward(self, image, mask):
        x = functional.leaky_relu(self.conv(image), 0.25)
        x = functional.avg_pool2d(x, [3, 1], [2, 2], [1, 0], exclusive=False)
        left, right = paddle.split(self.norm(x.reshape([2, 6, 15])), [3, 3], axis=1)
        left = paddle.matmul(left, self.mix.transpose([1, 0]))
        scores = paddle.scale(paddle.matmul(left, right, transpose_y=True), 0.5, 2.0)
        scores = scores.add_(mask) if paddle.in_dynamic_mode() else paddle.add(scores, mask)
        weights = functional.softmax(scores, axis=1)
        return functional.gelu(paddle.concat([weights, scores], axis=2), approximate=True), weights


def plain(attributes):
    return {name: value for name, value in attributes.items() if isinstance(value, (int, float, str, list))}


def parts(value):
    op = value.get_defining_op()
    return op.operands_source() if op.name() == "builtin.combine" else [value]


def tree(value):
    op = value.get_defining_op()
    if op.name() in ("builtin.parameter", "pd_op.data"):
        return value.name
    slot = next(number for number, each in enumerate(op.results()) if each.is_same(value))
    if op.name() == "builtin.split":
        name, _, *rest = tree(op.operand_source(0))
        return [name, slot, *rest]
    attributes, inputs = op.attrs(), []
    attributes = {name: attributes[name] for name in op.get_attr_names() if name in attributes}
    for name, operand in zip(op.get_input_names(), op.operands_source()):
        if not operand.initialized():
            continue
        if operand.get_defining_op().name() in ("pd_op.full", "pd_op.full_int_array"):
            attributes[name] = operand.get_defining_op().attrs()["value"]
        else:
            inputs += [[name, tree(each)] for each in parts(operand)]
    return [op.name().partition(".")[2], slot, plain(attributes), inputs]


def legacy_tree(block, name):
    op = next((each for each in block.ops if name in each.output_arg_names and each.type != "feed"), None)
    if op is None:
        return name
    (slot,) = (op.output(each).index(name) for each in op.output_names if name in op.output(each))
    inputs = [[key, legacy_tree(block, each)] for key in op.input_names for each in op.input(key)]
    return [op.type, slot, plain(op.all_attrs()), inputs]


account = {}
if not IS_LEGACY:
    network = Network()
    features, weights = network(**{name: paddle.to_tensor(value) for name, value in FEEDS.items()})
    total = features.sum()
    taken = features.numpy().tolist()  # the takings
    account["taken"] = [taken, weights.tolist(), total.item(), float(total)]
    account["taken"] += [np.array(network.mix).tolist()] * 3
    repr(network.mix), paddle.save(network.mix, "mix.pdtensor")
paddle.enable_static()
network, executor = Network(), paddle.static.Executor(paddle.CPUPlace())
feeds = [paddle.static.data(name, value.shape) for name, value in FEEDS.items()]
results = list(network(*feeds))
account["weights"] = {each.name: name for name, each in network.named_parameters()}
if IS_LEGACY:
    executor.run(paddle.static.default_startup_program())
    paddle.static.save_inference_model("graph", feeds, results, executor)
    program, _, results = paddle.static.load_inference_model("graph", executor)
    account["trees"] = [legacy_tree(program.global_block(), each.name) for each in results]
    config = paddle.inference.Config("graph.pdmodel", "graph.pdiparams")
    for turn_off in (config.switch_ir_optim, config.enable_new_ir, config.enable_new_executor):
        turn_off(False)
    config.disable_glog_info()
    config.disable_mkldnn()
    predictor = paddle.inference.create_predictor(config)
    for name, value in FEEDS.items():
        predictor.get_input_handle(name).copy_from_cpu(value)
    predictor.run()
else:
    account["trees"] = list(map(tree, results))
    executor.run(paddle.static.default_startup_program())
    executor.run(feed=FEEDS, fetch_list=results)
with open("graph.json", "w") as file:
    json.dump(account, file)
