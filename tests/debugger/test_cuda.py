"""CUDA pointers, against a stand-in for the driver."""

import numpy as np
import pytest
from harness import assert_same_bits, line_of, results


@pytest.fixture(scope="module")
def program(build):
    driver = build("cuda_lookalike.cc", "-shared", "-fPIC")
    return build("cuda_tensors.cc", driver.rename(driver.with_name("libcuda.so.1")))


def test_pointers_are_copied_and_a_copy_that_hangs_does_no_harm(debugger, program, tmp_path):
    stops = [f"break {line_of('cuda_tensors.cc', f'{each} stop')}" for each in ("first", "second")]
    copies = {
        "tensor-dump plain plain.npy --shape 3,4": "wrote",
        "tensor-dump pooled part.npy --shape 3,4 --slice 1:,::2": "wrote",
        "tensor-dump transposed transposed.npy": "wrote",
        "tensor-print plain --shape 12": "max 4.5",
        "tensor-diff pooled expected_values.npy": "same",
    }
    refusals = {
        "tensor-print wild --shape 3": "neither the program's memory nor CUDA's",
        "tensor-print plain --shape 13": "could not copy the tensor (error 1)",
        "tensor-load transposed transposed.npy": "is in CUDA memory",
        "tensor-print": "transposed: <the tensor is in CUDA memory>",
    }
    stuck = "tensor-print pooled --shape 12"
    commands = [*stops, "run", "break cuMemcpyDtoH_v2", *copies, *refusals, "continue", stuck, "continue"]
    out = debugger.run(program, commands, env={"DBGEXT_DEVICE_TIMEOUT": "3"})
    for command, expected in copies.items():
        assert expected in out[command] and out[command].count("copied from the device by CUDA") == 1, out
    for command, expected in refusals.items():
        assert expected in out[command] and "copied from" not in out[command], out
    values = np.load(tmp_path / "expected_values.npy")
    for name, expected in {"plain": values, "part": values[1:, ::2], "transposed": values.T}.items():
        assert_same_bits(tmp_path / f"{name}.npy", expected.copy())
    assert "did not finish in 3 s" in out[stuck]
    # Its own variables and errno are as they were, no context is kept, and its thread still has none.
    assert results(out.text) == ["result 0.25 77 0 201"]
