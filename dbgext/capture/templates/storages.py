"""Storages: the edges of repeated calls, from the storage that each tensor lies in and its epoch.

An epoch changes when a storage is used again, or is written outside an operator. What repeated calls make is
kept in a journal, which the recorder gets only when it needs that memory's history for some other call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.capture.history import Region
from dbgext.capture.recorder import Recorder
from dbgext.capture.regions import fingerprint
from dbgext.capture.templates.lines import Edge
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

_MOST_STORAGES = 1 << 15
_MOST_VIEWS = 256  # of one storage


def layout_of(view: TensorView) -> str:
    """Return all of a view but its address, as a key that is quick to look up."""
    return f"{view.dtype.name} {view.offset} {view.allocation_size} {view.shape} {view.strides}"


class Made(NamedTuple):
    """An output of a call, wherever it lies."""

    call: Call
    view: TensorView
    layout: str
    is_alias: bool
    is_in_place: bool


class Storage:
    __slots__ = ("edges", "epoch", "era", "first", "journal", "producers")

    def __init__(self, epoch: int, era: int | None = None, first: str | None = None) -> None:
        self.epoch = epoch
        self.era = era  # in which `producers` holds
        self.first = first  # the layout of the call that allocated it, if nothing has written it since
        self.producers: dict[Hashable, int] = {}  # by handle and layout, or by layout for any other handle
        self.edges: dict[Hashable, str] = {}  # by handle and layout, as the recorder wrote them
        self.journal: list[tuple[Made, int, int]] = []  # with a handle and a seq


class Storages:
    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        self._flow, self._memory = recorder.flow, memory
        self._storages: dict[int, Storage] = {}  # by address
        self._era = 0
        recorder.recording.remembered["storages"] = lambda: [
            edge for storage in self._storages.values() for edge in storage.edges.values()
        ]

    def age(self) -> None:
        """From now on, take the edges to what has been made so far only as the recorder writes them."""
        self._era += 1

    def forget_edges(self) -> None:
        self.age()
        for storage in self._storages.values():
            storage.edges.clear()

    def edge(self, address: int, epoch: int, handle: int, layout: str) -> Edge | None:
        """Return a tensor's edge, or None if only the recorder can tell it."""
        storage = self._storages.get(address)
        if storage is None or storage.epoch != epoch:
            return None
        if storage.era != self._era:
            return storage.edges.get((handle, layout))
        producer = storage.producers.get((handle, layout))
        return storage.producers.get(layout) if producer is None else producer

    def note_edge(self, address: int, epoch: int, handle: int, layout: str, edge: str) -> None:
        """Keep an edge that holds for as long as the storage has its present values."""
        storage = self._storages.get(address)
        if storage is None or storage.epoch != epoch:
            storage = self._add(address, Storage(epoch))
        if storage.era != self._era and len(storage.edges) < _MOST_VIEWS:
            storage.edges[handle, layout] = edge

    def takes_more(self, address: int) -> bool:
        """Return whether a repeated call may view or change a storage that has an edge."""
        storage = self._storages[address]
        return storage.era == self._era and max(len(storage.producers), len(storage.journal)) < _MOST_VIEWS

    def note_output(self, made: Made, address: int, epoch: int, handle: int, seq: int) -> Storage | None:
        """Return the storage, unless this is a view of one whose contents are not known."""
        layout = made.layout
        if not (made.is_alias or made.is_in_place):
            storage = self._add(address, Storage(epoch, self._era, layout))
            storage.producers[layout] = seq
            return storage
        known = self._storages.get(address)
        if made.is_in_place:
            storage = self._add(address, Storage(epoch, self._era))
            storage.producers[layout] = seq
            storage.journal = known.journal if known and known.epoch == epoch else []
            return storage
        if known is None or known.epoch != epoch or len(known.producers) >= _MOST_VIEWS:
            self.forget([address])
            return None
        known.producers[handle, layout] = seq
        if known.first is not None and layout != known.first:
            known.producers[layout] = seq
        known.edges.clear()
        return known

    def _add(self, address: int, storage: Storage) -> Storage:
        storages = self._storages
        if storages.pop(address, None) is None and len(storages) >= _MOST_STORAGES:
            self.forget(list(storages)[: _MOST_STORAGES // 2])
        storages[address] = storage
        return storage

    def forget(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            if storage := self._storages.pop(address, None):
                for made, _, _ in storage.journal:
                    if made.is_in_place:
                        self._forget_writes(dataclasses.replace(made.view, address=address), storage.epoch)

    def _forget_writes(self, view: TensorView, epoch: int) -> None:
        """Keep the recorder from naming a write that a lost one has overwritten. Other epochs' stay."""
        history, region = self._flow.history, Region(view)
        if any(each.fingerprint == epoch for each in history.writes_around(region)):
            history.forget(region)

    def catch_up(self, address: int, epoch: int | None) -> None:
        """Tell the recorder what has been made in a storage that it is about to look at."""
        storage = self._storages.get(address)
        if storage and storage.journal and storage.epoch == epoch:
            for made, handle, seq in storage.journal:
                view = dataclasses.replace(made.view, address=address)
                found = Operand(0, view, handle=handle, is_alias=made.is_alias)
                self._flow.output(made.call, found, seq, self._memory)
            storage.journal.clear()

    def hand_over(self, operands: list[Operand]) -> list[Operand]:
        """Leave tensors to the recorder, which may give them new records. Return them."""
        for view in (each.view for each in operands if each.view and each.view.size):
            self.catch_up(view.address, fingerprint(self._memory, *view.byte_range()))
            self._storages.pop(view.address, None)
        return operands
