"""Two Paddle convolutions, of which the second has a damaged filter. For examples/paddle-filter.dbg."""

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
net = nn.Sequential(("conv1", nn.Conv2D(3, 8, 3)), ("relu", nn.ReLU()), ("conv2", nn.Conv2D(8, 4, 3)))
np.savez("weights.npz", **{name: value.numpy() for name, value in net.state_dict().items()})

damaged = net.conv2.weight.numpy()
damaged[2, 5, 1, 1] = 3e38
net.conv2.weight.set_value(damaged)
print(float(net(paddle.randn([1, 3, 16, 16]) * 10).max()))
