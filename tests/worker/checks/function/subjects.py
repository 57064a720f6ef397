"""Functions for the check `function`. Most are an RMS norm, right or with one fault of a kernel."""

import torch
from torch import Tensor
from torch.nn import functional

KEPT = {}


def rms_norm(x, weight, epsilon=1e-6):
    wide = x.float()
    return (wide / (wide.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight).to(x.dtype)


def in_its_dtype(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def in_float32(x, weight):
    return in_its_dtype(x.float(), weight.float()).to(x.dtype)


def gradients(gradient, x, weight):
    with torch.enable_grad():
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(in_float32(*leaves), leaves, gradient)


def kernel(forward=in_float32, backward=gradients):
    """Returns an autograd Function, within which `forward` may do as it likes with memory."""

    class RmsNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x.clone(), weight)
            return forward(x.detach(), weight)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return RmsNorm


def as_kernel(forward):
    return kernel(forward).apply


def as_backward(backward):
    return kernel(backward=backward).apply


RmsNorm = kernel()
rms = torch.library.custom_op("tested::rms", in_float32, mutates_args=(), schema="(Tensor x, Tensor weight) -> Tensor")
rms.register_autograd(
    lambda ctx, gradient: gradients(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tested::forward_only", mutates_args=())
def forward_only(x: Tensor, weight: Tensor) -> Tensor:
    return in_float32(x, weight)


def beyond(tensor):
    """Returns the element that follows a contiguous tensor in memory, if its last block of 8 is ragged."""
    return tensor.as_strided([int(tensor.shape[-1] % 8 > 0)], [1], tensor.storage_offset() + tensor.numel())


@as_kernel
def reads_past_the_end(x, weight):
    return in_float32(x, weight) + beyond(x).sum()


@as_kernel
def writes_past_the_end(x, weight):
    y = torch.empty_like(x).copy_(in_float32(x, weight))
    beyond(y).zero_()
    return y


@as_kernel
def writes_past_its_input(x, weight):
    beyond(x).zero_()
    return in_float32(x, weight)


@as_kernel
def leaves_a_row_unwritten(x, weight):
    y = x.new_empty(x.shape)
    y[:4] = in_float32(x, weight)[:4]
    return y


@as_kernel
def assumes_a_layout(x, weight):
    return in_float32(x.as_strided(x.shape, (x.shape[1], 1)), weight)


@as_kernel
def overwrites_its_input(x, weight):
    return x.copy_(in_float32(x, weight)).clone()


@as_kernel
def caches_its_result(x, weight):
    return KEPT.setdefault(("result", x.data_ptr()), (in_float32(x, weight), x))[0].clone()


@as_kernel
def reuses_its_buffer(x, weight):
    return KEPT.setdefault(("buffer", x.shape), torch.ones(x.shape)).detach().copy_(in_float32(x, weight))


@as_kernel
def lacks_its_epsilon(x, weight):
    return rms_norm(x, weight, 0)


@as_backward
def drops_a_term(gradient, x, weight):
    return gradient * weight / x.square().mean(-1, keepdim=True).sqrt(), gradients(gradient, x, weight)[1]


@as_backward
def assumes_an_even_gradient(gradient, x, weight):
    return gradients(gradient[:1].expand_as(x), x, weight)


@as_backward
def ignores_a_stride_of_zero(gradient, x, weight):
    return gradients(gradient.as_strided(x.shape, (x.shape[1], 1)) if 0 in gradient.stride() else gradient, x, weight)


@as_backward
def drops_a_gradient(gradient, x, weight):
    return gradients(gradient, x, weight)[0], None


@as_backward
def has_a_broken_backward(gradient, x, weight):
    return 1 / 0


def is_wrong_without_gradients(x, weight):
    return in_float32(x, weight) if x.requires_grad else x * weight


def returns_half(x, weight):
    return in_float32(x, weight).half()


def returns_zeros(x, weight):
    return x * weight * 0


def also_zeros(x, weight):
    return torch.zeros_like(x)


def one_percent_off(x, weight):
    return in_float32(x, weight.float() * 1.01)


def calls_one_percent_off(x, weight):
    return one_percent_off(x, weight)


def calls_the_op(x, weight):
    return rms(x, weight)


def calls_the_function(x, weight):
    return RmsNorm.apply(x, weight)


def refuses_everything(x, weight):
    raise ValueError("no")


def needs_whole_blocks(x, weight):
    assert x.shape[1] % 8 == 0 and x.is_contiguous()
    return in_float32(x, weight)


def breaks_the_context(x, weight):
    if x.shape[1] % 8:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return in_float32(x, weight)


def logarithm(x, weight):
    return x.log() * weight


def another_logarithm(x, weight):
    return (x - 1).log1p() * weight


def naive_softmax(x):
    return (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)


def another_naive_softmax(x):
    return x.exp() * x.exp().sum(-1, keepdim=True).reciprocal()


def row_sum(x):
    return x.sum(-1)


def sum_in_its_dtype(x):
    return sum(block.sum(-1) for block in x.split(32, -1))


def sum_in_float32(x):
    return sum_in_its_dtype(x.float()).to(x.dtype)


def identity(x):
    return x * 1


def needs_float64(x):
    wide = x.float().to(torch.float32)
    return wide * (wide.new_ones(()) + 2**-30 != 1)


def weighted_loss(logits, target, weights, keep, scale, width, mode):
    losses = functional.cross_entropy(logits[:, :width].float() * scale, target.long(), reduction=mode)
    return {"loss": losses * weights[0] * weights[1] * keep, "count": keep.sum()}


def checks_its_inputs(*, logits, target, weights, keep, scale, width, mode):
    dtypes = [tensor.dtype for tensor in (logits, target, *weights, keep, scale)]
    assert dtypes == [torch.bfloat16, torch.int32, torch.float32, torch.bfloat16, torch.bool, torch.bfloat16]
    assert logits.shape[1] == 2 * width and target.max() == width - 1 and mode == "none"
    assert weights[0].min() >= 0.5 and weights[0].max() <= 2 and not weights[1].requires_grad
    losses = -(logits[:, :width].float() * scale).log_softmax(-1).gather(1, target.long()[:, None])[:, 0]
    return {"count": keep.count_nonzero(), "loss": (losses * weights[0] * weights[1]).where(keep, 0)}


def maximum(x):
    return x.max(-1).values


def another_maximum(x):
    return x.amax(-1)


def scales_in_place(x, weight):
    x.mul_(weight)


def adds_in_place(x, weight):
    x.add_(weight)


def also_in_place(x, weight):
    x.copy_(x * weight)


def layer_norm(x, bias):
    return functional.layer_norm(x, bias.shape, None, bias)


def layer_norm_by_hand(x, bias):
    return rms_norm(x - x.mean(-1, keepdim=True), 1, 1e-5) + bias
