"""The fingerprints and sketches of a job's record."""

import pytest
import torch

from runner.core.stored.trace import Result
from runner.engine.watch.parting.run import distance
from runner.worker.watch.trace import folds


def result_of(tensor):
    ((fingerprint, norm, sketch),) = folds.finish([folds.fold(tensor)])
    facts = {"shape": list(tensor.shape), "roundoff": float(tensor.is_floating_point())}
    return Result(1, 1, "op", "", "", "", "", "", 0, 0, **facts, fingerprint=fingerprint, norm=norm, sketch=sketch)


@pytest.mark.parametrize("shape", [(8, 16), (127, 127), (3, folds.BLOCK)])
@pytest.mark.parametrize("where", ["everywhere", "one column", "one element"])
def test_two_sketches_are_about_as_far_apart_as_their_tensors(shape, where):
    torch.manual_seed(0)
    tensor = torch.randn(shape) + 5
    changed = tensor.clone()
    changed[{"everywhere": ..., "one column": (..., 3), "one element": (-1, -1)}[where]] += 0.5
    real = float((changed - tensor).norm() / tensor.norm())
    assert real / 2 < distance(result_of(tensor), result_of(changed)) < 2 * real


def test_the_fingerprint_sees_one_bit_and_an_exchange_but_not_the_layout():
    tensor = torch.arange(60.0).view(6, 10)
    nudged = tensor.clone()
    nudged[5, 9] = nudged[5, 9].nextafter(torch.tensor(99.0))
    assert distance(result_of(tensor), result_of(tensor.T.contiguous().T)) == 0
    assert distance(result_of(tensor), result_of(nudged)) > 0
    assert distance(result_of(tensor.long()), result_of(tensor.long()[[1, 0, 2, 3, 4, 5]])) == 1


def test_format_1_keeps_its_fingerprints_and_sketches():
    result = result_of((torch.arange(300_000) % 7).float())
    assert (result.fingerprint, result.norm, result.sketch[:8]) == ("64a064e37079e9a2", 1900.0, "6liDQ4+w")
