from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from runner.core.process.faults import EXERCISED, FAULTS, SURVEY
from runner.core.trusted import trusted
from runner.worker.backends.cpu import Cpu
from runner.worker.faults.planting import planted

CPU = Cpu()
GENERATOR = torch.Generator().manual_seed(0)
LEFT, RIGHT = torch.randn(6, 32, generator=GENERATOR), torch.randn(32, 5, generator=GENERATOR)
PRODUCT = LEFT @ RIGHT


@contextmanager
def fault(name):
    values = {EXERCISED: []}
    with planted(name, lambda: CPU, values.update):
        yield values


def everything():
    """Work that meets every fault."""
    weight, source = RIGHT.clone().requires_grad_(), torch.ones(2)
    products = [LEFT @ weight for _ in range(32)]
    products[0].sum().backward()
    graph = CPU.capture(lambda: {"sum": source + 1})
    graph.replay()
    source.fill_(5)
    half = LEFT.bfloat16() @ RIGHT.bfloat16()
    results = [*products, weight.grad, half, LEFT.clone().mul_(2), graph.replay()["sum"]]
    return torch.cat([result.detach().flatten().float() for result in results])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_changes_results_while_it_is_planted_and_no_longer(name):
    healthy = everything()
    with fault(name) as values:
        assert not torch.equal(everything(), healthy)
    assert values[EXERCISED] == [name]
    assert torch.equal(everything(), healthy)


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "stale-replay"])
def test_a_fault_is_held_back_while_a_reference_is_computed(name):
    healthy = everything()
    with fault(name) as values, trusted():
        assert torch.equal(everything(), healthy)
    assert not values[EXERCISED]


def test_a_survey_changes_nothing_and_names_the_faults_that_would_strike():
    healthy = everything()
    with fault(SURVEY) as values:
        LEFT @ RIGHT
        assert values[EXERCISED] == ["scaled-op", "bad-element", "silent-tf32"]
        assert torch.equal(everything(), healthy)
    assert set(values[EXERCISED]) == set(FAULTS)


def test_no_mode_or_flag_gives_a_fault_away():
    with fault("silent-tf32"):
        assert _get_current_dispatch_mode() is None and not torch.overrides.has_torch_function([LEFT])
        assert torch.get_float32_matmul_precision() == "highest"


def test_autograd_still_notices_an_overwritten_tensor():
    with fault(SURVEY), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.ones(2, requires_grad=True).exp().add_(1).sum().backward()


def test_a_product_is_scaled_once_however_it_is_called():
    with fault("scaled-op"):
        found = [torch.mm(LEFT, RIGHT, out=torch.empty(6, 5)), torch.nn.functional.linear(LEFT, RIGHT.T)]
        found.append(torch.conv1d(LEFT[..., None], RIGHT.T[..., None])[..., 0])
    assert all(torch.allclose(result, PRODUCT * 1.01, atol=1e-5) for result in found)


@pytest.mark.parametrize("name", ["bad-element", "half-nan"])
def test_one_element_is_spoilt(name):
    operands = LEFT.bfloat16(), RIGHT.bfloat16()
    with fault(name):
        found = torch.mm(*operands)
    assert (found != torch.mm(*operands)).sum() == 1


@pytest.mark.parametrize(("dtype", "bit"), [(torch.bfloat16, 0), (torch.float16, 3), (torch.float32, 16)])
def test_exactly_one_bit_flips_in_one_product_of_32(dtype, bit):
    operands, words = (LEFT.to(dtype), RIGHT.to(dtype)), {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    with fault("bit-flip"):
        found = torch.stack([torch.mm(*operands) for _ in range(32)])
    flipped = found.view(words) ^ torch.mm(*operands).view(words)
    assert flipped[flipped != 0].tolist() == [1 << bit] and flipped[31].any()


def test_silent_tf32_keeps_the_significand_of_fp16():
    with fault("silent-tf32"):
        found = LEFT @ RIGHT
    assert torch.allclose(found, LEFT.half().float() @ RIGHT.half().float(), atol=1e-5)
    assert not torch.allclose(found, PRODUCT, atol=1e-4)


def test_a_wrong_gradient_leaves_the_forward_pass_alone():
    weight = RIGHT.clone().requires_grad_()
    with fault("wrong-gradient"):
        product = LEFT @ weight
        product.sum().backward()
    assert torch.equal(product, PRODUCT)
    assert torch.allclose(weight.grad, 1.01 * LEFT.T @ torch.ones(6, 5), atol=1e-5)


def test_a_dropped_write_reaches_the_foreach_ops_of_optimizers():
    weights = [torch.ones(2), torch.ones(3)]
    with fault("dropped-write"):
        torch._foreach_add_(weights, 1)
    assert torch.cat(weights).tolist() == [1] * 5


def test_a_replay_has_the_same_wrong_gradient_as_the_eager_run():
    weight = RIGHT.clone().requires_grad_()
    with fault("wrong-gradient"):
        graph = CPU.capture(lambda: {"gradient": torch.autograd.grad((LEFT @ weight).square().sum(), weight)[0]})
        replayed, eager = graph.replay()["gradient"], graph.eager()["gradient"]
    assert torch.equal(replayed, eager)
    assert torch.allclose(replayed, 1.01 * 2 * LEFT.T @ PRODUCT, atol=1e-4)
