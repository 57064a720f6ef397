"""Lets a copy of a large model share the weights of the loaded one, so that the host holds them only once."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from runner.core.trusted import trusted
from runner.worker.pytorch import compat

# A tensor is large from this many elements.
LARGE = 2**16
# A model whose large tensors have fewer elements than this in all is simply copied.
LARGE_MODEL = 2**24


def is_large(tensor: Tensor) -> bool:
    """Returns whether the tensor is large enough to be worth sharing, and a plain float tensor."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return plain and tensor.numel() >= LARGE and tensor.is_floating_point()


class Lender:
    """Lends a model's large weights to its copies, and checks by checksums that they come back unchanged.

    If a model writes to its weights as it runs, it is built again to restore them, and from then on is copied.
    """

    def __init__(self, module: nn.Module | None = None, rebuild: Callable[[], nn.Module] | None = None) -> None:
        named = module.named_parameters() if module is not None and rebuild else ()
        weights = {name: p.detach() for name, p in named if is_large(p) and p.is_contiguous()}
        self._weights = weights if sum(map(Tensor.numel, weights.values())) >= LARGE_MODEL else {}
        self._storages = set(map(compat.storage_key, self._weights.values()))
        self._rebuild = rebuild
        self._parts = [_in_words(weight.view(-1)) for weight in self._weights.values()]
        self._sums, self._lent = self._checksums(), False

    @property
    def lends(self) -> bool:
        return bool(self._storages)

    def lend(self, tensor: Tensor) -> Tensor:
        """Returns the tensor itself if it may be shared, and otherwise a copy."""
        if not (self._storages and is_large(tensor) and compat.storage_key(tensor) in self._storages):
            return tensor.clone()
        self._lent = True
        return tensor

    @trusted()
    def take_back(self) -> None:
        """Restores the weights if a copy has changed them. Call this after a copy has run on the host."""
        if not self._lent or self._checksums() == self._sums:
            return
        assert self._rebuild
        fresh = dict(self._rebuild().named_parameters())
        for name, weight in self._weights.items():
            weight.copy_(fresh[name].detach())
        if self._checksums() != self._sums:
            raise ValueError("the model changes its own weights as it runs, and building it again gives other ones")
        self._storages, self._lent = set(), False

    @trusted()
    def _checksums(self) -> list[tuple[int, list[list[int]]]]:
        # A tensor's version would not do: a write through `.data`, or by a faulty kernel, does not advance it.
        with compat.plain_torch():
            return [(int(words.sum()), [end.tolist() for end in ends]) for words, *ends in self._parts]


def _in_words(values: Tensor) -> list[Tensor]:
    """Returns views of the values as aligned 64-bit words, and of the bytes before and after those words."""
    each = 8 // values.itemsize
    start = -values.storage_offset() % each
    stop = start + (len(values) - start) // each * each
    return [values[start:stop].view(torch.int64), values[:start].view(torch.uint8), values[stop:].view(torch.uint8)]
