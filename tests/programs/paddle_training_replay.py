"""Paddle's losses, their gradients and its optimisers. Only the last cross entropy is wrong."""

import paddle
import paddle.nn.functional as F
from paddle import nn, optimizer

paddle.seed(0)
labels = paddle.to_tensor([3, 1, 0, 4, 1, 2])


def leaf(*shape):
    values = paddle.randn(shape)
    values.stop_gradient = False
    return values


layers = nn.Embedding(5, 8), nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Dropout(0.3), nn.Silu()
model = nn.Sequential(*layers, nn.Linear(8, 8), nn.ReLU(), nn.GELU(True), nn.Tanh(), nn.Linear(8, 5))
for step in (
    optimizer.SGD(0.1, model.parameters()),
    optimizer.Momentum(0.1, 0.8, model.parameters(), use_nesterov=True, weight_decay=0.1),
    optimizer.Adam(0.1, parameters=model.parameters()[-2:], amsgrad=True),
    optimizer.AdamW(0.1, parameters=model.parameters()[-2:], weight_decay=0.1),
):
    F.cross_entropy(model(labels), labels).backward()
    step.step()
    step.clear_grad()
x, y, weights = leaf(6, 5), paddle.rand([6, 5]), paddle.rand([5])
for loss in (
    F.cross_entropy(x, labels, weights, ignore_index=1),
    F.cross_entropy(x, labels, label_smoothing=0.1),
    F.cross_entropy(leaf(2, 5, 3), labels.reshape([2, 1, 3]), axis=1),
    F.cross_entropy(F.softmax(x), labels, use_softmax=False),
    F.nll_loss(F.log_softmax(x), labels, weights, ignore_index=1),
    F.nll_loss(x, labels, reduction="none").sum(),
    F.binary_cross_entropy(F.sigmoid(x), y),
    F.binary_cross_entropy_with_logits(x, y, pos_weight=weights),
    F.kl_div(x, y, "batchmean"),
    F.kl_div(x, y, log_target=True),
    F.log_loss(F.sigmoid(leaf(6, 1)), paddle.rand([6, 1])).sum(),
    F.smooth_l1_loss(x, y, delta=0.5),
    F.mse_loss(x, y),
    F.l1_loss(x, y),
    paddle.matmul(leaf(2, 5, 3), x, True, True).mean(1).sum(),
):
    loss.backward()
F.cross_entropy(paddle.randn([6, 5]) * 400, labels)  # capped
print("result done")
