"""`with runner.watch():`, which checks the ops and compiled graphs of a block of code in the caller's own process."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from runner.accelerators.arithmetic import Arithmetic
from runner.accelerators.hardware import vendors_float32_switches
from runner.core.contract import Context, Failure, Skip, Values
from runner.core.reasons.excuses import Cause, WhyNot
from runner.core.trusted import is_trusted
from runner.machine import inventory
from runner.machine.diagnose import diagnose_op
from runner.worker.backends import open_backend
from runner.worker.models.dynamo import around_compiled_calls, forget_compiled_code
from runner.worker.pytorch import compat
from runner.worker.pytorch.queues import LAZY, readable
from runner.worker.pytorch.shutdown import let_autograd_finish_at_exit
from runner.worker.verify.checker import OpChecker, using_references
from runner.worker.verify.model import GraphChecks
from runner.worker.verify.op import OpTraits
from runner.worker.verify.references import announcing_triton_launches, inside_a_kernel
from runner.worker.watch.precision import asked_for, asked_for_products


@contextmanager
def watch(*, ops: str = "all", references: Mapping[Any, Any] | None = None) -> Iterator[Values]:
    """Checks this thread's ops against float64, and those of the backward passes that it starts.

    At its end the block raises `Failure` if an op or a compiled graph was wrong, and `Skip` if it ran a kernel that
    has no reference. `ops="distinct"` checks only the first call with each signature. `references` maps custom ops and
    functions to plain torch functions. The mapping that this yields gets its values at the end.
    """
    if ops not in ("all", "distinct"):
        raise ValueError(f"ops is 'all' or 'distinct', not {ops!r}")
    if not isinstance(references or {}, Mapping):
        raise ValueError(f"references maps each kernel to its reference, and cannot be a {type(references).__name__}")
    let_autograd_finish_at_exit()
    values: Values = {}
    block = _Block(every=ops == "all")
    try:
        with using_references(references or {}) as kernels, block.active():
            yield values
    except Exception as error:
        # A wrong result may be why the block raised, as when an assertion of the test's own fails.
        if message := block.failure(values):
            raise Failure(message) from error
        raise
    if message := block.failure(values):
        raise Failure(message)
    block.require_verified([kernel.name for kernel in kernels if not kernel.called])


class _Block(OpChecker):
    """The op checker for a user's own code, which chooses its own devices and precision, and may compile."""

    supports_higher_order_operators = True

    def __init__(self, every: bool) -> None:
        super().__init__(self._can_read, every=every)
        self._vendors = vendors_float32_switches()
        self._graphs: GraphChecks | None = None
        self._stack = ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Under any other mode, torch would run a compiled function eagerly.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):
            self.why_not.setdefault(op.name(), WhyNot(Cause.NO_REFERENCE, "the ops inside it cannot be seen"))
        return compat.without_compiler(super().__torch_dispatch__, op, types, args, kwargs)

    def arithmetic_for(self, traits: OpTraits, args: Any, device: torch.device) -> Arithmetic:
        return asked_for(traits, args, device, self._vendors)

    @contextmanager
    def active(self) -> Iterator[None]:
        replay = torch.cuda.CUDAGraph.replay

        def noted_replay(graph: torch.cuda.CUDAGraph) -> None:
            self.why_not.setdefault("a CUDA graph", WhyNot(Cause.NO_REFERENCE, "only `runner watch` checks a replay"))
            replay(graph)

        def note_launch(kernel: str) -> None:
            if not inside_a_kernel() and not is_trusted():
                advice = "give the function that launches it a reference, with `references`"
                self.why_not.setdefault(f"the Triton kernel {kernel}", WhyNot(Cause.NO_REFERENCE, advice))

        with suppress(ImportError):  # The block may be the first to import Triton.
            import_module("triton.runtime.interpreter")
        with (
            announcing_triton_launches(note_launch),
            patch.object(torch.cuda.CUDAGraph, "replay", noted_replay),
            around_compiled_calls(self._follow_the_compiler),
            self._stack,
            self,
        ):
            yield

    def failure(self, values: Values) -> str:
        """Fills in the block's values. Returns the message of its failure, which is empty if nothing was wrong."""
        graphs = self._graphs
        values.update(ops=self.compared.total(), graphs=graphs.verified if graphs else 0, unchecked_ops=self.unchecked)
        values.update(error=self.closest.error, limit=self.closest.limit)
        if not self.faults:
            return graphs.wrong if graphs else ""
        first, device = self.faults[0], self.faults[0].device
        ctx = Context(0, str(device), {}, {}, lambda: open_backend(str(device)), lambda m: values.update(m["values"]))
        place = f" in {module}" if (module := first.source.detached().module) else ""
        message = "\n".join([f"an op{place} is wrong on its own inputs:", *first.lines(), *self.report_faults(ctx)])
        machine = inventory(with_software=False) | {"packages": {"torch": str(torch.__version__)}}
        return "\n".join([message, *(f"fix: {found.fix}" for found in diagnose_op(message, device.type, machine))])

    def require_verified(self, uncalled: list[str]) -> None:
        """Raises `Skip` if something had no reference, and warns of other calls that could not be compared."""
        gaps = [f"{op}: {why}" for op, why in self.why_not.items() if why.cause is Cause.NO_REFERENCE]
        gaps += [f"{name}: it has a reference, but no call of it was seen" for name in uncalled]
        if self._graphs and self._graphs.why_unverified:
            gaps.append(self._graphs.why_unverified)
        for place in sorted(self._graphs.with_own_kernels if self._graphs else ()):
            advice = "give it a reference, and call it uncompiled or through `torch.compiler.disable`"
            gaps.append(f"{place} has traced a kernel of yours, which was only compared with itself; {advice}")
        if gaps:
            raise Skip("\n  ".join(["inconclusive: nothing was found wrong, but this was not verified:", *gaps]))
        notes = [f"{op} was not verified: {why}" for op, why in self.why_not.items() if why.cause is not Cause.RANDOM]
        notes += [f"{op}: {why}" for op, why in self.excused if why.cause.warns]
        if not self.compared and not self._graphs:
            notes.append("this thread ran no op that could be checked")
        for note in notes:
            warnings.warn(f"runner.watch: {note}", RuntimeWarning, stacklevel=4)

    def _can_read(self, device: torch.device) -> bool:
        if device.type in LAZY:
            self.why_not.setdefault(f"ops on {device}", WhyNot(Cause.NO_REFERENCE, "reading one would end the graph"))
        return readable(device)

    def _follow_the_compiler(self) -> AbstractContextManager[object]:
        """Starts checking graphs at the block's first compiled call.

        Only a graph that is compiled from now on can be checked, so dynamo forgets its earlier ones. At the end it
        forgets these too, as they would go on calling this checker.
        """
        if not self._graphs:
            self._graphs = GraphChecks(lambda device: asked_for_products(device, self._vendors))
            forget_compiled_code()
            self._stack.callback(forget_compiled_code)
            self._stack.enter_context(self._graphs)
            self._stack.enter_context(self._graphs.checking(expects_backward=False))
        return nullcontext()
