"""Gives a case the `references` of its suite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from runner.core.contract import CannotCheck, Context
from runner.worker.models.model import Model
from runner.worker.verify.checker import using_references
from runner.worker.verify.float64 import TARGET
from runner.worker.verify.references import find, has_ops


@contextmanager
def suite_references(ctx: Context, model: Model) -> Iterator[None]:
    """Enter this around a check of a model. It reports which of the kernels were called."""
    with ExitStack() as stack:
        if ctx.target:
            stack.callback(TARGET.reset, TARGET.set(ctx.backend.device))
        references = model.spec.get("references", {})
        try:
            for reference in references.values():  # Its module may be the one that defines a custom op.
                find(reference)
            known = {name: reference for name, reference in references.items() if _may_be_called(name)}
            kernels = stack.enter_context(using_references(known))
        except ValueError as error:
            raise CannotCheck(f"`references`: {error}") from None
        try:
            yield
        finally:
            called = {name for name, kernel in zip(known, kernels, strict=True) if kernel.called}
            if references:
                ctx.report(references={name: name in called for name in references})


def _may_be_called(name: str) -> bool:
    """A suite's other models may import a library of custom ops that this one does not."""
    return "::" not in name or has_ops(name.partition("::")[0])
