"""The tensors of real frameworks, in programs with debug info."""

import numpy as np
import pytest
from adapters import IN_MAIN, check_refusals, corrupting, dump_all, prints
from harness import Debugger, clang, linking, need_dependency, need_package, need_release


def in_main(debugger):
    """The types are in the program's own debug info, and GDB would take long over the library's symbols."""
    if debugger.name == "lldb":
        return IN_MAIN
    return ["set auto-solib-add off", "break checkpoint", "run", "sharedlibrary libstdc", "up"]


def test_libtorch(debugger, build, libtorch):
    # One compiler and level for each debugger, since each build takes a while.
    options = {"compiler": clang()} if debugger.name == "lldb" else {}
    program = build("libtorch_tensors.cc", "-O0" if debugger.name == "gdb" else "-O2", *libtorch, **options)
    cases = dict.fromkeys(["view", "impl", "*impl", "shared", "list[1]", "&view --as torch"], "view")
    cases["brain_data --shape 24"] = "brain"
    cases["view --slice -1,::2"] = lambda load: load("view")[-1, ::2]
    causes = {
        "undefined": "undefined",
        "freed": "not a live torch",
        "shrunk": "allocation of 8",
        "gpu": "CUDA",
    }
    out = dump_all(
        debugger,
        program,
        cases,
        *prints(causes),
        "print view",
        "print undefined",
        corrupting("view", "list[1]"),
        start=in_main(debugger),
    )
    check_refusals(out, causes)
    assert (
        "at::Tensor float32 [3, 3, 2], strides [1, 4, 12] = {1, 13, 5, 17, 9, 21, ...}" in out["print view"]
    )
    assert "<the tensor is undefined" in out["print undefined"]


def test_paddle(debugger, build):
    root = need_package("paddle")
    flags = [f"-I{root}/include", "-std=c++17", *linking(root / "libs", "phi_core", "common")]
    program = build("phi_tensors.cc", *flags, "-Wl,--allow-shlib-undefined", "-Wl,--disable-new-dtags")
    causes = {"null_handle": "no memory yet", "unallocated": "no memory yet", "gpu": "GPU memory"}
    cases = dict.fromkeys(["dense", "filter", "base", "handle"], "dense")
    out = dump_all(
        debugger,
        program,
        cases,
        *prints(causes),
        "print handle",
        corrupting("handle"),
        start=in_main(debugger),
    )
    check_refusals(out, causes)
    assert "phi::DenseTensor float32 [2, 2, 3], contiguous = {6.5, 7.5," in out["print handle"]


@pytest.mark.parametrize("debug_info", ["-g", "-g0"])
def test_paddle_before_phi(debugger, build, debug_info):
    root = need_dependency("paddle1") / "paddle"
    flags = [f"-I{root}/include", f"-I{root}/include/third_party", "-std=c++14", "-DPADDLE_WITH_MKLDNN"]
    flags += ["-D_GLIBCXX_USE_CXX11_ABI=0", *linking(root / "libs", "paddle_framework")]
    program = build("fluid_tensors.cc", debug_info, *flags, "-Wl,--disable-new-dtags")
    if debug_info == "-g0":
        dump_all(debugger, program, {"$rdi --as paddle": "part"}, start=["break kernel", "run"])
    else:
        out = dump_all(
            debugger,
            program,
            {"lod": "lod", "part": "part"},
            *prints(["unallocated"]),
            corrupting("part"),
            start=[*IN_MAIN, "up"],
        )
        check_refusals(out, {"unallocated": "no memory yet"})


ONEDNN_CASES = {
    **{name: name for name in ("nhwc", "padded", "brain", "weights")},
    "c_handle": "padded",
    "codes": lambda load: load("codes").astype(np.int8),
    "part": lambda load: load("padded")[1:, 8:16, 1:],
    "weights --slice 3:19:5,-1": lambda load: load("weights")[3:19:5, -1],
}


def test_onednn(debugger, build, onednn):
    causes = {"unset": "no memory yet", "no_buffer": "no memory yet"}
    out = dump_all(
        debugger,
        build("onednn_memory.cc", *onednn),
        ONEDNN_CASES,
        *prints(causes),
        "print padded",
        corrupting("padded"),
    )
    check_refusals(out, causes)
    assert "dnnl::memory float32 [2, 20, 3, 5], aBcd8b = {" in out["print padded"]


def test_onednn_in_a_core_file_and_over_gdbserver(debugger, build, onednn2):
    program = build("onednn_memory.cc", *onednn2)
    with debugger.server(program) as connect:
        dump_all(debugger, program, ONEDNN_CASES, start=[connect, "break checkpoint", "continue", "up"])
    for dumped in debugger.folder.glob("?.npy"):
        dumped.unlink()
    Debugger("gdb", debugger.folder).run(
        program, [*IN_MAIN, "gcore saved.core"], env={"OMP_NUM_THREADS": "1"}
    )
    dump_all(debugger, program, ONEDNN_CASES, start=["up"], core="saved.core")


def test_ggml(debugger, build, llama):
    need_release("ggml", ">=0.12", "the program makes NVFP4 and Q1_0")
    cases = {name: name for name in ("q4_0", "q8_0", "q4_K", "q6_K", "iq4_nl", "bf16")}
    cases.update(nvfp4="nvfp4", q1_0="q1_0", q8_K="q8_K", q8_1="q8_0")
    cases["transposed"] = lambda load: load("bf16").T
    cases["q4_K --slice ::-1,7:300:9"] = lambda load: load("q4_K")[::-1, 7:300:9]
    dump_all(debugger, build("ggml_tensors.cc", *llama), cases, corrupting("q4_K", "transposed"))
