"""Finding the call at which a model loses its digits, though each of its ops is right.

The model runs twice in float64: exactly, and with each result rounded as its precision would. The call whose result is
furthest off, compared with how far off its inputs were, is where the digits go. Most often close numbers cancel there.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.pytorch.modes import Run, name_of, tensors_in
from runner.worker.verify.explain import CallSites
from runner.worker.verify.float64 import Pass, PassOptions, Rounding, in_float64

SAMPLE = 4096  # elements of each result, about
NOTABLE = 100  # a call that multiplies the error by less than this is not named


def where_digits_are_lost(model: Model, options: PassOptions, actual: Pass) -> str:
    """Empty if no one call of the forward pass stands out."""
    options, search = replace(options, gradients=False), _Search(options.precision.roundoff)
    in_float64(model, options, around=search.around)
    search.comparing = True
    in_float64(model, options, rounding=Rounding(options, 0, actual.arithmetic), around=search.around)
    return search.place


@dataclass
class _Search:
    roundoff: float
    comparing: bool = False
    place: str = ""
    _growth: float = NOTABLE
    _exact: dict[tuple[str, torch.Size], list[Tensor]] = field(default_factory=dict)  # by function and shape, in order
    _errors: dict[int, float] = field(default_factory=dict)  # by the id of a result

    def around(self, inner: Run) -> Run:
        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = inner(function, args, kwargs)
            with compat.plain_torch():
                inherited = max([self.roundoff, *(self._errors.get(id(t), 0) for t in tensors_in((args, kwargs)))])
                for tensor in filter(_is_plain_float, tensors_in(result)):
                    self._note(name_of(function), tensor, inherited)
            return result

        return run

    def _note(self, function: str, result: Tensor, inherited: float) -> None:
        sample = result.detach().flatten()[:: result.numel() // SAMPLE + 1].clone()
        earlier = self._exact.setdefault((function, result.shape), [])
        if not self.comparing:
            earlier.append(sample)
        elif earlier:
            exact = earlier.pop(0)
            error = float(((sample - exact).abs() / (sample.abs() + exact.abs())).nan_to_num(0, 0, 0).mean())
            self._errors[id(result)] = error
            if error / inherited > self._growth:
                source = CallSites().here().detached()
                self._growth = error / inherited
                self.place = " ".join(filter(None, [function, source.module and f"in {source.module}", source.code()]))


def _is_plain_float(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return (
        dense
        and (tensor.is_floating_point() or tensor.is_complex())
        and tensor.numel() > 0
        and not compat.is_transformed(tensor)
    )
