"""A variance taken as the mean square less the squared mean must fail the sweep, and no sound method may."""

import pytest
import torch

from runner.worker.faults.replacing import replacing
from tests.worker.checks.kernels.planted import caught, ops_named, swept

MOMENTS = ["var", "std", "var_mean", "std_mean"]
NORMS = {
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "instance_norm": "native_batch_norm",
    "batch_norm": "native_batch_norm",
}


def one_pass(rows):
    return rows.square().mean(1) - rows.mean(1).square(), rows.mean(1)


def two_passes(rows):
    mean = rows.sum(1) / rows.shape[1]
    return (rows - mean[:, None]).square().mean(1), mean


def welford(rows):
    """In float32 throughout, over up to 32 lanes that are merged at the end, as on a GPU."""
    lanes = max(n for n in range(1, 33) if rows.shape[1] % n == 0)
    mean = squares = 0
    for count, terms in enumerate(rows.split(lanes, 1), 1):
        step = terms - mean
        mean = mean + step / count
        squares = squares + step * (terms - mean)
    between, whole = two_passes(mean)
    return squares.mean(1) / count + between, whole


def moment_by(method, name):
    def kernel(op, x, dim=None, *, correction=None, keepdim=False):
        right = op(x, dim, correction=correction, keepdim=keepdim)
        result = right[0] if name.endswith("mean") else right
        axes = list(dim or range(x.dim()))
        rows = x.movedim(axes, list(range(-len(axes), 0))).reshape(result.numel(), -1)
        variance = method(rows)[0] * rows.shape[1] / (rows.shape[1] - (1 if correction is None else correction))
        result.copy_((variance.sqrt() if name.startswith("std") else variance).view(result.shape))
        return right

    return replacing(name, kernel)


def norm_by(method, name):
    """The statistics of samples without a weight or a bias come from `method`."""

    def kernel(op, x, *args):
        output, mean, scale = op(x, *args)
        if name == "native_batch_norm":
            rows, normed, eps = x.transpose(0, 1).flatten(1), output.transpose(0, 1), args[-1]
        else:
            rows, normed, eps = x.reshape(mean.numel(), -1), output, args[-1]
        variance, centre = method(rows)
        mean.copy_(centre.view(mean.shape))
        scale.copy_((variance + eps).rsqrt().view(scale.shape))
        normed.copy_(((rows - mean.view(-1, 1)) * scale.view(-1, 1)).view(normed.shape))
        return output, mean, scale

    return replacing(name, kernel, when=lambda x, *args: sum(isinstance(arg, torch.Tensor) for arg in args[:2]) == 0)


def planted(method, name):
    return ("reduction", moment_by(method, name)) if name in MOMENTS else ("norm", norm_by(method, NORMS[name]))


def far(family, name):
    return [op for op in ops_named(family, name) if "far" in op.ranges]


@pytest.mark.parametrize("name", [*MOMENTS, *NORMS])
def test_a_one_pass_variance_is_caught_on_every_seed(name):
    for seed in range(10):
        family, fault = planted(one_pass, name)
        assert "far values" in swept(far(family, name), during=fault, seed=seed).failures[name]


def test_it_is_caught_in_the_whole_table_of_its_op():
    assert "far values" in caught("reduction", "var_mean", "fp32", moment_by(one_pass, "var_mean"))


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", [None, two_passes, welford])
@pytest.mark.parametrize("name", [*MOMENTS, *NORMS])
def test_torchs_own_kernels_and_sound_methods_in_float32_pass(name, method, seeds):
    for seed in range(seeds):
        family, kernel = planted(method, name)
        assert swept(far(family, name), during=kernel if method else None, seed=seed).failures == {}
