"""Runs each pointwise layer of ncnn in a net of its own. With `others`, it runs the rest."""

import sys

import ncnn
import numpy as np

random = np.random.default_rng(0)


def run(layer, parameters="", low=-4, high=4, shapes=((8, 5, 7),), weights=0, is_tagged=True):
    names = [f"x{n}" for n in range(len(shapes))]
    lines = [f"Input {name} 0 1 {name}" for name in names]
    lines.append(f"{layer} layer {len(names)} 1 {' '.join(names)} y {parameters}")
    with open("net.param", "w") as file:
        file.write("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""]))
    with open("net.bin", "wb") as file:
        file.write(bytes(4 * (is_tagged and weights > 0)) + random.standard_normal(weights, "f4").tobytes())
    net = ncnn.Net()
    net.opt.num_threads, net.opt.lightmode = 1, not weights
    assert net.load_param("net.param") == net.load_model("net.bin") == 0
    with net.create_extractor() as extractor:
        for name, shape in zip(names, shapes):
            values = random.uniform(low, high, shape).astype("f4")
            extractor.input(name, ncnn.Mat(values).clone())
        assert extractor.extract("y")[0] == 0


if "others" in sys.argv:
    run(
        "Convolution",
        "0=4 1=3 11=2 2=2 12=1 13=2 4=1 15=2 14=0 16=1 5=1 6=192 9=2 -23310=1,0.25",
        weights=196,
    )
    run("ConvolutionDepthWise", "0=8 1=2 3=2 4=-234 6=32 7=8 9=3 -23310=2,-1.0,2.0", weights=32)
    run("InnerProduct", "0=3 1=1 2=840 9=4", -0.1, 0.1, weights=843)
    run("InnerProduct", "0=3 2=21", shapes=[(5, 7)], weights=21)
    for kind in (0, 1):
        for rest in ("3=1", "3=1 5=1", "3=1 5=1 6=1", "4=1", "7=1 8=3 18=2"):
            run("Pooling", f"0={kind} 1=3 11=2 2=2 13=0 {rest}")
    for pad_mode in (2, 3):
        run("Pooling", f"1=2 2=2 5={pad_mode}")
    run("LayerNorm", "0=7 1=0.1", weights=14, is_tagged=False)
    run("RMSNorm", "0=35 1=0.1", weights=35, is_tagged=False)
    run("Softmax", "0=-2 1=1")
    run("Concat", "0=1", shapes=[(8, 5, 7), (8, 2, 7)])
    run("Flatten")
    sys.exit()
for layer in (
    "Sigmoid",
    "TanH",
    "Mish",
    "Softplus",
    "Swish",
    "AbsVal",
    "ELU",
    "GELU",
    "HardSigmoid",
    "HardSwish",
):
    run(layer)
run("ReLU", "0=0.1")
run("GELU", "0=1")
run("Clip", "0=-1.0 1=2.0")
for number in range(20):
    run("UnaryOp", f"0={number}", 0.01, 1 if number in (11, 12, 13) else 3)
for number in range(12):
    run("BinaryOp", f"0={number}", 0.1, shapes=[(8, 5, 7), (8, 1, 7)])
run("BinaryOp", "0=7 1=1 2=0.5")
