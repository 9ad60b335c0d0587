"""Whether a rearrangement is a converter's convention or a fault. The values agree either way."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from dbgext.support.wording import counted
from dbgext.tensor.view import shape_text
from dbgext.verdict.checkpoints.forms import squeezed
from dbgext.verdict.checkpoints.names import attention_role, clashing_roles, place_of, rank_in_fused_name
from dbgext.verdict.checkpoints.weights import Match

Fault = tuple[Match, str]

_LARGEST_KERNEL = 32
# Whether llama.cpp rotates neighbouring features in an architecture. transformers rotates the two halves.
_ROTATES_NEIGHBOURS = {
    **dict.fromkeys(("llama", "granite", "olmo"), True),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3"), False),
}


def manner_of(match: Match) -> str:
    """Return what was done to the weight, as it completes "it is ...", or "" if nothing was."""
    form = match.form
    if form.head_size:
        order = "interleaved" if match.formed is match.theirs else "de-interleaved"
        return f"{order} in heads of {form.head_size} rows"
    turned = "transposed" if len(form.shape) == 2 else f"in the axis order {form.axes}"
    if form.part:
        whole = "a fused weight" if match.formed is match.ours else "one of the reference's"
        return f"{form.part} of {whole}" + f", {turned}" * form.is_permuted
    return turned if form.is_permuted else ""


def _grouped(matches: Sequence[Match], keys: Sequence[Hashable]) -> list[list[Match]]:
    groups = defaultdict(list)
    for key, match in zip(keys, matches):
        groups[key].append(match)
    return list(groups.values())


def _unlike_siblings(matches: Sequence[Match]) -> Iterator[Fault]:
    """The same weight of each layer is converted in the same way."""
    layered = [each for each in matches if place_of(each.plain).layer is not None]
    keys = [
        (place_of(each.ours).family, place_of(each.theirs).family, _use(each), len(each.form.shape))
        for each in layered
    ]
    for family in _grouped(layered, keys):
        usual, count = Counter(map(manner_of, family)).most_common(1)[0]
        for match in (each for each in family if manner_of(each) != usual and 2 * count > len(family)):
            own, others = manner_of(match), counted(count, "other layer")
            if own:
                yield match, f"it is {own}, but in {others} it is {usual or 'not'}"
            else:
                yield match, f"it is not {usual}, but in {others} it is"


def _use(match: Match) -> tuple[str, ...]:
    """In ONNX the operator that reads a matrix decides which way round it is."""
    return tuple(each.record.op for each in (match.ours, match.theirs) if each.record.op != each.name)


def _is_square(match: Match) -> bool:
    return len(set(match.form.shape if len(match.form.shape) == 2 else squeezed(match.plain.shape))) == 1


def _is_stacked(match: Match) -> bool:
    return bool(match.form.part) and len(squeezed(match.formed.shape)) > 2


def _is_embedding(match: Match) -> bool:
    names = f"{match.ours.name} {match.theirs.name}".lower()
    return any(word in names for word in ("emb", "wte", "wpe", "lm_head"))


def _matrices(matches: Sequence[Match]) -> list[list[Match]]:
    """Return the linear weights, in groups that a converter would treat alike."""
    found = [
        each
        for each in matches
        if not _is_embedding(each) and 2 in (len(each.ours.shape), len(each.theirs.shape))
        if len(each.form.shape) == 2 or _is_stacked(each)
    ]
    return _grouped(found, [(_use(each), _is_stacked(each)) for each in found])


def _unlike_other_matrices(matches: Sequence[Match]) -> Iterator[Fault]:
    """A wrongly turned matrix that is not square would fail to load, so those show the convention."""
    for group in _matrices(matches):
        layered = [each for each in group if place_of(each.theirs).layer is not None] or group
        for voters in ([each for each in layered if not _is_square(each)], layered, group):
            turned = sum(each.form.is_permuted for each in voters)
            if 2 * turned != len(voters):
                break
        is_usual = 2 * turned > len(voters)  # where they are as many, leaving a matrix alone is the norm
        count = sum(each.form.is_permuted == is_usual for each in group)
        others = f"{count:,} other {'matrix is' if count == 1 else 'matrices are'}"
        for match in (each for each in group if each.form.is_permuted != is_usual):
            if match.form.is_permuted and (_is_square(match) or match.ours.name == match.theirs.name):
                yield match, f"it is transposed, but {others} not"
            elif _is_square(match):
                yield match, f"it is not transposed, but {others}"
    is_any_turned = any(each.form.is_permuted for each in matches if not _is_embedding(each))
    for match in (each for each in matches if _is_embedding(each) and each.form.is_permuted):
        if match.ours.name == match.theirs.name and not (is_any_turned or _use(match)):
            yield match, "it is transposed, but no linear weight is"


def _unlike_other_kernels(matches: Sequence[Match]) -> Iterator[Fault]:
    """Axes of equal length can change places and still load. Kernels with more lengths show the order."""
    kernels = [each for each in matches if len(each.form.shape) > 2 and not each.form.part]
    for group in _grouped(kernels, [(len(each.form.shape), each.formed is each.ours) for each in kernels]):
        votes: Counter[tuple[int, ...]] = Counter()
        for form in (each.form for each in group):
            votes[tuple(sorted(form.axes)) if form.shape == form.split else form.axes] += len(set(form.shape))
        usual = votes.most_common(1)[0][0]
        for match in (each for each in group if each.form.axes != usual):
            if match.form.shape == tuple(match.form.split[axis] for axis in usual):
                yield match, f"its axes are in the order {match.form.axes}, where {usual} was to be expected"


def _mirrored_kernel(match: Match) -> bool:
    """Return whether a square kernel's height and width have changed places."""
    split, axes = match.form.split, match.form.axes
    if len(match.formed.shape) != 4 or len(split) < 3 or not match.form.is_permuted or match.form.part:
        return False
    squares = [axis for axis in range(len(split) - 1) if split[axis] == split[axis + 1] <= _LARGEST_KERNEL]
    squares = [axis for axis in squares if split[axis] == min(split[each] for each in squares)]
    return bool(squares) and all(axes.index(axis) > axes.index(axis + 1) for axis in squares)


def _wrong_rotation(match: Match) -> str | None:
    """Say what is wrong with the order of the rows of Q or K, where the GGUF file's settings tell."""
    role, size = attention_role(match), match.form.head_size
    if size and role == "value":
        return f"it is {manner_of(match)}, which only Q and K should be"
    for gguf, other in ((match.ours, match.theirs), (match.theirs, match.ours)):
        architecture, head_size = gguf.run.info.get("architecture"), gguf.run.info.get("head_size")
        if size and head_size and size != head_size and role:
            return f"it is {manner_of(match)}, but the model's heads have {head_size}"
        is_known = architecture in _ROTATES_NEIGHBOURS and other.name.split(".")[-2:-1] in (
            ["q_proj"],
            ["k_proj"],
        )
        if is_known and not match.form.part and len(squeezed(other.shape)) <= 2:
            if _ROTATES_NEIGHBOURS[architecture or ""] and not (size and match.formed is other):
                return f"the GGUF file's rows are not interleaved within each head, as {architecture} needs"
            if size and not _ROTATES_NEIGHBOURS[architecture or ""]:
                return f"it is {manner_of(match)}, which {architecture} must not be"
    return None


def _unlike_partner(matches: Sequence[Match]) -> Iterator[Fault]:
    """Q and K are multiplied with each other, so their rows must be reordered alike."""
    partners = [
        each for each in matches if attention_role(each) in ("query", "key") and len(each.form.shape) == 2
    ]
    for layer in _grouped(partners, [place_of(each.theirs).layer for each in partners]):
        if len(layer) == 2 and layer[0].form.head_size != layer[1].form.head_size:
            odd, other = sorted(layer, key=lambda each: each.form.head_size)
            yield (
                odd,
                f"its rows are not in the order of those of {other.ours.name}, which is {manner_of(other)}",
            )


def _out_of_order(matches: Sequence[Match]) -> Iterator[Fault]:
    ranks = {
        each: rank for each in matches if each.form.part and (rank := rank_in_fused_name(each)) is not None
    }
    for parts in _grouped(list(ranks), [each.formed for each in ranks]):
        found = sorted(parts, key=lambda each: [part.start for part in each.form.box])
        for match, expected in zip(found, sorted(found, key=ranks.__getitem__)):
            if match is not expected:
                yield match, f"it is {manner_of(match)}, which is not the order in that weight's name"


def broken_conventions(matches: Sequence[Match]) -> dict[Match, str]:
    """Return what is wrong with each match whose values agree only in a form that cannot be meant."""
    faults: dict[Match, str] = {}
    for match in matches:
        roles = clashing_roles(match.ours, match.theirs)
        if not match.shapes_fit:
            shapes = f"{shape_text(match.theirs.shape)} to {shape_text(match.ours.shape)}"
            faults[match] = f"it was reshaped from {shapes}, which puts its values in other rows"
        elif match.is_symmetric:
            continue
        elif roles and not match.form.part:
            faults[match] = f"its name says {roles[0]}, but it holds the reference's {match.theirs.name}"
        elif _mirrored_kernel(match):
            faults[match] = "the height and the width of its kernel have changed places"
        elif text := _wrong_rotation(match):
            faults[match] = text
    for rule in (
        _unlike_siblings,
        _out_of_order,
        _unlike_other_matrices,
        _unlike_other_kernels,
        _unlike_partner,
    ):
        faults.update(list(rule([each for each in matches if not (each.is_symmetric or each in faults)])))
    return faults


def undecided(matches: Sequence[Match]) -> Match | None:
    """Return a transposed square matrix if no other shows whether that is the convention."""
    groups = _matrices([each for each in matches if not each.is_symmetric])
    lone = (group[0] for group in groups if len(group) == 1 and not _use(group[0]))
    return next((each for each in lone if each.form.is_permuted and _is_square(each)), None)
