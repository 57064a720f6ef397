"""Finds an optimizer whose steps have no gradient, while the model's parameters get them.

Either the optimizer holds other tensors than the model, or the gradients are cleared before its step. The fault is
reported at once, so that it stands if the job is killed. It is withdrawn if the optimizer later finds a gradient, or if
the parameters turn out to be trained in some other way.

If only some of its parameters have been replaced in the model, the job still trains the others, and gets a warning.
"""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from runner.worker.pytorch.compat import version_of
from runner.worker.pytorch.queues import readable
from runner.worker.verify.explain import CallSites
from runner.worker.watch.nonfinite.weights import local_tensors
from runner.worker.watch.ranks import sketches
from runner.worker.watch.ranks.parameters import in_modules, living, name_of, parameters_of
from runner.worker.watch.watch import Watch

# An optimizer that holds other tensors than the model is reported for good after this many steps without a gradient.
SURE_AFTER = 8
# To look for the model's parameters takes a while, so it is done at most this often in a process.
MAX_SEARCHES = 16
STALE = (
    "{name} has a gradient, and no optimizer holds it\n"
    "  create the optimizer after the model is wrapped, sharded, moved or loaded with assign=True"
)
CLEARED = "{name} had a gradient after the backward pass\n  call zero_grad after the step, or before the backward pass"
REPLACED = (
    "a replaced parameter is not trained: {name} has a gradient and no optimizer holds it, while {optimizer} holds a "
    "parameter that is no longer in any module; create the optimizer after a layer is replaced or resized"
)


@dataclass
class Steps:
    """What one optimizer's steps have found."""

    found: bool = False  # The present step has a gradient.
    ever_found: bool = False
    idle: int = 0  # This many steps in a row had none.
    lost: int | None = None  # The parameter at this place got a gradient since the last step, which had none.
    report: dict[str, Any] | None = None
    number: int = 0  # The journal knows the report by this number.
    weights: tuple[int, list[int]] | None = None  # These are the `id` and the hashes of the parameter in the report.
    settled: bool = False
    worked: int = 0  # This many steps had a gradient.
    unused: int = 0  # At most this many parameters had none, in those of them that were looked at.
    gradient: tuple[weakref.ref[Tensor], int] | None = None  # This is the last step's first gradient, and its version.
    unwritten: int = 0  # For this many steps in a row, nothing but `zero_grad` has written that gradient.
    all_zero: bool = False


class Optimizers:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._steps: weakref.WeakKeyDictionary[Optimizer, Steps] = weakref.WeakKeyDictionary()
        self._suspects: list[Steps] = []
        self._searches = 0
        self.any_found = False

    def before_step(self, optimizer: Optimizer) -> None:
        self._steps.setdefault(optimizer, Steps()).found = _first_with_gradient(optimizer) is not None

    def after_step(self, optimizer: Optimizer) -> None:
        if not (steps := self._steps.get(optimizer)) or steps.settled:
            return
        found = steps.found or _first_with_gradient(optimizer) is not None  # A closure makes them within the step.
        if found and not _has_only_cleared_gradients(optimizer, steps):
            self.any_found = steps.ever_found = True
            steps.idle, steps.lost = 0, None
            self._withdraw(steps)
            steps.worked += 1
            if steps.worked.bit_count() == 1:
                self._look_for_replaced(optimizer, steps)
            return
        steps.idle += 1
        # An optimizer that has worked before may skip one batch.
        if steps.idle.bit_count() == 1 and steps.idle > steps.ever_found and self._searches < MAX_SEARCHES:
            self._searches += 1
            self._investigate(optimizer, steps)

    def after_backward(self) -> None:
        """Notes the gradients of optimizers that have not found any yet, as they may be cleared before the step."""
        for optimizer, steps in list(self._steps.items()):
            if steps.lost is None:
                steps.lost = _first_with_gradient(optimizer)

    def end(self) -> None:
        for steps in list(self._suspects):
            self._confirm(steps)

    def _investigate(self, optimizer: Optimizer, steps: Steps) -> None:
        own = parameters_of(optimizer)
        if untrained := self._untrained(own):
            parameter, why = untrained[0], STALE
        elif steps.lost is not None and not self.any_found:
            parameter, why = own[steps.lost], CLEARED
        else:
            self._withdraw(steps)
            return
        tensors = [one for one in local_tensors(parameter) if sketches.is_plain(one) and readable(one.device)]
        before, steps.weights = steps.weights, (id(parameter), [int(sketches.hashes(one)) for one in tensors])
        if before and before[0] == id(parameter) and before != steps.weights:  # Something else updates it.
            self._withdraw(steps)
            steps.settled = True
            return
        if not steps.report:
            what = f"the steps of {type(optimizer).__name__} find no gradient at all, so they train nothing:"
            lines = what, why.format(name=name_of(parameter)), CallSites().here().code()
            steps.report = {"device": str(parameter.device), "op": "optimizer", "message": "\n".join(lines).strip()}
            steps.number = next(self._watch.checker.faults.numbers)
            self._suspects.append(steps)
            self._watch.journal.send(fault=steps.report, number=steps.number)
        if why is STALE and steps.idle >= SURE_AFTER:
            self._confirm(steps)

    def _look_for_replaced(self, optimizer: Optimizer, steps: Steps) -> None:
        own = [one for one in parameters_of(optimizer) if one.is_leaf and one.requires_grad]
        unused = {id(one) for one in own if one.grad is None}
        if len(unused) <= steps.unused or self._searches >= MAX_SEARCHES // 2:  # The rest are kept for faults.
            return
        steps.unused = len(unused)
        self._searches += 1
        owned = in_modules()
        # A master copy of the weights is in no module either, but it gets gradients.
        outside = {id(one) for one in own} - owned
        if outside and outside <= unused and (untrained := [one for one in _unheld() if id(one) in owned]):
            warning = REPLACED.format(name=name_of(untrained[0]), optimizer=type(optimizer).__name__)
            self._watch.journal.send(between_ranks={"warning": warning})
            steps.unused = len(own)

    def _untrained(self, own: list[Tensor]) -> list[Tensor]:
        """Returns the parameters with gradients that no optimizer holds, if these seem to be meant for this one."""
        found = _unheld()
        wanted = Counter(parameter.shape for parameter in own if parameter.requires_grad)
        alike = [parameter for parameter in found if parameter.shape in wanted]
        if alike and not wanted - Counter(parameter.shape for parameter in alike):
            return alike
        return [] if self.any_found else found

    def _withdraw(self, steps: Steps) -> None:
        if steps.report:
            self._watch.journal.send(fault=None, number=steps.number)
            self._suspects = [other for other in self._suspects if other is not steps]
        steps.report = steps.weights = None

    def _confirm(self, steps: Steps) -> None:
        report, faults = steps.report, self._watch.checker.faults
        assert report
        steps.settled = True
        self._suspects = [other for other in self._suspects if other is not steps]
        self._watch.judge.call(lambda: faults.confirm(report, None, steps.number))


def _has_only_cleared_gradients(optimizer: Optimizer, steps: Steps) -> bool:
    """Returns whether the gradients are just the zeros that `zero_grad(set_to_none=False)` has left.

    To read them waits for the device, so that is done only if no backward pass has written the first of them.
    """
    if (at := _first_with_gradient(optimizer)) is None:
        return False
    parameters = parameters_of(optimizer)
    gradient = parameters[at].grad
    assert gradient is not None
    last, steps.gradient = steps.gradient, (weakref.ref(gradient), version_of(gradient))
    if not last or last[0]() is not gradient or version_of(gradient) > last[1] + 1:
        steps.unwritten = 0
        return False
    steps.unwritten += 1
    if steps.unwritten.bit_count() == 1:
        parts = (part for one in parameters if one.is_leaf and one.grad is not None for part in local_tensors(one.grad))
        steps.all_zero = all(sketches.is_plain(part) and readable(part.device) and not part.any() for part in parts)
    return steps.all_zero


def _unheld() -> list[Tensor]:
    """Returns the parameters that have a gradient, and that no optimizer holds."""
    optimizers = [one for one in living(Optimizer) if "param_groups" in vars(one)]
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    # A parameter that is a DTensor has that class, though `isinstance` takes it for a `Parameter`.
    found = [one for one in living(Tensor) if isinstance(one, Parameter) and id(one) not in held and one.is_leaf]
    return [one for one in found if one.grad is not None and not all(local.is_meta for local in local_tensors(one))]


def _first_with_gradient(optimizer: Optimizer) -> int | None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return next((at for at, one in enumerate(parameters) if one.is_leaf and one.grad is not None), None)
