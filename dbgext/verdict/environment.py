"""How the machines, libraries and settings of two runs differ."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterable
from typing import Any, NamedTuple

from dbgext.runs.record import Record

# Processors differ in dozens of flags that no kernel chooses by.
_NUMERIC_FLAG = re.compile(r"avx|sse|amx|fma|f16c|vnni|asimd|sve|sme(?!p)|neon|bf16|i8mm|fphp")
_VNNI = re.compile(r"vnni|amx|avx10|avx512_core_(bf16|fp16)", re.IGNORECASE)
_ISA_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


class Difference(NamedTuple):
    what: str
    actual: str | None  # None where that side does not have it
    reference: str | None


def _section(parent: Any, key: str) -> dict[str, Any]:
    """run.json may come from anywhere, so whatever is malformed counts as missing."""
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _flags(environment: dict[str, Any]) -> set[str] | None:
    flags = environment.get("isa")
    return (
        {flag for flag in map(str, flags) if _NUMERIC_FLAG.search(flag)} if isinstance(flags, list) else None
    )


def _library_differences(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterable[Difference]:
    def describe(libraries: dict[str, Any], name: str, with_build: bool) -> str | None:
        if name not in libraries:
            return None
        version, build = (_section(libraries, name).get(key) for key in ("version", "build_id"))
        words = [str(version or ""), f"build {str(build)[:12]}" if build and with_build else ""]
        return " ".join(filter(None, words)) or "loaded"

    for name in sorted(ours.keys() | theirs.keys()):
        with_build = describe(ours, name, False) == describe(theirs, name, False)
        with_build &= all(_section(side, name).get("build_id") for side in (ours, theirs))
        yield Difference(name, describe(ours, name, with_build), describe(theirs, name, with_build))


def _text(value: Any) -> str | None:
    if isinstance(value, list):
        return shlex.join(map(str, value))
    return None if value is None else str(value)


def environment_differences(our_info: dict[str, Any], their_info: dict[str, Any]) -> list[Difference]:
    """Only what both runs recorded, since a missing section is not a difference."""
    ours, theirs = _section(our_info, "environment"), _section(their_info, "environment")
    found = []
    if "settings" in ours and "settings" in theirs:
        first, second = _section(ours, "settings"), _section(theirs, "settings")
        found += [
            Difference(name, _text(first.get(name)), _text(second.get(name)))
            for name in sorted({*first, *second})
        ]
    our_flags, their_flags = _flags(ours), _flags(theirs)
    if our_flags is not None and their_flags is not None:
        only = (our_flags - their_flags, their_flags - our_flags)
        found.append(Difference("ISA", *(" ".join(sorted(flags)) or None for flags in only)))
    for key in ("cpu", "threads", "cpus", "kernel"):
        if ours.get(key) is not None and theirs.get(key) is not None:
            found.append(Difference(key, _text(ours[key]), _text(theirs[key])))
    if "libraries" in ours and "libraries" in theirs:
        found += _library_differences(_section(ours, "libraries"), _section(theirs, "libraries"))
    if our_info.get("command") and their_info.get("command"):
        found.append(Difference("command", _text(our_info["command"]), _text(their_info["command"])))
    return [difference for difference in found if difference.actual != difference.reference]


def precision_differences(our_info: dict[str, Any], their_info: dict[str, Any]) -> list[str]:
    """Return a remark if two runs on a GPU have different settings."""
    ours, theirs = _section(our_info, "precision"), _section(their_info, "precision")
    texts = [
        f"{name} is {'on' if value else 'off'}, and {'on' if theirs[name] else 'off'} in the reference"
        for name, value in ours.items()
        if bool(theirs.get(name, value)) != bool(value)
    ]
    return [f"the precision settings differ: {'; '.join(texts)}"] if texts else []


def implementation_differences(pairs: Iterable[tuple[Record, Record]]) -> list[Difference]:
    counts = collections.Counter(
        (ours.op, ours.implementation, theirs.implementation)
        for ours, theirs in pairs
        if ours.role == "output" and ours.implementation and theirs.implementation
        if ours.op == theirs.op
        or ours.implementation != ours.op  # or it only repeats that the operators differ
    )
    return [
        Difference(f"{op} kernel" + (f" (x{count})" if count > 1 else ""), actual, reference)
        for (op, actual, reference), count in counts.items()
        if actual != reference
    ]


def why_no_vnni(info: dict[str, Any], implementation: str) -> str | None:
    """The evidence that an x86 int8 kernel had to add its products in 16 bits."""
    if _VNNI.search(implementation):
        return None
    environment = _section(info, "environment")
    settings = _section(environment, "settings")
    for name in _ISA_CAPS:
        cap = str(settings.get(name, ""))
        if re.match(r"sse|avx", cap, re.IGNORECASE) and not _VNNI.search(cap):
            return f"{name}={cap} rules out VNNI"
    flags = _flags(environment) or set()
    if any(flag.startswith(("sse", "avx")) for flag in flags) and not any(map(_VNNI.search, flags)):
        return "this CPU has no VNNI"
    return None
