"""Compiles a copy of a model, through a `torch.compile` backend that counts what the real backend does."""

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
from runner.worker.checks.compile.call_log import NotTried
from runner.worker.checks.compile.settings import CompileSettings
from runner.worker.models.model import Model
from runner.worker.pytorch import compat
from runner.worker.verify.float64 import Decisions, Pass, PassOptions, recording_decisions
from runner.worker.verify.model import on_device, run_pass


class Miscompiled(Failure):
    """The compiled model is wrong where the eager one is right, so the compiler is at fault and not the machine."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the compiled model is wrong, but eager is right\n{what}", trouble=Trouble.SETUP)


class CompilerError(Blaming, RuntimeError):
    """The compiled model raises where the eager one does not, so the machine is not at fault."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the compiled model raises, but eager does not\n{what}", trouble=Trouble.SETUP)


class CountingCompiler:
    """A `torch.compile` backend that wraps the real one, and counts the compiled graphs that really run.

    If it is given `decisions`, each graph also records the inputs of its ReLUs, pools and the like there.
    """

    def __init__(self, settings: CompileSettings, decisions: Decisions | None = None) -> None:
        self.__name__ = settings.compiler  # Dynamo's error messages use it.
        self.decisions = decisions
        self.graphs = 0
        self.operations = 0  # in those graphs
        self.ran_in_last_call = False
        self._compile = compat.compile_backend(settings.compiler, settings.changes["inductor"])

    def __call__(self, graph: GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        operations = sum(node.op.startswith("call_") for node in graph.graph.nodes)
        if self.decisions is None:
            compiled = self._compile(graph, inputs)
        else:
            compiled = recording_decisions(graph, lambda changed: self._compile(changed, inputs), self.decisions)
        counted = False

        def run(*arguments: Any) -> Any:
            nonlocal counted
            if operations:
                self.ran_in_last_call = True
                if not counted:
                    counted = True
                    self.graphs += 1
                    self.operations += operations
            return compiled(*arguments)

        return run

    def reset(self) -> None:
        """Dynamo calls this when it drops its graphs. Inductor then frees its CUDA graphs."""
        if reset := getattr(self._compile, "reset", None):
            reset()


@dataclass(frozen=True)
class PlacedModel:
    """A copy of a model that stays on the target and is called repeatedly, as in a job."""

    backend: Backend
    options: PassOptions
    module: nn.Module
    function: Callable[..., Any]  # the module itself, or its compiled form

    @classmethod
    def eager(cls, backend: Backend, model: Model, options: PassOptions) -> "PlacedModel":
        with on_device(backend, model, options) as (module, _):
            return cls(backend, options, module, module)

    def run(self, model: Model, scale: float = 1.0) -> Pass:
        """Runs one pass on the inputs of `model`. With a loss `scale` of 0 there is no backward pass."""
        self.module.zero_grad()
        return run_pass(self.backend, model, self.options, scale, wrap=lambda _: self.function, placed=self.module)


@contextmanager
def compiled(
    backend: Backend, model: Model, options: PassOptions, settings: CompileSettings, compiler: CountingCompiler
) -> Iterator[PlacedModel]:
    """Yields a newly compiled copy of the model. The compiler's settings hold for the length of the block."""
    module = PlacedModel.eager(backend, model, options).module

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler.ran_in_last_call = False
        torch.compiler.cudagraph_mark_step_begin()  # The last call's outputs have been read, and may be overwritten.
        return function(*args, **kwargs)

    with compat.fresh_compiler(), settings.applied():
        # Dynamo does not compile torch's own modules, unless it meets them inside a function.
        function = torch.compile(
            lambda *args, **kwargs: module(*args, **kwargs),
            backend=compiler,
            dynamic=settings.dynamic,
            fullgraph=settings.fullgraph,
        )
        yield PlacedModel(backend, options, module, call)


def run_compiled(
    ctx: Context, model: Model, compiler: CountingCompiler, run: Callable[[], Pass], first: bool, where: str
) -> Pass:
    """Makes a call that has worked in eager mode, and requires that compiled code ran in it.

    The `first` call of a case reports the case's values. `where` describes the call in messages.
    """
    try:
        result = run()
    except Exception as error:
        if first:
            raise
        raise CompilerError(f"{where}\n{type(error).__name__}: {error}") from error
    if first:
        ctx.report(graphs=compiler.graphs, operations=compiler.operations, gradients=len(result.gradients))
    if not compiler.ran_in_last_call:
        why = f"nothing was compiled: torch.compile ran all of model {model.name!r} eagerly"
        raise Failure(why) if first else NotTried(why)
    return result
