"""Passes Python objects to a native function, after writing what each library says their values are."""

import collections
import ctypes
import sys

import ml_dtypes
import numpy as np

base = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
cases = collections.OrderedDict()
if sys.argv[2] == "numpy":
    records = np.zeros(3, [("flag", "u1"), ("value", "f4")])
    for name in ("bool", "int8", "uint16", "longlong", "float16", "float64", "complex64"):
        cases[name] = base.astype(name).T
    cases.update(flipped=base[::-1, 1:, ::-2], spread=np.broadcast_to(base[0, 0], (3, 6)), empty=base[:0])
    cases.update(rank0=np.array(2.5), subclass=base[0].view(np.matrix), brain=base.astype(ml_dtypes.bfloat16))
    expected = {**cases, "brain": cases["brain"].astype(np.float32)}
    expected.update(capsule=base.T, versioned=base[1:, ::2])
    cases.update(capsule=base.T.__dlpack__(), versioned=base[1:, ::2].__dlpack__(max_version=(1, 0)))
    cases.update(swapped=base.astype(">f4"), objects=base.astype(object), field=records["value"], number=3)
elif sys.argv[2] == "torch":
    import torch

    tensor = torch.tensor(base)
    cases.update(view=tensor.transpose(0, 2)[1:], parameter=torch.nn.Parameter(tensor[0]))
    expected = {name: each.detach().numpy() for name, each in cases.items()}
    cases["capsule"], expected["capsule"] = (
        torch.to_dlpack(tensor.to(torch.float8_e5m2)),
        tensor.to(torch.float8_e5m2).float().numpy(),
    )
else:
    import paddle

    cases.update(view=paddle.to_tensor(base)[1:, ::2], parameter=paddle.nn.Linear(2, 3).weight)
    expected = {name: each.numpy() for name, each in cases.items()}
for name, values in expected.items():
    np.save(f"expected_{name}.npy", np.array(values, order="C"))
cases["itself"] = cases
first = next(iter(cases.values()))
ctypes.PyDLL(sys.argv[1]).takes(ctypes.py_object(first), ctypes.py_object((None, cases)))
