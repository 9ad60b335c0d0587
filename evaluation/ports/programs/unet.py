"""A small U-Net in torch, onnx, paddle or ncnn, and then any changes."""

import sys
from pathlib import Path

import numpy as np

runtime, *words = sys.argv[1:]
GROUPS, CLASSES = 4, 5
# Each block's input and output channels.
BLOCKS = {"down1": (3, 8), "down2": (8, 16), "middle": (16, 16), "up2": (32, 8), "up1": (16, 8)}
rng = np.random.default_rng(0)
image = rng.normal(size=(1, 3, 24, 32)).astype("f4")
shapes = {"head": (CLASSES, 8, 1, 1)}
weights = {}
for name, (taken, given) in BLOCKS.items():
    shapes.update({f"{name}.entry": (given, taken, 3, 3), f"{name}.conv": (given, given, 3, 3)})
    weights[f"{name}.norm.weight"] = rng.uniform(0.6, 1.4, given)
    weights[f"{name}.norm.bias"] = rng.normal(size=given) / 4
for name, shape in shapes.items():
    weights[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
    weights[f"{name}.bias"] = rng.normal(size=shape[0]) / 10
weights = {name: values.astype("f4") for name, values in weights.items()}


def build(nn, base, convolution, concatenate, **resizing):
    """The same classes serve torch and Paddle."""
    functions = nn.functional

    class Block(base):
        def __init__(self, taken, given):
            super().__init__()
            self.entry = convolution(taken, given, 3, padding=1)
            self.norm = nn.GroupNorm(GROUPS, given)
            self.conv = convolution(given, given, 3, padding=1)

        def forward(self, x):
            x = self.entry(x)
            return x + self.conv(functions.silu(self.norm(x)))

    class Join(base):
        def forward(self, x, skip):
            return concatenate(
                [functions.interpolate(x, scale_factor=2, mode="bilinear", **resizing), skip], 1
            )

    class Net(base):
        def __init__(self):
            super().__init__()
            for name, channels in BLOCKS.items():
                setattr(self, name, Block(*channels))
            self.join2, self.join1, self.head = Join(), Join(), convolution(8, CLASSES, 1)

        def forward(self, x):
            fine = self.down1(x)
            coarse = self.down2(functions.max_pool2d(fine, 2))
            x = self.up2(self.join2(self.middle(functions.max_pool2d(coarse, 2)), coarse))
            return functions.softmax(self.head(self.up1(self.join1(x, fine))), 1)

    net = Net()
    net.eval()
    return net


def in_torch():
    import torch

    torch.set_grad_enabled(False)
    net = build(torch.nn, torch.nn.Module, torch.nn.Conv2d, torch.cat)
    net.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    if "export" in words:
        return torch.onnx.export(net, (torch.from_numpy(image),), "unet.onnx", input_names=["image"])
    dtype = torch.bfloat16 if "bfloat16" in words else torch.float32
    return net.to(dtype)(torch.from_numpy(image).to(dtype))


def in_paddle():
    import paddle

    paddle.set_grad_enabled(False)
    resizing = {"align_mode": 1} if "resize" in words else {}
    net = build(paddle.nn, paddle.nn.Layer, paddle.nn.Conv2D, paddle.concat, **resizing)
    net.set_state_dict(weights)
    return net(paddle.to_tensor(image))


def in_onnx():
    import onnx
    import onnxruntime

    model = onnx.load("unet.onnx")

    def nodes(kind):
        return [node for node in model.graph.node if node.op_type == kind]

    if "resize" in words:
        (mode,) = (each for each in nodes("Resize")[1].attribute if each.name.startswith("coordinate"))
        mode.s = b"align_corners"
    if "order" in words:
        nodes("Concat")[-1].input.reverse()
    if "bias" in words:
        next(node for node in nodes("Conv") if "middle.conv.bias" in node.input).input.pop()
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": image})[0]


def in_ncnn():
    import ncnn

    lines, data, blobs = ["Input image 0 1 image"], [], ["image"]

    def add(kind, name, taken, parameters="", given=None):
        given = given or [name]
        blobs.extend(given)
        lines.append(" ".join([kind, name, str(len(taken)), str(len(given)), *taken, *given, parameters]))
        return name

    def split(x):
        add("Split", f"{x}.split", [x], given=(copies := [f"{x}.main", f"{x}.skip"]))
        return copies

    def convolve(name, x):
        filters = weights[f"{name}.weight"]
        data.extend([np.zeros(1, "f4"), filters, weights[f"{name}.bias"]])
        given, _, _, kernel = filters.shape
        return add("Convolution", name, [x], f"0={given} 1={kernel} 4={kernel // 2} 5=1 6={filters.size}")

    def block(name, x):
        is_wrong = "residual" in words and name == "down2"
        x = convolve(f"{name}.entry", x)
        if not is_wrong:
            x, skip = split(x)
        x = add("GroupNorm", f"{name}.norm", [x], f"0={GROUPS} 1={BLOCKS[name][1]} 2=1.0e-5 3=1")
        data.extend([weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"]])
        if is_wrong:
            x, skip = split(x)
        x = convolve(f"{name}.conv", add("Swish", f"{name}.act", [x]))
        return add("BinaryOp", f"{name}.add", [skip, x], "0=0")

    def join(name, x, skip):
        mode = 1 if "resize" in words and name == "join2" else 2
        x = add("Interp", f"{name}.resize", [x], f"0={mode} 1=2.0 2=2.0")
        return add("Concat", f"{name}.concat", [x, skip], "0=0")

    x, fine = split(block("down1", "image"))
    x, coarse = split(block("down2", add("Pooling", "pool1", [x], "0=0 1=2 2=2")))
    x = block("middle", add("Pooling", "pool2", [x], "0=0 1=2 2=2"))
    x = block("up1", join("join1", block("up2", join("join2", x, coarse)), fine))
    # ncnn has no batch axis, so torch's axis 1 is its axis 0.
    add("Softmax", "softmax", [convolve("head", x)], f"0={int('axis' in words)} 1=1")
    Path("unet.param").write_text("\n".join(["7767517", f"{len(lines)} {len(blobs)}", *lines, ""]))
    Path("unet.bin").write_bytes(b"".join(each.tobytes() for each in data))
    net = ncnn.Net()
    net.load_param("unet.param")
    net.load_model("unet.bin")
    with net.create_extractor() as extractor:
        extractor.input("image", ncnn.Mat(image[0]).clone())
        return np.array(extractor.extract("softmax")[1])


output = {"torch": in_torch, "paddle": in_paddle, "onnx": in_onnx, "ncnn": in_ncnn}[runtime]()
