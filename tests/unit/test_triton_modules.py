"""Reading the Triton kernels of a generated module, in the forms that need a GPU to be generated."""

import pytest

from dbgext.native.python import Code, PythonFrame
from dbgext.runtimes.torch.compiled.graph import Graph, parse_graph
from dbgext.runtimes.torch.compiled.launches import is_compiling, launches_in
from dbgext.runtimes.torch.compiled.places import Places
from dbgext.runtimes.torch.compiled.wrapper import Wrapper

POINTERS = "triton_meta={'signature': {'a': '*fp32', 'b': '*fp32'}}"


def definition(body, parameters="a, b", settings=POINTERS, name="kernel_0"):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return f"@heuristics({settings})\n@triton.jit\ndef {name}({parameters}):\n{lines}"


def launch_of(definitions, call="kernel_0.run(x, y, stream=stream0)"):
    module = f"{definitions}\ndef call(args):\n    x, y = args\n    {call}\n    return ()\n"
    (launch,) = launches_in(Wrapper(module), Graph({}, [])).values()
    return launch


def written(launch):
    return "".join(each.name for each in launch.parameters if each.written)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("tl.store(b + i, tl.load(a + i).to(a.dtype.element_ty))", "b"),
        ("p = a + i; v = tl.load(p); p = b + i; tl.store(p, v)", "b"),
        ("p = a; for i in range(2):;     tl.store(p, 0);     p = b", "ab"),
        ("p, q = b, a; p += 8; put(value=tl.load(q), place=p)", "b"),
        ("tl.store(tl.advance(tl.make_block_ptr(base=a, shape=[8]), [4]), 0)", "a"),
        ("tiles = tl.make_tensor_descriptor(b, [8], [1], [8]); tiles.store([0], tl.load(a))", "b"),
        ("tl.atomic_add(b + tl.load(a), 1)", "b"),
        ("elsewhere.unknown(a)", "a"),
        ("BOTH: tl.constexpr = False; tl.store(a, 0); if BOTH:;     tl.store(b, 0)", "a"),
        ("tl.store(a, 0); if tl.program_id(0):;     tl.store(b, 0)", "ab"),
    ],
)
def test_a_pointer_is_followed_to_its_stores(body, expected):
    helper = "@triton.jit\ndef put(place, value):\n    tl.store(place, value)\n"
    assert written(launch_of(definition(body) + helper)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v = a + b", False),
        ("v = tl.dot(p, q)", True),
        ("v = tl.dot(p, q, input_precision='ieee')", False),
        ("ALLOW_TF32: tl.constexpr = False; v = tl.dot(p, q, allow_tf32=ALLOW_TF32)", False),
        ("ALLOW_TF32: tl.constexpr = True; v = tl.dot(p, q, allow_tf32=ALLOW_TF32)", True),
        ("v = tl.dot(p, q, input_precision=unknown)", True),
    ],
)
def test_a_dot_may_use_tf32_unless_it_says_otherwise(body, expected):
    assert launch_of(definition(body)).uses_dot is expected


def test_a_multi_kernel_takes_the_arguments_of_its_choices():
    choices = definition("tl.store(b, 0)", name="looped") + definition("tl.store(b, 0)", name="persistent")
    chooser = "multi_kernel_0 = async_compile.multi_kernel('multi_kernel_0', [looped, persistent])\n"
    launch = launch_of(choices + chooser, "multi_kernel_0.run(x, y, stream=stream0)")
    assert (launch.op, written(launch)) == ("multi_kernel_0", "b")


@pytest.mark.parametrize(("dtype", "expected"), [("u8", "b"), ("fp32", "bws_ptr")])
def test_a_workspace_is_a_result_only_if_it_holds_numbers(dtype, expected):
    settings = f"triton_meta={{'signature': {{0: '*fp32', 1: '*{dtype}'}}}}"
    kernel = definition("tl.store(ws_ptr, 0); tl.store(b, 0)", "b, ws_ptr", settings)
    assert written(launch_of(kernel)) == expected


@pytest.mark.parametrize(
    ("signature", "arguments", "expected"),
    [
        ("'bias': 'constexpr', 'B': 'constexpr', 'b': '*fp32'", "-1, y", ["bias", "b"]),
        ("'bias': 'constexpr', 'B': 'constexpr', 'b': '*fp32'", "-1, 16, y", ["bias", "B", "b"]),
        ("'b': '*fp32'", "16, y", ["B", "b"]),
        ("'b': '*fp32'", "y", []),
    ],
)
def test_releases_pass_a_users_constants_in_different_ways(signature, arguments, expected):
    meta = f"{{'signature': {{{signature}}}, 'constants': {{'bias': None, 'B': 16}}}}"
    settings = f"triton_meta={meta}, custom_kernel=True"
    kernel = definition("tl.store(b, 0)", "bias, B: tl.constexpr, b", settings)
    launch = launch_of(kernel, f"kernel_0.run({arguments}, stream=stream0)")
    assert (launch.op, [each.name for each in launch.parameters]) == ("kernel", expected)


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("torch/_inductor/runtime/triton_heuristics.py:run", False),
        ("torch/_inductor/runtime/triton_heuristics.py:bench", True),
        ("torch/_inductor/codegen/multi_kernel.py:run", False),
        ("torch/_inductor/codegen/multi_kernel.py:benchmark_sub_kernels", True),
        ("triton/runtime/autotuner.py:run", False),
        ("triton/runtime/autotuner.py:_bench", True),
        ("torch/_inductor/cudagraph_trees.py:run_eager", False),
        ("torch/_inductor/cudagraph_trees.py:get_tree_manager", True),
    ],
)
def test_timing_a_kernel_is_the_compilers_work_and_running_it_is_not(place, expected):
    file, function = f"/site-packages/{place}".split(":")
    code = Code._make([None] * len(Code._fields))._replace(file=file, name=function)
    frame = PythonFrame._make([None] * len(PythonFrame._fields))._replace(code=code)
    assert is_compiling([frame]) is expected


def test_a_devices_index_is_not_the_node_of_that_name():
    text = """def forward(self, x: "f32[4]"):
        index = torch.ops.aten.index.Tensor(x, [x])
        full = torch.ops.aten.full.default([4], 0, device = device(type='cuda', index=0))
        return (full,)"""
    assert parse_graph(text, Places([], list)).nodes["full"].inputs == []
