"""Probes are forward hooks that copy a module's outputs inside a graph, so that every replay updates the copies."""

import difflib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from runner.worker.models.outputs import select_outputs, split_outputs

PROBE = "probe "  # The name of each recorded tensor starts with this.


@contextmanager
def probing(module: nn.Module, names: list[str]) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that collects what the named modules return during the block. The hooks are removed afterwards."""
    recorded: dict[str, Tensor] = {}
    calls = dict.fromkeys(names, 0)

    def record(name: str, _: nn.Module, __: object, returned: object) -> None:
        floats = split_outputs(select_outputs(returned))[0]
        for key, tensor in floats.items():
            again = f" (call {calls[name] + 1})" if calls[name] else ""
            recorded[f"{PROBE}{name}{key.removeprefix('output')}{again}"] = tensor.detach().clone()
        if floats:
            calls[name] += 1

    with ExitStack() as hooks:
        for name in calls:
            hooks.enter_context(_find(module, name).register_forward_hook(partial(record, name)))
        yield recorded
    if silent := [name for name, count in calls.items() if not count]:
        raise ValueError(f"probe {silent[0]!r} never fired: the model does not call it, or it returns no float tensor")


def print_preview(title: str, results: dict[str, Tensor], count: int) -> None:
    """Prints the first `count` values of each probe among the results."""
    for name, tensor in results.items():
        if count and name.startswith(PROBE):
            values = ", ".join(f"{value:.6g}" for value in tensor.flatten()[:count].tolist())
            print(f"{title}: {name} {list(tensor.shape)}: {values}")


def _find(module: nn.Module, name: str) -> nn.Module:
    known = dict(module.named_modules(remove_duplicate=False))
    if name not in known:
        near = difflib.get_close_matches(name, known, 3) or [other for other in known if other][:8]
        raise LookupError(f"probe {name!r} names no module of the model; it has {', '.join(near) or 'none inside it'}")
    return known[name]
