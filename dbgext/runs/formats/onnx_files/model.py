"""The weights of an ONNX model: its initialisers and constants, dequantised as its graph does it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dbgext.runs.checkpoints import INCIDENTAL, Found, run_of_tensors
from dbgext.runs.formats.onnx_files.tensors import Tensors
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.scales import dequantised
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor

_MOST_SETTINGS = 8  # elements of an unnamed constant, such as an epsilon or a shape
_PASSING = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity")
_SCALED_INPUTS = {"DequantizeLinear": 0, "QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}
_SCOPES = "pkg.torch.onnx.name_scopes"  # with dynamo: "['', 'layer.0', 'layer.0.query', 'linear']"
_MADE_UP = re.compile(r"onnx::|/|(val|_v|const\w*|Constant|initializer|p2o\.\w+)?[_.]?[0-9]+(_|$)")


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from _graphs(attribute.g) if attribute.HasField("g") else ()


def _numbers(node: Any) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}


class _Model:
    def __init__(self, path: Path, graph: Any) -> None:
        self.tensors: dict[str, Found] = {}
        self.constants: set[str] = set()
        self._readers: dict[str, Any] = {}
        opener, nodes = Tensors(path), [node for each in _graphs(graph) for node in each.node]
        messages = {tensor.name: tensor for each in _graphs(graph) for tensor in each.initializer}
        for node in nodes:
            self._readers.update((name, node) for name in node.input if name not in self._readers)
            if (
                node.op_type == "Constant"
                and node.output
                and node.attribute
                and node.attribute[0].HasField("t")
            ):
                messages[node.output[0]] = node.attribute[0].t
                self.constants.add(node.output[0])
        for name, message in messages.items():
            try:
                self.tensors[name] = opener.open(message, name)
            except DbgextError as error:
                self.tensors[name] = error
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            self.tensors[name] = DbgextError(f"'{name}' in {path} is sparse", "export it as a dense tensor")
        self._dequantise(path)

    def _scaled(self, name: str, codes: ViewTensor, node: Any) -> tuple[Tensor, list[str]] | None:
        """Return the values that some codes stand for, and the names of their scale and zero point."""
        numbers, inputs, view = _numbers(node), [*node.input, "", ""], codes.view
        place = _SCALED_INPUTS.get(node.op_type)
        axis, group = numbers.get("axis", 1), numbers.get("block_size") or None
        if node.op_type == "MatMulNBits" and inputs[1] == name:
            return self._in_blocks(codes, numbers, inputs), inputs[2:4]
        if place is not None and inputs[place] == name:
            names = inputs[place + 1 : place + 3]
        else:  # ONNX Runtime's quantiser applies the scale some operators later, and tells so by name
            names = [name.removesuffix("_quantized") + end for end in ("_scale", "_zero_point")]
        scale, zero_point = self.tensors.get(names[0]), self.tensors.get(names[1], 0.0)
        if not isinstance(scale, Tensor) or isinstance(zero_point, DbgextError):
            return None
        if node.op_type != "DequantizeLinear":
            axis = 0 if "Conv" in node.op_type or numbers.get("transB") else -1
        if scale.size == 1:
            return ViewTensor(dequantised(view, scale, zero_point, None, None), codes.memory), names
        axis %= len(view.shape)
        if group:
            groups = tuple(group if each == axis else 1 for each in range(len(view.shape)))
            return ViewTensor(dequantised(view, scale, zero_point, None, groups), codes.memory), names
        return ViewTensor(dequantised(view, scale, zero_point, axis, None), codes.memory), names

    def _in_blocks(self, codes: ViewTensor, numbers: dict[str, int], inputs: list[str]) -> Tensor:
        """MatMulNBits packs each row into blocks, and pads the last one."""
        bits, rows, group = numbers.get("bits", 4), numbers["N"], numbers["block_size"]
        dtype, blocks = dtype_named(f"uint{bits}"), math.ceil(numbers["K"] / group)
        scale, zero_point = self.tensors[inputs[2]], self.tensors.get(inputs[3], 2.0 ** (bits - 1))
        is_whole = codes.size * dtype.group == rows * blocks * group
        if isinstance(scale, DbgextError) or isinstance(zero_point, DbgextError) or inputs[4] or not is_whole:
            raise ValueError
        if isinstance(zero_point, ViewTensor) and zero_point.dtype.name == "uint8":
            packed = replace(
                zero_point.view, shape=(rows, zero_point.size // rows * dtype.group), dtype=dtype, strides=()
            )
            zero_point = ArrayTensor(ViewTensor(packed, zero_point.memory).read()[:, :blocks])
        view = replace(codes.view, shape=(rows, blocks * group), dtype=dtype, strides=())
        view = dequantised(view, scale, zero_point, None, (1, group))
        return ViewTensor(view.sliced([slice(None), slice(numbers["K"])]), codes.memory)

    def _dequantise(self, path: Path) -> None:
        absorbed: set[str] = set()
        for name, codes in self.tensors.items():
            node = self._readers.get(name)
            if node and isinstance(codes, ViewTensor) and codes.shape and codes.view.scale is None:
                try:
                    may_be_codes = codes.dtype.kind != "float" or codes.dtype.size == 1
                    if may_be_codes and (found := self._scaled(name, codes, node)):
                        self.tensors[name] = found[0]
                        absorbed.update(found[1])
                except (DbgextError, ArithmeticError, LookupError, ValueError):
                    self.tensors[name] = DbgextError(
                        f"'{name}' in {path} is quantised in an unknown way", "give the float model"
                    )
        self.tensors = {name: each for name, each in self.tensors.items() if name not in absorbed}

    def reader_of(self, name: str) -> tuple[Any | None, str]:
        """Return the node that computes with a tensor, and its name there."""
        for _ in _PASSING:
            node = self._readers.get(name)
            if node and node.op_type in _PASSING and node.output:
                name = node.output[0]
        return self._readers.get(name), name


def _place(node: Any, given: str) -> str:
    """Return the name that PyTorch had for an input, from a node's such as /layer.0/query/MatMul."""
    *modules, call = node.name.split("/")
    if scopes := next((each.value for each in node.metadata_props if each.key == _SCOPES), None):
        modules, call = re.findall("'(.*?)'", scopes)[:-1][-1:], node.op_type
    number = list(node.input).index(given)
    is_layer = re.fullmatch(r"(MatMul|Gemm|Conv)(_[A-Za-z]\w*)?", call) and number in (1, 2)
    last = ("weight", "bias")[number - 1] if is_layer else f"{call}:{'abcdefghi'[min(number, 8)]}"
    # A member of a list repeats the list's name: /layer1/layer1.0/conv1.
    kept = [each for each, after in zip(modules, [*modules[1:], ""]) if not after.startswith(f"{each}.")]
    return ".".join([*filter(None, kept), last]) if modules else ""


def read_model(path: Path, graph: Any) -> Run:
    """A record's `op` is what reads it. Its `scope` is that node's path if its own name is made up."""
    model = _Model(path, graph)
    run = run_of_tensors(path, model.tensors, "name", "onnx")
    for record in run:
        node, given = model.reader_of(record.name)
        if node:
            record.op = node.op_type + " with transB" * bool(_numbers(node).get("transB"))
        if _MADE_UP.match(record.name) or (record.name in model.constants and "." not in record.name):
            record.scope = _place(node, given) if node else ""
        is_unnamed = record.scope is not None or "." not in record.name
        if not node or (is_unnamed and math.prod(record.shape or ()) <= _MOST_SETTINGS):
            record.extra[INCIDENTAL] = True
    return run
