"""Optimises a model with these passes, Paddle's own or a planted one, and predicts: paddle_passes.py A,B,C

It exits with 3 if the result is not NumPy's. Importing Paddle takes most of the time, so with --serve it
forks for each list written to the pipe `ask`, and writes the exit status to the pipe `answer`.
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import pir

RANDOM = np.random.default_rng(0)
IMAGE, WEIGHT = RANDOM.standard_normal((2, 8), "f4"), RANDOM.standard_normal((8, 6), "f4")


def faulty_rewrite():
    """It takes tanh for a faster sigmoid."""
    rewrite = pir.DrrPatternContext()
    before = rewrite.SourcePattern()
    before.Op("pd_op.sigmoid")([before.Tensor("x")], [before.Tensor("y")])
    after = before.ResultPattern()
    after.Op("pd_op.tanh")([after.Tensor("x")], [after.Tensor("y")])
    return rewrite


def export(passes):
    paddle.enable_static()
    image, weight = paddle.static.data("image", IMAGE.shape), paddle.static.data("weight", WEIGHT.shape)
    result = paddle.nn.functional.softmax(paddle.nn.functional.sigmoid(image @ weight))
    manager = pir.PassManager()
    for name in passes:
        if name == "fast_sigmoid_pass":
            manager.register_pass(name, faulty_rewrite())
        else:
            manager.add_pass(name, {})
    manager.run(paddle.static.default_main_program())
    paddle.static.save_inference_model("net", [image, weight], [result], paddle.static.Executor())


def predict():
    config = paddle.inference.Config("net.json", "")
    config.disable_glog_info()
    config.disable_mkldnn()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle("image").copy_from_cpu(IMAGE)
    predictor.get_input_handle("weight").copy_from_cpu(WEIGHT)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def check(listed):
    export([name for name in listed.split(",") if name])
    powers = np.exp(1 / (1 + np.exp(-IMAGE @ WEIGHT)))
    return 0 if np.allclose(predict(), powers / powers.sum(1, keepdims=True), atol=1e-5) else 3


def serve():
    while True:
        listed = Path("ask").read_text().strip()
        if (child := os.fork()) == 0:
            os._exit(check(listed))
        Path("answer").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256))


sys.exit(serve() if sys.argv[1] == "--serve" else check(sys.argv[1]))
