"""A small net of inverted residual blocks in torch, onnx, paddle or ncnn, and then any changes."""

import subprocess
import sys

import numpy as np

runtime, *words = sys.argv[1:]
WIDTH, WIDE, BLOCKS, CLASSES = 16, 48, 2, 10
rng = np.random.default_rng(0)
image = rng.normal(size=(1, 3, 24, 32)).astype("f4") + np.float32([0.3, 0, -0.3])[:, None, None]
# Each convolution's inputs, outputs, kernel and groups.
CONVOLUTIONS = {"stem": (3, WIDTH, 3, 1)}
for number in range(BLOCKS):
    CONVOLUTIONS[f"blocks.{number}.expand"] = (WIDTH, WIDE, 1, 1)
    CONVOLUTIONS[f"blocks.{number}.depthwise"] = (WIDE, WIDE, 3, WIDE)
    CONVOLUTIONS[f"blocks.{number}.project"] = (WIDE, WIDTH, 1, 1)
weights = {}
for name, (taken, given, kernel, groups) in CONVOLUTIONS.items():
    shape = (given, taken // groups, kernel, kernel)
    weights[f"{name}.weight"] = rng.normal(size=shape) * np.sqrt(1.5 / np.prod(shape[1:]))
    for part in ("weight", "running_var"):
        weights[f"{name}_norm.{part}"] = rng.uniform(0.6, 1.4, given)
    for part in ("bias", "running_mean"):
        weights[f"{name}_norm.{part}"] = rng.normal(size=given) / 4
for name, given in (("hidden", WIDTH), ("head", CLASSES)):
    weights[f"{name}.weight"], weights[f"{name}.bias"] = (
        rng.normal(size=(given, WIDTH)) / 3,
        rng.normal(size=given),
    )
weights = {name: values.astype("f4") for name, values in weights.items()}


def build(nn, base, convolution, norm, relu, listed):
    """The same classes serve torch and Paddle."""

    def add(module, name, path):
        taken, given, kernel, groups = CONVOLUTIONS[path]
        setattr(module, name, convolution(taken, given, kernel, groups))
        setattr(module, f"{name}_norm", norm(given, path))

    class Block(base):
        def __init__(self, number):
            super().__init__()
            for name in ("expand", "depthwise", "project"):
                add(self, name, f"blocks.{number}.{name}")

        def forward(self, x):
            y = relu(self.depthwise_norm(self.depthwise(relu(self.expand_norm(self.expand(x))))))
            return x + self.project_norm(self.project(y))

    class Net(base):
        def __init__(self):
            super().__init__()
            add(self, "stem", "stem")
            self.blocks = listed(*map(Block, range(BLOCKS)))
            self.hidden, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

        def forward(self, x):
            return self.head(relu(self.hidden(self.blocks(relu(self.stem_norm(self.stem(x)))).mean([2, 3]))))

    return Net()


def in_torch():
    import torch
    from torch import nn

    def convolution(taken, given, kernel, groups):
        return nn.Conv2d(taken, given, kernel, padding=kernel // 2, groups=groups, bias=False)

    net = build(
        nn, nn.Module, convolution, lambda size, _: nn.BatchNorm2d(size), torch.relu, nn.Sequential
    ).eval()
    net.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()}, strict=False)
    torch.set_grad_enabled(False)
    return torch, net


def export():
    torch, net = in_torch()
    for name, dtype in (("net", torch.float32), ("half", torch.float16), ("swapped", torch.float16)):
        if name == "swapped":
            net.blocks[1].project.weight[[2, 3]] = net.blocks[1].project.weight[[3, 2]]
        example = (torch.from_numpy(image).to(dtype),)
        torch.onnx.export(net.to(dtype), example, f"{name}.onnx", dynamo=False, input_names=["image"])
    subprocess.run([sys.executable, __file__, "save-paddle"], check=True)


def save_paddle():
    import paddle
    from paddle import nn

    def convolution(taken, given, kernel, groups):
        return nn.Conv2D(taken, given, kernel, padding=kernel // 2, groups=groups, bias_attr=False)

    for variant in ("plain", "epsilon", "transposed"):

        def norm(size, path, variant=variant):
            return nn.BatchNorm2D(
                size, epsilon=1e-3 if (variant, path) == ("epsilon", "blocks.1.depthwise") else 1e-5
            )

        net = build(nn, nn.Layer, convolution, norm, nn.functional.relu, nn.Sequential)
        state = {
            name.replace("running_var", "_variance").replace("running_mean", "_mean"): each
            for name, each in weights.items()
        }
        for name in ("head.weight",) if variant == "transposed" else ("hidden.weight", "head.weight"):
            state[name] = state[name].T.copy()
        net.set_state_dict(state)
        net.eval()
        paddle.jit.save(net, f"paddle-{variant}", [paddle.static.InputSpec(image.shape, name="image")])


def in_paddle():
    from paddle import inference

    variant = next((each for each in words if each != "onednn"), "plain")
    config = inference.Config(f"paddle-{variant}.json", f"paddle-{variant}.pdiparams")
    config.enable_mkldnn() if "onednn" in words else config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("image").copy_from_cpu(image)
    predictor.run()


def in_onnx():
    import onnxruntime

    name = "swapped" if "swap" in words else "half" if "half" in words else "net"
    given = (image[:, ::-1] if "bgr" in words else image).astype("f2" if "half" in words else "f4")
    onnxruntime.InferenceSession(f"{name}.onnx").run(None, {"image": np.ascontiguousarray(given)})


def in_ncnn():
    import ncnn

    layers, data = [("Input", "image", [], ["image"], "")], []

    def add(kind, name, parameters="", other=()):
        layers.append((kind, name, [layers[-1][3][0], *other], [name], parameters))

    def convolve(name, has_relu=True):
        _, given, kernel, groups = CONVOLUTIONS[name]
        filters = weights[f"{name}.weight"]
        kind = "ConvolutionDepthWise" if groups > 1 else "Convolution"
        add(
            kind,
            name,
            f"0={given} 1={kernel} 4={kernel // 2} 6={filters.size}" + f" 7={groups}" * (groups > 1),
        )
        add("BatchNorm", f"{name}_norm", f"0={given} 1=1.0e-5")
        norm = (weights[f"{name}_norm.{part}"] for part in ("weight", "running_mean", "running_var", "bias"))
        data.extend([np.zeros(1, "f4"), filters, *norm])
        if has_relu:
            add("ReLU", f"{name}_act", "0=0.01" * ("slope" in words and name == "blocks.0.expand"))

    convolve("stem")
    for block in (f"blocks.{number}" for number in range(BLOCKS)):
        layers.append(("Split", f"{block}.split", [layers[-1][3][0]], [f"{block}.main", f"{block}.skip"], ""))
        for name in ("expand", "depthwise", "project"):
            convolve(f"{block}.{name}", name != "project")
        add("BinaryOp", f"{block}.add", "0=0", [f"{block}.skip"])
    add("Pooling", "pool", "0=1 4=1")
    for name in ("hidden", "head"):
        add(
            "InnerProduct",
            name,
            f"0={len(weights[f'{name}.bias'])} 1=1 2={weights[f'{name}.weight'].size}"
            + " 9=1" * (name == "hidden"),
        )
        data.extend([np.zeros(1, "f4"), weights[f"{name}.weight"], weights[f"{name}.bias"]])
    if "softmax" in words:
        add("Softmax", "softmax")
    lines = [
        " ".join([kind, name, str(len(taken)), str(len(given)), *taken, *given, rest])
        for kind, name, taken, given, rest in layers
    ]
    with open("net.param", "w") as param, open("net.bin", "wb") as binary:
        param.write(
            "\n".join(["7767517", f"{len(layers)} {sum(len(each[3]) for each in layers)}", *lines, ""])
        )
        binary.writelines(each.tobytes() for each in data)
    net = ncnn.Net()
    net.load_param("net.param")
    net.load_model("net.bin")
    extractor = net.create_extractor()
    extractor.input("image", ncnn.Mat(image[0]).clone())
    extractor.extract(layers[-1][1])


def run_torch():
    torch, net = in_torch()
    net(torch.from_numpy(image))


{
    "torch": run_torch,
    "export": export,
    "save-paddle": save_paddle,
    "paddle": in_paddle,
    "onnx": in_onnx,
    "ncnn": in_ncnn,
}[runtime]()
