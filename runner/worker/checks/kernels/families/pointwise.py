"""The families `elementwise` and `inplace`, which test the same pointwise ops out of place and in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import (
    IMAGE_LAYOUTS,
    MIXED,
    PAST_16,
    STRIDED,
    Kind,
    Op,
    Operand,
    OpFunction,
    Sample,
    Shape,
    constant,
    indices,
    mask,
)
from runner.worker.pytorch.dtypes import Precision

SHAPE = (33, 65)
# These are the ranges for a function that takes any value, one that overflows on large values, and one such as `log`.
ANY_VALUES = ("unit", "small", "hundreds")
BOUNDED = ("unit", "small", "tens")
POSITIVE = ("positive", "spread")
# These common ops get a long sample in every dtype. The others get one only in fp32.
LONG_IN_EVERY_DTYPE = ("add", "mul", "div", "exp", "tanh", "sigmoid", "rsqrt", "relu", "gelu", "silu")
# torch documents the gradients of these ops at a tie and at zero, so they are tested there too.
TESTED_AT_TIES = ("maximum", "minimum", "relu", "abs")


@dataclass(frozen=True)
class Pointwise:
    """A pointwise function, from which both families make their rows."""

    name: str  # its name in torch or torch.nn.functional; with an underscore added, that of its in-place form
    ranges: Sequence[str] = ANY_VALUES
    others: Sequence[str | None] = ()  # the range of each further operand; None stands for that of the first
    options: dict[str, Any] = field(default_factory=dict)
    kind: Kind = Kind.POINTWISE

    def sample(self, shape: Shape, other_shape: Shape | None = None) -> Sample:
        other_shape = shape if other_shape is None else other_shape
        others = [Operand(other_shape, values, gradient=values != "mask") for values in self.others]
        return Sample(shape, *others, **self.options)


ARITHMETIC = [
    Pointwise("add", others=[None]),
    Pointwise("sub", others=[None], options={"alpha": 0.5}),
    Pointwise("mul", others=[None]),
    Pointwise("div", others=["nonzero"]),
]
FUNCTIONS = [
    *ARITHMETIC,
    Pointwise("add", options={"other": 0.75}),
    Pointwise("mul", options={"other": 1.5}),
    Pointwise("div", options={"other": 3}),
    Pointwise("rsub", options={"other": 1}),
    Pointwise("pow", options={"exponent": 2}),
    Pointwise("pow", BOUNDED, options={"exponent": 3}),
    *(Pointwise("pow", ["positive"], options={"exponent": n}) for n in (0.5, -0.5, -1, -2)),  # each has its own kernel
    Pointwise("pow", ["positive"], ["unit"]),
    Pointwise("addcmul", others=[None, None], options={"value": 0.5}),
    Pointwise("addcdiv", others=[None, "nonzero"], options={"value": -0.5}),
    Pointwise("lerp", others=[None], options={"weight": 0.25}),
    Pointwise("lerp", others=[None, "fraction"]),
    Pointwise("atan2", ["nonzero"], [None]),
    *(Pointwise(name) for name in ("sigmoid", "tanh", "erf", "sin", "cos", "atan", "erfc")),
    *(Pointwise(name, ["fraction"]) for name in ("tan", "asin", "acos", "erfinv", "logit")),
    *(Pointwise(name, BOUNDED) for name in ("exp", "expm1", "exp2", "sinh", "cosh")),
    *(Pointwise(name, POSITIVE) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")),
    Pointwise("log1p", [*POSITIVE, "tiny"]),  # in the range `tiny`, 1 + x rounds to 1
    *(Pointwise(name, kind=Kind.EXACT) for name in ("neg", "abs", "relu")),
    Pointwise("clamp", options={"min": -0.5, "max": 1}, kind=Kind.EXACT),
    Pointwise("clamp_min", options={"min": 0.25}, kind=Kind.EXACT),
    Pointwise("clamp_max", options={"max": 0.25}, kind=Kind.EXACT),
    Pointwise("nan_to_num", kind=Kind.EXACT),
    Pointwise("threshold", options={"threshold": 0.5, "value": -1}, kind=Kind.EXACT),
    Pointwise("masked_fill", others=["mask"], options={"value": -4}, kind=Kind.EXACT),
    *(Pointwise(name, options={"diagonal": 1}, kind=Kind.EXACT) for name in ("tril", "triu")),
]
ACTIVATIONS = [
    *(
        Pointwise(name)
        for name in ("gelu", "silu", "mish", "elu", "softplus", "logsigmoid", "hardswish", "hardsigmoid")
    ),
    Pointwise("gelu", options={"approximate": "tanh"}),
    Pointwise("leaky_relu", options={"negative_slope": 0.125}),
    Pointwise("hardtanh", kind=Kind.EXACT),
]
# Step functions have no useful gradient. The range `halves` puts values exactly on their steps.
STEPS = [
    *(
        Pointwise(name, ("halves", "hundreds"), kind=Kind.EXACT)
        for name in ("floor", "ceil", "round", "trunc", "frac", "sign")
    ),
    *(Pointwise(name, ("halves", "hundreds"), options={"other": 2}) for name in ("remainder", "fmod")),
]
RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
COMPARISONS = [
    *(Pointwise(name, ("halves", "special"), [None], kind=Kind.EXACT) for name in RELATIONS),
    *(Pointwise(name, ["halves"], options={"other": 0.5}, kind=Kind.EXACT) for name in RELATIONS),
    *(Pointwise(name, ["special"], kind=Kind.EXACT) for name in ("isnan", "isinf", "isfinite")),
]
FACTORIES: dict[str, OpFunction] = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "full_like": lambda x: torch.full_like(x, -1.5),
    "new_ones": lambda x: x.new_ones(x.shape),
    "arange": lambda x: [torch.arange(*ends, device=x.device) for ends in ([len(x)], [3, len(x)], [3, 2 * len(x), 2])],
    "linspace": lambda x: torch.linspace(-4, 4, 33, dtype=x.dtype, device=x.device),
    "eye": lambda x: torch.eye(*x.shape, dtype=x.dtype, device=x.device),
}


def _out_of_place_op(function: Pointwise, backward: bool = True) -> Op:
    call = getattr(torch, function.name, None) or getattr(functional, function.name)
    layouts = (*STRIDED[:3], *MIXED[: len(function.others)])
    return Op(function.name, call, [function.sample(SHAPE)], (), function.kind, function.ranges, layouts, backward)


def elementwise(backend: Backend, precision: Precision) -> Iterator[Op]:
    functions = [*FUNCTIONS, *ACTIVATIONS]
    functions += [Pointwise(name, others=[None], kind=Kind.EXACT) for name in ("maximum", "minimum")]
    for function in functions:
        op = _out_of_place_op(function)
        yield op
        shapes = [(1, 1)]
        if precision.name == "fp32" or function.name in LONG_IN_EVERY_DTYPE:
            shapes.append((1, PAST_16))
        yield op.also(*map(function.sample, shapes), layouts=(), backward=False)
    for function in functions:
        if function.name in TESTED_AT_TIES:
            yield _out_of_place_op(function).also(function.sample(SHAPE), ranges=["halves"], layouts=())
    yield from (_out_of_place_op(function, backward=False) for function in (*STEPS, *COMPARISONS))
    for function in ARITHMETIC:
        broadcast = [function.sample(SHAPE, other) for other in (SHAPE[1:], (SHAPE[0], 1), ())]
        image = function.sample((2, 8, 5, 7), (8, 1, 1))
        yield _out_of_place_op(function).also(image, *broadcast, function.sample((PAST_16,)), layouts=IMAGE_LAYOUTS)
    for function in (*ARITHMETIC, *map(Pointwise, ("exp", "sigmoid", "tanh", "neg", "abs"))):
        # Loss scaling relies on NaN and infinity getting through.
        yield _out_of_place_op(function, backward=False).also(function.sample(SHAPE), ranges=["special"], layouts=())
    long = Sample(mask(PAST_16), (PAST_16,), ())
    yield Op("where", torch.where, [Sample(mask(*SHAPE), SHAPE, SHAPE)], [long], Kind.EXACT)
    yield Op("glu", functional.glu, [Sample((33, 130))], kind=Kind.POINTWISE)
    yield Op("prelu", functional.prelu, [Sample(SHAPE, SHAPE[1:])], kind=Kind.POINTWISE)
    integers = [Sample(indices(2**15, *SHAPE), indices(2**15, *SHAPE))]
    for name in ("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor"):
        yield Op(f"{name}[int64]", getattr(torch, name), integers, kind=Kind.EXACT, backward=False)
    for name in ("floor_divide", "remainder"):
        positions = [Sample(indices(2**15, *SHAPE), other=7)]
        yield Op(f"{name}[int64]", getattr(torch, name), positions, kind=Kind.EXACT, backward=False)
    for mode in ("floor", "trunc"):
        quotients = [Sample(indices(2**15, *SHAPE), other=-7, rounding_mode=mode)]
        yield Op("div[int64]", torch.div, more=quotients, kind=Kind.EXACT, backward=False)
    for name, make in FACTORIES.items():
        yield Op(name, make, more=[Sample(SHAPE), Sample((PAST_16, 2))], kind=Kind.EXACT, layouts=(), backward=False)


def _in_place_op(name: str, call: OpFunction, *samples: Sample, kind: Kind = Kind.POINTWISE, **fields: Any) -> Op:
    """Returns a row that is judged by what the op writes into its operands, and not by the tensor that it returns."""

    def write(*operands: Tensor, **options: Any) -> None:
        call(*operands, **options)

    layouts = (*STRIDED, *MIXED) if len(samples[0].operands) > 1 else STRIDED
    return Op(name, write, samples[:1], samples[1:], kind, layouts=layouts, backward=False, **fields)


def _with_out_first(call: OpFunction) -> OpFunction:
    return lambda out, *operands, **options: call(*operands, **options, out=out)


def _on_a_clone(call: OpFunction) -> OpFunction:
    return lambda x, *operands, **options: call(x.clone(), *operands, **options)


def inplace(backend: Backend, precision: Precision) -> Iterator[Op]:
    for function in (*FUNCTIONS, *ACTIVATIONS, *STEPS):
        name = f"{function.name}_"
        if call := getattr(Tensor, name, None) or getattr(torch.ops.aten, name, None):
            op = _in_place_op(name, call, function.sample(SHAPE), kind=function.kind, ranges=function.ranges[:1])
            yield op
            yield op.also(function.sample((2, 8, 5, 7)), layouts=["channels-last"])
            if function.others:
                yield op.also(function.sample((2, PAST_16 // 2 + 1)), layouts=["transposed"])
    yield _in_place_op("fill_", Tensor.fill_, Sample(SHAPE, value=1.5), Sample((PAST_16, 2), value=-3), kind=Kind.EXACT)
    yield _in_place_op("fill_", Tensor.fill_, Sample(SHAPE, ()), kind=Kind.EXACT)
    yield _in_place_op("zero_", Tensor.zero_, Sample(SHAPE), Sample((PAST_16, 2)), kind=Kind.EXACT)
    yield _in_place_op("copy_", Tensor.copy_, Sample(SHAPE, SHAPE), Sample(SHAPE, SHAPE[1:]), kind=Kind.EXACT)
    yield _in_place_op("mul_", lambda x: x.mul_(x), Sample(SHAPE))
    yield _in_place_op("addmm_", Tensor.addmm_, Sample(SHAPE, (33, 24), (24, 65)), kind=Kind.SUMMING)
    yield _in_place_op("baddbmm_", Tensor.baddbmm_, Sample((2, 17, 33), (2, 17, 8), (2, 8, 33)), kind=Kind.SUMMING)
    yield _in_place_op("cumsum_", Tensor.cumsum_, Sample((130, 17), dim=1), kind=Kind.SUMMING)
    for function in (*ARITHMETIC, *map(Pointwise, ("sigmoid", "tanh", "neg"))):
        sample = Sample(constant("nan", *SHAPE), *function.sample(SHAPE).operands, **function.options)
        yield _in_place_op(f"{function.name}[out]", _with_out_first(getattr(torch, function.name)), sample)
    for function in ARITHMETIC:  # These rows test that autograd sees the write.
        name = f"{function.name}_"
        yield replace(_out_of_place_op(function), name=name, call=_on_a_clone(getattr(Tensor, name)))
