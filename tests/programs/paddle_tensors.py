"""Passes each case to the sign kernel, after writing what Paddle itself says its values are."""

import sys

import numpy as np
import paddle

paddle.seed(0)
base = paddle.randn([4, 6, 5, 7])


def convolve_with_onednn():
    """Fetching the result makes Paddle reorder it from oneDNN's layout."""
    layer = paddle.nn.Conv2D(20, 20, 3, bias_attr=False)
    spec = paddle.static.InputSpec([1, 20, 8, 8])
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=[spec], full_graph=True), "conv")
    config = paddle.inference.Config("conv.json", "conv.pdiparams")
    config.enable_mkldnn()
    config.disable_glog_info()
    (result,) = paddle.inference.create_predictor(config).run([paddle.randn(spec.shape)])
    np.save("expected_onednn.npy", result.numpy())


CASES = {
    "sliced": lambda: base.transpose([0, 3, 2, 1])[1:, ::2, :, 1:4],
    "rank0": lambda: base[1, 2, 3, 4],
    "int64": lambda: (base * 50).astype("int64")[1],
    "float64": lambda: base.astype("float64")[:, 2],
    "sparse": lambda: base[0, 0].to_sparse_coo(2),
}
for name in sys.argv[1:]:
    tensor = CASES[name]()
    if name != "sparse":
        np.save(f"expected_{name}.npy", tensor.numpy())
    (paddle.sparse.abs if name == "sparse" else paddle.sign)(tensor)
convolve_with_onednn()
zeros = paddle.zeros([64])
print("result", int((zeros / zeros[:1]).isnan().sum()))
