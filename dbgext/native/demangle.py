"""C++ names, demangled by the C++ runtime that every debugger already links."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any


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


def short_name(function: str) -> str:
    """A function's qualified name, without return type, template arguments and parameters."""
    if function.startswith("_Z"):  # too new for the demangler: keep the names that it spells out
        names = (
            found[2][: int(found[1])] for found in re.finditer(r"(?<!\d)(?=(\d+)([a-zA-Z_]\w*))", function)
        )
        return "::".join(dict.fromkeys(name for name in names if len(name) > 1 and "GLOBAL" not in name))[
            :100
        ]
    name = function.replace("(anonymous namespace)::", "")
    name, operator = (*re.split(r"\boperator\b", name, maxsplit=1), "")[:2]
    while (plainer := re.sub(r"<[^<>]*>|\([^()]*\)( const)?|\{[^{}]*\}| ?\[[^\]]*\]", "", name)) != name:
        name = plainer
    name = re.sub(r"[<(].*", "", name).rpartition(" ")[2].removeprefix("::")
    operator = operator if name.endswith("::") or not name else ""  # otherwise it was a template argument
    return name + ("operator" + re.split(r"(?<=.)\(", operator)[0] if operator else "")


def template_name(type_name: str) -> str:
    """`std::__1::vector<float>` as `std::vector`."""
    return re.sub(r"^std::__\w+::", "std::", type_name.partition("<")[0].strip())
