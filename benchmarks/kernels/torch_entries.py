"""Pairs of healthy functions: one of torch's own, and the same written by hand in simple ops.

Each pair is checked both ways. As the function, the hand-written one rounds every step to the dtype.
"""

import math

import torch
from torch.nn import functional

ON_CUDA = torch.cuda.is_available()
ROWS = {"shape": ["rows", "width"]}
WEIGHT = {"shape": ["width"]}
MATRIX = {"shape": ["outputs", "width"]}
HEADS = {"shape": [2, 3, "length", "size"]}


def softmax(x):
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


def log_softmax(x):
    shifted = x - x.amax(-1, keepdim=True).detach()
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def attention(query, key, value):
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return softmax(scores.masked_fill(future, -math.inf)) @ value


def convolution(x, weight):
    padded = functional.pad(x, (1, 1))
    return sum(weight[:, :, tap] @ padded[:, :, tap : tap + x.shape[2]] for tap in range(3))


def cross_entropy(logits, target):
    return -log_softmax(logits).gather(1, target[:, None]).mean()


def top_two(x):
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[:, :2], indices[:, :2]


PAIRS = {  # torch's own, the one by hand, the inputs, and any other options
    "softmax": (lambda x: x.softmax(-1), softmax, [ROWS]),
    "log_softmax": (lambda x: x.log_softmax(-1), log_softmax, [ROWS]),
    "rms_norm": (lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6), rms_norm, [ROWS, WEIGHT]),
    "layer_norm": (lambda x, *rest: functional.layer_norm(x, x.shape[1:], *rest), layer_norm, [ROWS, WEIGHT, WEIGHT]),
    "gelu": (lambda x: functional.gelu(x), lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2, [ROWS]),
    "swiglu": (lambda a, b: functional.silu(a) * b, lambda a, b: a * a.sigmoid() * b, [ROWS, ROWS]),
    "tanh": (lambda x: x.tanh(), lambda x: (2 * (2 * x.float()).sigmoid() - 1).to(x.dtype), [ROWS]),
    "variance": (
        lambda x: x.var(-1, correction=0),
        lambda x: (x - x.mean(-1, keepdim=True)).square().mean(-1),
        [ROWS],
    ),
    "linear_relu": (
        lambda x, weight, bias: functional.linear(x, weight, bias).relu(),
        lambda x, weight, bias: (x @ weight.T + bias).clamp_min(0),
        [ROWS, MATRIX, {"shape": ["outputs"]}],
    ),
    "cross_entropy": (
        lambda logits, target: functional.cross_entropy(logits, target),
        cross_entropy,
        [ROWS, {"shape": ["rows"], "int": [0, "width"]}],
    ),
    "attention": (
        lambda *inputs: functional.scaled_dot_product_attention(*inputs, is_causal=True),
        attention,
        [HEADS] * 3,
        # On CUDA, torch's own attention makes a misaligned access on an input that starts at an odd element.
        {"sizes": {"length": [1, 33, 130], "size": [16, 64]}, "layouts": "contiguous" if ON_CUDA else "all"},
    ),
    "convolution": (
        lambda x, weight: functional.conv1d(x, weight, padding=1),
        convolution,
        [{"shape": [2, "channels", "length"]}, {"shape": [4, "channels", 3]}],
    ),
    "maximum": (lambda x: x.max(-1).values, lambda x: x.amax(-1), [ROWS]),
    "top_two": (lambda x: tuple(x.topk(min(2, x.shape[1]))), top_two, [ROWS]),
    "logarithm": (lambda x: x.log1p(), lambda x: (1 + x).log(), [ROWS | {"range": [0.1, 10]}]),
}

ENTRIES = {}
for name, (own, by_hand, inputs, *options) in PAIRS.items():
    globals().update({f"own_{name}": own, f"{name}_by_hand": by_hand})
    for function, reference in ((f"own_{name}", f"{name}_by_hand"), (f"{name}_by_hand", f"own_{name}")):
        names = {"function": f"{__name__}:{function}", "reference": f"{__name__}:{reference}"}
        ENTRIES[function] = names | {"inputs": inputs} | dict(*options)
