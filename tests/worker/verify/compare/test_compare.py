import math

import pytest
import torch

from runner import Failure
from runner.worker.pytorch.tensors import CHUNK
from runner.worker.verify.compare.approximate import compare, measure, measure_each
from runner.worker.verify.compare.exact import same_bits
from runner.worker.verify.compare.sizes import size_of

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("tolerance", [0.1, {"rtol": 0.1, "atol": 0.0}])
@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([1, 2], [1, 2], True),
        ([0, 0], [0, 0], True),
        ([1, -INF], [1, -INF], True),
        ([1e-30, 0], [0, 0], False),
        ([2, -INF], [1, -INF], False),
        ([1, INF], [1, -INF], False),
        ([1, INF], [1, 2], False),
        ([1, 2], [1, INF], False),
        ([1, NAN], [1, 2], False),
        ([1, NAN], [1, NAN], False),
        ([1], [1, 1], False),
    ],
)
def test_special_values(actual, expected, ok, tolerance):
    assert measure("t", torch.tensor(actual).double(), torch.tensor(expected).double(), tolerance).ok is ok


def test_both_errors_are_measured_across_chunks():
    expected = torch.full((3, CHUNK), 2.0)
    actual = expected.clone()
    actual[2, 5] = 3
    found = measure("t", actual, expected, 0.01)
    assert found.l2 == pytest.approx(0.5 / math.sqrt(3 * CHUNK))
    assert (found.peak, found.ok) == (0.5, False)
    assert str(found) == "t: relative error 5.0e-01, limit 1.0e-02; worst at [2, 5]: 3, expected 2"


def test_rtol_and_atol_are_elementwise():
    found = measure("t", torch.tensor([101.0, 0.5]), torch.tensor([100.0, 0.0]), {"rtol": 0.1, "atol": 0.25})
    assert found.closest == (0.5, 0.25)
    assert "1 of 2 elements" in str(found)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [({}, {}), ({"a": torch.empty(0)},) * 2, ({}, {"a": torch.ones(1)}), ({"a": torch.ones(1)}, {})],
)
def test_comparing_nothing_is_no_match(actual, expected):
    with pytest.raises(Failure):
        compare(actual, expected, 1.0).require_match()


def test_bits_tell_what_equality_does_not():
    assert not same_bits(torch.tensor(0.0), torch.tensor(-0.0))
    assert same_bits(torch.tensor([NAN]), torch.tensor([NAN]))


def test_reading_stops_only_once_both_errors_are_enough():
    expected = torch.ones(4 * CHUNK)
    size, even, spiked = size_of(expected), expected + 0.5, expected + 0.01
    spiked[0], spiked[-1] = 2, 9

    part = measure_each("x", even, expected, INF, [size], enough=0.3)[0]
    assert 0.3 < part.l2 < 0.5
    assert measure_each("x", even, expected, INF, [size], enough=0.6)[0].l2 == pytest.approx(0.5)
    assert measure_each("x", spiked, expected, INF, [size], enough=0.3)[0].peak == 8
