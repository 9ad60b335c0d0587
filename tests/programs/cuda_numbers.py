"""Makes PyTorch's CPU compute as a GPU does, and run the operators that only CUDA has.

Only what is nested in a program's own operators changes, and what their backward pass runs.
"""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def _wrap(operator, change):
    """`change` gets the real kernel, and then the operator's arguments."""

    def kernel(*arguments, **named):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return change(operator, *arguments, **named)

    _library.impl(operator, kernel, "ADInplaceOrView")


def use_tf32(for_products, is_truncated):
    def rounded(value):
        if value.dtype != torch.float32:
            return value
        return ((value.view(torch.int32) + (0 if is_truncated else 0x1000)) & -0x2000).view(torch.float32)

    def rounding(*places):
        def change(kernel, *given, **named):
            return kernel(
                *(rounded(each) if at in places else each for at, each in enumerate(given)), **named
            )

        return change

    _wrap(aten.convolution.default, rounding(0, 1))
    _wrap(aten.convolution_backward.default, rounding(0, 1, 2))
    if for_products:
        _wrap(aten.mm.default, rounding(0, 1))
        _wrap(aten.bmm.default, rounding(0, 1))
        _wrap(aten.addmm.default, rounding(1, 2))
        _wrap(aten.baddbmm.default, rounding(1, 2))


def use_atomics(seed):
    """Each term is added by itself, in an order that the seed decides, and each sum is rounded."""
    generator = torch.Generator().manual_seed(seed)

    def index_add(kernel, table, axis, index, source, alpha=1):
        table = table.clone()
        for term in torch.randperm(len(index), generator=generator).tolist():
            table.select(axis, index[term]).add_(source.select(axis, term), alpha=alpha)
        return table

    _wrap(aten.index_add.default, index_add)


def use_float32_betas():
    def step(kernel, *given, beta1, beta2, **named):
        return kernel(*given, beta1=torch.tensor(beta1).item(), beta2=torch.tensor(beta2).item(), **named)

    _wrap(aten._fused_adamw_.default, step)


def use_other_orders():
    """For equal keys in a sort, and for an unsorted top-k."""

    def sort(kernel, keys, dim=-1, descending=False, stable=False):
        values, places = kernel(keys.flip(dim), stable=True, dim=dim, descending=descending)
        return values, keys.shape[dim] - 1 - places

    def topk(kernel, keys, k, dim=-1, largest=True, is_sorted=True):
        return tuple(each if is_sorted else each.flip(dim) for each in kernel(keys, k, dim, largest, True))

    _wrap(aten.sort.stable, sort)
    _wrap(aten.topk.default, topk)


def _nans(*shape):
    return torch.full(shape, torch.nan)


def _attend(query, key, value, bias, is_causal, scale):
    """The weights are rounded before they are used, as in the fused kernels."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.double() @ key.double().mT * (scale or query.shape[-1] ** -0.5) + (
        0 if bias is None else bias
    )
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return (scores.softmax(-1).to(query.dtype).double() @ value.double()).to(query.dtype)


def _gradients(forward, gradient, *inputs):
    """Autograd is off inside a kernel, and this turns it on again."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality)
    keys = keys.add(torch._C.DispatchKey.ADInplaceOrView)
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    with torch._C._ForceDispatchKeyGuard(included, excluded - keys), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(forward(*inputs), inputs, gradient)


def use_fused_attention(kernel, factor=1.0):
    """`kernel` is "efficient", "flash" or "cudnn". `factor` spoils the gradient of the keys."""
    fused = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    of_gradients = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default

    def named(operator, given, keywords):
        arguments = operator._schema.arguments
        defaults = {each.name: each.default_value for each in arguments}
        return {**defaults, **dict(zip(defaults, given)), **keywords}

    def attend(given):
        return lambda *three: _attend(*three, given.get("attn_bias"), given["is_causal"], given["scale"])

    def forward(*given, **keywords):
        given = named(fused, given, keywords)
        query, seeds = given["query"], [torch.randint(1 << 60, (), generator=noise) for _ in "ab"]
        output = attend(given)(query, given["key"], given["value"])
        padded, size = _nans(*query.shape[:2], 32), query.shape[2]
        if kernel == "efficient":
            return output, padded, *seeds
        return output, padded, torch.empty(0), torch.empty(0), size, size, *seeds, torch.empty(0)

    def backward(*given, **keywords):
        gradient, given = given[0], named(of_gradients, given, keywords)
        query, key, value = _gradients(attend(given), gradient, given["query"], given["key"], given["value"])
        return query, key * factor, value, *[None] * (kernel == "efficient")

    def choose(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        more = () if kernel == "flash" else (attn_mask, True)
        return fused(query, key, value, *more, dropout_p, is_causal, scale=scale)[0]

    noise = torch.Generator()
    noise.seed()
    _library.impl(fused, forward, "CPU")
    _library.impl(of_gradients, backward, "CPU")
    for key in ("AutogradCPU", "CPU"):
        _library.impl("scaled_dot_product_attention", choose, key)


def use_cudnn():
    """For batch norms, RMS norms and dropout. The generator is another one than the CPU's."""

    def forward(source, weight, bias, mean, variance, is_training, momentum, eps):
        made = aten.native_batch_norm(source, weight, bias, mean, variance, is_training, momentum, eps)
        return *made, torch.empty(64, dtype=torch.uint8)

    def backward(source, gradient, weight, mean, variance, saved_mean, factor, eps, reserve):
        statistics = mean, variance, saved_mean, factor
        return aten.native_batch_norm_backward(gradient, source, weight, *statistics, True, eps, [True] * 3)

    def rms_norm(source, shape, weight, eps):
        factor = (source.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (source * factor * weight).to(source.dtype), factor

    def rms_norm_backward(gradient, source, shape, factor, weight, wanted):
        return _gradients(lambda x, w: rms_norm(x, shape, w, 1e-6)[0], gradient, source, weight)

    def dropout(source, rate, is_training):
        if not (rate and is_training):
            return source
        torch.rand(1)
        return aten.native_dropout(source, rate, True)[0]

    _library.impl("cudnn_batch_norm", forward, "CPU")
    _library.impl("cudnn_batch_norm_backward", backward, "CPU")
    _library.impl("batch_norm", lambda *given: aten.cudnn_batch_norm(*given[:8])[0], "AutogradCPU")
    _library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
    _library.impl("dropout", dropout, "AutogradCPU")
    _library.impl("rms_norm", lambda *given: aten._fused_rms_norm(*given)[0], "AutogradCPU")
    _library.impl("_fused_rms_norm", rms_norm, "CPU")
