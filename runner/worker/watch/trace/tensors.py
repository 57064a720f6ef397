"""Turns the tensors that a call reads and writes into results of the trace."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.stored.trace import Growth, Phase, Result, Role
from runner.worker.pytorch.arguments import tensors_among
from runner.worker.pytorch.queues import readable
from runner.worker.watch.ranks.sketches import is_plain
from runner.worker.watch.trace.folds import Fold, fold
from runner.worker.watch.trace.memory import Memory, Span
from runner.worker.watch.trace.writer import Writer

MAX_SOURCES = 1024  # Memory that unseen code has written remembers this many results that it may come from.
ROUNDOFFS = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11} | dict.fromkeys(
    (torch.float32, torch.float64, torch.complex64, torch.complex128),
    2.0**-24,  # A sketch is no finer than float32.
)


class Tensors:
    """Its methods take a `call`: a result that so far has only what all results of that call have in common."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self.memory = writer, Memory()

    def reading(self, call: Result, arguments: Iterable[Any]) -> Result:
        tensors = [tensor for tensor in tensors_among(arguments) if tensor.is_nested or tensor.numel()]
        inputs = [self.read(call, tensor) for tensor in tensors]
        parameters = [number for number, tensor in zip(inputs, tensors, strict=True) if is_parameter(tensor)]
        return call._replace(inputs=inputs, parameters=parameters)

    def read(self, call: Result, tensor: Tensor) -> int:
        """Returns the number of the result that a tensor holds. If there is none yet, it is added."""
        if not has_values(tensor):
            return self.add(_used_by(call, Role.UNSEEN, "a tensor that cannot be read"), tensor)
        storage, span = self.memory.find(tensor)
        if (number := storage.holds(span)) is None:
            sources = storage.sources(span)
            computed = call.phase is Phase.BACKWARD or call.role is Role.GRADIENT
            if storage.unseen:
                call = storage.unseen._replace(step=call.step, call=call.call)
                role, op = Role(call.role), call.op
            elif sources:
                role, op = Role.PART, "a part of a tensor"
            elif computed or (call.step > 1 and (is_parameter(tensor) or call.role is Role.STATE)):
                role, op = Role.UNSEEN, "code that is not seen"
            else:
                role, op = Role.INPUT, "an input"
            number = storage.read[span] = self.add(_used_by(call, role, op, sources), tensor)
        return number

    def write(self, result: Result, tensor: Tensor) -> None:
        if has_values(tensor) and tensor.numel():
            storage, span = self.memory.find(tensor)
            storage.write(span, self.add(result, tensor))
            if _is_whole(tensor, span):
                storage.unseen = None

    def add(self, result: Result, tensor: Tensor, folded: Fold | None = None) -> int:
        shape = [] if tensor.is_nested else list(tensor.shape)
        facts = tensor.device.type, str(tensor.dtype).removeprefix("torch."), shape, roundoff_of(tensor.dtype)
        folded = folded or (fold(tensor) if has_values(tensor) else None)
        return self._writer.add(Result(*result[:15], *facts, result.shortened), folded)

    def sources(self, tensors: Sequence[Tensor]) -> list[int]:
        found = (self.memory.find(tensor) for tensor in tensors)
        return list(
            dict.fromkeys(n for storage, span in found for n in [*storage.sources(span), *storage.read.values()])
        )

    def may_be_unwritten(self, tensor: Tensor) -> bool:
        if not has_values(tensor):
            return False
        storage, span = self.memory.find(tensor)
        return storage.holds(span) is None and (bool(storage.unseen) or not storage.written)

    def written_unseen(self, call: Result, tensors: Iterable[Tensor]) -> None:
        """Notes that a call writes these tensors at a time or in a way that is not seen. They are read when used."""
        for tensor in filter(has_values, tensors):
            storage, span = self.memory.find(tensor)
            is_replaced = call.role is Role.RECEIVED and _is_whole(tensor, span)
            earlier = [] if is_replaced else storage.sources(Span(0, tensor.untyped_storage().nbytes(), 0))
            storage.unseen = call._replace(inputs=list(dict.fromkeys([*call.inputs, *earlier]))[:MAX_SOURCES])
            storage.written.clear()
            storage.read.clear()


def _is_whole(tensor: Tensor, span: Span) -> bool:
    return span.elements * tensor.itemsize >= tensor.untyped_storage().nbytes()


def _used_by(call: Result, role: Role, op: str, sources: Sequence[int] = ()) -> Result:
    """Returns a result that no traced call has made. It has the place of the call that first uses it."""
    return call._replace(
        role=role, op=op, name="", inputs=sources, parameters=(), options={}, growth=Growth.ORDINARY, shortened=0.0
    )


def has_values(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor._is_zerotensor() and readable(tensor.device)


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def roundoff_of(dtype: torch.dtype) -> float:
    return ROUNDOFFS.get(dtype, 2.0**-3 if dtype.is_floating_point else 0.0)
