"""Runs small OpenVINO models, and saves what went in and came out, and what OpenVINO says that it ran.

openvino_models.py FOLDER CASE...
"""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as op

folder, core, random = Path(sys.argv[1]), ov.Core(), np.random.default_rng(0)
arrays, executed, cases = {}, [], []
FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


def noise(*shape, scale=1.0):
    return np.float32(scale * random.standard_normal(shape))


def named(node, name):
    node.set_friendly_name(name)
    if node.get_output_size() == 1:
        node.output(0).get_tensor().set_names({name})
    return node


def weight(name, *shape, scale=0.2):
    arrays[name] = noise(*shape, scale=scale)
    return named(op.constant(arrays[name]), name)


def fed(name, *shape, dtype=np.float32):
    return named(op.parameter(list(shape), dtype), name)


def model_of(outputs, *inputs):
    return ov.Model([each.output(0) for each in outputs], list(inputs))


def note(request, inputs):
    """Keep a step's inputs and outputs, and the nodes of the runtime model."""
    step, compiled = len(executed), request.get_compiled_model()
    arrays.update({f"{step}.input{n}": each for n, each in enumerate(inputs)})
    arrays.update({f"{step}.output{n}": each.data.copy() for n, each in enumerate(request.output_tensors)})
    nodes = {each.get_friendly_name(): each.get_rt_info() for each in compiled.get_runtime_model().get_ops()}
    keys = ("layerType", "originalLayersNames", "outputPrecisions")
    executed.append({name: {key: info[key].astype(str) for key in keys} for name, info in nodes.items()})


def infer(request, *inputs):
    request.infer(list(inputs))  # the synchronous line
    note(request, inputs)


def request_for(model, settings=FLOAT32, device="CPU"):
    return core.compile_model(model, device, settings).create_infer_request()


def convolution(x, name, before, after, stride=1):
    filters = weight(f"{name}.weight", after, before, 3, 3)
    y = named(op.convolution(x, filters, [stride] * 2, [1, 1], [1, 1], [1, 1]), name)
    return named(op.add(y, weight(f"{name}.bias", 1, after, 1, 1)), f"{name}.biased")


def linear(x, name, before, after):
    y = named(op.matmul(x, weight(f"{name}.weight", after, before), False, True), f"{name}.product")
    return named(op.add(y, weight(f"{name}.bias", 1, 1, after)), name)


def convolutions(batch=1):
    x = fed("image", batch, 3, 12, 12)
    first = named(op.relu(convolution(x, "stem", 3, 20)), "stem.relu")
    left, right = convolution(first, "left", 20, 20), convolution(first, "right", 20, 20)
    joined = named(op.clamp(named(op.add(left, right), "sum"), -1, 4), "clamped")
    grouped = op.group_convolution(
        joined, weight("depth.weight", 20, 1, 1, 3, 3), [1, 1], [0, 0], [0, 0], [1, 1], "same_upper"
    )
    scaled = named(op.multiply(op.hswish(named(grouped, "depth")), weight("gain", 1, 20, 1, 1)), "scaled")
    pooled = named(op.max_pool(scaled, [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]), "pool").output(0)
    halves = named(op.split(op.swish(convolution(pooled, "wide", 20, 32)), 1, 2), "halves")
    swapped = named(op.concat([op.sigmoid(halves.output(1)), op.abs(halves.output(0))], 1), "swapped")
    mean = named(op.reduce_mean(swapped, [2, 3]), "mean")
    return model_of(
        [named(op.softmax(mean, 1), "scores"), named(op.reshape(swapped, [0, -1], True), "flat")], x
    )


def block(tokens=6, eps=1e-5):
    ids = fed("ids", 1, tokens, dtype=np.int64)
    x = named(op.gather(weight("table", 50, 32, scale=1), ids, 0), "embedded")
    normal = named(op.mvn(x, [-1], True, eps, "inside_sqrt"), "__module.block.norm/aten::layer_norm/MVN")
    normal = op.add(op.multiply(normal, weight("gamma", 1, 1, 32, scale=1)), weight("beta", 1, 1, 32))
    heads = [
        op.transpose(op.reshape(linear(normal, each, 32, 32), [0, 0, 2, 16], True), [0, 2, 1, 3])
        for each in "qkv"
    ]
    mixed = named(op.scaled_dot_product_attention(*heads), "attention")
    x = named(op.add(x, op.reshape(op.transpose(mixed, [0, 2, 1, 3]), [0, 0, 32], True)), "residual")
    hidden = named(op.gelu(linear(x, "up", 32, 64), "erf"), "gelu")
    return model_of([linear(hidden, "down", 64, 32)], ids)


def ids(count=6):
    return random.integers(0, 50, (1, count))


def static():
    infer(request_for(convolutions()), noise(1, 3, 12, 12))
    infer(request_for(block()), ids())


def dynamic():
    images, words = request_for(convolutions(-1)), request_for(block(-1))
    for count in (2, 5):
        infer(images, noise(count, 3, 12, 12))
        infer(words, ids(count))


def narrow():
    for precision in ("bf16", "f16"):
        infer(request_for(convolutions(), {"INFERENCE_PRECISION_HINT": precision}), noise(1, 3, 12, 12))
        infer(request_for(block(), {"INFERENCE_PRECISION_HINT": precision}), ids())


def asynchronous():
    compiled = core.compile_model(block(), "CPU", {**FLOAT32, "NUM_STREAMS": "2"})
    requests = [(compiled.create_infer_request(), ids()) for _ in range(4)]
    for request, given in requests:
        request.start_async([given])  # the asynchronous line
    for request, given in requests:
        request.wait()
        note(request, [given])


def automatic():
    infer(request_for(block(), device="AUTO"), ids())


def variable(name, *shape):
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape(list(shape)), ov.Type.f32, name
    return ov.op.util.Variable(info)


def stateful():
    x = fed("x", 1, 8)
    kept = variable("total", 1, 8)
    total = named(
        op.add(named(op.read_value(op.constant(np.zeros((1, 8), "f")), kept), "before"), x), "total"
    )
    request = request_for(ov.Model([op.result(named(op.tanh(total), "y"))], [op.assign(total, kept)], [x]))
    for step in range(3):
        if step == 2:
            request.reset_state()
        infer(request, noise(1, 8))


def compressed():
    x, outputs = fed("x", 1, 3, 64), []
    for name, kind, top in (("eight", ov.Type.u8, 256), ("four", ov.Type.u4, 16)):
        arrays[name] = codes = random.integers(0, top, (32, 64), np.uint8)
        zero = op.convert(op.constant(np.full((32, 1), top // 2, np.uint8), kind), np.float32)
        wide = op.subtract(op.convert(named(op.constant(codes, kind), name), np.float32), zero)
        outputs.append(
            named(op.matmul(x, op.multiply(wide, noise(32, 1, scale=0.01)), False, True), f"by_{name}")
        )
    arrays["half"] = noise(64, 64).astype(np.float16)
    half = op.convert(named(op.constant(arrays["half"]), "half"), np.float32)
    half.get_rt_info()["decompression_0"] = ""
    outputs.append(named(op.matmul(x, half, False, False), "by_half"))
    infer(request_for(model_of(outputs, x)), noise(1, 3, 64))


def idle():
    """Its outputs are a reshape of its input, and a constant."""
    x = fed("x", 2, 6)
    infer(
        request_for(model_of([named(op.reshape(x, [3, 4], False), "y"), weight("fixed", 5)], x)), noise(2, 6)
    )


def branching():
    x, inner, other = fed("x", 4), fed("inner", 4), fed("other", 4)
    branch = op.if_op(op.greater(op.reduce_sum(x, [0]), np.float32(0)))
    bodies = model_of([op.exp(inner)], inner), model_of([op.sin(other)], other)
    branch.set_then_body(bodies[0])
    branch.set_else_body(bodies[1])
    branch.set_input(x.output(0), inner, other)
    y = branch.set_output(*(each.results[0] for each in bodies))
    infer(request_for(model_of([named(op.negative(y), "y")], x)), noise(4))


def layouts():
    """ROIPooling takes only blocks of channels, and a reorder stands in for the Transpose."""
    x = fed("x", 1, 20, 6, 6)
    y = convolution(x, "conv", 20, 20)
    regions = named(op.roi_pooling(y, np.float32([[0, 0, 0, 5, 5]]), [3, 3], 1.0, "max"), "regions")
    tokens = op.softmax(
        op.transpose(op.reshape(convolution(x, "square", 20, 36), [1, 36, 36], False), [0, 2, 1]), 2
    )
    halves = named(op.split(op.exp(x), 1, 2), "halves")
    joined = named(op.concat([op.sin(halves.output(1)), op.cos(halves.output(0))], 1), "joined")
    infer(request_for(model_of([y, regions, tokens, op.reshape(joined, [-1], False)], x)), noise(1, 20, 6, 6))


def assorted():
    """The common operations that have no other case. Its shapes are dynamic, so some bounds are computed."""
    x, whole = fed("x", -1, 4, 6, 8), fed("whole", 2, 5, dtype=np.int32)
    i32, pair = np.int32, np.int32([2, 3])
    sizes = np.float32([1.7, 1.7]), np.float32([2, 0.5]), i32([9, 5])
    outputs = [
        op.interpolate(x, size, mode, how, None, None, places, nearest, axes=pair)
        for size, how in zip(sizes, ("scales", "scales", "sizes"))
        for mode, places, nearest in (
            ("nearest", "asymmetric", "floor"),
            ("linear", "half_pixel", "floor"),
            ("linear_onnx", "align_corners", "floor"),
            ("cubic", "pytorch_half_pixel", "floor"),
        )
    ]  # fmt: skip
    batch, one, two = op.gather(op.shape_of(x, "i32"), [0], 0), [1, 1], [2, 2]
    positions, turns = (
        op.range(i32(1), op.add(op.squeeze(batch, 0), i32(5)), i32(2), "i32"),
        noise(1, 1, 6, 8),
    )
    halves = op.variadic_split(x, i32(3), i32([4, 4])).outputs()
    turned = op.concat([op.multiply(halves[1], np.float32(-1)), halves[0]], -1)
    outputs += [
        op.add(op.multiply(x, np.cos(turns)), op.multiply(turned, np.sin(turns))),
        op.convolution_backprop_data(x, noise(4, 3, 3, 3), two, None, one, [0, 1], one, "explicit", one),
        op.group_convolution_backprop_data(x, noise(2, 2, 3, 2, 2), two),
        op.slice(x, batch, i32([-1]), i32([2]), i32([3])),
        op.strided_slice(x, [0, -1, 4], [0, 0, 0], [1, 1, -2], [1, 0, 0], [1, 0, 1], None, [0, 1, 0]),
        op.pad(x, i32([0, 0, 1, 2]), i32([0, 1, -1, 0]), "constant", np.float32(3)),
        op.pad(x, i32([0, 0, 1, 2]), i32([0, 0, 2, 0]), "reflect"),
        op.roll(x, i32([1, -2]), pair),
        op.tile(x, i32([1, 2, 1, 2])),
        op.adaptive_avg_pool(x, i32([4, 3])),
        op.reduce_l2(x, pair),
        op.topk(x, i32(3), 2, "min", "value"),
        op.cum_sum(whole, i32(1)),
        op.reduce_prod(whole, i32([1])),
        op.floor_mod(whole, i32(4)),
        op.divide(op.abs(whole), i32(3)),
        op.divide(whole, i32(4)),
        op.logical_and(op.greater(whole, i32(-3)), op.less(whole, i32(4))),
        op.gather_elements(whole, i32([[4, 0], [1, 1]]), 1),
        op.gather_nd(x, i32([[1, 3], [0, 2]])),
        op.scatter_nd_update(whole, i32([[1, 3]]), i32([70])),
        op.select(op.is_nan(x), np.float32(0), x),
        positions,
    ]  # fmt: skip
    request = request_for(model_of(outputs, x, whole))
    infer(request, noise(2, 4, 6, 8), random.integers(-9, 9, (2, 5), np.int32))


def cached():
    """The plugin fuses a cache of keys and values into the attention."""
    query, key, value = (fed(name, -1, 2, -1, 16) for name in ("query", "key", "value"))
    beams, wholes, sinks = fed("beam_idx", -1, dtype=np.int32), [], []
    empty = op.concat([op.gather(op.shape_of(query), [0], 0), op.constant(np.int64([2, 0, 16]))], 0)
    for name, new in (("keys", key), ("values", value)):
        past = variable(name, -1, 2, -1, 16)
        before = op.read_value(op.broadcast(np.float32(0), empty), past)
        wholes.append(op.concat([op.gather(before, beams, 0), new], 2))
        sinks.append(op.assign(wholes[-1], past))
    y = op.result(named(op.scaled_dot_product_attention(query, *wholes), "y"))
    request = request_for(ov.Model([y], sinks, [query, key, value, beams]))
    for count in (3, 1):
        infer(request, *(noise(1, 2, count, 16) for _ in range(3)), np.int32([0]))


def threads():
    compiled, x = core.compile_model(convolutions(), "CPU", FLOAT32), noise(1, 3, 12, 12)
    requests = [compiled.create_infer_request() for _ in range(4)]
    workers = [threading.Thread(target=each.infer, args=[x * n]) for n, each in enumerate(requests)]
    for action in (threading.Thread.start, threading.Thread.join):
        for each in workers:
            action(each)
    for n, each in enumerate(requests):
        note(each, [x * n])


def wrong_eps():
    infer(request_for(convolutions()), noise(1, 3, 12, 12))
    infer(request_for(block(eps=1e-2)), ids())


def quantised(is_on=True):
    """The input is clipped. The plugin leaves the scale of `left` to the sum that reads it."""

    def rounded(x, name, low, high, levels=256):
        ends = np.float32(low), np.float32(high)
        return named(op.fake_quantize(x, *ends, *ends, levels), name) if is_on else x

    x = fed("x", 1, 8, 12, 12)
    codes = rounded(x, "x.codes", -2.56, 2.54)
    filters = rounded(weight("left.weight", 8, 8, 1, 1), "left.codes", -0.7, 0.7, 255)
    left = named(op.convolution_backprop_data(codes, filters, [1, 1]), "left")
    y = named(op.add(left, rounded(op.abs(x), "right", 0, 12)), "sum")
    infer(request_for(model_of([y], x)), noise(1, 8, 12, 12, scale=1.3))


def unquantised():
    quantised(is_on=False)


def nan():
    x = fed("x", 1, 3, 12, 12)
    root = named(op.sqrt(convolution(x, "stem", 3, 8)), "root")
    infer(request_for(model_of([convolution(root, "head", 8, 8)], x)), noise(1, 3, 12, 12))


for case in sys.argv[2:]:
    globals()[case]()
    cases += [case] * (len(executed) - len(cases))
folder.mkdir(exist_ok=True)
np.savez(folder / "arrays.npz", **arrays)
(folder / "executed.json").write_text(json.dumps(list(zip(cases, executed))))
