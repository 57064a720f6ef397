"""Lays an operand out in memory as a view of a buffer. The buffer's other elements are guards.

A kernel that reads a guard gets a wrong result, and a kernel that writes one is caught when the buffer is read back.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.worker.checks.kernels.table import Shape

# The guards' value is large, so that reading one spoils a result. It is finite, as adding to a NaN would not change it.
GUARD = 768.0
# Padding by this many elements keeps rows aligned to 16 bytes, which fused GPU kernels require.
PADDING = 8
# A kernel that forgets the mask of its last block runs past a tensor's end by up to this many elements.
BLOCK = 2**13
# In these layouts the operands are contiguous, and the upstream gradient has a stride of zero along the given axes.
EXPANDED = {
    "expanded gradient of sum(0)": slice(1),
    "expanded gradient of sum(-1)": slice(-1, None),
    "expanded gradient of sum()": slice(None),
}

View = Callable[[Tensor], Tensor]  # takes a buffer, and returns the operand within it
Layout = Callable[[Shape], tuple[Shape, View]]  # takes an operand's shape, and returns its buffer's shape and its view


def _contiguous(shape: Shape) -> tuple[Shape, View]:
    return shape, lambda buffer: buffer


def _sliced(shape: Shape) -> tuple[Shape, View]:
    return (*shape[:-1], 2 * shape[-1] + 1), lambda buffer: buffer[..., 1::2]


def _padded(shape: Shape) -> tuple[Shape, View]:
    return (*shape[:-1], shape[-1] + 2 * PADDING), lambda buffer: buffer[..., PADDING:-PADDING]


def _offset(shape: Shape) -> tuple[Shape, View]:
    """Makes the operand contiguous, but aligned only to the size of one element."""
    return (torch.Size(shape).numel() + 1 + PADDING,), lambda buffer: buffer[1:-PADDING].view(shape)


def _guarded(shape: Shape) -> tuple[Shape, View]:
    """Makes the operand contiguous and aligned, with a whole block of guards at each end."""
    return (torch.Size(shape).numel() + 2 * BLOCK,), lambda buffer: buffer[BLOCK:-BLOCK].view(shape)


def _moved_axis(source: int, destination: int, min_dims: int, otherwise: Layout) -> Layout:
    """Returns a layout that stores one axis in another position. An operand with too few axes gets `otherwise`."""

    def layout(shape: Shape) -> tuple[Shape, View]:
        if len(shape) < min_dims:
            return otherwise(shape)
        stored = list(shape)
        stored.insert(destination % len(shape), stored.pop(source))
        return tuple(stored), lambda buffer: buffer.movedim(destination, source)

    return layout


LAYOUTS: dict[str, Layout] = {
    "contiguous": _contiguous,
    "transposed": _moved_axis(-1, -2, min_dims=2, otherwise=_sliced),
    "channels-last": _moved_axis(1, -1, min_dims=3, otherwise=_contiguous),
    # Models store the operands of attention as [batch, length, heads, size].
    "heads-inside": _moved_axis(1, 2, min_dims=4, otherwise=_contiguous),
    "sliced": _sliced,
    "padded": _padded,
    "offset": _offset,
    "guarded": _guarded,
}


def stored_part(gradient: Tensor, layout: str) -> Tensor:
    """Returns the part of a gradient that is repeated to make the whole, in one of the EXPANDED layouts."""
    for axis in range(gradient.dim())[EXPANDED[layout]]:
        gradient = gradient.narrow(axis, 0, min(gradient.shape[axis], 1))
    return gradient


def place_expanded(values: Tensor, layout: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an expanded gradient on the device, with guards where a kernel that ignores a zero stride would read."""
    sent = torch.full(values.shape, GUARD, dtype=dtype)
    stored_part(sent, layout).copy_(stored_part(values, layout))
    return stored_part(sent.to(device), layout).expand(values.shape)


@dataclass(frozen=True)
class PlacedOperand:
    """An operand on the device, which is `view(buffer)`. `sent` is the host's copy of the buffer before the call."""

    sent: Tensor
    buffer: Tensor
    view: View

    def count_overwritten_guards(self, received: Tensor) -> int:
        """Returns how many elements outside the operand have changed, given the buffer as it was read back."""
        if self.view(received).numel() == received.numel():
            return 0
        changed = received != self.sent
        self.view(changed).fill_(False)
        return int(changed.count_nonzero())


def place(values: Tensor, layout: str, position: int, dtype: torch.dtype, device: torch.device) -> PlacedOperand:
    """Copies the operand at this position in a call to the device, in a layout from EXPANDED or LAYOUTS.

    The suffix ` first` limits a layout to the first operand, and ` rest` to the others.
    """
    name, _, suffix = layout.partition(" ")
    is_for_other_operands = suffix == ("rest" if position == 0 else "first")
    if not values.dim() or layout in EXPANDED or is_for_other_operands:
        name = "contiguous"
    shape, view = LAYOUTS[name](tuple(values.shape))
    sent = values
    if name != "contiguous":
        sent = values.new_full(shape, GUARD if values.is_floating_point() else 0)
        view(sent).copy_(values)
    if values.is_floating_point():
        sent = sent.to(dtype)
    return PlacedOperand(sent, sent.to(device, copy=True), view)
