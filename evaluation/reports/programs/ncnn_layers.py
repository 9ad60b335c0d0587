"""Bugs met with ncnn on x86."""

import driver
import ncnn
import numpy as np
from driver import noise


def inference(middle, x, scale=0.2):
    """A convolution from x to `first`, the given layers, and one from `middle` to y."""
    layers = [
        "Input data 0 1 x",
        "Convolution first 1 1 x first 0=16 1=3 6=432",
        *middle,
        "Convolution last 1 1 middle y 0=2 1=1 6=32",
    ]
    blobs = sum(int(layer.split()[3]) for layer in layers)
    with open("net.param", "w") as file:
        file.write("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
    with open("net.bin", "wb") as file:
        file.write(bytes(4) + noise(432, scale=scale).tobytes() + bytes(4) + noise(32).tobytes())
    net = ncnn.Net()
    assert net.load_param("net.param") == net.load_model("net.bin") == 0

    def run():
        with net.create_extractor() as extractor:
            extractor.input("x", ncnn.Mat(x).clone())
            return np.array(extractor.extract("y")[1])

    return run


def strided_picture(bad):
    picture = noise(10, 12, 3).transpose(2, 0, 1)
    return inference(["ReLU act 1 1 first middle"], picture if bad else np.ascontiguousarray(picture))


def negative_base(bad):
    square = (
        "BinaryOp square 1 1 first square 0=6 1=1 2=2.0" if bad else "UnaryOp square 1 1 first square 0=4"
    )
    return inference([square, "TanH act 1 1 square middle"], noise(3, 10, 12))


def zero_base(bad):
    square = "BinaryOp square 1 1 act square 0=6 1=1 2=2.0" if bad else "UnaryOp square 1 1 act square 0=4"
    return inference(["ReLU act 1 1 first act", square, "TanH bound 1 1 square middle"], noise(3, 10, 12))


def spelt_out_softmax(bad):
    spelt_out = [
        "UnaryOp exp 1 1 first exp 0=7",
        "Split fork 1 2 exp top bottom",
        "Reduction sum 1 1 bottom sum 0=0 1=0 -23303=1,0 4=1 5=1",
        "BinaryOp divide 2 1 top sum middle 0=3",
    ]
    return inference(
        spelt_out if bad else ["Softmax soft 1 1 first middle 0=0 1=1"], noise(3, 10, 12), scale=8
    )


if __name__ == "__main__":
    driver.main(globals())
