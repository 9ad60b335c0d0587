"""Value: an array with the number by which the writer knows it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import config, core, dtypes

from .link import ENDED, link, missed

_QUIET = ("debug_nans", "debug_infs", "debug_key_reuse", "log_compiles", "explain_cache_misses", "no_tracing")
_PACKED_BY_OTHERS = ("int2", "uint2", "int4", "uint4")
_NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_numbers = itertools.count(1)


class _Thread(threading.local):
    is_ours = False  # JAX is running for us, and not for the program
    is_private = False  # and the function that it runs is one of ours


this_thread = _Thread()


class Value(NamedTuple):
    array: Any
    number: int
    name: str | None = None  # of a weight; empty if it has none
    is_literal: bool = False  # a number that is written in the program


_known: dict[int, tuple[weakref.ref[Any], Value]] = {}  # by the id of the program's array


def is_recording() -> bool:
    return link.reply != ENDED and not this_thread.is_ours


@contextlib.contextmanager
def guarded(what: str) -> Iterator[None]:
    """Keep our own work from the hooks, and its errors from the program."""
    before, this_thread.is_ours = this_thread.is_ours, True
    try:
        yield
    except Exception as error:
        missed(f"{what} could not be recorded ({error!r:.200})")
    finally:
        this_thread.is_ours = before


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Turn off the program's checks and logs, which are not meant for what we compute."""
    with contextlib.ExitStack() as stack:
        for name in _QUIET:
            stack.enter_context(getattr(config, name)(False))
        stack.enter_context(config.transfer_guard("allow"))
        stack.enter_context(np.errstate(all="ignore"))
        yield


_jitted = functools.lru_cache(maxsize=4096)(lambda function: jax.jit(lambda *arrays: function(*arrays)))


def privately(function: Callable[..., Any], *arrays: Any) -> Any:
    """Run a function compiled, in a cache entry of its own.

    One that the program shared could be the very one that is under way, or let it call past the hooks.
    """
    this_thread.is_private = True
    try:
        with config.disable_jit(False):
            return _jitted(function)(*arrays)
    finally:
        this_thread.is_private = False


def concrete(array: Any) -> Any:
    """Return the array behind the tracers of an eager `grad` or `vmap`, or None if there is none yet."""
    while isinstance(array, core.Tracer):
        fields = getattr(type(array), "__slots__", ())
        array = array.primal if "primal" in fields else array.val if "batch_dim" in fields else None
    return array if isinstance(array, (jax.Array, np.ndarray)) else None


def _data(array: Any) -> Any:
    """A key is wrapped anew by each call, around the same integers."""
    return getattr(array, "_base_array", array)


def new_value(array: Any, name: str | None = None) -> Value:
    return Value(array, next(_numbers), name)


def known(array: Any) -> Value | None:
    found = _known.get(id(_data(array)))
    return found[1]._replace(array=array) if found and found[0]() is _data(array) else None


def remember(value: Value) -> Value:
    """Have a later call that is given this array know where it came from."""
    data = _data(value.array)
    if isinstance(data, (jax.Array, np.ndarray)):
        if value.name and isinstance(data, np.ndarray):
            _names_of(value.number).add(value.name)
        key, forget = id(data), _known.pop
        _known[key] = weakref.ref(data, lambda _: forget(key, None)), value._replace(array=None)
    return value


@functools.lru_cache(maxsize=1 << 14)
def _number_of(*contents: Hashable) -> int:
    """A NumPy array goes by its contents, since it can change and JAX converts it on the way."""
    return next(_numbers)


@functools.lru_cache(maxsize=1 << 14)
def _names_of(number: int) -> set[str]:
    """Those of the weights that were NumPy arrays with these contents."""
    return set()


def value_of(array: Any) -> Value:
    """Return the Value of something that the program hands to JAX."""
    found = known(array)
    if isinstance(_data(array), jax.Array):
        return found or remember(new_value(array))
    if not is_tensor(array):
        return new_value(array)
    host, name = on_host(array), found.name if found else None
    if not host.ndim:
        return Value(array, next(_numbers), name, is_literal=host.dtype.kind != "c")
    digest = hashlib.sha256(host.reshape(-1).view("u1")).digest()
    number = _number_of(digest, host.shape, host.dtype)
    if name is None and (names := _names_of(number)):
        name = min(names) if len(names) == 1 else ""
    return Value(array, number, name)


def is_tensor(array: Any) -> bool:
    aval = core.typeof(array)
    return isinstance(aval, core.ShapedArray) and aval.dtype != dtypes.float0


def on_host(array: Any) -> Any:
    """Return its values as a NumPy array. On the CPU that is no copy, and must not be kept."""
    data = _data(array)
    return np.asarray(data, core.typeof(data).dtype, order="C")


def _readable(array: Any) -> Any:
    host = on_host(array)
    if host.dtype.name in _PACKED_BY_OTHERS:
        return host.astype(np.int8)
    is_rare = "float" in host.dtype.name and not host.dtype.name.endswith(("16", "32", "64"))
    return host.astype(np.float32) if is_rare and host.dtype.name not in _NARROW_FLOATS else host


def described(values: Sequence[Value], held: list[Any]) -> list[dict[str, Any]]:
    """Return what the writer needs to read each tensor. Their bytes last as long as `held` does."""
    tensors = []
    for slot, value in enumerate(values):
        if not is_tensor(value.array):
            continue
        tensor: dict[str, Any] = {"slot": slot, "number": value.number, "weight": value.name}
        tensors.append(tensor)
        data = _data(value.array)
        if isinstance(data, jax.Array) and not (data.is_fully_addressable or data.is_fully_replicated):
            tensor["error"] = "a part of it is in another process"
            continue
        held.append(host := _readable(data))
        tensor.update(address=host.ctypes.data, shape=host.shape, dtype=host.dtype.name)
        if value.is_literal:
            tensor["literal"] = host.item()
        elif isinstance(data, jax.Array) and (device := min(data.devices(), key=str)).platform == "gpu":
            tensor["device"] = device.local_hardware_id
    return tensors
