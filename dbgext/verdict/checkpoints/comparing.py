"""Comparing two checkpoints: every weight of each must be in the other, within its type's rounding."""

from __future__ import annotations

import functools
import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dbgext.numerics.pair import PairResult
from dbgext.runs.checkpoints import SETTINGS
from dbgext.runs.run import Run
from dbgext.support.wording import counted, first_few
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text
from dbgext.verdict.checkpoints.conventions import broken_conventions, manner_of, undecided
from dbgext.verdict.checkpoints.folding import fold_like
from dbgext.verdict.checkpoints.forms import squeezed
from dbgext.verdict.checkpoints.notes import note_on_types, notes_on_forms, swapped_layers
from dbgext.verdict.checkpoints.pairing import Pairing, is_learned
from dbgext.verdict.checkpoints.rounding import add_diagnosis, compare_match
from dbgext.verdict.checkpoints.swaps import possible_swaps
from dbgext.verdict.checkpoints.weights import Match, Weight
from dbgext.verdict.options import Options, pattern_matches
from dbgext.verdict.pairing.mapping import resolve
from dbgext.verdict.result import ORIGIN, Comparison, Pair, Reason, Unmatched
from dbgext.verdict.results.rule import Outcome

WEIGHT = "weight"

_MOST_PATTERNS = 4


def _undecoded(side: Sequence[Weight], other: Sequence[Weight]) -> list[Weight]:
    """Return the matrices of codes whose meaning is not in the file, unless the other has them too."""
    theirs = {(each.name, each.dtype) for each in other}
    scales = {re.sub(r"[._](weight_)?scale\w*$", "", each.name) for each in side if "scale" in each.name}

    def is_codes(weight: Weight) -> bool:
        is_packed = weight.dtype.name in ("int8", "uint8", "int32", "uint32") and len(weight.shape) < 4
        is_scaled = weight.dtype.size == 1 and weight.name.removesuffix(".weight") in scales
        return (is_packed or is_scaled) and len(squeezed(weight.shape)) > 1 and not weight.is_quantised

    learned = (each for each in side if not each.is_incidental)
    return [each for each in learned if is_codes(each) and (each.name, each.dtype) not in theirs]


def _is_spare(weight: Weight) -> bool:
    """An exporter also writes out what the code fills with one value, such as an LSTM's first state."""
    return weight.is_incidental or (weight.is_constant and weight.record.scope is not None)


def _alone(weight: Weight, other: Weight, text: str = "") -> Pair:
    """Return a pair that has no values to compare."""
    result = PairResult(False, weight.shape, other.shape, weight.dtype, other.dtype)

    def opened() -> tuple[Tensor, Tensor]:
        return weight.open(), other.open()

    basis, kind = "absent" if weight is other else "values", WEIGHT if text else "missing"
    text = text or "no weight of the actual file has its name or its values"
    return Pair(weight.record, other.record, result, opened, basis, ORIGIN, reason=Reason(kind, text, WEIGHT))


class _Comparer:
    def __init__(self, actual: Run, reference: Run, options: Options) -> None:
        self._options = options
        self.result = Comparison(str(actual.path), str(reference.path), [], is_by_weight=True)
        ours, theirs = ([Weight(run, each) for each in run if not each.error] for run in (actual, reference))
        links, *ignored = resolve(options.rules, [e.record for e in ours], [e.record for e in theirs])
        mapped = {theirs[column]: ours[row] for row, column in links}
        self._codes = [*_undecoded(ours, theirs), *_undecoded(theirs, ours)]
        left_out = {*self._codes, *(side[at] for side, some in zip((ours, theirs), ignored) for at in some)}
        self._ours, self._theirs = (
            [each for each in side if each not in left_out] for side in (ours, theirs)
        )
        self.result.notes += [*fold_like(self._ours, self._theirs), *fold_like(self._theirs, self._ours)]
        self._sources: list[Match] = []
        self._is_all_read = actual.complete and reference.complete and not self._codes
        self._compared = functools.cache(self._compare)
        self._pairing = Pairing(
            (self._ours, self._theirs), mapped, lambda match: self._compared(match)[0].same, options.progress
        )
        for label, run in (("actual", actual), ("reference", reference)):
            self.result.incomplete += [f"the {label} file is incomplete: {gap}" for gap in run.gaps]
        settings = [run.info.get(SETTINGS, {}) for run in (actual, reference)]
        for key in (
            each for each in settings[0] if settings[1].get(each, settings[0][each]) != settings[0][each]
        ):
            self.result.incomplete.append(
                f"the setting {key} is {settings[0][key]}, and the reference's is {settings[1][key]}"
            )

    def _compare(self, match: Match) -> tuple[PairResult, DType | None]:
        return compare_match(match, self._options.override_for(match.ours.record, match.theirs.record))

    def _is_accepted(self, *weights: Weight) -> bool:
        return any(pattern_matches(one, each.record) for one in self._options.accepted for each in weights)

    def _why_wrong(self, match: Match) -> str:
        result = self._compared(match)[0]
        if source := self._pairing.source_of(match):
            self._sources.append(source)
            return f"it holds the reference's {source.theirs.name}"
        add_diagnosis(match, result)
        evidence = result.diagnosis.evidence[:1] if result.diagnosis else ()
        error = result.metrics.relative_l2 if result.metrics else 0
        size = [f"it differs by a relative L2 error of {error:.2g}"] if 0 < error < math.inf else []
        taken = [f"it was taken as {manner}"] if (manner := manner_of(match)) else []
        return "; ".join([*size, *evidence, *taken]) or "its values differ"

    def _matched_pairs(self) -> Iterator[tuple[Pair, Sequence[Weight]]]:
        matches, shared = self._pairing.matches, set(self._pairing.shared)
        for done, match in enumerate(matches):
            self._options.progress("comparing", done, len(matches))
            self._compared(match)
        agreeing = [each for each in matches if self._compared(each)[0].same]
        faults = broken_conventions([each for each in agreeing if each not in shared])
        for match, expected in self._pairing.misplaced.items():
            faults[match] = f"{match.plain.name} lies in {match.formed.name}, and not in {expected.name}"
        for match in matches:
            pair = Pair(match.ours.record, match.theirs.record, self._compared(match)[0], match.open)
            pair.remarks += filter(None, [manner_of(match)])
            if text := faults.get(match) if pair.same else self._why_wrong(match):
                pair.result = replace(self._compared(match)[0], same=False)
                pair.status, pair.reason = ORIGIN, Reason(WEIGHT, text, WEIGHT)
            yield pair, (match.ours, match.theirs)
        self.result.remarks += swapped_layers(self._sources, self._pairing.shift)
        self._describe([each for each in agreeing if each not in faults])

    def _describe(self, sound: Sequence[Match]) -> None:
        notes, compared = self.result.notes, [self._compared(each) for each in sound]
        notes += notes_on_forms(sound, self._pairing)
        if not (self._options.override or self._options.by_pattern):
            are_exact = [bool(each.metrics and each.metrics.identical) or held for each, held in compared]
            notes += note_on_types(each for each, is_exact in zip(sound, are_exact) if not is_exact)
        for held, count in Counter(held for _, held in compared if held).items():
            notes.append(f"one file has {counted(count, 'weight')} rounded to {held}, but stored wider")
        self._doubt_places(sound)
        if (lone := undecided(sound)) and not self._is_accepted(lone.ours, lone.theirs):
            self.result.incomplete.append(
                f"{lone.ours.name} is transposed, and no other matrix shows whether that is meant; "
                "if it is, set it aside with --accept"
            )

    def _doubt_places(self, sound: Sequence[Match]) -> None:
        """Values alone cannot show that a weight is in the wrong place."""
        settled = {*self._pairing.named, *self._pairing.shared}
        rest = [each for each in sound if each not in settled and is_learned(each)]
        swaps = [
            (one, other)
            for one, other in possible_swaps([e for e in rest if not self._is_accepted(e.ours, e.theirs)])
            if not ((twin := self._pairing.source_of(one)) and twin.theirs is other.theirs)  # tied weights
        ]
        if swaps:
            first, second = (f"{each.ours.name} holds {each.theirs.name}" for each in swaps[0])
            patterns = dict.fromkeys(re.sub("[0-9]+", "*", e.theirs.name) for swap in swaps for e in swap)
            flags = " ".join(f"--accept {shlex.quote(each)}" for each in list(patterns)[:_MOST_PATTERNS])
            self.result.incomplete += [
                f"{first} and {second}, but nothing shows whether they have changed places",
                f"compare two recorded runs, or check the pairs in --json and add {flags}",
            ]

    def _uncovered(self) -> Iterator[tuple[Weight, int]]:
        """Yield each fused or padded weight of which some elements have no counterpart, and their count."""
        covered: dict[Weight, dict[str, int]] = defaultdict(dict)
        for match in (each for each in self._pairing.matches if each.form.part):
            covered[match.formed][match.form.part] = match.form.size
        return (
            (each, left) for each, parts in covered.items() if (left := each.size - sum(parts.values())) > 0
        )

    def _unmatched_pairs(self) -> Iterator[tuple[Pair, Sequence[Weight]]]:
        result, pairing = self.result, self._pairing
        for ours, theirs in pairing.misshapen:
            text = (
                f"it has the shape {shape_text(ours.shape)}, and the reference's {shape_text(theirs.shape)}"
            )
            yield _alone(ours, theirs, text), (ours, theirs)
        for weight, count in self._uncovered():
            if weight in self._theirs:
                yield _alone(weight, weight, f"{count:,} of its {weight.size:,} values are missing"), [weight]
            elif not self._is_accepted(weight):
                text = f"the reference lacks {count:,} of the {weight.size:,} values of {weight.name}"
                parts = [each.form.box for each in pairing.matches if each.formed is weight]
                is_padded = len(parts) == 1 and not any(part.start for part in parts[0])
                (result.remarks if is_padded else result.incomplete).append(text + ", at its end" * is_padded)
        missing, extra = pairing.left(self._theirs), pairing.left(self._ours)
        result.unmatched += [Unmatched("actual", each.record) for each in extra]
        result.unmatched += [Unmatched("reference", each.record) for each in missing]
        for weight in (each for each in missing if not _is_spare(each) and self._is_all_read):
            yield _alone(weight, weight), [weight]
        if names := [each.name for each in extra if not (_is_spare(each) or self._is_accepted(each))]:
            only = f"only the actual file has {counted(len(names), 'weight')}: {first_few(names)}"
            result.incomplete += [f"{only}; if that is meant, use --accept"] * self._is_all_read
        if names := [each.name for each in (*missing, *extra) if _is_spare(each)]:
            what = "indices, masks, settings and an optimiser's state"
            result.notes.append(f"left out {what} that only one file has: {len(names):,}, such as {names[0]}")

    def compare(self) -> Comparison:
        result, accepted = self.result, []
        for pair, weights in (*self._matched_pairs(), *self._unmatched_pairs()):
            if not pair.same and self._is_accepted(*weights):
                accepted.append(pair.reference)
            else:
                result.pairs.append(pair)
        result.pairs.sort(key=lambda each: each.reference_record.seq)
        result.first = next((each for each in result.pairs if not each.same), None)
        for pair in result.pairs:
            error, ours = (None, None) if pair.basis == "absent" else (pair.error, pair.actual)
            result.results.append(Outcome(WEIGHT, pair.reference, 0, pair.same, error, tensor=ours))
        if accepted:
            result.remarks.append(
                f"--accept set aside {counted(len(accepted), 'weight')}: {first_few(accepted)}"
            )
        if self._codes:
            result.incomplete.insert(
                0,
                f"{self._codes[0].run.path} holds codes that dbgext cannot decode, such as "
                f"{self._codes[0].name}; save the dequantised weights",
            )
        return result


def compare_checkpoints(actual: Run, reference: Run, options: Options) -> Comparison:
    with np.errstate(all="ignore"):  # a weight may hold anything
        return _Comparer(actual, reference, options).compare()
