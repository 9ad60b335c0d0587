"""Which elements of their target the operators write that take an index or a mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from dbgext.tensor.source import Tensor

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array


def _index_put(tensors: Mapping[str, Tensor]) -> tuple[Any, ...]:
    given = {int(name[8:-1]): each.read() for name, each in tensors.items() if name.startswith("indices[")}
    given = {n: index.astype(bool) if index.dtype.name == "uint8" else index for n, index in given.items()}
    return tuple(given.get(n, slice(None)) for n in range(max(given, default=-1) + 1))


def marker_for(
    op: str, arguments: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Callable[[Array], None] | None:
    """A function that sets the written elements in an array of the target's shape. None if all are."""
    import numpy as np

    def along_an_axis(marks: Array) -> None:
        np.moveaxis(np.atleast_1d(marks), arguments["dim"], 0)[tensors["index"].read()] = True

    def scattered(marks: Array) -> None:
        index = np.atleast_1d(tensors["index"].read())
        places: list[Array] = list(np.indices(index.shape, sparse=True))
        places[arguments["dim"]] = index
        np.atleast_1d(marks)[tuple(places)] = True

    def masked(marks: Array) -> None:
        marks |= tensors["mask"].read().astype(bool)

    def indexed(marks: Array) -> None:
        marks[_index_put(tensors)] = True

    markers: dict[str, Callable[[Array], None]] = {
        **dict.fromkeys(("index_put_", "_index_put_impl_"), indexed),
        **dict.fromkeys(("index_copy_", "index_fill_", "index_add_", "index_reduce_"), along_an_axis),
        **dict.fromkeys(("scatter_", "scatter_add_", "scatter_reduce_"), scattered),
        **dict.fromkeys(("masked_fill_", "masked_scatter_"), masked),
        "put_": lambda marks: np.put(marks, tensors["index"].read(), True),
        "fill_diagonal_": lambda marks: np.fill_diagonal(marks, True, bool(arguments.get("wrap"))),
    }
    return markers.get(op)
