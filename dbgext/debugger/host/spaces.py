"""Addresses in a kernel's own kinds of memory.

An address in shared, local or parameter memory is a small offset that the others have too. So that it can
travel as a plain number, its space is kept in bits that no real address uses.
"""

from __future__ import annotations

GENERIC, REGISTER = "generic", "register"
OWN_SPACES = ("shared", "local", "parameter", "constant", REGISTER)
LARGEST_OFFSET = (1 << 24) - 1
_SHIFT, _FIRST_TAG = 48, 0xD0


def address_in(space: str, offset: int) -> int:
    """Global and managed memory need no mark, since their addresses are generic ones."""
    return offset | _FIRST_TAG + OWN_SPACES.index(space) << _SHIFT if space in OWN_SPACES else offset


def space_and_offset(address: int) -> tuple[str, int]:
    tag = address >> _SHIFT & 0xFF
    if 0 <= tag - _FIRST_TAG < len(OWN_SPACES):
        return OWN_SPACES[tag - _FIRST_TAG], address ^ tag << _SHIFT
    return GENERIC, address


def place_text(address: int) -> str:
    """Return "at 0x7f10", "at 0x400 in shared memory" or "in registers"."""
    space, offset = space_and_offset(address)
    if space == GENERIC:
        return f"at {address:#x}"
    return "in registers" if space == REGISTER else f"at {offset % (1 << _SHIFT):#x} in {space} memory"
