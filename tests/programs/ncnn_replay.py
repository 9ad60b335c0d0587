"""Runs each pointwise layer of ncnn in a net of its own."""

import ncnn
import numpy as np

random = np.random.default_rng(0)


def run(layer, parameters="", low=-4, high=4, shapes=((8, 5, 7),)):
    names = [f"x{n}" for n in range(len(shapes))]
    lines = [f"Input {name} 0 1 {name}" for name in names]
    lines.append(f"{layer} layer {len(names)} 1 {' '.join(names)} y {parameters}")
    with open("net.param", "w") as file:
        file.write("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""]))
    open("net.bin", "w").close()
    net = ncnn.Net()
    net.opt.num_threads = 1
    assert net.load_param("net.param") == net.load_model("net.bin") == 0
    with net.create_extractor() as extractor:
        for name, shape in zip(names, shapes):
            values = random.uniform(low, high, shape).astype("f4")
            extractor.input(name, ncnn.Mat(values).clone())
        assert extractor.extract("y")[0] == 0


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
