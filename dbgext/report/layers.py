"""Each layer's cosine similarity, by which quantised runs are usually judged."""

from __future__ import annotations

from collections.abc import Iterator

from dbgext.support.errors import printable
from dbgext.vendors.nnie.layers import first_sharp_drop, layer_cosines
from dbgext.verdict.result import Comparison


def layer_lines(result: Comparison) -> Iterator[str]:
    cosines, drop = layer_cosines(result.pairs), first_sharp_drop(result.pairs)
    names = [
        pair.actual + ("" if pair.actual == pair.reference else f" = {pair.reference}") for pair in cosines
    ]
    width = min(max(map(len, ["layer", *names])), 80)
    yield f"  {'layer':{width}}  cosine"
    for name, (pair, cosine) in zip(names, cosines.items()):
        mark = "  <- first sharp drop" if pair is drop else "" if pair.same else "  wrong"
        yield printable(f"  {name:{width}}  {'-' if cosine is None else f'{cosine:.6f}'}{mark}")
