"""Sending an operator to the writer."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import core

from .link import WANTED, link, send
from .plans import opened
from .shadow import Shadow
from .sites import Site
from .values import Value, described


class Ended(Exception):
    """The writer wants no more of this call."""


def _plain(value: Any) -> Any:
    """Return a parameter as JSON can hold it. What has no such form goes by its type."""
    if isinstance(value, (enum.Enum, core.Primitive)):
        return value.name
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        return _plain(value.item())
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    if isinstance(value, (tuple, list)):
        return [*map(_plain, value)]
    if hasattr(opened(value), "eqns"):
        return {"jaxpr": [each.primitive.name for each in opened(value).eqns[:16]]}
    return f"<{type(value).__name__}>"


def report(
    op: str,
    parameters: dict[str, Any],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    site: Site,
    is_opaque: bool = False,
) -> None:
    held: list[Any] = []
    send(
        "operator",
        op=op,
        arguments={name: _plain(each) for name, each in parameters.items()},
        inputs=described(inputs, held),
        outputs=described(outputs, held),
        site=site.described(),
        is_opaque=is_opaque,
    )


class ReportedShadow(Shadow):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[int, Site] = {}  # where each value was made, by its number

    def report(
        self,
        op: str,
        parameters: dict[str, Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        site: Site,
    ) -> None:
        report(op, parameters, inputs, outputs, site)
        self.sites.update((each.number, site) for each in outputs)
        if link.reply != WANTED:
            raise Ended
