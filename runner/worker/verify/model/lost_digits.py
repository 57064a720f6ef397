"""Finds the call at which a model loses its digits, though each of its ops is right.

The model runs twice in float64: exactly, and with simulated rounding. The digits are lost at the call whose result is
furthest off, compared with how far off its inputs were. Most often that call subtracts numbers that are close.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.worker.models.computation import Computation
from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Run, name_of, tensors_in
from runner.worker.verify.explain import CallSites
from runner.worker.verify.float64 import Pass, PassOptions, Rounding, in_float64

# About this many elements of each result are compared.
SAMPLE = 4096
# A call is named only if it multiplies the error by more than this.
MIN_GROWTH = 100


def where_digits_are_lost(model: Computation, options: PassOptions, actual: Pass) -> str:
    """Returns the function and the line of code, or an empty string if no call of the forward pass stands out."""
    options = replace(options, gradients=False)
    search = _Search(options.precision.roundoff)
    in_float64(model, options, around=search.around)
    search.comparing = True
    in_float64(model, options, rounding=Rounding(options, 0, actual.arithmetic), around=search.around)
    return search.place


@dataclass
class _Search:
    """Samples each result of the exact run and then, once `comparing` is set, compares those of the rounded run."""

    roundoff: float
    comparing: bool = False
    place: str = ""
    _largest_growth: float = MIN_GROWTH
    _exact: dict[tuple[str, torch.Size], list[Tensor]] = field(default_factory=dict)  # by function and shape, in order
    _errors: dict[int, float] = field(default_factory=dict)  # by the id of a result

    def around(self, inner: Run) -> Run:
        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = inner(function, args, kwargs)
            with compat.plain_torch():
                input_errors = [self._errors.get(id(tensor), 0) for tensor in tensors_in((args, kwargs))]
                for tensor in filter(_is_plain_float, tensors_in(result)):
                    self._note(name_of(function), tensor, max([self.roundoff, *input_errors]))
            return result

        return run

    def _note(self, function: str, result: Tensor, input_error: float) -> None:
        sample = result.detach().flatten()[:: result.numel() // SAMPLE + 1].clone()
        exact_samples = self._exact.setdefault((function, result.shape), [])
        if not self.comparing:
            exact_samples.append(sample)
            return
        if not exact_samples:
            return
        exact = exact_samples.pop(0)
        error = float(((sample - exact).abs() / (sample.abs() + exact.abs())).nan_to_num(0, 0, 0).mean())
        self._errors[id(result)] = error
        if error / input_error > self._largest_growth:
            self._largest_growth = error / input_error
            site = CallSites().here().detached()
            words = [function, f"in {site.module}" if site.module else "", site.code()]
            self.place = " ".join(word for word in words if word)


def _is_plain_float(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return is_float and tensor.numel() > 0 and not compat.is_transformed(tensor)
