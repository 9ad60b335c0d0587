"""Paddle's operators with awkward arguments, in dygraph."""

import paddle
import paddle.nn.functional as F

paddle.seed(0)


def f(*shape):
    return paddle.randn(shape)


image, last, rows = f(2, 4, 9, 8), f(2, 9, 8, 4), f(3, 5, 8)
F.conv2d(image, f(6, 2, 3, 2), f(6), stride=[2, 1], padding=[1, 0, 2, 1], dilation=[1, 2], groups=2)
F.conv2d(last, f(4, 1, 3, 3), stride=2, padding="SAME", groups=4, data_format="NHWC")
F.conv2d_transpose(image, f(4, 3, 3, 2), stride=2, padding=1, output_padding=1, groups=2)
F.avg_pool2d(image, 3, 2, 1, ceil_mode=True)
F.avg_pool2d(last, 3, 1, 1, exclusive=False, data_format="NHWC")
F.max_pool2d(image, [3, 2], 2, 1)
F.adaptive_avg_pool2d(image, [4, 3])
F.linear(rows, f(8, 6), f(6))
paddle.matmul(rows, f(3, 7, 8), transpose_y=True)
for is_training in (False, True):
    F.batch_norm(image, f(4), f(4).abs(), f(4), f(4), training=is_training, epsilon=0.1)
F.layer_norm(rows, [5, 8], f(40), f(40))
F.group_norm(last, 2, weight=f(4), bias=f(4), data_format="NHWC")
F.instance_norm(image, weight=f(4), bias=f(4))
F.softmax(rows, 1)
F.log_softmax(rows)
F.prelu(image, f(4))
F.gelu(rows, approximate=True)
ACTIVATIONS = "relu relu6 gelu silu swish mish elu leaky_relu hardswish hardsigmoid hardtanh softplus tanh"
for name in ACTIVATIONS.split():
    getattr(F, name)(rows * 3)
(rows - 1.5).mean([0, 2]) / rows.sum() + rows.transpose([1, 0, 2]).max()
paddle.stack(paddle.split(paddle.concat([rows, f(3, 2, 8), f(3, 1, 8)], 1), 2, 1), -1)
paddle.split(rows, [1, -1, 2], -1)
rows.transpose([1, 0, 2]).reshape([-1])
F.embedding(paddle.to_tensor([[3, 0], [1, 3]]), f(4, 6), padding_idx=1)
F.dropout(rows, 0.25, training=False, mode="downscale_in_infer")
print("result done")
