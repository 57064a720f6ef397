"""What is remembered of a computation's float64 passes, so that later cases need not repeat them."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from runner.worker.models.computation import Computation
from runner.worker.verify.float64.gradcheck import GradientCheck
from runner.worker.verify.float64.passes import Float64Pass


@dataclass
class Cache:
    """The results and findings of one computation's float64 passes."""

    # Each reference, by whether it has the gradients of the parameters, and that of the input.
    references: dict[tuple[bool, bool], Float64Pass] = field(default_factory=dict)
    # What finite differences said of the first reference that had gradients.
    gradient_check: GradientCheck | None = None
    # The parameters whose gradients arrive in several parts, as when reentrant checkpoints share a weight.
    gradients_in_parts: set[str] = field(default_factory=set)
    # Whether large weights must really be copied to float64, as for a model that writes to them.
    needs_full_copy: bool = False


_caches: WeakKeyDictionary[Computation, Cache] = WeakKeyDictionary()


def cache_of(computation: Computation) -> Cache:
    """Returns the cache of this very object, which is freed with it. A changed copy starts with an empty one."""
    return _caches.setdefault(computation, Cache())
