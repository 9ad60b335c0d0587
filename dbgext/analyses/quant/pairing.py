"""Pairing a quantised run's tensors with the float run's, before their scales are known."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbgext.analyses.quant.sampling import sample_of
from dbgext.analyses.quant.selection import has_values, is_codes, is_conversion, is_float, without_setup
from dbgext.numerics.derived import Mapped
from dbgext.runs.graph import Graph
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.vendors.nnie.layers import is_quantised, layer_links, with_layer_rules
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement
from dbgext.verdict.pairing.mapping import Rule
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.side import Side, is_move, size_of

_SAMPLES = 8192
_RELATED = 0.7  # a correlation that different layers seldom reach
_FAINT = 0.2
_MENDED = 0.05  # of an error, if no more is left one layer on
_REACH = 8  # float tensors before a conversion's place


class Link(NamedTuple):
    record: Record  # the quantised run's
    float_record: Record
    quantised: Tensor
    floats: Tensor  # in the quantised tensor's shape


def _standardised(run: Run, records: Sequence[Record]) -> Run:
    """Return some records with mean 0 and deviation 1, so that codes look like their floats."""

    @functools.cache
    def moments(seq: int) -> tuple[float, float]:
        sample = sample_of(run.tensor(by_seq[seq]), _SAMPLES)
        sample = sample[np.isfinite(sample)]
        return (float(sample.mean()), float(sample.std()) or 1.0) if sample.size else (0.0, 1.0)

    def opener(record: Record) -> Tensor:
        mean, deviation = moments(record.seq)
        tensor = run.tensor(by_seq[record.seq])
        return Mapped(tensor, lambda values, _: (values.astype(float) - mean) / deviation, DTYPES["float64"])

    by_seq = {record.seq: record for record in run}
    bare = [replace(each.unmeasured(), file=each.file or each.name) for each in records]
    # Edges would lead through the conversions, which have no part in the pairing.
    return Run(run.path, bare, opener, run.info, graph=Graph(replace(each, inputs=[]) for each in run.graph))


def correlation(link: Link) -> float:
    values, codes = sample_of(link.floats, _SAMPLES), sample_of(link.quantised, _SAMPLES)
    keep = np.isfinite(values) & np.isfinite(codes)
    return float(np.nan_to_num(np.corrcoef(values[keep], codes[keep])[0, 1])) if keep.sum() > 2 else 0.0


def _errors(link: Link) -> tuple[float, float]:
    """Return the absolute and the relative error of a sample."""
    values = sample_of(link.floats, _SAMPLES)
    error = np.sqrt(np.square(sample_of(link.quantised, _SAMPLES) - values).mean())
    return error, error / np.sqrt(np.square(values).mean())


def _subjects(run: Run) -> list[Record]:
    records = without_setup(run, Side(run).subjects)
    return [each for each in records if has_values(each) and (is_float(each) or is_codes(each))]


class Pairer:
    def __init__(self, floats: Run, quantised: Run) -> None:
        self._runs = quantised, floats
        self._ours = _subjects(quantised)
        self._theirs = list(filter(is_float, _subjects(floats)))
        self._places = {record.seq: place for place, record in enumerate(self._theirs)}
        self._standard = _standardised(quantised, self._ours), _standardised(floats, self._theirs)
        self._prober = Prober(*self._standard)

    def link(self, ours: Record, theirs: Record, arrangement: Arrangement | None = None) -> Link | None:
        """Return two records' values in one shape, or None if they differ in size or cannot be read."""
        if size_of(ours) != size_of(theirs) or not (has_values(ours) and has_values(theirs)):
            return None
        if arrangement is None:
            is_aligned = ours.shape == theirs.shape
            arrangement = AS_IT_IS if is_aligned else self._prober.whole(ours, theirs).arrangement
        with contextlib.suppress(DbgextError):
            return Link(
                ours, theirs, *arrangement.applied(self._runs[0].tensor(ours), self._runs[1].tensor(theirs))
            )
        return None

    def _aligned(self, rules: Sequence[Rule]) -> tuple[dict[int, Link], Collection[int]]:
        """Return the links of the layers by seq, and the records that the user left out."""
        options = Options(rules=rules)
        if is_quantised(self._runs[0]):
            options = with_layer_rules(options, layer_links(*self._runs, options), self._runs)
        named = {rule.actual for rule in options.rules} | {each.name for each in self._theirs}
        layers = [
            each for each in self._standard[0] if not is_conversion(each) or {each.name, each.file} & named
        ]
        pairing = pair_runs(
            Side(replace(self._standard[0], records=layers)), Side(self._standard[1]), options
        )
        links, records = {}, {record.seq: record for record in self._ours}
        for found in pairing.links:
            ours, theirs = records[found.ours.seq], self._theirs[self._places[found.theirs.seq]]
            link = self.link(ours, theirs, found.arrangement)
            is_sure = found.is_mapped or (found.is_firm and not is_move(ours))
            if link and (is_sure or correlation(link) >= _RELATED):
                links[ours.seq] = link
        return links, pairing.left_out[0]

    def _converted(self, record: Record, before: Link | None, near: int) -> Link | None:
        """Return the link of a conversion, which stands for the same float tensor as what it converts."""
        nearby = self._theirs[max(near - _REACH, 0) : near + 2]
        links = [link for each in reversed(nearby) if (link := self.link(record, each))]
        best = max(links, key=correlation, default=None)
        if best and correlation(best) >= _RELATED:
            return best
        link = self.link(record, before.float_record) if before and is_conversion(record) else None
        # A scale can be so wrong that one code is left. Varied but unrelated codes are a weight's.
        is_constant = record.min is not None and record.min == record.max
        return link if link and (is_constant or correlation(link) >= _FAINT) else None

    def pair(self, rules: Sequence[Rule]) -> tuple[list[Link], list[Record]]:
        """Return the links in execution order, and the quantised run's tensors that have none."""
        if len(self._ours) == len(self._theirs) == 1 and not rules:
            link = self.link(self._ours[0], self._theirs[0])
            return ([link], []) if link else ([], self._ours)
        aligned, left_out = self._aligned(rules)
        links: list[Link] = []
        unmatched, before = [], None
        for record in (each for each in self._ours if each.seq not in left_out):
            link = aligned.get(record.seq)
            if not link and (is_conversion(record) or (is_codes(record) and is_move(record))):
                link = self._converted(
                    record, before, self._places[links[-1].float_record.seq] if links else 0
                )
            if link:
                links.append(link)
            elif not is_move(record):
                unmatched.append(record)
            before = link or (before if is_move(record) else None)
        unscaled = self._unscaled(links)
        return [each for each in links if each.record not in unscaled], [*unmatched, *unscaled]

    def _unscaled(self, links: Sequence[Link]) -> list[Record]:
        """Return the floats that were computed from codes, and whose scale is left to their readers."""
        side, by_seq = Side(self._runs[0]), {each.record.seq: each for each in links if is_float(each.record)}

        def is_mended_by(link: Link, reader: Link | None) -> bool:
            pairs = zip(_errors(link), _errors(reader)) if reader else ()
            return bool(reader) and all(after < _MENDED * before for before, after in pairs)

        return [
            link.record
            for link in by_seq.values()
            if any(map(is_codes, side.parents(link.record)))
            and (readers := side.children(link.record))
            and all(is_mended_by(link, by_seq.get(each.seq)) for each in readers)
        ]
