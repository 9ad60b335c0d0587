"""A 64-bit hash that runs at the speed of memory. It is part of the run format, so it must never change.

The bytes are cut into blocks of 4096. Each block is hashed with NH under fixed keys, mixed with its number,
and the results are added. The shims' measure.h computes the same.
"""

from __future__ import annotations

import numpy as np

from dbgext.tensor.decode import Array

_BLOCK = 4096
_MASK = (1 << 64) - 1


def _mix(bits: int) -> int:
    """SplitMix64."""
    bits = bits * 0x9E3779B97F4A7C15 & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


_KEYS = np.array([_mix(number + 1) for number in range(_BLOCK // 8)], "<u8").view("<u4")


def _sum_of_blocks(halves: Array, first: int) -> int:
    """Each row is a block of 32-bit words."""
    keyed = halves + _KEYS[: halves.shape[1]]
    sums = np.multiply(keyed[:, ::2], keyed[:, 1::2], dtype=np.uint64).sum(axis=1)
    return sum(_mix(each + _mix(number)) for number, each in enumerate(sums.tolist(), first + 1))


class Checksum:
    """Takes a tensor's tiles in row-major order."""

    def __init__(self) -> None:
        self._sum = self._blocks = 0
        self._rest = b""

    def add(self, values: Array) -> None:
        data = values.reshape(-1).view("u1")
        if self._rest:
            data = np.concatenate([np.frombuffer(self._rest, "u1"), data])
        if whole := len(data) // _BLOCK:
            self._sum += _sum_of_blocks(data[: whole * _BLOCK].view("<u4").reshape(whole, -1), self._blocks)
            self._blocks += whole
        self._rest = data[whole * _BLOCK :].tobytes()

    def __str__(self) -> str:
        last = np.frombuffer(self._rest + bytes(-len(self._rest) % 8), "<u4")[None]
        return f"{self._sum + (_sum_of_blocks(last, self._blocks) if self._rest else 0) & _MASK:016x}"
