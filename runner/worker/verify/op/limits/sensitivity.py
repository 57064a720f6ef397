"""What one op should give, from float64 on the CPU, and how far rounding alone can move that."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import IEEE, Arithmetic
from runner.worker.pytorch.modes import Ops
from runner.worker.verify.compare import finite
from runner.worker.verify.references import IN_FLOAT32

DRAWS = 8
PERTURBATION = 1e-9  # small enough for every op to be linear, and large enough for float64 to resolve
JUMP = 1e-3  # a result that a nudge moves by this share has crossed a discontinuity, which is not rounding
FAR = 0.05  # of its size: an element that a nudge moves further is not linear in the rounding of its inputs
WIDE = (torch.float64, torch.complex128)
SWAMPED = 0.1  # of its size: an element that one rounding of everything moves further is not judged
STEEP = 2  # times its size: the most that an element which is rounded once is taken to move
FLOAT32_STEPS = 2.0**-19  # what the steps inside a float32 kernel may lose
FEW = 64  # a result with fewer elements may be small by chance

Results = dict[str, Tensor]


class Kind(Enum):
    """How an op makes each element of a result, which decides the form of the limit."""

    EXACT = "moves or selects values, with no rounding but to the result's dtype"
    POINTWISE = "computes it from one element of each operand"
    SUMMING = "computes it from many elements"


@dataclass(frozen=True)
class Sensitivity:
    """How far a result moves when each operand and intermediate value moves by a random share of up to 1."""

    each: Tensor  # the furthest that each element moved
    rms: float
    scale: float  # the most that the result as a whole grew or shrank, relatively
    typical: float  # the result's root mean square on other operands of the same kind, if it has few elements
    ill_conditioned: Tensor | None = (
        None  # the elements that move far more than the others, and have a limit of their own
    )
    furthest: float = 0.0  # that any of those moved

    @property
    def mostly_ill_conditioned(self) -> bool:
        return (
            self.ill_conditioned is not None
            and 2 * int(self.ill_conditioned.count_nonzero()) > self.ill_conditioned.numel()
        )


class OpReference:
    """A subclass says how to run the op on float64 operands, which it must leave as they are."""

    is_single_op = (
        False  # one ATen op, on whatever values a model gave it; not a chain of them on values chosen to suit
    )
    is_fused_layer = False  # one op, but a whole layer inside
    accumulates = False  # it adds term by term in the result's dtype
    rounds_once = False  # it computes in float32 throughout, so a steep function does not magnify a short dtype
    rounds_each_step = False  # torch writes it in simple ops, each of which rounds to the dtype
    normalises = False  # it divides by the spread of its input
    proportional = False  # even its smallest results are right in proportion
    absolute = absolute_roundings = 0.0  # errors that do not shrink with the result
    inner_roundoff = 0.0  # of its sums, where they may be kept in a shorter dtype than its results have
    float32_share = 1.0  # a rounding of float32, as a share of one of the op's own dtype
    perturbing = False

    def __init__(self, kind: Kind, operands: Sequence[Tensor], arithmetic: Arithmetic = IEEE) -> None:
        self.kind, self.operands, self._arithmetic = kind, operands, arithmetic
        self.approximation = 0.0  # the relative error that the device's own `log`, `exp` and the like may add
        self._perturbed: list[Results] = []
        self._others: list[Results] = []
        with Ops(self._note_functions) if arithmetic.ulps or arithmetic.products else nullcontext():
            self.results = self.run()

    def run(self) -> Results:
        """While `perturbing` it must start by cloning the operands, which is how a nudge reaches them."""
        raise NotImplementedError

    def run_on_others(self) -> Results | None:
        """The results for other operands of the same kind, where such can be drawn."""
        return None

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(len(self._perturbed))

    def inputs(self) -> Sequence[Tensor]:
        return self.operands

    @cached_property
    def length(self) -> int:
        """The longest axis of any operand."""
        return max((size for operand in self.operands for size in operand.shape), default=1)

    @cached_property
    def magnitude(self) -> float:
        """The largest finite value that goes in."""
        inputs = (tensor for tensor in self.inputs() if tensor.is_floating_point() and tensor.numel())
        return max((float(finite(tensor).abs().max()) for tensor in inputs), default=0.0)

    def sensitivities(
        self, name: str, roundoff: float, but: Tensor | None = None, steepest: float = math.inf
    ) -> Iterator[Sensitivity]:
        """Ever better estimates, for all the elements but those that are marked.

        An element that moves more than `steepest` times as far as its operands counts as swamped.
        """

        def judged(results: Results) -> Tensor:
            return finite(results[name]) if but is None else finite(results[name]).masked_fill_(but, 0)

        result = judged(self.results)
        jump, squares = JUMP * max(float(result.abs().max()), 1) / PERTURBATION, float(result.square().sum())
        shifts: list[Tensor] = []
        typical, ill_conditioned, furthest = 0.0, None, 0.0
        for draw in range(DRAWS):
            if draw == len(self._perturbed):
                self._perturbed.append(self._perturb())
            shift = (judged(self._perturbed[draw]) - result) / PERTURBATION
            if self.rounds_once and name != "running_mean":  # which is a sum of two rounded terms
                bound = STEEP * (result.abs() + _rms(result))
                shift = shift * min(1, FLOAT32_STEPS / roundoff) + shift.clamp(-bound, bound) * (
                    roundoff > FLOAT32_STEPS
                )
            if (
                self.is_single_op
            ):  # as in a row of attention that is all mask; it must not widen the limit of the others
                far = shift.abs() > min(SWAMPED / roundoff, steepest) * (result.abs() + _rms(result))
                ill_conditioned = far if ill_conditioned is None else ill_conditioned | far
                furthest = max(furthest, float(shift.abs().mul_(ill_conditioned).max()))
                squares = float(result.masked_fill(ill_conditioned, 0).square().sum())
                shifts = [earlier.masked_fill(ill_conditioned, 0) for earlier in (*shifts, shift)]
            else:
                shifts.append(shift.masked_fill(shift.abs() > jump, 0))
            each, rms = torch.stack(shifts).abs_().amax(0), max(map(_rms, shifts))
            scale = max(abs(float((shift * result).sum())) for shift in shifts) / squares if squares else 0
            yield Sensitivity(each, rms, scale, typical, ill_conditioned, furthest)
            if result.numel() < FEW:
                if draw == len(self._others) and (others := self.run_on_others()):
                    self._others.append(others)
                if draw < len(self._others):
                    typical = max(typical, _rms(finite(self._others[draw][name])))
                    yield Sensitivity(each, rms, scale, typical)

    def discontinuous(self, name: str) -> Tensor:
        """The elements that a nudge has thrown far off. No multiple of a rounding bounds their error."""
        result = finite(self.results[name])
        discontinuous, reach = torch.zeros_like(result, dtype=torch.bool), FAR * (result.abs() + _rms(result))
        for perturbed in self._perturbed:
            discontinuous |= ~((perturbed[name] - result).abs() <= reach)
        return discontinuous & self.results[name].isfinite()

    def forget_perturbations(self) -> None:
        self._perturbed.clear()

    def _note_functions(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        error = self._arithmetic.error_of(op.overloadpacket.__name__, kwargs.get("approximate", "none"))
        self.approximation = max(self.approximation, error)
        return op(*args, **kwargs)

    def _perturb(self) -> Results:
        generator = self.generator()

        def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            returned, perturbation = op(*args, **kwargs), PERTURBATION * (self.float32_share if IN_FLOAT32.get() else 1)
            for result in () if op.is_view else returned if isinstance(returned, (tuple, list)) else [returned]:
                if isinstance(result, Tensor) and result.dtype in WIDE and not result.is_nested:
                    if result.is_complex():  # its two parts are rounded apart, which also moves its phase
                        result = torch.view_as_real(result.conj() if result.is_conj() else result)
                    shares = torch.empty(result.shape, dtype=torch.float64)
                    result.mul_(shares.uniform_(1 - perturbation, 1 + perturbation, generator=generator))
            return returned

        self.perturbing = True
        with Ops(run):  # the operands are cloned in here, so they are nudged too
            results = self.run()
        self.perturbing = False
        return results


def error_of_squaring(matrices: Tensor) -> float:
    """The relative error of a matrix exponential in float32. It squares once for each doubling of the matrix's norm,
    and each squaring doubles the error so far."""
    return torch.finfo(torch.float32).eps * float(finite(matrices.abs()).sum(-2).max()) if matrices.numel() else 0.0


def _rms(tensor: Tensor) -> float:
    return math.sqrt(tensor.square().mean())
