"""One model in PyTorch, or in Flax with PyTorch's weights. Each named fault gets a step, on one input."""

import sys

import torch

torch.manual_seed(0)
runtime, *faults = sys.argv[1:]
pictures = [(torch.randn(2, 6, 6, 3) / 2).numpy()] * len(faults)


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = torch.nn.Conv2d(3, 16, 2, 2), torch.nn.LayerNorm(16)
        self.query, self.out = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def forward(self, picture):
        x = self.norm(self.patches(picture).flatten(2).transpose(1, 2))
        x = torch.nn.functional.scaled_dot_product_attention(self.query(x), x, x)
        return torch.nn.functional.gelu(self.out(x))


original = Original()
if runtime != "flax":
    with torch.no_grad():
        for picture in pictures:
            original(torch.from_numpy(picture.transpose(0, 3, 1, 2).copy()))
    if runtime == "both":
        import jax

        print(jax.numpy.tanh(pictures[0]).sum())
    sys.exit()

import flax.linen as nn  # noqa: E402
import jax  # noqa: E402

jax.config.update("jax_default_matmul_precision", "highest")


class Port(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, picture):
        padding = [(1, 0)] * 2 if self.fault == "padding" else "VALID"
        x = nn.Conv(16, (2, 2), 2, padding, name="patches")(picture).reshape(2, 9, 16)
        x = nn.LayerNorm(1e-2 if self.fault == "epsilon" else 1e-5, name="norm")(x)
        scores = nn.Dense(16, name="query")(x) @ x.swapaxes(1, 2)
        scores /= 16 if self.fault == "scale" else 4
        x = nn.Dense(16, name="out")(nn.softmax(scores) @ x)
        return nn.gelu(x, approximate=False)


weights = {name: each.numpy() for name, each in original.state_dict().items()}
for fault, picture in zip(faults, pictures):
    params = {name: {"bias": weights[f"{name}.bias"]} for name in ("patches", "norm", "query", "out")}
    params["patches"]["kernel"] = weights["patches.weight"].transpose(2, 3, 1, 0)
    params["norm"]["scale"], params["query"]["kernel"] = weights["norm.weight"], weights["query.weight"].T
    params["out"]["kernel"] = weights["out.weight"] if fault == "transposed" else weights["out.weight"].T
    jax.jit(Port(fault).apply)({"params": params}, picture)
