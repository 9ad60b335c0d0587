"""One run from the folders of several processes."""

from __future__ import annotations

from pathlib import Path

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.run import Run


def _world_size(parts: dict[int, Run]) -> int:
    sizes = (each.info.get("world_size") for part in parts.values() for each in (part, *part.ranks.values()))
    return max((size for size in sizes if isinstance(size, int)), default=0)


def gather(folder: Path, parts: dict[int, Run], is_whole: bool) -> Run:
    """`is_whole` is False for the processes inside one rank's folder.

    Ranks keep their numbers. The Nth other process inside rank R becomes R + N * the number of ranks.
    """
    size = _world_size(parts)
    span, flat = max(size, max(parts) + 1), {n: part for n, part in parts.items() if not part.ranks}
    for outer, part in parts.items():
        for inner, each in part.ranks.items():
            number = inner if each.path.name.startswith("rank_") else outer + inner * span
            while number in flat:
                number += span
            flat[number] = each
    run = Run.of_ranks(folder, dict(sorted(flat.items())))
    found = sum(part.part_kind == "rank" for part in flat.values())
    if is_whole and found < size:
        run.gaps.append(Gap(f"only {found} of {size} ranks were recorded", GapCode.NO_RANK))
    return run
