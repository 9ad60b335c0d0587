"""Reading a pickle without running it. Each name in it becomes a class that only keeps what it is given."""

from __future__ import annotations

import pickle
from typing import IO, Any


class Inert:
    """Stands for the result of calling `name`, which is never imported."""

    name = ""
    arguments: tuple[Any, ...]
    members: dict[Any, Any]  # what the pickle put in it, as into a dictionary or a list
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Inert:
        made = super().__new__(cls)
        made.arguments, made.members = arguments, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.members[key] = value

    def append(self, value: Any) -> None:
        self.members[len(self.members)] = value


class Storage(Inert):
    """A reference to bytes outside the pickle."""


class InertUnpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin-1")  # as NumPy's arrays from Python 2 need
        self.storages: list[Storage] = []

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Named", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the old format keeps a class together with its source
            return reference[1]
        storage = Storage(*reference[1:])
        assert isinstance(storage, Storage)
        self.storages.append(storage)
        return storage
