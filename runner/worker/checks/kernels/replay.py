"""A job's saved calls, on made-up values."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runner.core.contract import Context, Failure, Skip, Values
from runner.core.reasons.excuses import Cause
from runner.core.stored.workload import Record, read_calls
from runner.core.trusted import trusted
from runner.worker.backends.refusal import is_out_of_memory, is_refusal
from runner.worker.pytorch.dtypes import PRECISIONS, dtype_name
from runner.worker.verify.checker import (
    OpChecker,
    OpFault,
    OpTally,
    known_excuses,
    known_fault_in,
    platform_of,
    report_excused,
)
from runner.worker.verify.compare import Excuse, worst
from runner.worker.verify.explain import CallSite
from runner.worker.verify.op import (
    CallCheck,
    Mismatch,
    Sampling,
    arguments_of,
    draw_tensors,
    split_arguments,
    tensor_records,
    traits_of_record,
    with_forward_results,
)
from runner.worker.verify.references import NoReference

SAMPLE = Sampling(piece=2**20, most=8, largest=2**25)
MAX_REASON = 160
HOST = torch.device("cpu")


def replay(ctx: Context, path: str, known_faults: str) -> Values:
    calls, run = read_calls(path), Replay(ctx, excuse_known_faults=known_faults == "warn")
    for number, call in enumerate(calls):
        ctx.progress(call["op"])  # names the op if it crashes or hangs
        run.one(call, ctx.seed + 2**10 * number)
    unsupported = {op: f"{len(reasons)} of {run.tried[op]} calls: {reasons[0]}" for op, reasons in run.refused.items()}
    ctx.report(ops=len(run.compared), samples=run.compared.total(), unsupported=unsupported)
    ctx.report(error=run.closest.error, limit=run.closest.limit)
    report_excused(ctx, run.excused)
    ctx.report(known_faults=sorted({why.name for _, why in run.excused if why.cause is Cause.KNOWN_FAULT}))
    if run.faults:
        first, others = run.faults[0], ", ".join(fault.op for fault in run.faults[1:])
        ctx.report(op=first.op, **({"blame": first.verdict.blame.value} if first.verdict else {}))
        notes = first.verdict, known_fault_in(ctx, run.faults), others and f"also wrong: {others}"
        raise Failure("\n".join(["an op is wrong on its own inputs:", *first.lines(), *map(str, filter(None, notes))]))
    if not run.compared:
        raise Skip(f"none of the workload's {len(calls)} calls could be checked on {ctx.backend.device}")
    if unsupported:
        ctx.warn(
            "\n".join(
                [f"not verified on {ctx.backend.device}:", *(f"  {op}: {why}" for op, why in unsupported.items())]
            )
        )
    return {}


class Replay(OpTally):
    def __init__(self, ctx: Context, excuse_known_faults: bool) -> None:
        super().__init__()
        self._backend, self._excuse_known_faults = ctx.backend, excuse_known_faults
        self.tried: Counter[str] = Counter()
        self.refused: dict[str, list[str]] = {}

    def one(self, call: Record, seed: int) -> None:
        op = call["op"].rpartition(".")[0]
        if self.has_enough_faults(op):
            return
        self.tried[op] += 1
        try:
            with (
                self._backend.float32(fast=call.get("tf32", False)),
                self._backend.host_fallbacks(watch=True) as on_host,
            ):
                self._run(call, seed, op)
            if on_host:
                raise NoReference(f"it falls back to the host's processor, in {', '.join(sorted(on_host))}")
        except (NoReference, torch.cuda.OutOfMemoryError) as reason:
            self.refused.setdefault(op, []).append(str(reason).strip().partition("\n")[0][:MAX_REASON])

    def _run(self, call: Record, seed: int, op: str) -> None:
        traits, device, arithmetic = traits_of_record(call), self._backend.device, self._arithmetic(call)
        with trusted():
            values = _valid(call, seed)
        try:
            with trusted():
                arguments = arguments_of(call, values, device)
            if _elsewhere(traits.name, device):
                self._by_name(traits.name, arguments, arithmetic)
                return
            args, kwargs = split_arguments(traits, with_forward_results(traits, arguments))
            check = CallCheck(traits, args, kwargs, device, arithmetic, SAMPLE, self._excuses)
            returned = traits.op(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            halves = {name for name in ("bf16", "fp16") if name in map(_dtype, tensor_records(call))}
            lacking = is_refusal(error, all(map(self._backend.native, halves))) or _lacks_a_dtype(call, device)
            if lacking or is_out_of_memory(error):
                raise NoReference(str(error)) from None
            raise
        check.judge(returned)
        for excused in check.excused:
            self.excused.setdefault((op, excused.why), excused)
        if check.why_not and check.why_not.cause is not Cause.KNOWN_FAULT:
            raise NoReference(str(check.why_not))
        self.faults += [OpFault.of(check, CallSite())] if check.wrong else []
        self.compared[op] += 1
        self.closest = worst(self.closest, *check.measures)

    def _excuses(self, mismatch: Mismatch) -> Iterable[Excuse]:
        return known_excuses(platform_of(self._backend), mismatch.finding) if self._excuse_known_faults else ()

    def _by_name(self, name: str, arguments: dict[str, Any], arithmetic: Any) -> None:
        """Let torch choose this device's own kernel for what another device's did."""
        backward = "backward" in name
        first = "query key value" if "attention" in name else "input"
        leaves = [arguments[key].detach().requires_grad_(backward) for key in first.split()]
        with OpChecker(lambda device: device.type == self._backend.device.type, arithmetic) as checker:
            result = _attention(arguments, *leaves) if "attention" in name else _batch_norm(arguments, *leaves)
            if backward:
                result.backward(next(value for key, value in arguments.items() if key.startswith("grad_out")))
        self.faults += checker.faults
        self.compared += checker.compared
        self.excused = checker.excused | self.excused
        self.closest = worst(self.closest, checker.closest)

    def _arithmetic(self, call: Record) -> Any:
        names = [name for name in map(_dtype, tensor_records(call)) if name in PRECISIONS]
        bits = PRECISIONS["tf32"].bits if call.get("tf32") else self._backend.product_bits(next(iter(names), "fp32"))
        return replace(self._backend.arithmetic(), products=2.0 ** (1 - bits) if bits else 0)


def _valid(call: Record, seed: int) -> list[Tensor]:
    """Made-up indices and masks may not fit each other. The CPU then raises, where a GPU would break for good."""
    traits = traits_of_record(call)
    try:
        values = draw_tensors(call, seed)
        arguments = arguments_of(call, values, HOST)
        whole_numbers = any(not (value.is_floating_point() or value.is_complex()) for value in values)
        if (whole_numbers or "linalg" in traits.name) and not _elsewhere(traits.name, HOST):
            args, kwargs = split_arguments(traits, with_forward_results(traits, arguments))
            traits.op(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        if not is_refusal(error, native=False):
            raise NoReference(f"made-up values do not suit it: {error}") from None
    return values


def _lacks_a_dtype(call: Record, device: torch.device) -> bool:
    """The job may have run on a device with more dtypes than this one: MPS has no float64."""
    named = [value.get("torch", "") for value in call["arguments"].values() if isinstance(value, dict)]
    for name in (*named, *(tensor["dtype"] for tensor in tensor_records(call))):
        if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            try:
                torch.empty(1, dtype=dtype, device=device)
            except (RuntimeError, TypeError) as error:
                return isinstance(error, TypeError)
    return False


def _elsewhere(name: str, device: torch.device) -> bool:
    """Whether it is a kernel that only another kind of device has."""
    if re.match("_scaled_dot_product_.*attention", name):
        return ("cpu" in name) != (device.type == "cpu") or device.type not in ("cpu", "cuda")
    library = {"cudnn": torch.version.cuda, "miopen": torch.version.hip}.get(name.partition("_batch_norm")[0], "")
    return library is None or (bool(library) and device.type != "cuda")


def _attention(given: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    groups = query.shape[-3] // key.shape[-3]
    key, value = (tensor.repeat_interleave(groups, -3) if groups > 1 else tensor for tensor in (key, value))
    mask, causal = given.get("attn_mask", given.get("attn_bias")), given.get("is_causal", False)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, 0, causal, scale=given.get("scale")
    )


def _batch_norm(given: dict[str, Any], images: Tensor) -> Tensor:
    statistics = given["running_mean"], given["running_var"], given["weight"], given.get("bias")
    return torch.nn.functional.batch_norm(images, *statistics, given.get("training", True), eps=given["epsilon"])


def _dtype(tensor: Record) -> str:
    return dtype_name(getattr(torch, tensor["dtype"], None))  # type: ignore[arg-type]
