"""Three Triton kernels, each with the faults that kernel authors make. Every variant is a custom op `planted::NAME`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

EPSILON = 1e-6
FAULTS = {
    "rms_norm": {
        "unmasked_load": "a load has no mask for the ragged tail",
        "unmasked_store": "a store has no mask for the ragged tail",
        "mean_over_block": "the mean divides by the block, not the width",
        "assumed_layout": "the input is assumed to be contiguous",
        "assumed_gradient_layout": "the upstream gradient is assumed to be contiguous",
        "no_epsilon": "the epsilon is left out",
        "overwritten_input": "the input is used as scratch",
        "cached_result": "the result is cached by the input's address",
        "reused_buffer": "every call returns the same buffer",
        "dropped_term": "a term of the gradient is dropped",
        "half_weight_gradient": "the weight's gradient is summed in half precision",
    },
    "softmax": {
        "no_maximum": "no maximum is subtracted",
        "zero_padding": "the tail is padded with 0, not -inf",
        "one_block": "a row is assumed to fit in 1,024 elements",
    },
    "matmul": {
        "half_accumulator": "the accumulator is in half precision",
        "unwritten_output": "the grid rounds down, so the last rows are never written",
    },
}
HALF_ONLY = ("half_weight_gradient", "half_accumulator")  # In fp32 these are the healthy kernel.
HEALTHY = {"rms_norm": "rms_norm", "rms_norm_in_half": "rms_norm", "softmax": "softmax", "matmul": "matmul"}
INPUTS = {
    "rms_norm": [{"shape": ["rows", "width"]}, {"shape": ["width"]}],
    "softmax": [{"shape": ["rows", "width"]}],
    "matmul": [{"shape": ["m", "k"]}, {"shape": ["k", "n"]}],
}


def plain_rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * weight).to(x.dtype)


def plain_softmax(x):
    return x.softmax(-1)


def plain_matmul(a, b):
    return a @ b


@triton.jit
def rms_forward(X, W, Y, width, epsilon, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0) * width + columns
    x = tl.load(X + at) if VARIANT == "unmasked_load" else tl.load(X + at, inside, 0)
    weight = tl.load(W + columns, inside, 0)
    wide = x.to(tl.float32)
    squares = tl.sum(wide * wide)
    if VARIANT == "rms_norm_in_half":  # It rounds each step, as eager torch does.
        squares = tl.sum((x * x).to(tl.float32))
    mean = squares / BLOCK if VARIANT == "mean_over_block" else squares / width
    scale = 1 / tl.sqrt(mean + epsilon)
    y = wide * scale * weight.to(tl.float32)
    if VARIANT == "rms_norm_in_half":
        y = (x * scale.to(x.dtype) * weight).to(tl.float32)
    if VARIANT == "unmasked_store":
        tl.store(Y + at, y)
    else:
        tl.store(Y + at, y, inside)
    if VARIANT == "overwritten_input":
        tl.store(X + at, wide * scale, inside)


@triton.jit
def rms_backward(X, W, G, DX, DW, rows, width, epsilon, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    weight = tl.load(W + columns, inside, 0).to(tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    row = 0
    while row < rows:
        at = row * width + columns
        x = tl.load(X + at, inside, 0).to(tl.float32)
        gradient = tl.load(G + at, inside, 0).to(tl.float32)
        scale = 1 / tl.sqrt(tl.sum(x * x) / width + epsilon)
        dx = gradient * weight * scale
        if VARIANT != "dropped_term":
            dx -= x * scale * scale * tl.sum(dx * x) / width
        tl.store(DX + at, dx, inside)
        total += gradient * x * scale
        if VARIANT == "half_weight_gradient":
            total = total.to(DW.dtype.element_ty).to(tl.float32)
        row += 1
    tl.store(DW + columns, total, inside)


@triton.jit
def softmax_forward(X, Y, width, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    if VARIANT == "zero_padding":
        x = tl.load(X + at, columns < width, 0).to(tl.float32)
    else:
        x = tl.load(X + at, columns < width, -float("inf")).to(tl.float32)
    if VARIANT != "no_maximum":
        x -= tl.max(x)
    tl.store(Y + at, tl.exp(x) / tl.sum(tl.exp(x)), columns < width)


@triton.jit
def product(A, B, C, m, k, n, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    start = 0
    while start < k:
        inner = start + tl.arange(0, BLOCK)
        a = tl.load(A + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0)
        b = tl.load(B + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0)
        total += tl.dot(a, b, input_precision="ieee")
        if VARIANT == "half_accumulator":
            total = total.to(C.dtype.element_ty).to(tl.float32)
        start += BLOCK
    tl.store(C + rows * n + columns, total, (rows < m) & (columns < n))


def define_rms_norm(variant):
    kept = {}
    epsilon = 0.0 if variant == "no_epsilon" else EPSILON

    @torch.library.custom_op(f"planted::{variant}", mutates_args=())
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        key = x.shape, x.dtype, x.data_ptr() if variant == "cached_result" else 0
        if variant == "cached_result" and key in kept:
            return kept[key][0].clone()
        y = x.new_empty(x.shape)
        if variant == "reused_buffer":
            y = kept.setdefault(key, y).detach()
        rows, width = x.shape
        source = x if variant == "assumed_layout" else x.contiguous()
        rms_forward[(rows,)](source, weight.contiguous(), y, width, epsilon, triton.next_power_of_2(width), variant)
        if variant == "cached_result":
            kept[key] = y.clone(), x  # Holding the input keeps its address from being used again.
        return y

    @torch.library.custom_op(f"planted::{variant}_backward", mutates_args=())
    def backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if variant != "assumed_gradient_layout":
            gradient = gradient.contiguous()
        dx, dw = x.new_empty(x.shape), weight.new_empty(weight.shape)
        block = triton.next_power_of_2(x.shape[1])
        rms_backward[(1,)](x.contiguous(), weight.contiguous(), gradient, dx, dw, *x.shape, epsilon, block, variant)
        return dx, dw

    forward.register_fake(lambda x, weight: x.new_empty(x.shape))
    backward.register_fake(lambda gradient, x, weight: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
    forward.register_autograd(lambda ctx, gradient: backward(gradient, *ctx.saved_tensors), setup_context=save_inputs)


def define_softmax(variant):
    @torch.library.custom_op(f"planted::{variant}", mutates_args=())
    def forward(x: Tensor) -> Tensor:
        y, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
        block = min(block, 1024) if variant == "one_block" else block
        softmax_forward[(x.shape[0],)](x.contiguous(), y, x.shape[1], block, variant)
        return y

    def backward(ctx, gradient):
        y = ctx.saved_tensors[0].float()
        return (y * (gradient - (gradient * y).sum(-1, keepdim=True))).to(gradient.dtype)

    forward.register_fake(lambda x: x.new_empty(x.shape))
    forward.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output))


def define_matmul(variant):
    @torch.library.custom_op(f"planted::{variant}", mutates_args=())
    def forward(a: Tensor, b: Tensor) -> Tensor:
        (m, k), n, block = a.shape, b.shape[1], 32
        c = a.new_empty(m, n)
        row_blocks = max(m // block, 1) if variant == "unwritten_output" else triton.cdiv(m, block)
        product[(row_blocks, triton.cdiv(n, block))](a.contiguous(), b.contiguous(), c, m, k, n, block, variant)
        return c

    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient @ b.T, a.T @ gradient

    forward.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
    forward.register_autograd(backward, setup_context=save_inputs)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


KERNEL_OF = HEALTHY | {fault: kernel for kernel, faults in FAULTS.items() for fault in faults}
for name, kernel in KERNEL_OF.items():
    {"rms_norm": define_rms_norm, "softmax": define_softmax, "matmul": define_matmul}[kernel](name)
