"""An RMS norm in Triton, forward and backward, and the same in plain torch."""

import torch
import triton
import triton.language as tl

EPSILON = 1e-6


def plain_rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * weight).to(x.dtype)


@triton.jit
def forward_kernel(X, W, Y, SCALES, width, epsilon, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + row * width + columns, inside, 0).to(tl.float32)
    weight = tl.load(W + columns, inside, 0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(x * x) / width + epsilon)
    tl.store(SCALES + row, scale)
    tl.store(Y + row * width + columns, x * scale * weight, inside)


@triton.jit
def backward_kernel(X, W, SCALES, DY, DX, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    scale = tl.load(SCALES + row)
    normalised = tl.load(X + row * width + columns, inside, 0).to(tl.float32) * scale
    weight = tl.load(W + columns, inside, 0).to(tl.float32)
    gradient = tl.load(DY + row * width + columns, inside, 0).to(tl.float32) * weight
    dx = (gradient - normalised * tl.sum(gradient * normalised) / width) * scale
    tl.store(DX + row * width + columns, dx, inside)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = x.contiguous(), weight.contiguous()
        rows, width = x.shape
        y, scales = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        forward_kernel[(rows,)](x, weight, y, scales, width, EPSILON, triton.next_power_of_2(width))
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, scales = ctx.saved_tensors
        rows, width = x.shape
        dx = torch.empty_like(x)
        backward_kernel[(rows,)](x, weight, scales, dy.contiguous(), dx, width, triton.next_power_of_2(width))
        return dx, (x * scales[:, None] * dy).sum(0).to(weight.dtype)


rms_norm = RmsNorm.apply
