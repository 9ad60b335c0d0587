"""Grades what `dbgext diff --json` says of a case: its verdict, its place and its reason."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from .ways import WAYS, is_exported, is_training

Json = dict[str, Any]

SAME, FALSE_ALARM, FALSE_SAME = "same", "false alarm", "false same"
DIFFERENT, INCONCLUSIVE, TROUBLE = "different", "inconclusive", "trouble"
PLACED, OTHER_LAYER, MISPLACED = "placed", "other layer", "misplaced"
RIGHT, ABSENT, FALSE, TO_READ = "right", "absent", "FALSE", "to read"

_CLAIMS_ALL_AGREED = re.compile(r"inputs, (its )?weights and (its )?arguments (are|were|agree)")
_RELATIONS = {
    "transposed": r"\btransposed",
    "shifted": r"\bshifted",
    "scaled": r"(-?[\d.]+(?:e[-+]?\d+)?) times",
    "zeroed": r"all zeros",
    "reordered": r"another order",
    "unrelated": r"\bunrelated",
    "distant": r"differs .*?by (?:about )?([\d.]*\d(?:e[-+]?\d+)?)(%?)",
    "rounded": r"\brounded|\bquantised",
}
# What dbgext's vocabulary calls those of PyTorch's operators that it does not call by their own names.
_SYNONYMS = {
    "rsub": "sub", "linear": "matmul", "bmm": "matmul", "addmm": "matmul", "cat": "concatenate",
    "scaled_dot_product_attention": "attention", "tril": "triangle", "triu": "triangle", "clip": "clamp",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_DIGITS = 0.01  # a number may have been kept in 16 bits, or printed short


class Grade(NamedTuple):
    verdict: str
    place: str | None = None  # only of a fault that was called different
    reason: str | None = None


def short_path(path: str) -> str:
    """Return a path from its package on, so that it is the same wherever that is installed."""
    return path.rpartition("-packages/")[2]


def _place(first: Json | None, truth: Json) -> str:
    if not first:
        return MISPLACED
    ours = (first.get("actual") or "").rpartition("/")[0], first.get("source")
    theirs = first.get("reference_scope"), first.get("reference_source")
    # Older recorders put the class of transformers' function wrappers, `Func`, into a scope.
    named = [[re.sub(r"\.Func\b", "", scope or ""), short_path(at or "")] for scope, at in (ours, theirs)]
    node = re.sub(r":\d+$", "", first.get("actual") or "")
    if node in truth.get("nodes", ()) or any(place in truth["places"] for place in named):
        return PLACED
    return OTHER_LAYER if any(place in truth["in_other_layers"] for place in named) else MISPLACED


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def _are_equal(said: Any, true: Any, rank: int) -> bool:
    """Return whether two arguments are equal. An axis may be counted from either end."""
    if isinstance(said, list) or isinstance(true, list):
        ours, theirs = (value if isinstance(value, list) else [value] for value in (said, true))
        return len(ours) == len(theirs) and all(_are_equal(*pair, rank) for pair in zip(ours, theirs))
    if type(said) is int and type(true) is int:
        return said == true or (said * true <= 0 and abs(said - true) == rank)
    if _is_number(said) and _is_number(true):
        return math.isclose(said, true, rel_tol=_DIGITS)
    return str(said).lower() == str(true).removeprefix("torch.").lower()


def _argument(reason: Json, case: Json) -> str:
    change, truth = case["change"], case["truth"]
    said, sides = (reason.get("actual"), reason.get("reference")), ("actual", "reference")
    differences = [*truth["arguments"], *([change] if "attribute" in change else [])]
    for true in differences:
        if all(_are_equal(value, true[side], true.get("rank", 0)) for value, side in zip(said, sides)):
            return RIGHT
    if "weights" in change:
        return FALSE
    # An exporter folds and restates arguments, and a default may be given by its value.
    has_default = any(true[side] is None for true in differences for side in sides)
    return TO_READ if is_exported(case["way"]) or has_default or not all(map(_is_number, said)) else FALSE


def _function_name(name: Any) -> str:
    plain = str(name).lower().strip("_")
    return _SYNONYMS.get(plain, plain)


def _function(reason: Json, case: Json) -> str:
    ours, theirs = ({*map(_function_name, case["truth"][side])} for side in ("extra", "missing"))
    actual, reference = (_function_name(reason.get(side)) for side in ("actual", "reference"))
    if actual in ours and reference in theirs:
        return RIGHT
    is_reversed = actual in theirs and reference in ours
    return FALSE if is_reversed or not (ours or theirs) else TO_READ


def _relation(text: str, change: Json) -> str:
    """Grade what a sentence says that happened to a weight which did change."""
    kind, distances = change["kind"], change["weights"].values()
    said, match = next(
        ((name, match) for name, pattern in _RELATIONS.items() if (match := re.search(pattern, text))),
        (None, None),
    )
    if said is None:
        return TO_READ
    if said == "scaled":
        is_true = kind == "scaled" and math.isclose(float(match[1]), change["factor"], rel_tol=_DIGITS)
    elif said == "distant":  # it is an estimate
        number = float(match[1]) / (100 if match[2] else 1)
        is_true = any(distance / 2 <= number <= distance * 2 for distance in distances)
    else:
        also = {"reordered": ("transposed", "shifted"), "unrelated": ("swapped",)}.get(said, ())
        is_true = kind in (said, *also)
    return RIGHT if is_true else FALSE


def _weights(reason: Json, case: Json) -> str:
    change, truth = case["change"], case["truth"]
    name = reason.get("name") or ""
    named = [known for known in truth["parameters"] if f".{name}".endswith(f".{known}")]
    if "weights" in change:
        is_another = named and not any(known in change["weights"] for known in named)
        return FALSE if is_another else _relation(reason["text"], change)
    reads_another = "mutation" in change and truth["reads_weights"]
    is_folded = is_exported(case["way"]) and not named  # constants become weights in an export
    return TO_READ if reads_another or is_folded else FALSE


def grade_reason(reason: Json | None, case: Json, is_placed: bool) -> str:
    """Return whether a reason fits the known change, contradicts it, or needs a reader."""
    if not reason:
        return ABSENT
    change, truth, kind = case["change"], case["truth"], reason["kind"]
    is_code = "mutation" in change
    if _CLAIMS_ALL_AGREED.search(reason["text"]) or "the model was given other" in reason["text"]:
        return FALSE
    if kind in ("argument", "function", "weights"):
        return {"argument": _argument, "function": _function, "weights": _weights}[kind](reason, case)
    if kind == "kernel":  # the change is compiled into a generated kernel, which then does differ
        return TO_READ if case["way"] == "compile" and "weights" not in change else FALSE
    if kind in ("missing", "extra"):
        if truth[kind] and is_placed:
            return RIGHT
        is_possible = is_code or truth["missing"] or truth["extra"] or is_exported(case["way"])
        return TO_READ if is_possible else FALSE
    if kind == "input":
        return RIGHT if is_code and truth["reads_other_tensors"] and is_placed else TO_READ
    if kind == "shape":
        return RIGHT if truth["has_other_shapes"] else FALSE
    if kind == "precision":
        return TO_READ if is_code and WAYS[case["way"]].dtype != "float32" else FALSE
    return TO_READ if is_code or kind != "strides" else FALSE


def _grade_training(case: Json, answer: Json) -> Grade:
    """Grade the stage, and for a changed line of the model also its place. Reasons are left to a reader."""
    first, place = answer.get("first"), MISPLACED
    if (answer.get("training") or {}).get("stage") == case["truth"]["stage"]:
        place = _place(first, case["truth"]) if "mutation" in case["change"] else PLACED
    return Grade(DIFFERENT, place, TO_READ if first and first.get("reason") else ABSENT)


def grade(case: Json, answer: Json | None) -> Grade:
    """Grade an answer, which is None if `dbgext diff` gave none."""
    if answer is None:
        return Grade(TROUBLE)
    if answer["verdict"] == "same":
        return Grade(FALSE_SAME if case["change"] else SAME)
    if answer["verdict"] == "inconclusive" or not answer.get("conclusive", True):
        return Grade(INCONCLUSIVE)
    if not case["change"]:
        return Grade(FALSE_ALARM)
    if is_training(case["way"]):
        return _grade_training(case, answer)
    first = answer.get("first")
    place = _place(first, case["truth"])
    return Grade(DIFFERENT, place, grade_reason(first and first.get("reason"), case, place == PLACED))
