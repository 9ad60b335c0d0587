"""Weight and Match: one tensor of a checkpoint, and two that correspond."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property

from dbgext.runs.checkpoints import INCIDENTAL
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS, DType
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor
from dbgext.verdict.checkpoints.forms import SLAB_ELEMENTS, Form, Shape, in_form, is_regrouping, squeezed

_COMPUTED = re.compile(r"(inv_freq|rope_freqs\.weight|masked_bias)$")


@dataclass(eq=False)
class Weight:
    run: Run
    record: Record
    derived: Tensor | None = None  # its values once they are changed as the other side's converter does
    is_constant: bool = False  # this and the next are known once it has been probed
    is_mask: bool = False

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def place(self) -> str:
        """The name that tells where it is in the model, which is empty if an exporter made it up."""
        return self.name if self.record.scope is None else self.record.scope

    @property
    def shape(self) -> Shape:
        return self.record.shape or ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return DTYPES[self.record.dtype or ""]

    @cached_property
    def is_quantised(self) -> bool:
        tensor = self.stored()
        return tensor.dtype in GGML_BLOCKS or (
            isinstance(tensor, ViewTensor) and tensor.view.scale is not None
        )

    @property
    def is_incidental(self) -> bool:
        """Whether it is not learned, so that a converter may drop it or compute it: an index, a mask."""
        is_index = self.dtype.name == "int64" or (not self.dtype.eps and len(squeezed(self.shape)) == 1)
        is_computed = self.is_mask or _COMPUTED.search(self.name) is not None
        return is_index or is_computed or not self.size or INCIDENTAL in self.record.extra

    def stored(self) -> Tensor:
        return self.derived or self.run.tensor(self.record)

    def open(self) -> Tensor:
        tensor = self.stored()
        return ArrayTensor(tensor.read(), tensor.dtype) if self.size <= SLAB_ELEMENTS else tensor


@dataclass(eq=False)
class Match:
    ours: Weight
    theirs: Weight
    formed: Weight  # the one of the two that, in `form`, is like the other
    form: Form
    distance: float  # this and the next are estimates from a few elements
    correlation: float
    is_symmetric: bool = False  # another form fits as well

    @property
    def plain(self) -> Weight:
        return self.theirs if self.formed is self.ours else self.ours

    @property
    def shapes_fit(self) -> bool:
        return is_regrouping(self.form.shape, self.plain.shape)

    def arranged(self, weight: Weight, tensor: Tensor) -> Tensor:
        """Return a tensor of one of the two weights' shape, in the order and shape that they share."""
        return in_form(tensor, self.form, self.plain.shape) if weight is self.formed else tensor

    def open(self) -> tuple[Tensor, Tensor]:
        return self.arranged(self.ours, self.ours.open()), self.arranged(self.theirs, self.theirs.open())
