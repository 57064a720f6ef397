"""Collects what is known about an op: its schema and tags, torch's naming conventions, and its row in the table."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, is_written, tensors_among
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.linalg import CONDITIONS
from runner.worker.verify.op.row import Row
from runner.worker.verify.op.table import base_name, row_of
from runner.worker.verify.references import Source, reference_of

# These are the names of arguments. An op that takes a dropout rate is random only if the rate is above 0.
DROPOUT_RATES = ("dropout", "dropout_p")
RUNNING_STATISTICS = ("running_mean", "running_var")

# A call's description shows at most this many tensors of a list.
MAX_LISTED = 3


class Role(Enum):
    """Whether an op's results can be compared with a reference. Reports show the text of the last three."""

    COMPUTES = "has values to compare"
    NOTHING = "is a view, an allocation or a question about a tensor"
    COMPOSITE = "is made of other ops, which are checked in its place"
    RANDOM = "its result is random"
    AMBIGUOUS = "it has several right results"
    FOREIGN = "it is not one of torch's own ops, so there is no reference for it"

    @property
    def why_not(self) -> WhyNot:
        """The reason that is reported for not comparing an op with this role."""
        return WhyNot(Cause.RANDOM if self is Role.RANDOM else Cause.NO_REFERENCE, self.value)


@dataclass(frozen=True, kw_only=True, eq=False)
class OpTraits(Row):
    """Everything that is known about one overload of an op. It also has all the fields of the op's `Row`."""

    op: OpOverload
    packet: str  # Reports use this name, such as `aten.add_`.
    name: str  # The table uses this name, such as `add`.
    role: Role
    kind: Kind
    arguments: tuple[str, ...]
    defaults: Kwargs
    written: tuple[str, ...]  # These are the arguments that the op writes.
    fresh: tuple[bool, ...]  # For each returned value, this says whether it is new, and not one of those arguments.
    per_tensor: bool  # The op takes lists of tensors, and treats each tensor independently.
    is_solver: bool  # The op is checked by the equations in `linalg/`, and not against a reference.

    # These follow from torch's naming conventions, which vendors' kernels follow too. See `_conventions`.
    is_backward: bool
    is_loss: bool
    is_convolution: bool
    precision_family: str  # This says which of torch's float32 precision switches applies: conv, rnn or matmul.
    reads_only_shape: bool
    writes_partially: bool  # The op may leave some elements of the tensor that it writes as they were.

    def bind(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Returns a call's arguments by name, with defaults filled in."""
        return self.defaults | dict(zip(self.arguments, args, strict=False)) | kwargs

    def split(self, arguments: Kwargs) -> tuple[list[Any], Kwargs]:
        """Takes arguments by name. Returns those that can be passed by position, and the rest by name."""
        count = sum(not argument.kwarg_only for argument in compat.schema_of(self.op).arguments)
        count = next((at for at, name in enumerate(self.arguments[:count]) if name not in arguments), count)
        rest = {name: arguments[name] for name in self.arguments[count:] if name in arguments}
        return [arguments[name] for name in self.arguments[:count]], rest

    def inputs(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Returns a call's arguments in the order of the schema, without any like `out` that only take a result."""
        bound = self.bind(args, kwargs)
        return [bound[name] for name in self.arguments if name not in self.written or name not in kwargs]

    def written_tensors(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        if not self.written:
            return []
        return list(tensors_among(map(self.bind(args, kwargs).get, self.written)))

    def results(self, args: Args, kwargs: Kwargs, returned: Any) -> Results:
        """Returns the tensors that a call returned or wrote, under names such as `output`, `output 1` and `self[2]`."""
        if len(self.fresh) > 1:
            outputs = enumerate(zip(returned, self.fresh, strict=False))
            found = {f"output {number}": value for number, (value, is_fresh) in outputs if is_fresh}
        else:
            found = {"output": returned} if any(self.fresh) else {}
        if self.written:
            bound = self.bind(args, kwargs)
            found |= {name: bound.get(name) for name in self.written}
        results = {}
        for name, value in found.items():
            if isinstance(value, (list, tuple)):
                results.update({f"{name}[{at}]": item for at, item in enumerate(value) if isinstance(item, Tensor)})
            elif isinstance(value, Tensor):
                results[name] = value
        return results

    def describe(self, args: Args, kwargs: Kwargs) -> str:
        """Returns a text such as `aten.mm(bf16[8, 4] strides [4, 1], bf16[4, 2] strides [1, 4])`."""
        parts = [*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in kwargs.items())]
        return f"{str(self.op).removesuffix('.default')}({', '.join(parts)})"


@cache
def traits_of(op: OpOverload) -> OpTraits:
    """Returns the traits of an op, which are worked out only once."""
    schema = compat.schema_of(op)
    name = base_name(op.overloadpacket.__name__)
    row = row_of(name)
    is_foreach = op.overloadpacket.__name__.startswith("_foreach_")
    undeclared = RUNNING_STATISTICS if row.updates_statistics else ()
    return OpTraits(
        **vars(row),
        **_conventions(name),
        op=op,
        packet=str(op.overloadpacket),
        name=name,
        role=_role(op, row),
        kind=_kind(op, row, is_foreach),
        arguments=tuple(argument.name for argument in schema.arguments),
        defaults={arg.name: arg.default_value for arg in schema.arguments if arg.has_default_value()},
        written=tuple(arg.name for arg in schema.arguments if is_written(arg) or arg.name in undeclared),
        fresh=tuple(not is_written(returned) for returned in schema.returns),
        per_tensor=is_foreach or row.fused_optimizer,
        is_solver=name in CONDITIONS,
    )


@cache
def dense_traits_of(op: OpOverload) -> OpTraits:
    """Returns the traits for a sparse call that was made dense: the op's schema, with the row of its dense analogue."""
    reference = reference_of(op, on_sparse=True)
    if not reference.like:
        return traits_of(op)
    kind = Kind.POINTWISE if reference.pointwise else Kind.SUMMING
    return replace(
        traits_of(op), **vars(row_of(reference.like)), **_conventions(reference.like), name=reference.like, kind=kind
    )


def _conventions(name: str) -> dict[str, Any]:
    return {
        "is_backward": "backward" in name,
        "is_loss": "loss" in name or "entropy" in name,
        "is_convolution": "convolution" in name,
        "precision_family": next((family for family in ("conv", "rnn") if family in name), "matmul"),
        "reads_only_shape": name.endswith("_like"),
        "writes_partially": any(word in name for word in ("index_", "scatter", "put", "masked_")),
    }


def _role(op: OpOverload, row: Row) -> Role:
    if compat.is_composite(op):
        return Role.COMPOSITE
    if op.is_view or row.no_value or torch.Tag.inplace_view in op.tags or op.namespace in ("prim", "profiler"):
        return Role.NOTHING
    if reference_of(op).source is not Source.KERNEL:
        return Role.COMPUTES
    if op.namespace != "aten":
        return Role.FOREIGN
    has_dropout = any(argument.name in DROPOUT_RATES for argument in compat.schema_of(op).arguments)
    if torch.Tag.nondeterministic_seeded in op.tags and not has_dropout:
        return Role.RANDOM
    return Role.AMBIGUOUS if row.ambiguous else Role.COMPUTES


def _kind(op: OpOverload, row: Row, is_foreach: bool) -> Kind:
    if row.exact:
        return Kind.EXACT
    if row.elementwise or torch.Tag.pointwise in op.tags or (is_foreach and not row.foreach_reduces):
        return Kind.POINTWISE
    return Kind.SUMMING


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        if value.is_nested:
            return f"nested {dtype_name(value.dtype)}"
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
        if value.layout is not torch.strided:
            return f"{str(value.layout).removeprefix('torch.')} {text}"
        return f"{text} strides {list(value.stride())}" if value.ndim else text
    if isinstance(value, (list, tuple)):
        if len(value) > MAX_LISTED and isinstance(value[0], Tensor):
            value = [*value[:MAX_LISTED], "..."]
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return f"{value:g}" if type(value) is float else str(value)
