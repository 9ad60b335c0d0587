"""The names of each Paddle operator's tensors and attributes, which a kernel knows only by position."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple


class Signature(NamedTuple):
    """One line of signatures.txt, after the operator's or kernel's name."""

    inputs: tuple[str, ...]  # the kernel's
    attributes: tuple[str, ...]
    outputs: tuple[str, ...]
    operands: tuple[str, ...]  # the operator's input tensors, of which the kernel may take only some
    scalars: tuple[str, ...]  # attributes that are one number even when they come as a tensor
    extras: tuple[str, ...]  # attributes that a oneDNN kernel gets through its context


def plain_name(op: str) -> str:
    """Without the dialect, and without the underscore of an operator that works in place."""
    return op.rpartition(".")[2].rstrip("_")


@functools.cache
def _signatures() -> dict[str, Signature]:
    found = {}
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines()[1:]:
        name, *fields = line.split("|")
        signature = Signature(*(tuple(each.split()) for each in fields))
        found[name] = signature._replace(operands=signature.operands or signature.inputs)
    return found


def signature_of(op: str, inputs: int, attributes: int, outputs: int) -> Signature | None:
    """None unless the running kernel takes as many of each as the table says.

    `op` has its dialect in front, or "kernel." if only the kernel's name is known.
    """
    found = _signatures().get(op.rstrip("_")) or _signatures().get(plain_name(op))
    return found if found and tuple(map(len, found[:3])) == (inputs, attributes, outputs) else None
