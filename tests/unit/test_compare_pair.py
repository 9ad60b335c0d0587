"""One tensor against another: the measures, the default tolerance and the diagnosis."""

import ml_dtypes
import numpy as np
import pytest

from dbgext.numerics.pair import compare_tensors
from dbgext.report.pair import pair_text
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import dtype_named
from dbgext.tensor.npy import open_npy
from dbgext.tensor.source import ArrayTensor

BF16 = ml_dtypes.bfloat16
SHAPE = (2, 16, 9, 12)


def diff(actual, reference, **options):
    return compare_tensors(ArrayTensor(actual), ArrayTensor(reference), **options)


def normal(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def changed(values, index, new):
    values = values.copy()
    values[index] = new
    return values


def index_of(position, shape):
    return tuple(int(index) for index in np.unravel_index(position, shape))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("noise", [1e-6, 0.5])
def test_streamed_measures_match_numpy(tmp_path, order, noise):
    reference = np.maximum(normal((5, 300, 401)), -1) * np.float32(np.linspace(1, 9, 5))[:, None, None]
    reference[reference == -1] = 0
    actual = reference + np.float32(noise) * normal(reference.shape, 1)
    np.save(tmp_path / "a.npy", actual)
    np.save(tmp_path / "r.npy", np.asarray(reference, order=order))
    result = compare_tensors(
        open_npy(tmp_path / "a.npy"), open_npy(tmp_path / "r.npy"), atol=noise, rtol=1e-7
    )
    metrics, errors = result.metrics, np.abs(actual - reference)
    ratios = np.divide(errors, np.abs(reference), out=np.zeros_like(errors), where=reference != 0)
    wide_actual, wide_reference = actual.astype("f8").ravel(), reference.astype("f8").ravel()
    norms = np.linalg.norm(wide_actual), np.linalg.norm(wide_reference)
    assert (metrics.max_abs.error, errors[metrics.max_abs.at]) == (errors.max(), errors.max())
    assert metrics.max_rel[:2] == (ratios.max(), index_of(ratios.argmax(), actual.shape))
    assert metrics.relative_l2 == pytest.approx(np.linalg.norm(errors.astype("f8")) / norms[1], rel=1e-4)
    assert metrics.cosine == pytest.approx(
        wide_actual @ wide_reference / norms[0] / norms[1], abs=noise * 1e-5
    )
    assert result.outside == np.count_nonzero(~np.isclose(actual, reference, atol=noise, rtol=1e-7))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BF16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("start", [1.5, -3.0, 0.0])
def test_ulps_count_steps_in_the_original_type(dtype, start):
    low = high = np.array([start], dtype)
    for _ in range(3):
        low, high = np.nextafter(low, np.array([-99], dtype)), np.nextafter(high, np.array([99], dtype))
    assert diff(low, high).metrics.max_ulps == 6


@pytest.mark.parametrize(
    ("dtype", "low", "high", "steps"),
    [
        ("float4_e2m1fn", -0.5, 1, 3),
        ("float4_e2m1fn", -6, 6, 14),
        ("float4_e3m0", -0.25, 1, 4),
        ("float8_e8m0fnu", 0.5, 4, 3),
    ],
)
def test_ulps_of_types_whose_top_bit_is_no_sign(dtype, low, high, steps):
    pair = (ArrayTensor(np.float32([each]), dtype_named(dtype)) for each in (low, high))
    assert compare_tensors(*pair).metrics.max_ulps == steps


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e4, 1e30])
def test_the_default_follows_the_scale(scale):
    left, right = normal((64, 512)).astype("f8") * scale, normal((512, 64), 1)
    reference = (left @ right).astype("f4")
    healthy = left.astype("f4") @ right
    assert diff(healthy, reference).same
    assert not diff(changed(healthy, (3, 5), healthy[3, 5] + 0.02 * scale), reference).same
    assert not diff(healthy * np.float32(1.0001), reference).same


def test_huge_float64_values_do_not_overflow_the_norms():
    reference = normal().astype("f8") * 1e300
    assert diff(reference * (1 + 1e-15), reference).same
    assert diff(reference * 1.5, reference).metrics.relative_l2 == pytest.approx(0.5)


@pytest.mark.parametrize("dtype", ["f2", BF16, ml_dtypes.float8_e4m3fn])
def test_the_default_follows_the_coarser_type(dtype):
    assert diff(normal().astype(dtype), normal()).same
    assert not diff((normal() * 1.2).astype(dtype), normal()).same


def test_one_wrong_element_in_millions_is_found():
    reference = normal((2000, 2000))
    result = diff(changed(reference, (1234, 567), reference[1234, 567] + 0.001), reference)
    assert (result.same, result.outside, result.metrics.max_abs.at) == (False, 1, (1234, 567))
    assert result.diagnosis.cause == "localized"


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
def test_an_attention_mask_does_not_hide_the_scores(mask):
    masks = np.triu(np.full((32, 32), mask, "f4"), 1)
    scores = normal((4, 32, 32))
    assert diff(scores * np.float32(1 + 2e-7) + masks, scores + masks).same
    assert not diff(scores * np.float32(1.01) + masks, scores + masks).same


def test_each_type_may_use_its_own_lowest_number_as_the_mask():
    hidden, scores = np.triu(np.ones((8, 8), bool), 1), normal((8, 8))
    assert diff(
        np.where(hidden, -65504, scores).astype("f2"), np.where(hidden, np.finfo("f4").min, scores)
    ).same


def test_a_mask_that_overflows_to_minus_infinity_is_still_the_mask():
    hidden, scores = np.triu(np.ones((8, 8), bool), 1), normal((8, 8))
    assert diff(
        np.where(hidden, -np.inf, scores).astype("f2"), np.where(hidden, np.float32(-1e9), scores)
    ).same
    assert not diff(
        np.where(hidden, -np.inf, scores).astype("f2"), np.where(hidden, np.float32(-7e4), scores)
    ).same
    assert not diff(np.full(4, -np.inf, "f2"), np.full(4, -1e9, "f4")).same


def test_integers_are_exact_beyond_float64():
    big = np.array([2**62, -(2**63), 2**63 - 1])
    assert diff(big, big.copy()).same
    result = diff(big + np.array([1, 0, 0]), big)
    assert (result.same, result.metrics.max_ulps, result.metrics.max_abs.actual) == (False, 1, 2**62 + 1)
    assert not diff(np.uint64([2**64 - 1]), np.int64([-1])).same
    assert diff(np.uint8([0]), np.uint8([255])).metrics.abs_error == 255


def test_equal_infinities_and_nans_are_equal_and_others_are_counted():
    reference = np.float32([np.inf, -np.inf, np.nan, 1, 2, np.inf])
    assert diff(reference.copy(), reference).same
    assert "NaN in the same 1 place" in pair_text(diff(reference, reference), "a", "b")
    result = diff(np.float32([np.inf, np.inf, 0, np.nan, 2, 3]), reference, atol=1e30)
    assert (result.same, result.metrics.nan_mismatches, result.metrics.inf_mismatches) == (False, 2, 2)
    assert result.metrics.first_nonfinite.at == (1,)


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (np.float32(1), np.float32(2)),
        (np.float32(0), np.float32(1e-9)),
        (np.float32(np.nan), np.float32(1)),
        (np.float32([3e38, 1]), np.float32([-3e38, 1])),
        (np.array([True, False]), np.array([True, True])),
        (normal() * (1 + 2j), normal() * (1 - 2j)),
        (np.zeros((0, 3)), np.zeros((0, 4))),
        (np.zeros(5), np.ones(5)),
        (np.ones(5, "i1"), np.zeros(5)),
    ],
)
def test_odd_tensors_get_a_verdict_both_ways(value, other):
    assert pair_text(diff(value, value), "a", "b").startswith("same")
    assert pair_text(diff(value, other), "a", "b").startswith("different")
    assert pair_text(diff(other, value), "a", "b").startswith("different")


def test_the_tolerance_that_it_suggests_passes_and_a_tighter_one_fails():
    actual, reference = normal() + normal(seed=1) / 1000, normal()
    words = pair_text(diff(actual, reference), "a", "b").replace(",", "").split()
    for flag in ("atol", "rtol"):
        suggested = float(words[words.index(f"--{flag}") + 1])
        assert diff(actual, reference, **{flag: suggested}).same
        assert not diff(actual, reference, **{flag: suggested * 0.9}).same


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf")])
def test_a_meaningless_tolerance_is_refused(value):
    with pytest.raises(DbgextError, match="atol cannot be"):
        diff(normal(), normal(), atol=value)


PER_CHANNEL = np.float32(np.linspace(0.5, 2, 16))[:, None, None]
BORDER = np.pad(np.zeros((7, 10), "f4"), 1, constant_values=1)
FAULTS = {
    "nhwc": (lambda x: x.transpose(0, 2, 3, 1).reshape(SHAPE), "layout", "NHWC"),
    "misread": (lambda x: x.reshape(2, 9, 12, 16).transpose(0, 3, 1, 2), "layout", "transpose"),
    "transposed": (lambda x: x.transpose(0, 2, 3, 1), "layout", "actual.transpose(0, 3, 1, 2) matches"),
    "blocked": (
        lambda x: x.reshape(2, 2, 8, 9, 12).transpose(0, 1, 3, 4, 2).reshape(SHAPE),
        "layout",
        "nChw8c",
    ),
    "mirrored": (lambda x: x[..., ::-1], "layout", "axis 3 is reversed"),
    "swap": (lambda x: x[:, [0, 5, 2, 3, 4, 1, *range(6, 16)]], "channel-order", "1 and 5 of axis 1"),
    "factor": (lambda x: x / 255, "scale", "1/255"),
    "sign": (lambda x: -x, "scale", "-1 * reference"),
    "offset": (lambda x: x - 2, "scale", "actual = reference - 2"),
    "per channel": (lambda x: x * PER_CHANNEL + PER_CHANNEL, "scale", "each index of axis 1"),
    "clip": (lambda x: np.clip(x, -1.5, 1.5), "saturation", "-1.5 and 1.5"),
    "zero tail": (lambda x: changed(x, np.s_[:, 12:], 0), "zeroed", "last 4 channels"),
    "all zero": (lambda x: x * 0, "zeroed", "every value"),
    "column": (lambda x: changed(x, np.s_[..., -1], x[..., -1] + 2), "localized", "the last column"),
    "border": (lambda x: x + BORDER * normal(seed=3), "localized", "border of 1"),
    "tail": (lambda x: changed(x, np.s_[1, 15, 8, 5:], 7), "localized", "last 7"),
    "nan": (lambda x: changed(x, np.s_[:, 3], np.nan), "nonfinite", "index 3 of axis 1"),
    "cropped": (lambda x: x[..., :-1], "shape", "should be [2, 16, 9, 12]"),
    "flattened": (lambda x: x.reshape(2, -1), "shape", "only the shape"),
    "unrelated": (lambda x: normal(seed=9), "unknown", "unrelated"),
    "constant": (lambda x: x * 0 + 3, "unknown", "no reordering"),
    "noisy": (lambda x: x + normal(seed=9) / 5, "unknown", "no reordering"),
}


@pytest.mark.parametrize("dtype", ["f4", BF16])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_cause_is_named_through_rounding_noise(fault, dtype):
    damage, cause, evidence = FAULTS[fault]
    reference = normal()
    actual = damage(reference + np.float32(3e-7) * normal(seed=1)).astype(dtype)
    diagnosis = diff(actual, reference).diagnosis
    assert diagnosis.cause == cause, diagnosis
    assert evidence in " ".join(diagnosis.evidence)


@pytest.mark.parametrize("fault", ["nhwc", "misread", "transposed", "blocked"])
def test_the_layout_recipe_is_numpy_that_works(fault):
    actual = FAULTS[fault][0](normal())
    recipe = diff(actual, normal()).diagnosis.evidence[0].removesuffix(" matches the reference")
    assert np.array_equal(eval(recipe, {"actual": actual}), normal())


def test_bgr_is_named_even_after_normalising():
    image = np.random.default_rng(0).uniform(0, 255, (1, 20, 20, 3)).astype("f4")
    mean, deviation = np.float32([124, 116, 104]), np.float32([58, 57, 55])
    diagnosis = diff((image[..., ::-1] - mean) / deviation, (image - mean) / deviation).diagnosis
    assert diagnosis.cause == "channel-order"
    assert "RGB against BGR" in diagnosis.evidence[0]


@pytest.mark.parametrize(("dtype", "name"), [("f2", " float16"), (BF16, "bfloat16")])
def test_a_round_trip_through_a_narrow_type_is_named(dtype, name):
    diagnosis = diff(normal().astype(dtype).astype("f4"), normal()).diagnosis
    assert diagnosis.cause == "precision"
    assert name in diagnosis.evidence[0]


def test_an_overflowing_cast_names_the_limit():
    reference = normal() * 3e4
    with np.errstate(over="ignore"):
        assert "65504" in diff(reference.astype("f2"), reference).diagnosis.evidence[1]


def test_a_hypothesis_must_hold_beyond_the_part_that_suggested_it(tmp_path):
    reference = normal((12, 3, 256, 256))
    np.save(tmp_path / "r.npy", reference)

    def cause(actual):
        np.save(tmp_path / "a.npy", actual)
        return compare_tensors(open_npy(tmp_path / "a.npy"), open_npy(tmp_path / "r.npy")).diagnosis.cause

    assert cause(reference * 3) == "scale"
    assert cause(changed(reference * 3, np.s_[0, 0, :2], 1)) == "unknown"
    assert cause(reference[:, ::-1]) == "channel-order"
    assert cause(reference.transpose(0, 2, 3, 1).reshape(reference.shape)) == "layout"
