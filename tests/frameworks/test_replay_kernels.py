"""The NumPy kernels of the vocabulary, against PyTorch's float64."""

import numpy as np
import pytest

from dbgext.operators.kernels import apply, products, rows, windows

torch = pytest.importorskip("torch")
F = torch.nn.functional


def made(*shapes):
    return [np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate(shapes)]


def assert_same(ours, function, *arguments, **keywords):
    tensors = (torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments)
    theirs = function(*tensors, **keywords).numpy()
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    ("function", "arguments", "theirs"),
    [
        ("erf", {}, torch.erf),
        *(
            (name, {}, getattr(F, name.replace("_", "")))
            for name in "relu elu gelu silu mish sigmoid softplus hard_sigmoid hard_swish tanh".split()  # noqa: SIM905
        ),
        ("clamp", {"min": 0, "max": 6}, F.relu6),
        ("gelu", {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
        ("leaky_relu", {"slope": 0.01}, F.leaky_relu),
    ],
)
def test_activations(function, arguments, theirs):
    x = np.linspace(-19, 19, 10007)
    assert_same(apply(function, {"input": x, **arguments})[0], theirs, x)


def test_rows():
    x, scale, shift, mean, last = made((3, 6, 5), 6, 6, 6, 5)
    variance = scale**2
    assert_same(rows.softmax(x * 300, 1), F.softmax, x * 300, 1)
    assert_same(rows.log_softmax(x, 1), F.log_softmax, x, 1)
    assert_same(rows.layer_norm(x, -1, 0.1, last, -last), F.layer_norm, x, [5], last, -last, 0.1)
    assert_same(rows.layer_norm(x, 1, 0.1, x[0], None, False), F.rms_norm, x, [6, 5], x[0], 0.1)
    assert_same(rows.group_norm(x, 2, 0.1, scale, shift), F.group_norm, x, 2, scale, shift, 0.1)
    for given, is_training in (((mean, variance), False), ((None, None), True)):
        ours = rows.batch_norm(x, *given, 0.1, scale, shift)
        assert_same(ours, F.batch_norm, x, *given, scale, shift, is_training, eps=0.1)
    assert_same(rows.local_response_norm(x, 3, 0.5, 0.7, 2), F.local_response_norm, x, 3, 0.5, 0.7, 2)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_rotation(is_interleaved):
    x, angles = made((2, 3, 5, 8), (2, 5, 3))
    cos, sin = np.cos(angles), np.sin(angles)
    ours = rows.rotated(x, cos[:, None], sin[:, None], is_interleaved)
    assert_same(
        ours, torch.onnx.ops.rotary_embedding, x, cos, sin, interleaved=is_interleaved, rotary_embedding_dim=6
    )


def test_products():
    query, key, value, mask = made((2, 6, 4, 8), (2, 2, 5, 8), (2, 2, 5, 3), (4, 5))
    ours = products.attention(query, key, value, 0.3, mask)
    assert_same(ours, F.scaled_dot_product_attention, query, key, value, mask, scale=0.3, enable_gqa=True)
    assert_same(products.matmul(query, key[0, 0].T), torch.matmul, query, key[0, 0].T)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank):
    size, strides, dilations, pads = (each[:rank] for each in ((3, 2, 1), (2, 1, 3), (1, 2, 1), (2, 1, 0)))
    x, filters = made((2, 4, *(7, 6, 5)[:rank]), (4, 2, *size))
    window = windows.Window(size, strides, dilations, pads, pads)
    keywords = {"stride": strides, "padding": pads, "dilation": dilations, "groups": 2}
    assert_same(
        windows.convolution(x, filters, window, 2), getattr(F, f"conv{rank}d"), x, filters, **keywords
    )
    transposed = getattr(F, f"conv_transpose{rank}d")
    shape = transposed(torch.from_numpy(x), torch.from_numpy(filters), **keywords).shape[2:]
    assert_same(
        windows.transposed_convolution(x, filters, window, 2, shape), transposed, x, filters, **keywords
    )


@pytest.mark.parametrize("rounds_up", [False, True])
def test_pooling(rounds_up):
    (x,) = made((2, 3, 8, 7))
    window, arguments = windows.Window((3, 2), (2, 2), (1, 1), (1, 0), (1, 0)), (x, (3, 2), 2, (1, 0))
    shape = window.output_shape(x.shape[2:], rounds_up)
    assert_same(windows.pooling(x, window, shape, True), F.max_pool2d, *arguments, ceil_mode=rounds_up)
    for counts_padding in (False, True):
        ours = windows.pooling(x, window, shape, False, counts_padding)
        assert_same(ours, F.avg_pool2d, *arguments, rounds_up, counts_padding)
    assert_same(windows.adaptive_pooling(x, (3, 5), True), F.adaptive_max_pool2d, x, (3, 5))
    assert_same(windows.adaptive_pooling(x, (3, 5), False), F.adaptive_avg_pool2d, x, (3, 5))
