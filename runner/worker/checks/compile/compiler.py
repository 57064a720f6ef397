"""One compiled copy of a model, and a `torch.compile` backend that counts what the real one does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from runner.core.contract import Blaming, Context, Failure
from runner.core.reasons.trouble import Trouble
from runner.worker.backends import Backend
from runner.worker.checks.compile.graph_decisions import recording_decisions
from runner.worker.checks.compile.ledger import NotTried
from runner.worker.checks.compile.settings import Settings
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.verify.float64 import Decisions, Pass, PassOptions
from runner.worker.verify.model import on_device, run_pass


class Miscompiled(Failure):
    """The compiler is at fault, and not the machine."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the compiled model is wrong, but eager is right\n{what}", trouble=Trouble.SETUP)


class CompilerError(Blaming, RuntimeError):
    """The compiled model raises where the eager one does not, so the machine is not at fault."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the compiled model raises, but eager does not\n{what}", trouble=Trouble.SETUP)


class Compiler:
    """With `decisions`, the compiled graphs also hand over what their ReLUs and pools were given."""

    def __init__(self, settings: Settings, decisions: Decisions | None = None) -> None:
        self.__name__ = settings.compiler  # for dynamo's error messages
        self.decisions = decisions
        self.graphs = 0  # that were compiled, and then ran
        self.operations = 0
        self.ran = False  # whether one of them ran in the last call
        self._compile = compat.compile_backend(settings.compiler, settings.changes["inductor"])

    def __call__(self, graph: GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        operations = sum(node.op.startswith("call_") for node in graph.graph.nodes)
        if self.decisions is None:
            compiled = self._compile(graph, inputs)
        else:
            compiled = recording_decisions(graph, lambda changed: self._compile(changed, inputs), self.decisions)
        useful = bool(operations)

        def run(*arguments: Any) -> Any:
            nonlocal operations
            self.graphs, self.operations, operations = self.graphs + bool(operations), self.operations + operations, 0
            self.ran |= useful
            return compiled(*arguments)

        return run

    def reset(self) -> None:
        """Dynamo calls this as it forgets its graphs. Inductor then frees its CUDA graphs."""
        if reset := getattr(self._compile, "reset", None):
            reset()


@dataclass(frozen=True)
class Live:
    """A copy of a model on the target that is called again and again, as in a job."""

    backend: Backend
    options: PassOptions
    module: nn.Module
    function: Callable[..., Any]

    @classmethod
    def eager(cls, backend: Backend, model: Model, options: PassOptions) -> "Live":
        with on_device(backend, model, options) as (module, _):
            return cls(backend, options, module, module)

    def run(self, model: Model, scale: float = 1.0) -> Pass:
        """With the inputs of `model`. A loss `scale` of 0 leaves out the backward pass."""
        self.module.zero_grad()
        return run_pass(self.backend, model, self.options, scale, wrap=lambda _: self.function, placed=self.module)


@contextmanager
def compiled(
    backend: Backend, model: Model, options: PassOptions, settings: Settings, compiler: Compiler
) -> Iterator[Live]:
    module = Live.eager(backend, model, options).module

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler.ran = False
        torch.compiler.cudagraph_mark_step_begin()  # the last call's outputs have been read
        return function(*args, **kwargs)

    with compat.fresh_compiler(), settings.applied():
        # Dynamo leaves torch's own modules alone, unless it meets them inside a function.
        function = torch.compile(
            lambda *args, **kwargs: module(*args, **kwargs),
            backend=compiler,
            dynamic=settings.dynamic,
            fullgraph=settings.fullgraph,
        )
        yield Live(backend, options, module, call)


def outcome(ctx: Context, model: Model, compiler: Compiler, run: Callable[[], Pass], first: bool, seen: str) -> Pass:
    """Of a compiled call that eager has taken. The `first` of a case gives its values."""
    try:
        result = run()
    except Exception as error:
        if first:
            raise
        raise CompilerError(f"{seen}\n{type(error).__name__}: {error}") from error
    if first:
        ctx.report(graphs=compiler.graphs, operations=compiler.operations, gradients=len(result.gradients))
    if not compiler.ran:
        why = f"nothing was compiled: torch.compile ran all of model {model.name!r} eagerly"
        raise Failure(why) if first else NotTried(why)
    return result
