"""Pairing a quantised run's tensors with the float run's, before their scales are known."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbgext.numerics.derived import Mapped
from dbgext.quant.sampling import sample_of
from dbgext.quant.selection import has_values, is_codes, is_conversion, is_float, without_setup
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.vendors.nnie.layers import is_quantised, layer_links, with_layer_rules
from dbgext.verdict.families import EPILOGUES, family_of
from dbgext.verdict.graphless.alignment import align
from dbgext.verdict.graphless.conventions import Conventions, arrange
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.mapping import Rule
from dbgext.verdict.side import Side, is_move, size_of

_SAMPLES = 8192
_RELATED = 0.7  # a correlation that different layers seldom reach
_CLOSE = 0.98
_FAINT = 0.2
_FEWEST_CORRELATED = 64
_REACH = 8  # float tensors before or after the expected place


class Link(NamedTuple):
    record: Record  # the quantised run's
    float_record: Record
    quantised: Tensor
    floats: Tensor  # in the quantised tensor's shape


def _moments(tensor: Tensor) -> tuple[float, float]:
    sample = sample_of(tensor, _SAMPLES)
    sample = sample[np.isfinite(sample)]
    return (float(sample.mean()), float(sample.std()) or 1.0) if sample.size else (0.0, 1.0)


def _standardised(run: Run) -> Run:
    """With mean 0 and deviation 1, codes look like their floats, so the usual alignment can pair them."""
    moments: dict[int, tuple[float, float]] = {}

    def opener(record: Record) -> Tensor:
        tensor = run.tensor(record)
        if record.seq not in moments:
            moments[record.seq] = _moments(tensor)
        mean, deviation = moments[record.seq]
        return Mapped(tensor, lambda values, _: (values.astype(float) - mean) / deviation, DTYPES["float64"])

    return replace(run, opener=opener)


def _without_statistics(records: Sequence[Record]) -> list[Record]:
    return [replace(each, min=None, max=None, mean=None, nan=None, inf=None) for each in records]


def correlation(link: Link) -> float:
    values, codes = sample_of(link.floats, _SAMPLES), sample_of(link.quantised, _SAMPLES)
    keep = np.isfinite(values) & np.isfinite(codes)
    return float(np.nan_to_num(np.corrcoef(values[keep], codes[keep])[0, 1])) if keep.sum() > 2 else 0.0


def _subjects(run: Run) -> list[Record]:
    records = without_setup(run, Side(run).subjects)
    return [each for each in records if has_values(each) and (is_float(each) or is_codes(each))]


class Pairer:
    def __init__(self, floats: Run, quantised: Run) -> None:
        self._runs = quantised, floats
        self._standard = _standardised(quantised), _standardised(floats)
        self._ours = _subjects(quantised)
        self._theirs = list(filter(is_float, _subjects(floats)))
        self._places = {record.seq: place for place, record in enumerate(self._theirs)}
        self._conventions = Conventions([])

    def _like(self, ours: Record, floats: Tensor) -> Tensor:
        """Codes with the floats' mean and deviation, which is near enough to tell layouts apart."""
        mean, deviation = _moments(floats)
        return Mapped(self._standard[0].tensor(ours), lambda values, _: values * deviation + mean)

    def link(self, ours: Record, theirs: Record) -> Link | None:
        """None if the two cannot be brought to one shape, or cannot be read."""
        if size_of(ours) != size_of(theirs) or not (has_values(ours) and has_values(theirs)):
            return None
        with contextlib.suppress(DbgextError):
            quantised, floats = self._runs[0].tensor(ours), self._runs[1].tensor(theirs)
            if quantised.shape != floats.shape or self._conventions.covers(floats.shape):
                axes = self._conventions.arranged(self._like(ours, floats), floats, False).axes
                floats = arrange(floats, axes, quantised.shape)
            if floats.shape == quantised.shape:
                return Link(ours, theirs, quantised, floats)
        return None

    def _after_fusion(self, link: Link, taken: set[int]) -> Link:
        """Codes that start at 0 follow a ReLU's input as well as its output, and would seem to clip it."""
        options = [link]
        for later in range(self._places[link.float_record.seq] + 1, len(self._theirs)):
            record = self._theirs[later]
            is_epilogue = family_of(record.op) in EPILOGUES and later not in taken
            if not (is_epilogue and (option := self.link(link.record, record))):
                break
            options.append(option)
        if len(options) == 1:
            return link
        misfits = [1 - correlation(option) for option in options]
        return [each for each, misfit in zip(options, misfits) if misfit <= 1.1 * min(misfits) + 1e-9][-1]

    def _aligned(self, rules: Sequence[Rule]) -> tuple[dict[int, Link], set[int]]:
        """The links by seq, and the records that the user left out."""
        if is_quantised(self._runs[0]):
            options = Options(rules=rules)
            rules = with_layer_rules(options, layer_links(*self._runs, options), self._runs).rules
        named = {rule.actual for rule in rules} | {each.name for each in self._theirs}
        ours = [each for each in self._ours if not is_conversion(each) or {each.name, each.file} & named]
        if not (ours and self._theirs):
            return {}, set()
        alignment = align(self._standard, _without_statistics(ours), _without_statistics(self._theirs), rules)
        matches = alignment.matches
        self._conventions = Conventions([(ours[each.ours], self._theirs[each.theirs]) for each in matches])
        taken = {match.theirs for match in matches} | alignment.ignored[1]
        links, doubtful = {}, []
        for match in matches:
            if not (link := self.link(ours[match.ours], self._theirs[match.theirs])):
                continue
            is_same_kind = family_of(link.record.op) == family_of(link.float_record.op)
            is_sure = match.is_mapped or ((match.is_firm or is_same_kind) and not is_move(link.record))
            likeness = correlation(link)
            if is_sure or likeness >= _RELATED:
                links[link.record.seq] = link
            if likeness < _CLOSE and not (match.is_mapped or is_move(link.record)):
                taken.discard(match.theirs)
                doubtful.append((link.record, match.theirs))
        partners = {match.ours: match.theirs for match in matches}
        near = 0
        for place, record in enumerate(ours):
            near = partners.get(place, near)
            if place not in partners and place not in alignment.ignored[0] and not is_move(record):
                doubtful.append((record, near))
        for record, near in sorted(doubtful, key=lambda each: each[0].seq):
            if link := self._look_again(record, near, links.get(record.seq), taken):
                links[record.seq] = link
                taken.add(self._places[link.float_record.seq])
        mapped = {ours[match.ours].seq for match in matches if match.is_mapped}
        for seq in links.keys() - mapped:
            links[seq] = self._after_fusion(links[seq], taken)
        return links, {ours[place].seq for place in alignment.ignored[0]}

    def _look_again(self, record: Record, near: int, link: Link | None, taken: set[int]) -> Link | None:
        """The alignment looks at a few values, too few for a layer that a bad scale has distorted."""
        places = range(max(near - _REACH, 0), min(near + _REACH + 1, len(self._theirs)))
        free = (self._theirs[place] for place in places if place not in taken)
        options = [option for each in free if not is_move(each) and (option := self.link(record, each))]
        best = max(options, key=correlation, default=None)
        if best is None or size_of(record) < _FEWEST_CORRELATED:
            return link
        to_beat = 1 - (1 - max(correlation(link), 0)) / 1.5 if link else _RELATED
        return best if correlation(best) > to_beat else link

    def _converted(self, record: Record, before: Link | None, near: int) -> Link | None:
        """A conversion stands for the same float tensor as what it converts."""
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
        """The links in execution order, and the quantised run's tensors that have none."""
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
        return links, unmatched
