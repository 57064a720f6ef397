"""A second pass of a model, this time watched: for its ops, its discrete decisions and the paths that torch took.

The verdict on outputs comes from the plain pass. The same bits from this one show that watching changed nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.accelerators.arithmetic import Arithmetic
from runner.core.contract import Context
from runner.core.process import progress
from runner.core.reasons.excuses import Cause, ErrorSize, WhyNot
from runner.core.trusted import is_trusted, trusted
from runner.worker.backends import Backend
from runner.worker.models.graphs import is_scripted
from runner.worker.models.model import Model
from runner.worker.pytorch.modes import Calls, Ops, tensors_in
from runner.worker.verify.checker import OpChecker, report_ops
from runner.worker.verify.compare import USELESS_LIMIT, Excuse, Tolerance, same_bits, same_tensors
from runner.worker.verify.float64 import ContextFactory, Decisions, Pass, PassOptions, Work, keep_heap
from runner.worker.verify.model.on_target import arithmetic_of, run_pass, run_with_loss_scale
from runner.worker.verify.op import COPYING, Excuses, Role, traits_of

ATEN = torch.ops.aten
USE_GELU = 7  # among the arguments of the fused encoder layer


class PassObserver(OpChecker):
    """Also notes what the end-to-end comparison must know of the ops that ran."""

    def __init__(
        self, holds: Callable[[torch.device], bool], arithmetic: Arithmetic, every: bool, excuses: Excuses
    ) -> None:
        super().__init__(holds, arithmetic, every, excuses)
        self.left_out: dict[str, str] = {}  # what was not checked besides ops, and why
        self._forward: tuple[str, Work] | None = None  # while the model's forward runs: the device's type, and its work
        self.dtypes: set[torch.dtype] = set()
        self.devices: set[torch.device] = set()
        self.padding: list[Tensor] = []
        self.fused_gelu = False
        self.same_bits: bool | None = None  # whether the watched pass gave the outputs of the plain one

    @classmethod
    def of(
        cls, backend: Backend, options: PassOptions, ops: str = "none", given: Tolerance | None = None
    ) -> "PassObserver":
        """`ops` is `distinct`, `all` or `none`. An op may be as far off as a tolerance that the suite has `given`."""
        kind = None if ops == "none" else backend.device.type
        bound = given.get("rtol", 0) if isinstance(given, dict) else given or 0
        excuses = (
            [Excuse(WhyNot(Cause.TOLERANCE), up_to=ErrorSize(0, bound, bound))] if 0 < bound < USELESS_LIMIT else []
        )
        return cls(lambda device: device.type == kind, arithmetic_of(backend, options), ops == "all", lambda _: excuses)

    @property
    def unchecked(self) -> dict[str, str]:
        return super().unchecked | self.left_out

    @contextmanager
    def noting_work(self, device_type: str, work: Work) -> Iterator[None]:
        self._forward = device_type, work
        try:
            yield
        finally:
            self._forward = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        progress.step()
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor):
            self.dtypes.add(first.dtype)
            self.devices.add(first.device)
        if self._forward and not self._forward[1].computed and not is_trusted():
            _note_work(*self._forward, op, args, result)
        if op is ATEN._nested_tensor_from_mask.default:
            with trusted():
                self.padding.append(args[1].cpu().bool())
        elif op is ATEN._transformer_encoder_layer_fwd.default:
            self.fused_gelu |= bool(args[USE_GELU]) and not args[0].is_cpu
        return result

    def report(self, ctx: Context, model: Model) -> str:
        """Report what the op checker found. Returns the text of the failure, which is empty if no op was wrong."""
        ctx.report(same_bits=self.same_bits)
        return report_ops(ctx, model.name, self)

    def noted_in(self, result: Pass) -> Pass:
        arithmetic = replace(result.arithmetic, tanh_gelu=self.fused_gelu)
        return replace(result, dtypes=frozenset(self.dtypes), padding=tuple(self.padding), arithmetic=arithmetic)


def _note_work(device_type: str, work: Work, op: Any, args: Any, result: Any) -> None:
    given, made = ({tensor.device.type for tensor in tensors_in(tensors)} for tensors in (args, result))
    if device_type not in given | made:
        return
    traits = traits_of(op) if hasattr(op, "overloadpacket") else None  # a higher-order op, such as `cond`, has none
    work.computed = not traits or (traits.role not in (Role.NOTHING, Role.RANDOM) and traits.name not in COPYING)
    work.downloaded |= device_type != "cpu" and made == {"cpu"}


def run_observed(backend: Backend, model: Model, options: PassOptions, observer: PassObserver | None = None) -> Pass:
    """The plain pass, with what the watched one saw. It has its decisions if it has gradients, or surely none."""
    observer = observer or PassObserver.of(backend, options)
    keep_heap()
    # Watching Python's calls turns torch's fused layers off, so a model that has them is asked in a pass of its own.
    fused = any(isinstance(part, nn.MultiheadAttention) for part in model.held.modules())
    # Without gradients they are seldom wanted, but a pass of a large model takes longer than noting them does.
    together = not fused and (options.gradients or model.lender.lends)
    decisions = options.decisions(is_scripted(model.held))
    whole, forward = _recording(decisions) if together else (nullcontext, nullcontext)

    @contextmanager
    def watching() -> Iterator[None]:
        with observer, whole():
            yield

    work = Work()

    @contextmanager
    def in_forward() -> Iterator[None]:
        with observer.noting_work(backend.device.type, work), forward():
            yield

    def watch(scale: float) -> Pass:
        progress.stage("checking each op")
        return run_pass(backend, model, options, scale, whole=watching, forward=in_forward, fetch_gradients=False)

    # A large model is watched before its gradients take up room, unless the plain pass must find a loss scale.
    early = options.gradients and model.lender.lends and options.precision.dtype is not torch.float16
    watched = watch(1.0) if early else None
    progress.stage(f"running on {backend.name}")
    plain = run_with_loss_scale(backend, model, options)
    watched = watched or watch(plain.loss_scale)
    observer.same_bits = same_outputs(plain, watched)
    plain = replace(observer.noted_in(plain), repeats=observer.same_bits, work=work)
    if together and (options.gradients or not decisions):
        return replace(plain, decisions=decisions.fetched())
    return with_decisions(backend, model, options, plain) if options.gradients else plain


def with_decisions(backend: Backend, model: Model, options: PassOptions, result: Pass) -> Pass:
    """Ask the target for its decisions. The indices that it returns are then those that go with them."""
    decisions = options.decisions(is_scripted(model.held))
    (whole, forward), scale = _recording(decisions), result.loss_scale * decisions.of_ops
    asked = run_pass(backend, model, options, scale, whole=whole, forward=forward, fetch_gradients=False)
    discrete = result.discrete if result.discrete is None or same_outputs(result, asked) else asked.discrete
    return replace(result, decisions=decisions.fetched(), discrete=discrete)


def _recording(decisions: Decisions) -> tuple[ContextFactory, ContextFactory]:
    """What to enter around the whole pass, and around its forward part."""
    if decisions.of_ops:
        return partial(Ops, decisions.record), nullcontext
    return nullcontext, partial(Calls, decisions.record)


def same_outputs(first: Pass, second: Pass) -> bool:
    return same_tensors(first.outputs, second.outputs, same_bits)
