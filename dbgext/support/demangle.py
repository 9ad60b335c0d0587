"""C++ names, demangled by the C++ runtime that every debugger already links."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

_NAME_LENGTH = re.compile(r"(?<![ST])\d+(?=[a-zA-Z_])")
_MAX_NAMES = 6
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")  # differs from build to build


@functools.cache
def _demangler() -> Any:
    try:
        function = ctypes.CDLL(None)["__cxa_demangle"]
    except AttributeError:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    return function


def demangle_type(mangled: str) -> str | None:
    address = _demangler()(mangled.encode("utf-8", "replace"), None, None, None)
    if not address:
        return None
    name = ctypes.string_at(address).decode("utf-8", "replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name


def demangle(symbol: str) -> str:
    return (demangle_type(symbol) or symbol) if symbol.startswith("_Z") else symbol


def _spelled_names(mangled: str) -> str:
    """The first names in a symbol that is too new for the demangler."""
    names, position = [], 0
    while found := _NAME_LENGTH.search(mangled, position):
        position = found.end() + int(found[0])
        names.append(mangled[found.end() : position])
    return "::".join([name for name in names if "GLOBAL" not in name][:_MAX_NAMES]) or mangled


def short_name(function: str) -> str:
    """A function's qualified name, without return type, template arguments and parameters."""
    if function.startswith("_Z"):
        return _spelled_names(function)
    name = _RUST_HASH.sub("", function.replace("(anonymous namespace)::", ""))
    name, operator = (*re.split(r"\boperator\b", name, maxsplit=1), "")[:2]
    while (plainer := re.sub(r"<[^<>]*>|\([^()]*\)( const)?|\{[^{}]*\}| ?\[[^\]]*\]", "", name)) != name:
        name = plainer
    name = re.sub(r"[<(].*", "", name).rpartition(" ")[2].removeprefix("::")
    operator = operator if name.endswith("::") or not name else ""  # otherwise it was a template argument
    return name + ("operator" + re.split(r"(?<=.)\(", operator)[0] if operator else "")


@functools.lru_cache(maxsize=1024)
def template_name(type_name: str) -> str:
    """`std::__1::vector<float>` as `std::vector`."""
    while (plainer := re.sub(r"<[^<>]*>", "", type_name)) != type_name:
        type_name = plainer
    return re.sub(r"^std::__\w+::", "std::", type_name.replace("(anonymous namespace)::", "").strip())


def template_arguments(type_name: str) -> list[str]:
    """`A<B<int, 2>, 3>` has `B<int, 2>` and `3`."""
    arguments, depth = [""], 0
    for character in type_name.partition("<")[2]:
        depth += (character in "<(") - (character in ">)")
        if depth < 0:
            break
        if character == "," and depth == 0:
            arguments.append("")
        else:
            arguments[-1] += character
    return [each.strip() for each in arguments if each.strip()]


def template_numbers(type_name: str) -> list[int]:
    """The arguments that are integers, however the compiler spelled them."""
    found = (re.fullmatch(r"(?:\(.*\))?(-?\d+)[uUlL]*", each) for each in template_arguments(type_name))
    return [int(each[1]) for each in found if each]
