"""A script that reproduces one operator with only its framework and NumPy.

The run may be someone else's, so whatever goes into the script is a checked name or a Python literal.
"""

from __future__ import annotations

import math
from typing import Any

from dbgext.check.replay.backends import aten, computation_for
from dbgext.check.replay.backends.onnx.floats import NCHWC
from dbgext.check.replay.backends.onnx.node import Node
from dbgext.check.replay.backends.onnx.reference import node_proto, onnx_module
from dbgext.check.replay.case import Case, Given, unknown
from dbgext.check.replay.sample import dtype_of
from dbgext.operators.readers import paddle

SCRIPT = "reproduce.py"
_HEAD = '''"""Calls {op} on the inputs beside this file, and prints the error of each output."""

from pathlib import Path

import numpy as np
import {framework}

HERE = Path(__file__).parent

'''
_TAIL = """
print("{framework}", {framework}.__version__)
for slot, result in enumerate(results):
    if result is not None and (HERE / f"expected_{{slot}}.npy").exists():
        expected = np.load(HERE / f"expected_{{slot}}.npy") * np.float64(1)
        result = {to_numpy}
        if result.size != expected.size:
            print(f"output {{slot}}: shape {{result.shape}}, but {{expected.shape}} is expected")
            continue
        kept = np.isfinite(expected).ravel()
        errors = np.abs(result.ravel()[kept] - expected.ravel()[kept])
        relative = np.linalg.norm(errors) / (np.linalg.norm(expected.ravel()[kept]) or 1)
        print(f"output {{slot}}: largest error {{errors.max(initial=0):.3g}}, relative L2 {{relative:.3g}}")
"""
_TORCH = """
def load(file, dtype, strides=None):
    values = torch.from_numpy(np.load(HERE / file)).to(dtype)
    if strides is None:
        return values
    tensor = torch.empty_strided(values.shape, strides, dtype=dtype)
    distinct = tuple(slice(None) if stride else slice(0, 1) for stride in strides)
    tensor[distinct] = values[distinct]
    return tensor


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, (list, tuple)) else [value]


arguments = {{
{arguments}
}}
results = flat(torch.ops.aten.{op}({call}){or_nothing})
"""
_TORCH_WRITTEN = """for tensor in flat([arguments[name] for name in {names!r}]):  # written in place
    if tensor is not None and all(tensor is not each for each in results):
        results.append(tensor)
"""
_ONNX_RUNTIME = """options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(HERE / "model.onnx", options, ["CPUExecutionProvider"])
feed = {{each.name: np.load(HERE / f"{{each.name}}.npy") for each in session.get_inputs()}}
made = dict(zip((each.name for each in session.get_outputs()), session.run(None, feed)))
results = [made.get(name) for name in {outputs!r}]
"""
_PADDLE = """
def load(file, dtype):
    return paddle.to_tensor(np.load(HERE / file)).astype(dtype)


results = paddle._C_ops.{op}(
{arguments}
)
results = results[:1] if isinstance(results, (list, tuple)) else [results]
"""
# The order in which paddle._C_ops takes each operator's tensors and attributes.
_PADDLE_SIGNATURES = {
    "conv2d": "input filter strides paddings padding_algorithm dilations groups data_format",
    "conv3d depthwise_conv2d": "input filter strides paddings padding_algorithm groups dilations data_format",
    "conv2d_transpose": """x filter strides paddings output_padding output_size padding_algorithm groups
        dilations data_format""",
    "pool2d pool3d": """x kernel_size strides paddings ceil_mode exclusive data_format pooling_type
        global_pooling adaptive padding_algorithm""",
    "batch_norm": """x mean variance scale bias is_test momentum epsilon data_format use_global_stats
        trainable_statistics""",
    "layer_norm": "x scale bias epsilon begin_norm_axis",
    "group_norm": "x scale bias epsilon groups data_format",
    "instance_norm": "x scale bias epsilon",
    "matmul": "x y transpose_x transpose_y",
    "linear_v2": "input weight bias transpose_weight",
    "softmax log_softmax": "x axis",
    "gelu": "x approximate",
    "mean": "x axis keepdim",
    "add subtract multiply divide maximum minimum bmm": "x y",
    "relu relu6 silu swish sigmoid tanh hardswish abs exp log sqrt rsqrt sin cos erf": "x",
}


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _file(given: Given) -> str:
    return f'"input_{int(given.record.slot)}.npy"'


def _torch_value(case: Case, value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_torch_value(case, each) for each in value)}]"
    if isinstance(value, aten.Named):
        return f"torch.{value.name}"
    if not isinstance(value, aten.Loaded):
        return _literal(value)
    given = case.inputs[value.name]
    dtype = f"torch.{dtype_of(given.record).name}"
    if given.record.file is None:
        return f"torch.zeros({_literal(list(given.shape))}, dtype={dtype})"
    strides = f", strides={_literal(list(given.strides))}" if given.strides else ""
    return f"load({_file(given)}, {dtype}{strides})"


def _torch(case: Case) -> str:
    overload = aten.overload_of(case)
    arguments, declared = aten.recorded_arguments(case, overload), overload._schema.arguments
    count = sum(not each.kwarg_only for each in declared)
    keywords = [f'{each.name}=arguments["{each.name}"]' for each in declared[count:]]
    positional = f"*list(arguments.values())[:{count}]" if keywords else "*arguments.values()"
    body = _TORCH.format(
        arguments="\n".join(f'    "{name}": {_torch_value(case, each)},' for name, each in arguments.items()),
        op=case.op if "." in case.op else f"{case.op}.default",
        call=", ".join([positional, *keywords]),
        or_nothing="" if overload._schema.returns else " or []",
    )
    written = aten.written_arguments(overload)
    return body + (_TORCH_WRITTEN.format(names=written) if written else "")


def _onnx_model(case: Case) -> bytes:
    """Weights are initializers, since ONNX Runtime chooses other kernels for those."""
    if case.arguments["domain"] == NCHWC:
        raise unknown("a node in the NCHWc layout cannot stand alone")
    onnx, node = onnx_module(), node_proto(case)
    helper, fed, weights = onnx.helper, [], []
    for each in case.operator.inputs:
        record = case.inputs[str(each.slot)].record
        name, values = f"input_{each.slot}", case.run.load(record)
        if dtype_of(record).widened:
            raise unknown(f"NumPy cannot give ONNX Runtime {record.dtype}")
        if each.is_weight:
            weights.append(onnx.numpy_helper.from_array(values, name))
        else:
            fed.append(
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape
                )
            )
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {"": 17, node.domain: max(Node(case, {}).opset, 1 if node.domain else 7)}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    graph = helper.make_graph([node], "case", fed, outputs, weights)
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
    return bytes(helper.make_model(graph, opset_imports=imports, ir_version=version).SerializeToString())


def _paddle(case: Case) -> str:
    op = paddle.plain_name(case.op)
    signature = next((text for names, text in _PADDLE_SIGNATURES.items() if op in names.split()), "").split()
    if not signature or not set(case.inputs) <= set(signature) or case.op.startswith("onednn_op."):
        raise unknown("Paddle's Python does not offer this operator as it ran")
    lines = []
    for name in signature:
        given = case.inputs.get(name)
        text = (
            f'load({_file(given)}, "{dtype_of(given.record)}")'
            if given
            else _literal(case.arguments.get(name))
        )
        lines.append(f"    {text},  # {name}")
    return _PADDLE.format(op=op, arguments="\n".join(lines))


def reproduction(case: Case) -> dict[str, bytes]:
    """The script and any model that it needs, by file name. Raises Skipped, with why there is none."""
    framework, files = computation_for(case)[0], {}
    op = case.op
    if framework == "torch":
        body, to_numpy = (
            _torch(case),
            "(result.double() if result.is_floating_point() else result).numpy(force=True)",
        )
    elif framework == "onnxruntime":
        files["model.onnx"] = _onnx_model(case)
        body, to_numpy = _ONNX_RUNTIME.format(outputs=list(node_proto(case).output)), "np.asarray(result)"
    elif framework == "paddle":
        op, body, to_numpy = paddle.plain_name(op), _paddle(case), 'result.astype("float64").numpy()'
    else:
        raise unknown(f"{framework} has no Python interface")
    text = (
        _HEAD.format(op=op, framework=framework) + body + _TAIL.format(framework=framework, to_numpy=to_numpy)
    )
    return {**files, SCRIPT: text.encode()}
