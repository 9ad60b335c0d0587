"""Bugs of JAX, Flax and Optax."""

import driver
import jax
import jax.numpy as jnp
import numpy as np
from driver import noise, tokens


def perceptron(inputs, outputs):
    return {"hidden": noise(inputs, 16, scale=inputs**-0.5), "last": noise(16, outputs, scale=0.25)}


def train(weights, optimizer, loss, batches):
    """The first matrix after an update for each batch."""
    import optax

    @jax.jit
    def step(weights, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for batch in batches:
        weights, state = step(weights, state, batch)
    return np.asarray(weights["hidden"])


def fused_reduction(variant):
    """A pair potential of many distances. `good` has no `jit`."""
    box, weights = noise(3, 3), perceptron(1, 1)

    def energies(offsets):
        squares = jax.vmap(lambda offset: jnp.sum((box @ offset) ** 2))(offsets)
        return jnp.tanh(jnp.sqrt(squares)[:, None] @ weights["hidden"]) @ weights["last"]

    return np.asarray((energies if variant == "good" else jax.jit(energies))(jnp.asarray(noise(32769, 3))))


def gru_bias(variant):
    """`good` is Linen's GRU, and the others are its port to NNX. `healthy` adds the bias that NNX lacks."""
    from flax import linen, nnx

    cell = {side + gate: {"kernel": noise(8, 8, scale=0.3)} for side in "ih" for gate in "rzn"}
    for name in ("ir", "iz", "in", "hn"):
        cell[name]["bias"] = noise(8, scale=0.3)
    embedding, head, text = noise(64, 8), noise(8, 3), tokens(2, 6)

    def joined(side, part):
        return jnp.asarray(np.concatenate([cell[side + gate][part] for gate in "rzn"], -1))

    if variant == "good":
        states = linen.RNN(linen.GRUCell(8)).apply({"params": {"cell": cell}}, jnp.asarray(embedding)[text])
    else:
        port = nnx.GRUCell(8, 8, rngs=nnx.Rngs(0))
        if variant == "healthy":
            port.dense_h = nnx.Linear(8, 24, rngs=nnx.Rngs(0))
            port.dense_h.bias[...] = jnp.asarray(np.pad(cell["hn"]["bias"], (16, 0)))
        port.dense_i.kernel[...], port.dense_i.bias[...] = joined("i", "kernel"), joined("i", "bias")
        port.dense_h.kernel[...] = joined("h", "kernel")
        states = nnx.RNN(port)(jnp.asarray(embedding)[text], initial_carry=jnp.zeros((2, 8)))
    return np.asarray(states[:, -1] @ head)


def focal_gradient(variant):
    """Only the release differs. The features are not normalised, so some logits are large."""
    import optax

    def loss(weights, x, labels):
        logits = jax.nn.relu(x @ weights["hidden"]) @ weights["last"]
        return optax.sigmoid_focal_loss(logits, labels, gamma=0.5).mean()

    batches = [(noise(8, 6, scale=15), (tokens(8, 4) % 2).astype("f4")) for _ in range(3)]
    return train(perceptron(6, 4), optax.adam(1e-2), loss, batches)


def amsgrad_maximum(variant):
    """`good` is PyTorch. `healthy` makes Optax correct the bias after the maximum, as PyTorch does."""
    weights, batches = perceptron(6, 3), [(noise(8, 6), noise(8, 3)) for _ in range(4)]
    if variant == "good":
        import torch

        net = torch.nn.Sequential()
        net.hidden, net.tanh = torch.nn.Linear(6, 16, bias=False), torch.nn.Tanh()
        net.last = torch.nn.Linear(16, 3, bias=False)
        net.load_state_dict({f"{name}.weight": torch.from_numpy(each.T) for name, each in weights.items()})
        optimizer = torch.optim.Adam(net.parameters(), 1e-2, eps=1e-12, amsgrad=True)
        for x, target in batches:
            optimizer.zero_grad()
            ((net(torch.from_numpy(x)) - torch.from_numpy(target)) ** 2).mean().backward()
            optimizer.step()
        return net.hidden.weight.detach().numpy().T - weights["hidden"]
    import optax

    def loss(weights, x, target):
        return ((jnp.tanh(x @ weights["hidden"]) @ weights["last"] - target) ** 2).mean()

    def corrected_rate(count):
        return 1e-2 * jnp.sqrt(-jnp.expm1((count + 1) * np.log(0.999)))

    if variant == "bad":
        optimizer = optax.amsgrad(1e-2, eps=1e-12)
    else:
        optimizer = optax.amsgrad(corrected_rate, eps=1e-12, bias_correction_nu=False)
    return train(weights, optimizer, loss, batches) - weights["hidden"]


if __name__ == "__main__":
    driver.run_variant(globals())
