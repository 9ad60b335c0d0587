"""Uses each of JAX's transformations once, and prints a hash of every result."""

import hashlib
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.experimental import pallas

jax.config.update("jax_default_matmul_precision", "highest")


def show(name, tree):
    print(
        name, hashlib.md5(b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(tree))).hexdigest()
    )


def numbers(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


x, key = numbers(4, 8), jax.random.key(0)


@jax.jit
def loops(x):
    total, rows = lax.scan(lambda carry, row: (carry + row, carry * 2), jnp.ones(8), x, reverse=True)
    count = lax.while_loop(lambda count: count < 20, lambda count: count * 3, 1.0)  # three trips
    chosen = lax.cond(count > 0, jnp.sin, jnp.cos, total)
    jax.debug.print("printed by the program")
    jax.debug.callback(lambda _: print("called by the program"), chosen)
    return lax.fori_loop(0, 2, lambda n, each: each + n, chosen), rows, jax.vmap(jax.jit(lambda v: v @ v))(x)


show("loops", loops(x))
jax.effects_barrier()


@jax.custom_vjp
def rounded(x):
    return jnp.floor(x)


rounded.defvjp(lambda x: (jnp.floor(x), x), lambda x, gradient: (gradient * jnp.cosh(x),))
show("custom", jax.grad(lambda x: jax.checkpoint(lambda v: rounded(v) * nn.relu(v))(x).sum())(x))
show("eager", jnp.where(x > 0, x, 0.5))  # first where
show("again", jnp.where(x > 0, x, 0.5))  # second where
show("random", jax.jit(lambda key: jax.random.normal(jax.random.split(key)[0], (3,)))(key))
given = x + 1
np.asarray(given).sum()
show("donated", jax.jit(lambda v: v * 2, donate_argnums=0)(given))
print(given.is_deleted())


@jax.jit
def with_callback(x):
    return (
        jax.pure_callback(lambda v: print("called back") or v, jax.ShapeDtypeStruct(x.shape, x.dtype), x) + 1
    )


def ahead(x):
    return x * 3


def kernel(source, target):
    target[...] = source[...] + 1


show("callback", with_callback(x))
show("ahead", jax.jit(ahead).lower(x).compile()(x))
show("pmap", jax.pmap(ahead)(x[:1]))
show("pallas", pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x))


@jax.jit
@jax.grad
def indexing(picture, filters, rows):
    pooled = nn.max_pool(lax.conv_transpose(picture, filters, (2, 2), "SAME"), (2, 2), (2, 2))
    flat = nn.avg_pool(pooled, (2, 2)).reshape(4, 2)
    return (flat[rows] * lax.dynamic_slice(flat, (rows[0], 0), (1, 2))).sum()


show("indexing", indexing(numbers(1, 3, 3, 2), numbers(3, 3, 2, 2), jnp.asarray([1, 3, 1])))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(8, dtype=jnp.bfloat16, name="fc")(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return layers(name="layers")(x.astype(jnp.bfloat16), None)[0]


stacked = {"params": {"layers": {"fc": {"kernel": numbers(2, 8, 8), "bias": numbers(2, 8)}}}}
show("layers", jax.jit(Stack().apply)(stacked, x))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([nnx.Linear(8, 8, rngs=rngs, kernel_init=lambda *_: numbers(8, 8))])

    def __call__(self, x):
        hidden = self.blocks[0](x)
        return hidden - hidden.mean(0)  # so the bias's gradient is all rounding, which Adam magnifies


@nnx.jit
def train(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.tanh(model(x)).sum())(model)
    optimizer.update(model, gradients)
    return loss


net = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
for _ in range(2):
    show("trained", train(net, optimizer, x))
np.save(sys.argv[1], net.blocks[0].kernel[...])
sys.exit(3)
