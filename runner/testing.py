"""For tests and notebooks: run a check in this process, and spoil an op to see it fail.

def test_a_wrong_product_fails():
    with pytest.raises(Failure):
        run_check("my-check", during=faulty("mm"))
"""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.contract import REGISTERED, Context, Values
from runner.engine.references import uncalled_kernels
from runner.machine import inventory
from runner.suite.mappings import as_yaml
from runner.suite.plan import Case, Request
from runner.suite.planner import make_plan
from runner.worker.backends import open_backend
from runner.worker.faults.replacing import replacing
from runner.worker.isolation.case_state import isolated
from runner.worker.models.footprint import Demand
from runner.worker.models.live import LiveObjects
from runner.worker.models.loading import forget_users_models, load_model
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.shutdown import let_autograd_finish_at_exit
from runner.worker.user_modules import import_check
from runner.worker.verify.model import suite_references

__all__ = ["faulty", "run_check"]


def run_check(
    check: str,
    *,
    target: str | torch.device | None = None,
    models: dict[str, Any] | None = None,
    references: dict[Any, Any] | None = None,
    machine: dict[str, Any] | None = None,
    during: AbstractContextManager[Any] | None = None,
    **entry: Any,
) -> Values:
    """Runs one case, and returns its values with its `warnings`. Its `Failure` or `Skip` is raised.

    A plugin's module must have been imported. `entry` and `models` are as in a suite, and are validated in the same
    way; `expect`, `when` and the other keys that the engine applies have no effect. Where a suite has a name or a
    description, they may have the module, function or tensor itself. The `target` is by default the device of those, or
    else the CPU. `during` is entered once the target is open, as a planted fault must be. `machine` takes the place of
    this machine's facts.
    """
    let_autograd_finish_at_exit()
    forget_users_models()
    with LiveObjects() as live, _random_state_kept():
        suite = _suite(check, dict(models or {}), entry) | {"references": references or {}}
        text = as_yaml(suite, live.name_of)
        target = str(target or live.device)
        case, *others = make_plan(Request(("suite",), (target,), texts={"suite": text})).cases
        if others:
            raise ValueError(
                f"this entry makes {len(others) + 1} cases, such as {case.name}; give each option one value"
            )
        return _run_case(case, target, machine, during)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restores the caller's random generators at its end, since a case seeds them."""
    of_python, of_cpu = random.getstate(), torch.get_rng_state()
    of_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(of_python)
        torch.set_rng_state(of_cpu)
        with suppress(RuntimeError):  # The case may have left its GPU unusable, and its own error says so.
            torch.cuda.set_rng_state_all(of_gpus)


def _suite(check: str, models: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the suite of one entry. A module that is given as `model` or `reference` becomes one of its models."""
    if callable(entry.get("model")):
        inputs = {key: entry.pop(key) for key in ("inputs", "output", "mode") if key in entry}
        for key in ("model", "reference"):
            if callable(entry.get(key)):
                models[key], entry[key] = {"import": entry[key], **inputs}, key
    models = {name: {"import": model} if isinstance(model, nn.Module) else model for name, model in models.items()}
    suite = {"models": models, "checks": [{"check": check, **entry}]}
    if check in REGISTERED and not REGISTERED[check].built_in:
        suite["plugins"] = [inspect.getfile(REGISTERED[check].function)]
    return suite


def _run_case(
    case: Case, target: str, machine: dict[str, Any] | None, during: AbstractContextManager[Any] | None
) -> Values:
    check = case.entry.check.name
    values: Values = {"warnings": []}

    def send(message: dict[str, Any]) -> None:
        values.update(message.get("values", {}))
        if "warning" in message:
            values["warnings"].append(message["warning"])

    backend = open_backend(target)
    if check not in REGISTERED:
        import_check(*case.entry.check.origin)
    facts = inventory() if machine is None else machine
    ctx = Context(case.entry.seed, case.target, facts, case.entry.tolerances, lambda: backend, send)
    with isolated(ctx.seed, backend):
        options = dict(case.options)
        if options.get("model"):
            options["model"] = load_model(options["model"], ctx.seed, Demand(check, options.get("dtype"), backend))
        registered = suite_references(ctx, options["model"]) if options.get("model") else nullcontext()
        with registered, during or nullcontext():
            returned = REGISTERED[check].function(ctx, **options)
    values["warnings"] += [warning for _, warning in uncalled_kernels([values])]
    return values | returned


def faulty(
    name: str, change: Callable[[Tensor], Tensor] = lambda result: result * 1.01, dtype: torch.dtype | None = None
) -> AbstractContextManager[Any]:
    """Returns a context in which `change` spoils the first result of the ATen op `name`, except in `trusted()`."""

    def wrong(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        first, *rest = [result] if isinstance(result, Tensor) else result
        if first is None or dtype not in (None, first.dtype):
            return result
        return change(first) if isinstance(result, Tensor) else (change(first), *rest)

    return replacing(name, wrong)
