"""Finding the op that keeps a model from being captured: one that hands a computed value to Python.

A graph would freeze that value. The search runs on the CPU, so every device gives the same answer.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import Failure
from runner.core.reasons.trouble import Trouble
from runner.core.trusted import trusted
from runner.worker.models.model import Model
from runner.worker.models.on_host import on_host
from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import tree_leaves
from runner.worker.pytorch.modes import Calls, Ops, tensors_in

BYPASSING = {"tolist", "numpy", "__array__"}  # these reach no kernel
READING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "unique_consecutive"}
READING |= {"_unique", "_unique2", "unique_dim"}
SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[3]))


@contextmanager
def as_if_traced() -> Iterator[None]:
    """Libraries such as transformers skip their shortcuts for particular data when torch says that it is tracing."""
    original, torch.jit.is_tracing = torch.jit.is_tracing, lambda: True
    try:
        yield
    finally:
        torch.jit.is_tracing = original


@trusted()
def require_capturable(model: Model) -> None:
    module, inputs = model.copy(), model.inputs()
    variable: dict[int, Tensor] = {}  # by storage: what depends on an input or a weight
    called = ["the model"]

    def mark(tensors: Iterable[Any]) -> None:
        variable.update({key: tensor for tensor in tensors if (key := _storage(tensor))})

    def refuse(what: str) -> Failure:
        return Failure(
            f"model {model.name!r} cannot be captured: {what} makes the host wait for a computed value"
            f"{source_line(traceback.extract_stack())}",
            trouble=Trouble.SETUP,
        )

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        called[0] = getattr(function, "__name__", "")
        if called[0] in BYPASSING and _storage(args[0]) in variable:
            raise refuse(f"`{called[0]}`")
        return function(*args, **kwargs)

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        if any(_storage(tensor) in variable for tensor in _read_by_host(name, args, kwargs)):
            raise refuse(f"`{called[0]}` ({'mask indexing' if name.startswith('index') else f'aten.{name}'})")
        result = op(*args, **kwargs)
        if name not in SHAPE_ONLY and any(_storage(leaf) in variable for leaf in tree_leaves((args, kwargs))):
            mark(tree_leaves(result))
        return result

    mark([*module.parameters(), *inputs.tensors()])
    with torch.no_grad(), on_host(), Calls(call), Ops(run):
        model.outputs(module, inputs)


def first_upload(work: Callable[[], object]) -> str | None:
    """The line at which the work first copies from the host's pageable memory, as `torch.tensor` on a device does."""
    lines: list[str] = []

    def run(op: Any, args: Any, kwargs: Any) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        source = {"copy_": args[1:2], "_to_copy": args[:1], "index": args[1:2], "index_put_": args[1:2]}.get(name, ())
        pageable = any(tensor.is_cpu and not tensor.is_pinned() for tensor in tensors_in(source))
        if (pageable or name == "lift_fresh") and not result.is_cpu and not lines:
            lines.append(source_line(traceback.extract_stack()))
        return result

    with Ops(run):
        work()
    return next(iter(lines), None)


def source_line(frames: list[traceback.FrameSummary]) -> str:
    """The innermost line that is the model's own."""
    own = [frame for frame in frames if not frame.filename.startswith((*LIBRARIES, "<")) and frame.line]
    return f"\nat {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


def _read_by_host(name: str, args: Any, kwargs: Any) -> list[Any]:
    if name in READING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return tree_leaves(args)
    if name == "index" or (name.startswith("index_put") and args[2].numel() > 1):  # one value is a masked fill
        return [index for index in args[1] if index is not None and index.dtype is torch.bool]
    return []


def _storage(value: Any) -> int:
    with compat.without_function_modes():
        return compat.storage_key(value) if isinstance(value, Tensor) and value.layout is torch.strided else 0
