"""The runs of nodes that ggml-cuda may compute with one kernel, as `ggml_cuda_try_fuse` finds them.

A fusion is a run of certain operators whose inner results have no reader outside it. The back end asks more,
of types and layouts. A run that fails there is still kept together, which only makes its record coarser.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.calls import Graph
from dbgext.runtimes.ggml.operators import VIEWS

BACK_ENDS = ("cuda", "hip", "musa")  # these share their source
# Of these, a fusion writes only the part that later nodes read.
PARTLY_WRITTEN = ("ARGSORT", "GATED_DELTA_NET")

_PRODUCT = "(MAT_VEC( MUL)?( ADD)?|MAT_VEC_ID( RESHAPE REPEAT GET_ROWS MUL)?( ADD_ID)?)"
_FUSIONS = re.compile(
    "|".join(
        [
            "(SOFT_MAX|SIGMOID|SOFTPLUS SQRT) RESHAPE( ADD)? ARGSORT VIEW GET_ROWS"
            "( RESHAPE SUM_ROWS CLAMP DIV RESHAPE)?( SCALE)?",
            "ARGSORT VIEW GET_ROWS RESHAPE SOFT_MAX RESHAPE",
            rf"{_PRODUCT}( {_PRODUCT} (SWIGLU|SWIGLU_OAI|GEGLU))?",
            "RMS_NORM MUL( ADD| ROPE( VIEW SET_ROWS)?)?",
            "ROPE VIEW SET_ROWS",
            "ADD ADD",
            "MUL MUL",
            "MUL SIN SQR MUL ADD",
            "SSM_CONV( ADD)? SILU",
            "(SILU|SIGMOID|SOFTPLUS) MUL",
            "RELU SQR",
            "SCALE TANH SCALE",
            f"GATED_DELTA_NET( ({'|'.join(VIEWS)}))+ CPY",
        ]
    )
)
_LONGEST = 13  # nodes
_TOKEN_AXES = {"MUL_MAT": 1, "MUL_MAT_ID": 2}


def _name(graph: Graph, node: Node) -> str:
    """A product is fused only if it is for one token."""
    op = graph.op(node)
    return op.replace("MUL_MAT", "MAT_VEC") if op in _TOKEN_AXES and node.sizes[_TOKEN_AXES[op]] == 1 else op


def fusions(graph: Graph, readers: Mapping[int, set[int]], step_outputs: set[int]) -> Iterator[list[Node]]:
    """Yield every run that may be fused, with its views. They may overlap, since the back end chooses."""
    names = [_name(graph, node) for node in graph.nodes]

    def is_closed(run: list[Node]) -> bool:
        own = {node.address for node in run}
        inner = [node for node in run if graph.op(node) not in VIEWS][:-1]
        return all(
            readers[node.address] & own
            and node.address not in step_outputs
            and (readers[node.address] <= own or graph.op(node) in PARTLY_WRITTEN)
            for node in inner
        )

    for start in range(len(names)):
        if _FUSIONS.match(" ".join(names[start : start + _LONGEST])):
            for end in range(start + 2, min(start + _LONGEST, len(names)) + 1):
                if _FUSIONS.fullmatch(" ".join(names[start:end])) and is_closed(
                    run := graph.nodes[start:end]
                ):
                    yield run
