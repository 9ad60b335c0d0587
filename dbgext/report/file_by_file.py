"""A verdict for each file, with the line prefixes that scripts around precision_compare.py look for."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from dbgext.support.errors import printable
from dbgext.vendors.infinitrain.file_by_file import verdict_of
from dbgext.verdict.result import Comparison


def verdict_lines(result: Comparison, lists_passes: bool) -> Iterator[str]:
    counts: collections.Counter[str] = collections.Counter()
    for pair in result.pairs:
        verdict, metrics = verdict_of(pair), pair.result.metrics
        counts[verdict] += 1
        if lists_passes or not pair.same:
            yield printable(f"{verdict}: {pair.actual}")
            if metrics:
                yield f"  max_abs={metrics.abs_error:.2e} max_rel={metrics.rel_error:.2e}"
            yield from (printable(f"  {text}") for text in (*pair.evidence, *pair.remarks))
    alone = collections.Counter(item.side for item in result.unmatched)
    for item in result.unmatched:
        yield printable(f"only in {'dir1' if item.side == 'actual' else 'dir2'}: {item.name}")
    if result.first:
        yield printable(f"first wrong: {result.first.actual}")
    yield from (printable(f"note: {note}") for note in result.notes)
    yield f"Summary: {counts['PASS']} passed, {counts['FAIL']} failed, {counts['ERROR']} errors"
    yield f"Missing: {alone['actual']} in dir1 only, {alone['reference']} in dir2 only"
