"""The graph that Inductor compiled, from the text that it keeps beside the generated code."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Union

from dbgext.runtimes.torch.compiled.places import Places

_PLACE = re.compile(r"# .*?File: (.+?):(\d+) in \S+, code: (.*)")
_ASSIGNMENT = re.compile(r'(\w+)(?:: "([^"]*)")? = ([^;]*)')
_OPERATOR = re.compile(r"(?:torch\.ops\.\w+\.(\w+)|[\w.]*?(\w+))(?:\.\w+)?\(")
_VARIABLE = re.compile(r"(?<![\w.'\"])[A-Za-z_]\w*(?![\w.(]| ?=)")
_ONLY_NUMBERS = re.compile(r"\(\w+((?:, -?\d+)+)\)$")
_KEYWORD = re.compile(r"'(\w+)': (\w+)")
USERS_KERNEL = "triton_kernel_wrapper_mutation"  # it writes into nodes that come before it
_ITEM = "getitem"
_VIEWS = (
    _ITEM, "alias", "as_strided", "detach", "diagonal", "expand", "permute", "reshape", "select", "slice",
    "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold", "unsqueeze", "view",
)  # fmt: skip
_REDUCTIONS = (
    "amax", "amin", "any", "argmax", "argmin", "max", "mean", "min", "prepare_softmax_online", "prod", "sum",
    "var", "var_mean",
)  # fmt: skip

Index = tuple[Union[int, slice], ...]


@dataclass(eq=False)
class Node:
    place: int  # in the graph's order
    op: str  # empty for one of the graph's inputs
    inputs: list[Node]
    source: str | None = None
    numbers: tuple[int, ...] = ()  # its other arguments, if all are whole numbers
    named: dict[str, Node] = field(default_factory=dict)  # a user's kernel's tensors, by parameter

    @property
    def is_view(self) -> bool:
        return self.op in _VIEWS

    @property
    def is_reduction(self) -> bool:
        return self.op in _REDUCTIONS

    @property
    def base(self) -> Node:
        """What it is a view of, or a result of."""
        node = self
        while node.inputs and node.is_view:
            node = node.inputs[0]
        return node

    @property
    def cuts(self) -> list[Index]:
        """The indices that take it from its base, one after another; none if it is any other view."""
        node, found = self, list[Index]()
        while node.op in ("slice", "select") and len(node.numbers) > 1 and node.numbers[0] >= 0:
            axis, *bounds = node.numbers
            part = bounds[0] if node.op == "select" else slice(*[*bounds, None][:3])
            node, found = node.inputs[0], [(*[slice(None)] * axis, part), *found]
        return [] if node.is_view else found


class Graph(NamedTuple):
    nodes: dict[str, Node]  # by name, in order; sizes are left out
    outputs: list[Node | None]


def parse_graph(text: str, places: Places) -> Graph:
    nodes: dict[str, Node] = {}
    source = None
    for line in map(str.strip, text.splitlines()):
        if line.startswith("def forward("):
            names = re.findall(r'(\w+): "(?!Sym\()', line)
            nodes = {name: Node(place, "", []) for place, name in enumerate(names)}
        elif found := _PLACE.match(line):
            source = places.present(found[1], int(found[2]), found[3].strip())
        elif line.startswith("# No stacktrace"):
            source = None
        elif line.startswith("return "):
            return Graph(nodes, [nodes.get(name) for name in re.findall(r"[^\s,()\[\]]+", line)[1:]])
        elif (found := _ASSIGNMENT.match(line)) and not (found[2] or "").startswith("Sym("):
            inputs = [nodes[name] for name in _VARIABLE.findall(found[3]) if name in nodes]
            listed = _ONLY_NUMBERS.search(found[3])
            numbers = tuple(map(int, listed[1].split(",")[1:])) if listed else ()
            called = _OPERATOR.match(found[3])
            op = (called[1] or called[2]) if called else _ITEM if inputs else ""
            keywords = _KEYWORD.findall(found[3]) if op == USERS_KERNEL else []
            named = {key: nodes[name] for key, name in keywords if name in nodes}
            nodes[found[1]] = Node(len(nodes), op, inputs, source, numbers, named)
    return Graph(nodes, [])
