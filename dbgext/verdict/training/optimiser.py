"""Why an optimiser's step is wrong although its gradients were right. Each reason is tested on the values."""

from __future__ import annotations

import difflib
from typing import Any

import numpy as np

from dbgext.check.training.spans import Span
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.verdict.result import Reason
from dbgext.verdict.training.cause import number_text, short_line
from dbgext.verdict.training.formulas import FORMULAS, State, step
from dbgext.verdict.training.history import Gap, Moment, Step, norm, rounding

_NAMES = {"lr": "the learning rate", "optimizer": "the optimiser"}
_MOST_OPERATORS, _MOSTLY = 500, 0.6
_SHARES = {"1/2": "half", "2": "twice"}


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_text, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _times(factor: float) -> str:
    return _SHARES.get(number_text(factor), f"{number_text(factor)} times")


def _setting_reason(names: list[str], ours: Step, theirs: Step) -> Reason:
    texts = []
    for name in names:
        own, other = ours.settings[name], theirs.settings[name]
        if (
            name == "lr"
            and {type(own), type(other)} <= {int, float}
            and own
            and other
            and number_text(own / other) != "1"
        ):
            values = f"{_text(own)} against {_text(other)}"
            texts.append(f"the learning rate is {_times(own / other)} the reference's: {values}")
        else:
            texts.append(f"{_NAMES.get(name, name)} is {_text(own)}, and {_text(other)} in the reference")
    return Reason("argument", "; ".join(texts), names[0], ours.settings[names[0]], theirs.settings[names[0]])


def _is_explained(moment: Moment, names: list[str], state: State, eps: float) -> bool:
    """Return whether the known formula gives the other run's step, with some of that run's settings."""
    known, tested = (moment.ours, moment.theirs) if moment.is_mirrored else (moment.theirs, moment.ours)
    if (
        tested.added is None
        or tested.gradient is None
        or not (known.fits_its_formula and tested.fits_its_formula)
    ):
        return False
    settings = {**known.settings, **{name: tested.settings[name] for name in names}}
    found = step(settings, state, tested.weight, tested.gradient)
    return found is not None and norm(tested.added - found[0]) <= rounding(tested, found[0], eps)


def _by_settings(moment: Moment, eps: float) -> Reason | None:
    ours, theirs = moment.ours, moment.theirs
    shared = (name for name in ours.settings if name in theirs.settings)
    names = [name for name in shared if _text(ours.settings[name]) != _text(theirs.settings[name])]
    if "optimizer" in names:
        is_known = ours.settings["optimizer"] in FORMULAS and theirs.settings["optimizer"] in FORMULAS
        return _setting_reason(["optimizer"], ours, theirs) if is_known else None
    if moment.expected is None:  # the formula is unknown, so the settings are all that there is to say
        return _setting_reason(names, ours, theirs) if names else None
    is_lost_in_rounding = _is_explained(moment, [], moment.state, eps)
    for chosen in [*([name] for name in names if not is_lost_in_rounding), names]:
        is_proven = chosen == names and moment.follows_other_settings  # earlier steps had them too
        if chosen and (is_proven or _is_explained(moment, chosen, moment.state, eps)):
            return _setting_reason(chosen, ours, theirs)
    forgotten = {
        f"the optimiser starts anew, without its state from {counted(moment.state.steps, 'update')}": State(),
        "the optimiser counts its steps from 0 again": moment.state._replace(steps=0),
    }
    for text, state in forgotten.items() if moment.state.steps and not moment.is_mirrored else ():
        if _is_explained(moment, names, state, eps):
            return Reason("state", f"{text}; {_setting_reason(names, ours, theirs).text}" if names else text)
    return None


def _by_values(moment: Moment, name: str, dtype: str, eps: float) -> Reason | None:
    ours, theirs = moment.ours, moment.theirs
    added, expected = (moment.expected, theirs.added) if moment.is_mirrored else (ours.added, moment.expected)
    expected = theirs.added if expected is None else expected
    if added is None or expected is None:
        return None
    noise, unchanged = rounding(ours, expected, eps), float(np.mean((added == 0) & (expected != 0)))
    if eps > 1e-5 and norm(added - expected) < noise and unchanged and not ours.is_sketched:
        return Reason("lost_update", f"{dtype}'s rounding loses the update of {unchanged:.0%} of {name}")
    if not added.any():
        return Reason("not_updated", f"{name} is not updated")
    gap, decay = Gap.of(added, expected), Gap.of(added - expected, ours.weight)
    if gap.is_one_factor and norm(added - gap.factor * expected) < noise + 0.01 * norm(added - expected):
        return Reason("factor", f"the update of {name} is {_times(gap.factor)} the reference's")
    if decay.residual < 0.2 and ours.weight.size > 2:
        text = f"the update of {name} is off by {decay.factor:.3g} times the weight"
        return Reason("weight_decay", f"{text}, as with another weight decay")
    return None


def reason_for_step(moment: Moment, name: str, dtype: str, eps: float) -> Reason | None:
    """`dtype` and `eps` are the actual weight's."""
    by_values = _by_values(moment, name, dtype, eps)
    is_lost = by_values and by_values.kind == "lost_update"
    return by_values if is_lost else _by_settings(moment, eps) or by_values


def other_operator(ours: Span, theirs: Span) -> tuple[Record, Reason | None] | None:
    """Return the first operator at which two optimisers part that mostly run the same operators.

    It has a reason if they part because the actual run lacks one.
    """

    def words(span: Span) -> list[str]:
        return [
            f"{each.operator.op} {each.operator.arguments}" for each in span.of_optimiser[:_MOST_OPERATORS]
        ]

    matcher = difflib.SequenceMatcher(None, words(ours), words(theirs), autojunk=False)
    for change, start, _, their_start, _ in matcher.get_opcodes() if matcher.ratio() > _MOSTLY else ():
        if change != "equal":
            record, lacking = ours.of_optimiser[min(start, len(ours.of_optimiser) - 1)].record, None
            if change == "insert":
                other = theirs.of_optimiser[their_start].record
                text = (
                    f"the reference's optimiser runs {other.op} at {short_line(other)}, and this one does not"
                )
                lacking = Reason("missing", text)
            return record, lacking
    return None
