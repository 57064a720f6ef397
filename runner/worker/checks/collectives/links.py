"""One interface to the four collectives, over torch.distributed and over torch-xla."""

import threading
from concurrent.futures import Future
from typing import Protocol

import torch
from torch import Tensor
from torch import distributed as dist

from runner.worker.backends import Backend
from runner.worker.backends.xla import import_xla


class Link(Protocol):
    """One rank's connection to its group. A collective may overwrite its argument, and is done only after `finish`."""

    rank: int
    size: int
    device: torch.device

    def all_reduce(self, tensor: Tensor) -> Tensor: ...

    def all_gather(self, part: Tensor) -> Tensor: ...

    def reduce_scatter(self, tensor: Tensor) -> Tensor: ...

    def broadcast(self, tensor: Tensor, root: int) -> Tensor: ...

    def finish(self) -> None: ...


class TorchLink:
    def __init__(self, backend: Backend, patience: float) -> None:
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), backend.device
        self._backend, self._patience = backend, patience

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def all_gather(self, part: Tensor) -> Tensor:
        whole = part.new_zeros(len(part) * self.size)
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Newer torch renamed it.
        all_gather(whole, part)
        return whole

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        part = tensor.new_zeros(len(tensor) // self.size)
        reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        reduce_scatter(part, tensor)
        return part

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        dist.broadcast(tensor, root)
        return tensor

    def finish(self) -> None:
        """Waits in a second thread, so that it can give up: a GPU waits for a lost peer inside a kernel for ever."""
        done: Future[None] = Future()

        def wait() -> None:
            try:
                self._backend.synchronize()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        thread = threading.Thread(target=wait, daemon=True)
        thread.start()
        thread.join(self._patience)
        if not done.done():
            raise TimeoutError(f"a collective timed out after {self._patience:g} s")
        done.result()


class XlaLink:
    """A replica of a torch-xla launch. `pin_layout=False` keeps all-gather from being done as an all-reduce."""

    _launching = threading.Lock()  # XLA's CPU runtime aborts if several threads launch their graphs at once.

    def __init__(self) -> None:
        self._xla = import_xla()
        self._xm = self._xla.core.xla_model
        self.rank, self.size = self._xla.runtime.global_ordinal(), self._xla.runtime.global_device_count()
        self.device = self._xla.device()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._xm.all_reduce("sum", tensor, pin_layout=False)
        self.finish()  # Within one graph, XLA would turn a second all-reduce of the result into a multiplication.
        return total

    def all_gather(self, part: Tensor) -> Tensor:
        return self._xm.all_gather(part, groups=[list(range(self.size))], pin_layout=False)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        return self._xm.reduce_scatter("sum", tensor, 1.0, 0, self.size, pin_layout=False)

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        """XLA has no broadcast. As in torch-xla, this is an all-reduce to which the other ranks contribute zeros."""
        return self.all_reduce(tensor * torch.tensor([float(self.rank == root)]).to(self.device))

    def finish(self) -> None:
        with self._launching:
            self._xla.sync()
        self._xm.wait_device_ops(self._xm.xla_real_devices([str(self.device)]))
