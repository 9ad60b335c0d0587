"""Bugs of Paddle's CPU kernels."""

import driver
import numpy as np
import paddle
from driver import noise
from paddle import nn

paddle.seed(0)


class Net(nn.Layer):
    def __init__(self, first, middle, last):
        super().__init__()
        self.first, self.middle, self.last = first, middle, last

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def inference(net, x):
    net.eval()
    x = paddle.to_tensor(x)
    return lambda: net(x).numpy()


def log_softmax_floor(bad):
    """The kernel raises whatever lies more than 64 below its row's largest value, even a mask's -inf."""
    mask = paddle.to_tensor(np.float32([0, 0, 0, 0, -np.inf, -np.inf]))

    def middle(x):
        x = x + mask
        return nn.functional.log_softmax(x) if bad else x - x.logsumexp(-1, keepdim=True)

    return inference(Net(nn.Linear(8, 6), middle, lambda x: (x / 50).exp()), noise(4, 8))


def log_add_exp(bad):
    mask = paddle.to_tensor([0, 0, 0, 0, *[-np.inf if bad else -1e30] * 2], "float32")

    def middle(x):
        return paddle.logaddexp(x + mask, x.tanh() + mask).exp()

    return inference(Net(nn.Linear(8, 6), middle, nn.Linear(6, 3)), noise(4, 8))


def log_sigmoid_mask(bad):
    mask = paddle.to_tensor([0, 0, 0, 0, *[-np.inf if bad else -1e30] * 2], "float32")

    def middle(x):
        return nn.functional.softmax(nn.functional.log_sigmoid(x + mask))

    return inference(Net(nn.Linear(8, 6), middle, nn.Linear(6, 3)), noise(4, 8))


def flat_instance_norm(bad):
    """A blank picture gives flat channels, which the norm should turn into zeros."""
    first = nn.Conv2D(1, 4, 1, bias_attr=nn.initializer.Constant(-54.67994308))
    net = Net(first, nn.InstanceNorm2D(4), nn.Sequential(nn.Sigmoid(), nn.Conv2D(4, 2, 1)))
    return inference(
        net if bad else net.to(dtype="float64"), np.zeros((1, 1, 256, 256), "f4" if bad else "f8")
    )


def cast_of_view(bad):
    positions = paddle.arange(16, dtype="int32")

    def middle(x):
        grid = positions.reshape([4, 4])
        x = x + (grid.cast_("float32") if bad else grid.cast("float32")) / 16
        return x.tanh() * (positions % 3).cast("float32").reshape([4, 4])

    return inference(Net(nn.Linear(8, 4), middle, nn.Linear(4, 3)), noise(4, 8))


if __name__ == "__main__":
    driver.main(globals())
