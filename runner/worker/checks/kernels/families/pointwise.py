"""Ops on one element at a time, which return a new tensor or write into their first operand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import (
    MIXED,
    PAST_16,
    STRIDED,
    Kind,
    Op,
    Operand,
    Sample,
    constant,
    indices,
    mask,
)
from runner.worker.pytorch.dtypes import Precision

SHAPE = (33, 65)
ANY = ("unit", "small", "hundreds")
BOUNDED = ("unit", "small", "tens")
COMMON = ("add", "mul", "div", "exp", "tanh", "sigmoid", "rsqrt", "relu", "gelu", "silu")  # long in every dtype
TIED = ("maximum", "minimum", "relu", "abs")  # torch documents their gradients at a tie and at zero
POSITIVE = ("positive", "spread")


@dataclass(frozen=True)
class Function:
    name: str  # in torch.nn.functional or torch; with an underscore, the method that works in place
    ranges: Sequence[str] = ANY
    others: Sequence[str | None] = ()  # the further operands' ranges; None is that of the first
    options: dict[str, Any] = field(default_factory=dict)
    kind: Kind = Kind.POINTWISE

    def sample(self, shape: tuple[int, ...], other: tuple[int, ...] | None = None) -> Sample:
        others = (
            Operand(shape if other is None else other, values, gradient=values != "mask") for values in self.others
        )
        return Sample(shape, *others, **self.options)


ARITHMETIC = [
    Function("add", others=[None]),
    Function("sub", others=[None], options={"alpha": 0.5}),
    Function("mul", others=[None]),
    Function("div", others=["nonzero"]),
]
FUNCTIONS = [
    *ARITHMETIC,
    Function("add", options={"other": 0.75}),
    Function("mul", options={"other": 1.5}),
    Function("div", options={"other": 3}),
    Function("rsub", options={"other": 1}),
    Function("pow", options={"exponent": 2}),
    Function("pow", BOUNDED, options={"exponent": 3}),
    *(Function("pow", ["positive"], options={"exponent": n}) for n in (0.5, -0.5, -1, -2)),  # each has its own kernel
    Function("pow", ["positive"], ["unit"]),
    Function("addcmul", others=[None, None], options={"value": 0.5}),
    Function("addcdiv", others=[None, "nonzero"], options={"value": -0.5}),
    Function("lerp", others=[None], options={"weight": 0.25}),
    Function("lerp", others=[None, "fraction"]),
    Function("atan2", ["nonzero"], [None]),
    *(Function(name) for name in ("sigmoid", "tanh", "erf", "sin", "cos", "atan", "erfc")),
    *(Function(name, ["fraction"]) for name in ("tan", "asin", "acos", "erfinv", "logit")),
    *(Function(name, BOUNDED) for name in ("exp", "expm1", "exp2", "sinh", "cosh")),
    *(Function(name, POSITIVE) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")),
    Function("log1p", [*POSITIVE, "tiny"]),  # where 1 + x is 1
    *(Function(name, kind=Kind.EXACT) for name in ("neg", "abs", "relu")),
    Function("clamp", options={"min": -0.5, "max": 1}, kind=Kind.EXACT),
    Function("clamp_min", options={"min": 0.25}, kind=Kind.EXACT),
    Function("clamp_max", options={"max": 0.25}, kind=Kind.EXACT),
    Function("nan_to_num", kind=Kind.EXACT),
    Function("threshold", options={"threshold": 0.5, "value": -1}, kind=Kind.EXACT),
    Function("masked_fill", others=["mask"], options={"value": -4}, kind=Kind.EXACT),
    *(Function(name, options={"diagonal": 1}, kind=Kind.EXACT) for name in ("tril", "triu")),
]
ACTIVATIONS = [
    *(Function(name) for name in ("gelu", "silu", "mish", "elu", "softplus", "logsigmoid", "hardswish", "hardsigmoid")),
    Function("gelu", options={"approximate": "tanh"}),
    Function("leaky_relu", options={"negative_slope": 0.125}),
    Function("hardtanh", kind=Kind.EXACT),
]
STEPS = [  # these have no gradient to speak of, and are tried on the steps themselves
    *(
        Function(name, ("halves", "hundreds"), kind=Kind.EXACT)
        for name in ("floor", "ceil", "round", "trunc", "frac", "sign")
    ),
    *(Function(name, ("halves", "hundreds"), options={"other": 2}) for name in ("remainder", "fmod")),
]
COMPARISONS = [
    Function(name, ("halves", "special"), [None], kind=Kind.EXACT) for name in ("eq", "ne", "lt", "le", "gt", "ge")
]
COMPARISONS += [
    Function(name, ["halves"], options={"other": 0.5}, kind=Kind.EXACT) for name in ("eq", "ne", "lt", "le", "gt", "ge")
]
COMPARISONS += [Function(name, ["special"], kind=Kind.EXACT) for name in ("isnan", "isinf", "isfinite")]
FACTORIES: dict[str, Callable[[Tensor], Any]] = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "full_like": lambda x: torch.full_like(x, -1.5),
    "new_ones": lambda x: x.new_ones(x.shape),
    "arange": lambda x: [torch.arange(*ends, device=x.device) for ends in ([len(x)], [3, len(x)], [3, 2 * len(x), 2])],
    "linspace": lambda x: torch.linspace(-4, 4, 33, dtype=x.dtype, device=x.device),
    "eye": lambda x: torch.eye(*x.shape, dtype=x.dtype, device=x.device),
}


def _op(function: Function, backward: bool = True) -> Op:
    call = getattr(torch, function.name, None) or getattr(functional, function.name)
    layouts = (*STRIDED[:3], *MIXED[: len(function.others)])
    return Op(function.name, call, [function.sample(SHAPE)], (), function.kind, function.ranges, layouts, backward)


def elementwise(backend: Backend, precision: Precision) -> Iterator[Op]:
    functions = [*FUNCTIONS, *ACTIVATIONS]
    functions += [Function(name, others=[None], kind=Kind.EXACT) for name in ("maximum", "minimum")]
    for function in functions:
        yield (op := _op(function))
        shapes = [(1, 1), (1, PAST_16)] if precision.name == "fp32" or function.name in COMMON else [(1, 1)]
        yield op.also(*map(function.sample, shapes), layouts=(), backward=False)
    for function in functions:
        if function.name in TIED:
            yield _op(function).also(function.sample(SHAPE), ranges=["halves"], layouts=())
    yield from (_op(function, backward=False) for function in (*STEPS, *COMPARISONS))
    for function in ARITHMETIC:
        broadcast = [function.sample(SHAPE, other) for other in (SHAPE[1:], (SHAPE[0], 1), ())]
        image = function.sample((2, 8, 5, 7), (8, 1, 1))
        yield _op(function).also(image, *broadcast, function.sample((PAST_16,)), layouts=("channels-last", *STRIDED))
    for function in (*ARITHMETIC, *map(Function, ("exp", "sigmoid", "tanh", "neg", "abs"))):
        # Loss scaling relies on NaN and infinity getting through.
        yield _op(function, backward=False).also(function.sample(SHAPE), ranges=["special"], layouts=())
    yield Op(
        "where", torch.where, [Sample(mask(*SHAPE), SHAPE, SHAPE)], [Sample(mask(PAST_16), (PAST_16,), ())], Kind.EXACT
    )
    yield Op("glu", functional.glu, [Sample((33, 130))], kind=Kind.POINTWISE)
    yield Op("prelu", functional.prelu, [Sample(SHAPE, SHAPE[1:])], kind=Kind.POINTWISE)
    whole = [Sample(indices(2**15, *SHAPE), indices(2**15, *SHAPE))]
    for name in ("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor"):
        yield Op(f"{name}[int64]", getattr(torch, name), whole, kind=Kind.EXACT, backward=False)
    for name in ("floor_divide", "remainder"):
        positions = [Sample(indices(2**15, *SHAPE), other=7)]
        yield Op(f"{name}[int64]", getattr(torch, name), positions, kind=Kind.EXACT, backward=False)
    for mode in ("floor", "trunc"):
        quotients = [Sample(indices(2**15, *SHAPE), other=-7, rounding_mode=mode)]
        yield Op("div[int64]", torch.div, more=quotients, kind=Kind.EXACT, backward=False)
    for name, make in FACTORIES.items():
        yield Op(name, make, more=[Sample(SHAPE), Sample((PAST_16, 2))], kind=Kind.EXACT, layouts=(), backward=False)


def _writing(name: str, call: Callable[..., Any], *samples: Sample, **fields: Any) -> Op:
    def write(*operands: Tensor, **options: Any) -> None:
        """What counts is the memory, not the tensor that is returned."""
        call(*operands, **options)

    fields = {"kind": Kind.POINTWISE, "layouts": (*STRIDED, *MIXED * (len(samples[0].operands) > 1)), **fields}
    return Op(name, write, samples[:1], samples[1:], backward=False, **fields)


def _into(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda out, *operands, **options: call(*operands, **options, out=out)


def inplace(backend: Backend, precision: Precision) -> Iterator[Op]:
    for function in (*FUNCTIONS, *ACTIVATIONS, *STEPS):
        name, sample = f"{function.name}_", function.sample(SHAPE)
        if call := getattr(Tensor, name, None) or getattr(torch.ops.aten, name, None):
            op = _writing(name, call, sample, kind=function.kind, ranges=function.ranges[:1])
            yield op
            yield op.also(function.sample((2, 8, 5, 7)), layouts=["channels-last"])
            if function.others:
                yield op.also(function.sample((2, PAST_16 // 2 + 1)), layouts=["transposed"])
    yield _writing("fill_", Tensor.fill_, Sample(SHAPE, value=1.5), Sample((PAST_16, 2), value=-3), kind=Kind.EXACT)
    yield _writing("fill_", Tensor.fill_, Sample(SHAPE, ()), kind=Kind.EXACT)
    yield _writing("zero_", Tensor.zero_, Sample(SHAPE), Sample((PAST_16, 2)), kind=Kind.EXACT)
    yield _writing("copy_", Tensor.copy_, Sample(SHAPE, SHAPE), Sample(SHAPE, SHAPE[1:]), kind=Kind.EXACT)
    yield _writing("mul_", lambda x: x.mul_(x), Sample(SHAPE))
    yield _writing("addmm_", Tensor.addmm_, Sample(SHAPE, (33, 24), (24, 65)), kind=Kind.SUMMING)
    yield _writing("baddbmm_", Tensor.baddbmm_, Sample((2, 17, 33), (2, 17, 8), (2, 8, 33)), kind=Kind.SUMMING)
    yield _writing("cumsum_", Tensor.cumsum_, Sample((130, 17), dim=1), kind=Kind.SUMMING)
    for function in (*ARITHMETIC, *map(Function, ("sigmoid", "tanh", "neg"))):
        sample = Sample(constant("nan", *SHAPE), *function.sample(SHAPE).operands, **function.options)
        yield _writing(f"{function.name}[out]", _into(getattr(torch, function.name)), sample)
    for function in ARITHMETIC:  # autograd must see the write
        call = getattr(Tensor, f"{function.name}_")
        yield replace(
            _op(function), name=call.__name__, call=lambda x, y, call=call, **options: call(x.clone(), y, **options)
        )
