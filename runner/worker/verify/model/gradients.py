"""Finds the parameters that got no gradient in a backward pass."""

from fnmatch import fnmatchcase

from runner.core.contract import Context
from runner.worker.models.model import Model
from runner.worker.verify.float64 import Pass

# A message names at most this many parameters.
MAX_NAMED = 5


def missing_gradients(ctx: Context, model: Model, actual: Pass, unused: list[str]) -> str:
    """Returns a message that names the trainable parameters without a gradient, or an empty string if there are none.

    `unused` has the suite's patterns for the parameters that are expected to get none.
    """

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    parameters = dict(model.held.named_parameters())
    for pattern in unused:
        if not any(matches(name, pattern) for name in parameters):
            ctx.warn(f"`unused: {pattern}` matches no parameter of {model.name}")
    without = [name for name, p in parameters.items() if p.requires_grad and name not in actual.gradients]
    missing = [name for name in without if not any(matches(name, pattern) for pattern in unused)]
    # The user of a pretrained model did not choose its parameters. Had the reference a gradient for one of these, the
    # case would have failed already.
    if missing and actual.gradients and model.pretrained:
        ctx.report(no_gradient=missing)
        return ""
    if not missing:
        return "" if actual.gradients else "no parameter gets a gradient: the output does not depend on any"
    more = f" and {len(missing) - MAX_NAMED} more" if len(missing) > MAX_NAMED else ""
    return (
        f"no gradient for {', '.join(missing[:MAX_NAMED])}{more}: the output does not depend on them. "
        "If that is right, list them under `unused`"
    )
