"""The standard operators, through onnx.reference."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from dbgext.check.replay.backends.onnx.node import Definition, Node
from dbgext.check.replay.case import Case, missing_framework, unknown
from dbgext.tensor.decode import Array

_PURE_NAMES = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Ceil Celu Clip Compress Concat Cos Cosh CumSum DepthToSpace Det Div Einsum Elu
    Equal Exp Expand EyeLike Floor Gather GatherElements GatherND Greater GreaterOrEqual GridSample
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log LpNormalization Max
    Mean Min Mish Mod Mul Neg NonZero Not OneHot Or PRelu Pad Pow Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu
    Resize ReverseSequence RotaryEmbedding Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign
    Sin Sinh Size Slice Softsign SpaceToDepth Split Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Where Xor"""
PURE = frozenset(_PURE_NAMES.split())
_NOT_ATTRIBUTES = ("domain", "opset")


def onnx_module(name: str = "onnx") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise missing_framework("onnx") from None


def _attribute_value(value: Any) -> Any:
    if isinstance(value, dict):
        if not isinstance(value.get("values"), list):
            raise unknown("one of its attributes is too long to have been recorded")
        array = np.array([_attribute_value(each) for each in value["values"]], value["dtype"])
        return onnx_module().numpy_helper.from_array(array.reshape(value["shape"]))
    if isinstance(value, list):
        return [_attribute_value(each) for each in value]
    return float(value) if value in ("inf", "-inf", "nan") else value


def node_proto(case: Case) -> Any:
    """Its inputs are named `input_SLOT`, and its outputs `output_SLOT`."""

    def names(role: str, slots: list[int]) -> list[str]:
        if max(slots, default=0) > len(slots) + 32:
            raise unknown()
        return [f"{role}_{slot}" if slot in slots else "" for slot in range(max(slots, default=-1) + 1)]

    attributes = {
        name: _attribute_value(value)
        for name, value in case.arguments.items()
        if name not in _NOT_ATTRIBUTES and value != []
    }
    helper = onnx_module().helper
    inputs, outputs = [int(each) for each in case.inputs], [each.slot for each in case.outputs]
    node = helper.make_node(case.op, names("input", inputs), names("output", outputs))
    node.domain = case.arguments["domain"]
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    return node


def definition_of(case: Case) -> Definition:
    proto, opsets = node_proto(case), {"": Node(case, {}).opset}
    defs = onnx_module("onnx.defs")
    schema = defs.get_schema(case.op, opsets[""]) if defs.has(case.op, opsets[""]) else None
    if schema is None or schema.since_version != opsets[""]:
        raise unknown("this release of onnx does not have this version of it")
    evaluator = onnx_module("onnx.reference").ReferenceEvaluator

    def kernel(node: Node) -> list[Array | None]:
        wanted = [name for name in proto.output if name]
        feed = {f"input_{slot}": values for slot, values in node.values.items()}
        results = dict(zip(wanted, evaluator(proto, opsets=opsets).run(wanted, feed)))
        return [results.get(name) for name in proto.output]

    return Definition(kernel, range(schema.max_input), " ".join(schema.attributes))
