"""A small network: `dygraph`, `export` or `predict [onednn]`. FLAGS_enable_pir_api=0 makes it legacy."""

import hashlib
import os
import sys

import numpy as np
import paddle
from paddle import nn

IS_LEGACY = os.environ.get("FLAGS_enable_pir_api") == "0"  # noqa: SIM112
IMAGES = np.random.default_rng(0).normal(size=(2, 1, 3, 8, 8)).astype("f4")


def network():
    paddle.seed(0)
    layers = {
        "conv": nn.Conv2D(3, 20, 3),
        "norm": nn.BatchNorm2D(20),
        "relu": nn.ReLU(),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(720, 5),
        "softmax": nn.Softmax(),
    }
    layers["conv"].bias.set_value(paddle.rand([20]))
    layers["norm"]._mean.set_value(paddle.rand([20]))
    if "negative" in sys.argv:
        layers["norm"]._variance[7] = -1
    net = nn.Sequential(*layers.items())
    net.eval()
    return net


def export():
    net, expected = network(), {}
    for step, image in enumerate(IMAGES):
        expected[f"{step} input"], x = image, paddle.to_tensor(image)
        for name, layer in net.named_children():
            x = layer(x)
            expected[f"{step} {name}"] = x.numpy()
    np.savez("expected.npz", **expected)
    spec = paddle.static.InputSpec(IMAGES[0].shape, name="image")
    paddle.jit.save(paddle.jit.to_static(net, input_spec=[spec], full_graph=True), "net")
    return []


def dygraph():
    net = network()
    results = [net(paddle.to_tensor(image)) for image in IMAGES]  # the dygraph call
    results[-1].log().sum().backward()
    np.save("gradient.npy", net.conv.weight.grad.numpy())
    return [result.numpy() for result in results]


def accumulate():
    paddle.empty([64]).reshape([8, 8])
    x = paddle.ones([2])
    x.stop_gradient = False
    for _ in range(2):
        (x * 3).sum().backward()
    return [x.grad.numpy()]


def train_in_parallel():
    paddle.enable_static()
    paddle.seed(0)
    x = paddle.static.data("x", [2, 4])
    loss = paddle.add_n([paddle.static.nn.fc(x, 3) for _ in range(6)]).mean()
    paddle.optimizer.SGD(0.1).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    return [executor.run(feed={"x": np.ones((2, 4), "f4")}, fetch_list=[loss])[0] for _ in range(2)]


def saturate():
    large = paddle.linspace(-1e4, 1e4, 256)
    return [nn.functional.sigmoid(large).numpy(), nn.functional.softplus(large).numpy()]


def predict():
    config = paddle.inference.Config("net.pdmodel" if IS_LEGACY else "net.json", "net.pdiparams")
    config.disable_glog_info()
    config.enable_mkldnn() if "onednn" in sys.argv else config.disable_mkldnn()
    config.enable_new_ir(not IS_LEGACY)
    config.enable_new_executor(not IS_LEGACY)
    predictor, results = paddle.inference.create_predictor(config), []
    for image in IMAGES:
        predictor.get_input_handle("image").copy_from_cpu(image)
        predictor.run()  # the predictor call
        results.append(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu())
    return results


print("result", hashlib.sha256(np.array(globals()[sys.argv[1]]())).hexdigest())
if "mistake" in sys.argv:
    try:
        paddle.matmul(paddle.ones([2, 3]), paddle.ones([5, 2]))
    except Exception as error:
        print("caught", str(error).splitlines()[0])
