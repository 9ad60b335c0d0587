"""One call through PyTorch's dispatcher, and the names of the enumerations among its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

from dbgext.debugger.host.base import Thread
from dbgext.runtimes.torch.schemas import OperatorSchema

Tensors = list[Optional[int]]  # addresses of tensors or of handles to them; None for one that is absent


class Dispatch(NamedTuple):
    schema: OperatorSchema
    arguments: dict[str, Any]  # all that is no tensor
    inputs: list[tuple[str, int | None]]  # each tensor's parameter, such as "self" or "tensors[1]"
    results: Callable[[Thread], Tensors]  # on return
    error: str | None = None  # why some inputs are missing
