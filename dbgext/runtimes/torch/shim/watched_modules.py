"""WatchedModules: a program's modules, which are read again only when they have changed."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from dbgext.capture.feed import CallFeed
from dbgext.capture.sources.python.eager import MOST_ROOTS, WEIGHT_TABLES, Modules, ModuleStyle
from dbgext.capture.sources.shim.writer import Writer
from dbgext.capture.weight_names import WeightNames
from dbgext.native.python import Python, PythonFrame
from dbgext.runtimes import torch
from dbgext.runtimes.torch.shim.codes import Ask
from dbgext.support.errors import DbgextError, UnreadableMemory


class _Snapshot(NamedTuple):
    """A model as it was last read."""

    children: dict[int, list[tuple[str, int]]]  # of each module
    addresses: bytes  # of the words that say which modules and weights it has, and where each weight lies
    contents: tuple[int | None, int, bytes | None]


class WatchedModules(Modules):
    def __init__(self, writer: Writer, feed: CallFeed, python: Python, style: ModuleStyle) -> None:
        super().__init__(feed, python, style)
        self._process, self._channel = writer.process, writer.channel
        self._snapshots: dict[int, _Snapshot] = {}  # by root
        self.latest_root = 0  # whose weights were named last
        self.structures = 0  # counts the changes after which the scopes of old sites may be wrong

    def _call_number(self, call: PythonFrame) -> int | None:
        return super()._call_number(call) or self._channel.ask(0, Ask.OUTERMOST_CALL) or None

    def _words_of(self, module: int) -> Iterator[int]:
        objects = self._objects
        tables = [each for each in self._attributes(module, self._style.children, *WEIGHT_TABLES) if each]
        yield from objects.dict_words(objects.instance_dict(module) or 0, only_of=tables)
        for table in tables:
            yield from objects.dict_words(table)
        for _, weight in self._tables(module, *WEIGHT_TABLES):
            parts = [each.python_object for each in self._parts(weight) if each.path]
            if parts:
                yield from objects.dict_words(objects.instance_dict(weight) or 0)
            for tensor in (weight, *parts):
                if handle := torch.python_handle(self._process, tensor):
                    with contextlib.suppress(DbgextError):
                        yield from torch.placing_words(self._process, handle)

    def _contents(
        self, root: int, names: WeightNames, addresses: bytes
    ) -> tuple[int | None, int, bytes | None]:
        words = bytearray(len(addresses))
        try:
            self._channel.gather(addresses, 8, memoryview(words))
        except UnreadableMemory:  # it has been freed
            return None, names.changes, None
        return self._objects.instance_dict(root), names.changes, bytes(words)

    def _name_weights(self, root: int, names: WeightNames) -> None:
        known, self.latest_root = self._snapshots.get(root), root
        if known and known.contents == self._contents(root, names, known.addresses):
            self._children.update(known.children)  # reading them again would take many round trips
            return
        super()._name_weights(root, names)
        children = {module: self._children_of(module) for _, module in self.tree(root)}
        self.structures += bool(known and known.children != children)
        if len(self._snapshots) > MOST_ROOTS:
            self._snapshots.clear()
        addresses = array("Q", (word for module in children for word in self._words_of(module))).tobytes()
        self._snapshots[root] = _Snapshot(children, addresses, self._contents(root, names, addresses))
