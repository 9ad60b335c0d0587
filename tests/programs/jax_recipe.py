"""One recipe with clipping: in PyTorch, or as a plain function of JAX with Optax and two micro-batches."""

import sys

import numpy as np
import torch

torch.manual_seed(0)
model = torch.nn.Conv2d(3, 3, 3, bias=False)
batches = [(torch.randn(4, 3, 5, 5) * 4, torch.randn(4, 3, 3, 3)) for _ in range(2)]

if sys.argv[1] == "torch":
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for x, y in batches:
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 1
        optimizer.step()
    sys.exit()

import jax  # noqa: E402
import optax  # noqa: E402

recipe = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9)), 2)


@jax.jit
def step(params, state, x, y):
    def loss(params):
        axes = "NCHW", "HWIO", "NCHW"
        made = jax.lax.conv_general_dilated(
            x, params["kernel"], (1, 1), "VALID", None, None, axes, 1, 1, "highest"
        )
        return ((made - y) ** 2).mean()

    updates, state = recipe.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


params = {"kernel": jax.numpy.asarray(np.transpose(model.weight.detach().numpy(), (2, 3, 1, 0)))}
state = recipe.init(params)
for x, y in batches:
    for half in zip(x.chunk(2), y.chunk(2)):
        params, state = step(params, state, *(each.numpy() for each in half))
