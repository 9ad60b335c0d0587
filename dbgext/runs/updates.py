"""Update: one step of an optimiser, as the lines of updates.jsonl give it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dbgext.runs.checked_json import split_fields
from dbgext.runs.operators import argument_value
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import check_shape

UPDATES = "updates.jsonl"
UNNAMED = "parameter "  # begins the name of one that no model has
KNOWN_OPTIMISERS = ("SGD", "Adam", "AdamW")  # dbgext has their formulas
TENSORS = ("before", "gradient", "after")
RUNNING = ("first_checksum", "checksum", "gradients", "writes", "changes")


@dataclass
class Parameter:
    """What one update did to one parameter."""

    update: int
    step: int
    start: int  # the seq of the first record after the update began
    name: str
    source: str | None = None  # the user's line that began it
    settings: dict[str, Any] | None = None  # None if no optimiser held it, and empty for one written by hand
    dtype: str | None = None
    before: int | None = None  # these three are seqs
    gradient: int | None = None
    after: int | None = None
    is_frozen: bool | None = None
    has_gradient: bool | None = None
    is_carried: bool | None = None  # the gradient was added to the one that an earlier update used
    has_master: bool | None = None  # the optimiser updates a copy of it that is no model's parameter
    is_written: bool | None = None
    is_shard: bool | None = None
    shape: tuple[int, ...] | None = None  # of all shards together, if they follow each other by rank
    parts: dict[str, Any] | None = None  # of a flat parameter, by name: the first index, and then the shape
    # The rest sum up the whole recording, since a watch drops its older updates.
    first_checksum: str | None = None
    checksum: str | None = None
    gradients: int = 0  # the updates at which it had one
    writes: int = 0  # those that wrote it, with a learning rate other than 0
    changes: int = 0  # those that changed it, or may have

    @property
    def loss_scale(self) -> float:
        """The factor that is still in the gradient, and that a fused optimiser takes out itself."""
        scale = (self.settings or {}).get("grad_scale")
        return scale if isinstance(scale, float) and scale else 1.0

    def to_json(self) -> dict[str, Any]:
        return {key: argument_value(value) for key, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Parameter:
        """Raises ValueError for anything that is not well formed."""
        found = cls(**split_fields(cls, data)[0])
        try:
            check_shape(found.shape or ())
        except DbgextError as error:
            raise ValueError(error.cause) from None
        for part in (found.parts or {}).values():
            is_counts = type(part) is list and part and all(type(each) is int and each >= 0 for each in part)
            if not is_counts or part[0] + math.prod(part[1:]) > math.prod(found.shape or ()):
                raise ValueError("a part does not lie in its parameter")
        return found


class Update(NamedTuple):
    number: int
    step: int
    start: int
    parameters: dict[str, Parameter]


def updates_of(lines: Iterable[Parameter]) -> list[Update]:
    groups = itertools.groupby(lines, lambda each: (each.update, each.step, each.start))
    return [Update(*key, {each.name: each for each in group}) for key, group in groups]
