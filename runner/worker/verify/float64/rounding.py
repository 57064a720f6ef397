"""A low precision simulated in float64: how much error does rounding alone cause in this model?

Healthy error differs fiftyfold between models and between tensors. This measures it without the kernels under test.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.accelerators.arithmetic import IEEE, PRODUCTS, Arithmetic
from runner.worker.models.quantised import activation_quantisation
from runner.worker.pytorch import compat
from runner.worker.pytorch.compat import tree_map_only
from runner.worker.pytorch.modes import Run
from runner.worker.verify.compare import CHUNK
from runner.worker.verify.float64.lazy import Lazy, LazyUpcast
from runner.worker.verify.float64.passes import PassOptions
from runner.worker.verify.op import error_of_squaring

ATEN = torch.ops.aten
FP32_BITS = 22  # two fewer than it has, for the roundings inside a long sum
FP16_NORMAL, FP16_QUANTUM = 2.0**-14, 2.0**-24  # below the first, fp16 has only multiples of the second

WORTH_PACKING = 2**12  # elements
# These add 1 to a value near -1, so their tail is off by a rounding of float32 times their first operand.
TAILED = {ATEN.gelu.default, ATEN.gelu_backward.default}
# These are exact for a matrix that is off by a rounding of its largest element, however small the others are.
SPECTRAL = {"_linalg_eigh", "_linalg_svd", "linalg_eig", "_linalg_eigvals"}
MOVES = {ATEN.clone.default, ATEN.cat.default, ATEN._unsafe_view.default}


class Rounding:
    def __init__(self, options: PassOptions, draw: int, arithmetic: Arithmetic = IEEE) -> None:
        precision = options.precision
        self._roundoff = 2.0 ** -min(precision.bits, FP32_BITS)
        self._split = 2.0**53 * self._roundoff + 1
        self._exact = precision.dtype if precision.dtype.itemsize < 4 else None  # needs no rounding
        self._underflows = precision.dtype is torch.float16
        self._everywhere = precision.name != "tf32"  # under autocast too, as a product's precision spreads from it
        self._cast = self._everywhere and not options.autocast
        self._narrow_sums = arithmetic.narrow_sums and precision.dtype.itemsize < 4
        self._arithmetic, self._draw = replace(arithmetic, products=0), draw
        self._shorter_products = arithmetic.products > 2 * precision.roundoff
        self._scale = 2 ** (draw * 0.618034 % 1)  # shifts the grid, so that each draw rounds differently
        self.coarseness = self._scale ** (1 / 8)  # the same for the grid of a quantised activation

    def stored(self, tensor: Tensor) -> Tensor:
        """A weight or an input, as the device holds it."""
        return self._rounded_weight(tensor) if self._cast else tensor

    def run(self, compute: Run, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is ATEN._softmax_backward_data.default and self._everywhere:
            # Fused attention takes this sum from its rounded output, and the error is the same all along a row.
            # It is there even where one weight is 1, and the sum needs no rounding.
            gradient, weights, axis, _ = args
            total = (gradient * weights).sum(axis, keepdim=True)
            return self._rounded(weights * (gradient - total * (1 + self._roundoff * self._noise(total))))
        if op is ATEN._euclidean_dist.default and not any(isinstance(arg, Lazy) for arg in args):
            return self._distances(*args)
        if op is ATEN.gelu.default and self._arithmetic.tanh_gelu:
            kwargs = {"approximate": "tanh"}
        if op.overloadpacket.__name__ in SPECTRAL and type(args[0]) is Tensor and args[0].numel():
            largest = args[0].abs().amax((-2, -1), keepdim=True)
            args = (args[0] + 2.0**-FP32_BITS * largest * self._noise(args[0]), *args[1:])
        if op.overloadpacket.__name__ in PRODUCTS:
            args = tuple(self._operand(arg) if isinstance(arg, Tensor) else arg for arg in args)
        elif (
            not self._everywhere
            or op.is_view
            or (self._cast and op in MOVES)
            or not any(isinstance(arg, Tensor) for arg in args)
        ):
            return compute(op, args, kwargs)
        result = compute(op, args, kwargs)
        if isinstance(result, Lazy) or op is ATEN.histc.default:
            return result  # a gradient's last rounding is far under any limit, and counts are never kept in half
        if self._narrow_sums and op is ATEN.sum.dim_IntList and args[1]:
            result += self._lost_in_adding(args[0], args[1]).view(result.shape)
        elif self._narrow_sums and op is ATEN.convolution_backward.default and result[2] is not None:
            result[2].add_(self._lost_in_adding(args[0], [0, *range(2, args[0].dim())]))  # the gradient of its bias
        elif op is ATEN.native_layer_norm_backward.default and self._cast and self._exact:
            # On the CPU, the gradients of its weight and bias are added up row by row in half precision.
            gradient, x, shape, mean, rstd = args[:5]
            for total, terms in zip(result[1:], (gradient * (x - mean) * rstd, gradient), strict=True):
                if total is not None and x.dim() > len(shape):
                    total.add_(self._lost_in_adding(terms, list(range(x.dim() - len(shape)))))
        elif op in TAILED and not isinstance(args[0], Lazy):
            result.add_(args[0] * (result != 0), alpha=(-1) ** self._draw * 2.0**-FP32_BITS / 4)
        elif op is ATEN.binary_cross_entropy_with_logits.default and result.shape == args[0].shape:
            result.add_(self._roundoff * args[0] * self._noise(result))  # it is the logit less a term as large
        elif op.overloadpacket.__name__.startswith("_fft_") and result.numel():
            # Any element may be the difference of two partial sums that are as large as the largest element.
            result.add_(2.0**-FP32_BITS / 4 * result.abs().amax(args[1], keepdim=True) * self._noise(result.real))
        elif op is ATEN.linalg_matrix_exp.default:
            self._approximated(result, error_of_squaring(args[0]))
        elif op is ATEN._log_softmax.default and self._exact and result.numel():
            # The CPU rounds the sum of the exponentials, which for a confident row is all of the winner's value.
            total = result.amax(args[1], keepdim=True).neg_().exp_()
            result -= (self._rounded(total.clone()) / total).log_().nan_to_num_(0, 0, 0)
        if error := self._arithmetic.error_of(op.overloadpacket.__name__, kwargs.get("approximate", "none")):
            tree_map_only(Tensor, lambda tensor: self._approximated(tensor, error), result)
        return self._rounded(result) if type(result) is Tensor else tree_map_only(Tensor, self._rounded, result)

    def quantising(self, inner: Run) -> Run:
        """Runs functions, with the input of a linear layer in 8 bits where its weight says that the device does so."""

        def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if function is functional.linear and args[1:] and (how := activation_quantisation(args[1])):
                with compat.without_dispatch_modes():
                    args = (self._in_8_bits(args[0], how), *args[1:])
            return inner(function, args, kwargs)

        return run

    def _distances(self, first: Tensor, second: Tensor) -> Tensor:
        """cdist takes them from a product, whose terms cancel for close points, such as a point and itself."""
        terms = first.square().sum(-1)[..., None] + second.square().sum(-1)[..., None, :]
        squares = self._rounded(terms) - 2 * (self._operand(first) @ self._operand(second).mT)
        return self._rounded(squares.abs_().sqrt_())

    def _in_8_bits(self, x: Tensor, how: str) -> Tensor:
        peak = x.abs().max() if "PerTensor" in how else x.abs().amax(-1, keepdim=True)
        step = (peak * self.coarseness / 127).clamp_min(1e-30)
        return ((x / step).to(torch.float8_e4m3fn).double() if "Float8" in how else (x / step).round()) * step

    def saving_narrow(self) -> AbstractContextManager[Any]:
        """What autograd saves for the backward pass has been rounded, so it can be kept in as few bits."""
        if not self._cast or self._exact is None:
            return nullcontext()
        dtype = torch.float32 if self._underflows else torch.bfloat16  # fp16 lacks the range
        top = torch.finfo(dtype).max

        def pack(tensor: Tensor) -> tuple[Tensor, bool]:
            with compat.plain_torch():
                if type(tensor) is not Tensor or tensor.dtype is not torch.float64 or tensor.numel() < WORTH_PACKING:
                    return tensor.detach(), False
                return (tensor * self._scale).clamp_(-top, top).to(dtype), True

        def unpack(saved: tuple[Tensor, bool]) -> Tensor:
            with compat.plain_torch():
                return saved[0].double().div_(self._scale) if saved[1] else saved[0]

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _operand(self, tensor: Tensor) -> Tensor:
        """As a product takes it, which on a TPU is shorter than fp16."""
        if self._cast and not self._shorter_products:
            return tensor  # it was rounded when it was stored or computed
        if isinstance(tensor, LazyUpcast):
            weight = tensor if self._cast else self._rounded_weight(tensor)
            return weight.then(self._shortened) if self._shorter_products else weight
        return self._shortened(self._rounded(tensor.whole() if isinstance(tensor, Lazy) else tensor.clone()))

    def _rounded_weight(self, tensor: Any) -> Any:
        if not isinstance(tensor, LazyUpcast):
            return self._rounded(tensor)
        return tensor if tensor.held.dtype is self._exact else tensor.then(self._rounded)

    def _shortened(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is torch.float64 and self._shorter_products:
            return (tensor * self._scale).bfloat16().double() / self._scale
        return tensor

    def _approximated(self, tensor: Tensor, error: float) -> None:
        """An approximation may err one way throughout or differently for each value, so the draws take turns."""
        if tensor.dtype is torch.float64:
            tensor.mul_(1 + error * (self._noise(tensor) if self._draw % 2 else 1))

    def _noise(self, like: Tensor) -> Tensor:
        """Values between -1 and 1, which differ from draw to draw."""
        return torch.empty_like(like).uniform_(-1, 1, generator=torch.Generator().manual_seed(self._draw))

    def _lost_in_adding(self, terms: Tensor, axes: list[int]) -> Tensor:
        """The error of a sum whose every partial result is rounded."""
        partial = terms.movedim(list(axes), list(range(len(axes)))).flatten(0, len(axes) - 1).cumsum(0)
        return (self._rounded(partial.clone()) - partial).sum(0)

    def _rounded(self, tensor: Tensor) -> Tensor:
        """In place, a piece at a time. What the precision holds exactly stays as it is."""
        if tensor.dtype is torch.complex128 and tensor.layout is torch.strided and not tensor.is_conj():
            self._rounded(torch.view_as_real(tensor))
        if tensor.dtype is not torch.float64 or tensor.layout is not torch.strided or not tensor.numel():
            return tensor
        pieces: Sequence[Tensor] = [tensor]
        if tensor.numel() > CHUNK:
            axis = max(range(tensor.dim()), key=lambda axis: tensor.stride(axis) * (tensor.shape[axis] > 1))
            pieces = tensor.chunk(math.ceil(tensor.numel() / CHUNK), axis)
        for piece in pieces:
            # As sums and products of the changes, since comparing and selecting are many times slower.
            change = self._to_grid(piece).sub_(piece)
            if self._scale != 1:
                change = self._to_grid(piece * self._scale).div_(self._scale).sub_(piece).mul_(change.sign_().abs_())
            piece.add_(change.nan_to_num_(0, 0, 0))
        return tensor

    def _to_grid(self, values: Tensor) -> Tensor:
        spread = values * self._split  # Veltkamp's splitting keeps the leading bits
        rounded = spread.sub_(spread - values)
        if not self._underflows:
            return rounded
        return torch.where(values.abs() < FP16_NORMAL, (values / FP16_QUANTUM).round() * FP16_QUANTUM, rounded)
