"""Dumps a small network into the folder argv[1], with argv[2] as the factor of one operator."""

import json
import os
import sys

import numpy as np

folder, factor = os.path.abspath(sys.argv[1]), float(sys.argv[2])
common = {"op_debug_mode": 0, "dump_mode": 0, "path": folder, "net_name": "Net", "iteration": "all"}
common.update(saved_data="tensor", input_output=2, kernels=[], support_device=[0])
with open(folder + ".json", "w") as file:
    json.dump(
        {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}, file
    )
os.environ["MINDSPORE_DUMP_CONFIG"] = folder + ".json"

import mindspore as ms  # noqa: E402 (it reads its settings on import)

ms.set_context(mode=ms.GRAPH_MODE, device_target="CPU")
random = np.random.default_rng(0)


class Net(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = ms.nn.Conv2d(
            3, 4, 3, weight_init=ms.Tensor(random.normal(size=(4, 3, 3, 3)).astype("f4"))
        )

    def construct(self, x):
        x = self.conv(x)
        x = ms.ops.mul(x, factor)
        return ms.ops.tanh(x)


np.save(folder + ".npy", Net()(ms.Tensor(random.normal(size=(2, 3, 6, 6)).astype("f4"))).asnumpy())
