"""The transformer of engine.c in NumPy. It writes weights.bin, and every result into the run `reference`."""

import numpy as np

import dbgext

VOCABULARY, DIM, HEAD, HIDDEN, LAYERS = 48, 32, 8, 64, 2
PROMPT = [7, 30, 2, 19]
random = np.random.default_rng(0)


def matrix(rows, columns):
    return np.float32(random.normal(0, columns**-0.5, (rows, columns)))


def gain():
    return np.float32(random.uniform(0.5, 1.5, DIM))


def make_layer():
    attention = [gain(), *(matrix(DIM, DIM) for _ in range(4))]
    return [*attention, gain(), matrix(HIDDEN, DIM), matrix(HIDDEN, DIM), matrix(DIM, HIDDEN)]


def rmsnorm(x, weight):
    return x / np.sqrt(np.mean(x * x) + 1e-5) * weight


def rope(x, position):
    first, second = np.split(x.reshape(-1, HEAD), 2, axis=1)
    angles = position * 10000 ** (-2 * np.arange(HEAD // 2, dtype=np.float32) / HEAD)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.hstack([first * cos - second * sin, first * sin + second * cos]).ravel()


def attention(query, keys, values):
    keys, values = (np.reshape(each, (len(each), -1, HEAD)) for each in (keys, values))
    scores = np.einsum("hd,thd->ht", query.reshape(-1, HEAD), keys) / HEAD**0.5
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


def forward(run, token, position):
    def keep(name, values):
        run.add(name, np.float32(values), step=position)
        return np.float32(values)

    x = embedding[token]
    for layer, (keys, values) in zip(layers, caches):
        attention_gain, w_query, w_key, w_value, w_mix, mlp_gain, w_gate, w_up, w_down = layer
        normed = keep("rmsnorm", rmsnorm(x, attention_gain))
        query, key, value = (keep("matmul", weight @ normed) for weight in (w_query, w_key, w_value))
        query = keep("rope", rope(query, position))
        keys.append(keep("rope", rope(key, position)))
        values.append(value)
        attended = keep("attention", attention(query, keys, values))
        x = keep("add", x + keep("matmul", w_mix @ attended))
        normed = keep("rmsnorm", rmsnorm(x, mlp_gain))
        gate, up = (keep("matmul", weight @ normed) for weight in (w_gate, w_up))
        hidden = keep("swiglu", gate / (1 + np.exp(-gate)) * up)
        x = keep("add", x + keep("matmul", w_down @ hidden))
    return keep("matmul", embedding @ keep("rmsnorm", rmsnorm(x, final_gain)))


embedding, layers, final_gain = matrix(VOCABULARY, DIM), [make_layer() for _ in range(LAYERS)], gain()
caches = [([], []) for _ in layers]
weights = [embedding, *(each for layer in layers for each in layer), final_gain]
with open("weights.bin", "wb") as file:
    file.writelines(each.tobytes() for each in (np.int32([VOCABULARY, DIM, HIDDEN]), *weights))
with dbgext.RunWriter("reference", overwrite=True) as run:
    for position, token in enumerate(PROMPT):
        print(f"first logit: {forward(run, token, position)[0]:f}")
