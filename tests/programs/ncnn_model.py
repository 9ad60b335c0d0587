"""Runs a net with every awkward kind of layer. With `save`, writes each blob as the extractor gives it."""

import sys
import zlib

import ncnn
import numpy as np

storage, mode = sys.argv[1], sys.argv[-1]
LAYERS = [
    "Input data 0 1 x",
    "Convolution conv 1 1 x wide 0=48 1=3 4=1 5=1 6=1296",
    "ReLU relu 1 1 wide positive",
    "Split fork 1 2 positive left right",
    "Slice slice 1 3 left eight twelve rest -23300=3,8,12,-233",
    "Sigmoid gate 1 1 twelve gated",
    "Concat join 3 1 rest eight gated joined",
    "BinaryOp sum 2 1 joined right summed 0=0",
    "Reshape volume 1 1 summed four 0=7 1=5 11=3 2=16",
    "Reshape rows 1 1 four two 0=105 1=16",
    "Flatten flat 1 1 two one",
    "InnerProduct dense 1 1 one logits 0=8 1=1 2=13440",
    "Doubling custom 1 1 logits doubled",
    "UnaryOp log 1 1 doubled out 0=8" if mode == "nan" else "Softmax soft 1 1 doubled out",
]
if storage == "fp16":
    LAYERS[9:11] = [
        "Cast narrow 1 1 four half 0=1 1=2",
        "Flatten flat 1 1 half flat_half",
        "Cast widen 1 1 flat_half one 0=2 1=1",
    ]


class Doubling(ncnn.Layer):
    def __init__(self):
        ncnn.Layer.__init__(self)
        self.one_blob_only = self.support_inplace = True
        kept.append(self)

    def forward_inplace(self, blob, options):
        blob.numpy()[...] *= 2
        return 0


def tops(line):
    _, _, bottom_count, top_count, *words = line.split()
    return words[int(bottom_count) :][: int(top_count)]


def extract(x, blob):
    with net.create_extractor() as extractor:
        extractor.input("x", ncnn.Mat(x, batch_index=0) if storage == "batch" else ncnn.Mat(x))
        status, mat = extractor.extract(blob)  # the run
    assert status == 0
    if mat.elembits() == 16:
        half, mat = mat, ncnn.Mat()
        ncnn.cast_float16_to_float32(half, mat, net.opt)
    values = mat.numpy(batch_index=0) if storage == "batch" else mat.numpy()
    return values.astype("f2" if "half" in blob else "f4")


kept, random = [], np.random.default_rng(0)
blobs = [blob for line in LAYERS for blob in tops(line)]
with open("net.param", "w") as file:
    file.write("\n".join(["7767517", f"{len(LAYERS)} {len(blobs)}", *LAYERS, ""]))
with open("net.bin", "wb") as file:
    for weights, bias in ((1296, 48), (13440, 8)):
        file.write(bytes(4) + (random.standard_normal(weights + bias, "f4") / 20).tobytes())

net = ncnn.Net()
net.opt.num_threads, net.opt.use_bf16_storage = 3, storage == "bf16"
net.opt.use_vulkan_compute = mode == "vulkan"
net.register_custom_layer("Doubling", Doubling, lambda layer: None)
assert net.load_param("net.param") == net.load_model("net.bin") == 0
for step in range(2):
    x = random.standard_normal((2, 3, 5, 7) if storage == "batch" else (3, 5, 7), "f4")
    print("result", zlib.crc32(extract(x, "out").tobytes()))
    if mode == "save":
        np.savez(f"expected_{step}.npz", x=x, **{blob: extract(x, blob) for blob in blobs[1:]})
net.clear()
