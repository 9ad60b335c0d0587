"""A floating-point trap as text."""

from __future__ import annotations

from dbgext.errors import printable
from dbgext.native.demangle import short_name
from dbgext.probes.fpe import Site, Trap

_MEANINGS = {
    "invalid": "invalid operation",
    "divzero": "division by zero",
    "denormal": "denormal operand",
    "inexact": "inexact result",
}
_MAX_SITES = 8


def _site_text(site: Site) -> str:
    function = short_name(site.place.function or "") or "unnamed code"
    where = f"at {site.place.source}" if site.place.source else f"in {site.module or 'generated code'}"
    return printable(f"{function} {where}")


def trap_text(trap: Trap) -> str:
    exception = " and ".join(_MEANINGS.get(kind, kind) for kind in trap.kinds)
    lines = [
        f"fpe-trap: {exception} in {_site_text(trap.sites[0])} (thread {trap.thread})",
        f"  {trap.pc:#x}: {trap.instruction.text}",
        *(f"  from {_site_text(site)}" for site in trap.sites[1:_MAX_SITES]),
    ]
    if trap.is_late:
        lines.append("  An x87 trap arrives late: the instruction above raised it, not the one that stopped.")
    if trap.can_resume:
        lines.append("  `fpe-trap skip` or `continue` goes on with the IEEE result.")
    else:
        lines.append("  This instruction cannot be repeated exactly, so `continue` delivers SIGFPE.")
    return "\n".join(lines)
