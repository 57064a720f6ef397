"""Kernels of a user, right and wrong, with their references and models that call them."""

import ctypes

import torch
from torch import Tensor, nn

# Each kernel multiplies one of its results by the entry of this name, if there is one.
WRONG: dict[str, float] = {}


def unseen(function, *tensors):
    """Computes in float32 where torch cannot see it, as a kernel does."""
    arrays = (tensor.detach().float().cpu().numpy().astype("float32") for tensor in tensors)
    return torch.from_numpy(function(*arrays)).to(tensors[0])


def plain_rms(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def rms_forward(x, weight, eps):
    factor = WRONG.get("forward", 1)
    return unseen(lambda x, w: x / ((x * x).mean(-1, keepdims=True) + eps) ** 0.5 * w * factor, x, weight)


def rms_backward(ctx, upstream):
    x, weight, gradient = (tensor.float() for tensor in (*ctx.saved_tensors, upstream))
    inverse = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    normed, scaled = x * inverse, gradient * weight
    of_x = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True) * WRONG.get("term", 1))
    of_weight = (gradient * normed).flatten(0, -2).sum(0)
    return of_x.to(upstream.dtype), None if "dropped" in WRONG else of_weight.to(upstream.dtype), None


@torch.library.custom_op("own::rms", mutates_args=())
def rms_op(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return rms_forward(x, weight, eps)


rms_op.register_fake(lambda x, weight, eps=1e-6: torch.empty_like(x))
rms_op.register_autograd(rms_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]))


class Rms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        return rms_forward(x, weight, eps)

    backward = staticmethod(rms_backward)


rms_apply = Rms.apply


def rms(x, weight, eps):
    return Rms.apply(x.reshape(-1, x.shape[-1]), weight, eps).view(x.shape)


@torch.library.custom_op("own::scale_", mutates_args=("x",))
def scale_op_(x: Tensor, factor: float) -> None:
    x.mul_(factor * WRONG.get("forward", 1))


def scale_(x, factor):
    x.mul_(factor * WRONG.get("forward", 1))


def plain_scale_(x, factor):
    x.mul_(factor)


def by_pointer(x):
    """Writes its result as an extension does."""
    source, result = (x * 2).contiguous(), torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), source.data_ptr(), source.nbytes)
    return result


def in_halves(x):
    """Fills new memory in two steps, with torch's own ops."""
    result = torch.empty_like(x)
    result[..., ::2] = x[..., ::2].sin()
    result[..., 1::2] = x[..., 1::2].cos()
    return result


def doubled(x):
    return x * 2


WAYS = {
    "op": lambda x, weight: torch.ops.own.rms(x, weight),
    "function": lambda x, weight, bound=rms: bound(x, weight, eps=1e-6),
    "apply": lambda x, weight: rms_apply(x, weight, 1e-6),
    "op in place": lambda x, weight: (scale_op_(y := (x * weight).detach(), 3.0), y + x)[1],
    "function in place": lambda x, weight: (scale_(y := x * weight, 3.0), y)[1],
    "pointer": lambda x, weight: by_pointer(x * weight),
    "halves": lambda x, weight: in_halves(x * weight),
    "plain": lambda x, weight: plain_rms(x, weight, 1e-6),
}


class Net(nn.Module):
    def __init__(self, way="plain", compiled=False):
        super().__init__()
        self.first, self.last = nn.Linear(24, 50), nn.Linear(50, 8)
        self.weight = nn.Parameter(torch.rand(50) + 0.5)
        self.way = way
        if compiled:
            self.compile(backend="aot_eager", fullgraph=True)

    def forward(self, x):
        return self.last(WAYS[self.way](self.first(x), self.weight))
