"""Passes each case to a kernel, after writing what torch itself says its values are."""

import sys

import eager_only  # noqa: F401
import numpy as np
import torch

torch.manual_seed(0)
base = torch.randn(4, 6, 5, 7)
waves = torch.randn(3, 4, dtype=torch.complex64)
DTYPES = [
    "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "float16", "bfloat16", "float64",
    "complex32", "complex128", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip
CASES = {
    "sliced": base.transpose(1, 3)[1:, ::2, :, 1:4],
    "channels_last": base.contiguous(memory_format=torch.channels_last),
    "expanded": base[0, 0, 0].expand(3, 7),
    "rank0": base[1, 2, 3, 4],
    "rank7": torch.randn(2, 1, 3, 2, 2, 1, 3).permute(6, 0, 2, 1, 4, 3, 5),
    "empty": torch.zeros(0, 3),
    "conjugate": waves.conj().T,
    "negative": waves.conj().imag,
    "quantised": torch.quantize_per_tensor(base, 0.1, 3, torch.qint8),
    **{name: (base[0] * 20).to(getattr(torch, name)).transpose(0, 2) for name in DTYPES},
    "sparse": base[0, 0].to_sparse(),
    "mkldnn": base.to_mkldnn(),
    "meta": base.to("meta"),
}


def expected(name, tensor):
    if name == "quantised":
        return tensor.int_repr().numpy()
    if name == "bfloat16" or name.startswith("float8"):
        tensor = tensor.float()
    return (
        (tensor.to(torch.complex64) if name == "complex32" else tensor).resolve_conj().resolve_neg().numpy()
    )


for name in sys.argv[1:]:
    if name not in ("sparse", "mkldnn", "meta"):
        np.save(f"expected_{name}.npy", expected(name, CASES[name]))
    torch.is_same_size(CASES[name], base)
zeros = torch.zeros(64)
print("result", (zeros / zeros).isnan().sum().item())
