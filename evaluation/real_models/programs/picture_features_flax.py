"""The same in Flax, with weights that PyTorch loads. The argument names a variant."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModel

variant = sys.argv[1]
WIDTH, HEADS, LAYERS, PATCH = 384, 6, 12, 14
dtype = jnp.bfloat16 if variant == "bfloat16" else jnp.float32


class Attention(nn.Module):
    is_scaled_by_width: bool

    @nn.compact
    def __call__(self, x):
        query = nn.Dense(WIDTH, dtype=dtype, name="query")(x).reshape(*x.shape[:2], HEADS, -1)
        key = nn.Dense(WIDTH, dtype=dtype, name="key")(x).reshape(query.shape)
        value = nn.Dense(WIDTH, dtype=dtype, name="value")(x).reshape(query.shape)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key)
        scores = scores / (WIDTH if self.is_scaled_by_width else WIDTH // HEADS) ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), value)
        return nn.Dense(WIDTH, dtype=dtype, name="output")(mixed.reshape(x.shape))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4 * WIDTH, dtype=dtype, name="fc1")(x)
        x = nn.gelu(x, approximate=variant == "gelu")
        return nn.Dense(WIDTH, dtype=dtype, name="fc2")(x)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = Attention(variant == "scale" and self.name == "layer_7", name="attention")
        x += attention(nn.LayerNorm(name="norm1")(x)) * self.param("scale1", nn.initializers.ones, WIDTH)
        return x + Mlp(name="mlp")(nn.LayerNorm(name="norm2")(x)) * self.param(
            "scale2", nn.initializers.ones, WIDTH
        )


class Dinov2(nn.Module):
    @nn.compact
    def __call__(self, picture):
        x = nn.Conv(WIDTH, (PATCH, PATCH), PATCH, name="patches")(picture).reshape(1, -1, WIDTH)
        x = jnp.concatenate([self.param("token", nn.initializers.zeros, (1, 1, WIDTH)), x], 1)
        x += self.param("positions", nn.initializers.zeros, x.shape)
        for number in range(LAYERS):
            x = Layer(name=f"layer_{number}")(x)
        x = nn.LayerNorm(name="norm")(x)
        return {"last_hidden_state": x, "pooler_output": x[:, 0]}


def converted(source):
    weights = {name: each.numpy() for name, each in source.state_dict().items()}

    def named(prefix, end):
        (name,) = (each for each in weights if each.startswith(prefix) and each.endswith(end))
        return weights[name]

    def dense(prefix, name):
        return {"kernel": named(prefix, f"{name}.weight").T, "bias": named(prefix, f"{name}.bias")}

    def norm(prefix, name):
        return {"scale": named(prefix, f"{name}.weight"), "bias": named(prefix, f"{name}.bias")}

    with torch.no_grad():
        positions = source.embeddings.interpolate_pos_encoding(torch.zeros(1, 257, WIDTH), 224, 224)
    params = {
        "patches": {
            "kernel": named("embeddings", "projection.weight").transpose(2, 3, 1, 0),
            "bias": named("embeddings", "projection.bias"),
        },
        "token": named("embeddings", "cls_token"),
        "positions": positions.numpy(),
        "norm": norm("layernorm", "layernorm"),
    }
    for number in range(LAYERS):
        prefix = f"encoder.layer.{number}."
        names = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
        params[f"layer_{number}"] = {
            "attention": {ours: dense(prefix, theirs) for ours, theirs in names.items()},
            "mlp": {name: dense(prefix, name) for name in ("fc1", "fc2")},
            **{name: norm(prefix, name) for name in ("norm1", "norm2")},
            **{f"scale{n}": named(prefix, f"layer_scale{n}.lambda1") for n in (1, 2)},
        }
    if variant == "transposed":
        output = params["layer_3"]["attention"]["output"]
        output["kernel"] = output["kernel"].T
    return jax.tree.map(jnp.asarray, {"params": params})


variables = converted(AutoModel.from_pretrained("facebook/dinov2-small"))
picture = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
apply = Dinov2().apply if variant == "eager" else jax.jit(Dinov2().apply)
print(np.asarray(apply(variables, picture)["pooler_output"][0, :4]))
