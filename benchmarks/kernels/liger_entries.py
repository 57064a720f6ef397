"""Entries of the check `function` for the kernels of liger-kernel, with references in plain torch."""

import os

import numpy
import torch
import torch.distributed.tensor  # liger-kernel uses it without importing it.
import triton.language as tl
from torch.nn import functional
from triton.language.extra import libdevice
from triton.runtime import interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
convert = interpreter._implicit_cvt


def convert_floats_too(argument):
    if isinstance(argument, float):
        return tl.tensor(interpreter.TensorHandle(numpy.array([argument], numpy.float32), tl.float32), tl.float32)
    return convert(argument)


if INTERPRETED:  # The interpreter leaves a float argument as Python's, and lacks the GPU's math library.
    interpreter._implicit_cvt = convert_floats_too
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1

ROWS = {"shape": ["rows", "width"]}
WEIGHT = {"shape": ["width"]}
TARGET = {"shape": ["rows"], "int": [0, "vocab"]}
POSITIVE = ROWS | {"range": [0.01, 1]}
LOGS = ROWS | {"range": [-6, -0.1]}
ANGLES = {"shape": [1, "length", "2*half"], "range": [-1, 1], "grad": False}


def normalised(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm(x, weight, eps):
    return normalised(x.float(), eps).to(x.dtype) * weight


def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return rms_norm(total, weight, eps), total


def layer_norm(x, weight, bias, eps):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def group_norm(x, weight, bias, channels, groups, eps):
    return functional.group_norm(x, groups, weight, bias, eps)


def poly_norm(x, weights, bias):
    terms = (weight * normalised(x.float() ** power, 1e-6) for weight, power in zip(weights, (3, 2, 1), strict=True))
    return (sum(terms) + bias).to(x.dtype)


def dyt(x, alpha, gamma, beta):
    return gamma * (alpha * x).tanh() + beta


def softmax(x):
    return x.softmax(-1)


def swiglu(gate, up):
    return functional.silu(gate) * up


def geglu(gate, up):
    return functional.gelu(gate, approximate="tanh") * up


def relu_squared(x):
    return x.relu().square()


def rope(query, key, cos, sin):
    """Each angle serves two features, so only the first half of `cos` and `sin` is read."""
    cos, sin = cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    halves = (tensor.chunk(2, -1) for tensor in (query, key))
    return [torch.cat([first * cos - second * sin, second * cos + first * sin], -1) for first, second in halves]


def cross_entropy(logits, target, weight, ignore_index, z_loss, smoothing, reduction):
    return functional.cross_entropy(logits.float(), target, label_smoothing=smoothing, reduction=reduction)


def linear_cross_entropy(x, weight, target, bias, class_weight, ignore_index, z_loss, smoothing, reduction):
    return functional.cross_entropy((x @ weight.T).float(), target, reduction=reduction)


def kl_div(log_prediction, target):
    return (target * (target.log() - log_prediction)).float().sum() / len(target)


def tvd(first, second):
    return (first - second).float().abs().sum() / 2 / len(first)


def jsd(log_student, log_teacher):
    log_mean = ((log_student.float().exp() + log_teacher.float().exp()) / 2).log()
    return sum((log.exp() * (log - log_mean)).sum() for log in (log_student, log_teacher)) / 2 / len(log_student)


def embedding(table, indices):
    return table[indices]


def entry(function, reference, *inputs, **options):
    names = {
        "function": f"liger_kernel.ops.{function}Function.apply",
        "reference": f"liger_entries:{reference.__name__}",
    }
    return names | {"inputs": list(inputs)} | options


def linear_loss(reduction):
    inputs = ROWS, {"shape": ["vocab", "width"]}, TARGET, None, None, -100, 0.0, 0.0, reduction
    return entry("fused_linear_cross_entropy:LigerFusedLinearCrossEntropy", linear_cross_entropy, *inputs)


def loss(reduction):
    inputs = {"shape": ["rows", "vocab"]}, TARGET, None, -100, 0.0, 0.1, reduction
    return entry("cross_entropy:LigerCrossEntropy", cross_entropy, *inputs, mutates=["logits"])


# To save memory, several of these kernels keep a gradient in an input, which `mutates` says.
ENTRIES = {
    "linear_cross_entropy_none": linear_loss("none"),
    "linear_cross_entropy_mean": linear_loss("mean"),
    "cross_entropy_none": loss("none"),
    "cross_entropy_mean": loss("mean"),
    "rms_norm": entry("rms_norm:LigerRMSNorm", rms_norm, ROWS, WEIGHT, 1e-6),
    "add_rms_norm": entry("fused_add_rms_norm:LigerFusedAddRMSNorm", add_rms_norm, ROWS, ROWS, WEIGHT, 1e-6),
    "layer_norm": entry("layer_norm:LigerLayerNorm", layer_norm, ROWS, WEIGHT, WEIGHT, 1e-5),
    "group_norm": entry(
        "group_norm:LigerGroupNorm", group_norm, {"shape": ["batch", 6, "width"]}, *[{"shape": [6]}] * 2, 6, 3, 1e-5
    ),
    "poly_norm": entry("poly_norm:LigerPolyNorm", poly_norm, ROWS, {"shape": [3]}, {"shape": []}),
    "dyt": entry("dyt:LigerDyT", dyt, ROWS, {"shape": [1]}, WEIGHT, WEIGHT),
    "softmax": entry("softmax:LigerSoftmax", softmax, ROWS),
    "swiglu": entry("swiglu:LigerSiLUMul", swiglu, ROWS, ROWS, mutates=["gate", "up"]),
    "geglu": entry("geglu:LigerGELUMul", geglu, ROWS, ROWS, mutates=["gate", "up"]),
    "relu_squared": entry("relu_squared:LigerReLUSquared", relu_squared, ROWS),
    "rope": entry(
        "rope:LigerRope",
        rope,
        *[{"shape": [2, heads, "length", "2*half"]} for heads in (6, 3)],
        ANGLES,
        ANGLES,
        mutates=["query", "key"],
        sizes={"half": [8, 20, 32, 64], "length": [1, 7, 65]},
    ),
    "kl_div": entry("kl_div:LigerKLDivLoss", kl_div, LOGS, POSITIVE | {"grad": False}),
    "tvd": entry("tvd:LigerTVDLoss", tvd, POSITIVE, POSITIVE | {"grad": False}),
    "jsd": entry("jsd:LigerJSD", jsd, LOGS, LOGS | {"grad": False}),
    "embedding": entry("experimental.embedding:LigerEmbedding", embedding, {"shape": ["vocab", "width"]}, TARGET),
}
if INTERPRETED:
    del ENTRIES["dyt"]  # It uses `autotune`, which needs a GPU.

# These fail in 0.8.0 and 0.8.2, and rightly so. Each is run again without the case that shows its fault.
# - The losses give wrong gradients for transposed inputs.
# - `rope` is wrong for one token of a contiguous query.
# - `group_norm` sums in the dtype of its input, and takes the variance as a difference that cancels in a small group.
# - `poly_norm` cubes its input in fp16, which overflows from 41 on.
REAL_FAULTS = {
    **{
        name: {"layouts": "contiguous"}
        for name in ("linear_cross_entropy_mean", "cross_entropy_none", "cross_entropy_mean")
    },
    "group_norm": {"sizes": {"width": [16, 67, 257]}, "dtype": "fp32"},
    "poly_norm": {"dtype": "fp32"},
    "rope": {"sizes": {"half": [8, 20, 32, 64], "length": [2, 7, 65]}},
}
ENTRIES |= {f"{name}_without_its_fault": ENTRIES[name] | change for name, change in REAL_FAULTS.items()}
