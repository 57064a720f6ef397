"""Whose fault it is that a whole pass is wrong, where no single op was seen to be."""

from collections.abc import Callable
from contextlib import suppress

from runner.core.contract import Failure
from runner.core.reasons.blame import Blame
from runner.worker.backends import Backend
from runner.worker.models.model import Model
from runner.worker.verify.explain import Attribution
from runner.worker.verify.float64 import Pass, PassOptions
from runner.worker.verify.model.on_target import run_with_loss_scale


def blame_pass(
    backend: Backend, model: Model, options: PassOptions, right: Callable[[Pass], bool]
) -> Attribution | None:
    """None where it is wrong each time and everywhere, which a kernel and the model itself can both cause."""

    def right_on(place: Backend) -> bool:
        with suppress(Exception, Failure):
            return right(run_with_loss_scale(place, model, options))
        return False

    if right_on(backend):
        return Attribution(Blame.TRANSIENT, f"the same pass on {backend.device} was then right")
    try:
        for device in (device for device in backend.devices() if device != backend.device):
            with suppress(Exception):  # it may be busy, or broken
                if right_on(type(backend)(device.index)):
                    return Attribution(
                        Blame.DEVICE, f"the pass is wrong again on {backend.device}, and right on {device}"
                    )
    finally:
        backend.select()
    return None
