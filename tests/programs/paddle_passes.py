"""Optimises a model with these passes, Paddle's own or a planted one, and predicts: paddle_passes.py A,B,C

It exits with 3 if the result is not NumPy's.
"""

import sys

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
    config.disable_onednn()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle("image").copy_from_cpu(IMAGE)
    predictor.get_input_handle("weight").copy_from_cpu(WEIGHT)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


export([name for name in sys.argv[1].split(",") if name])
powers = np.exp(1 / (1 + np.exp(-IMAGE @ WEIGHT)))
sys.exit(0 if np.allclose(predict(), powers / powers.sum(1, keepdims=True), atol=1e-5) else 3)
