"""Collects what is known about an op: its schema and tags, torch's naming conventions, and its row in the table."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, is_written, tensors_among
from runner.worker.pytorch.compat import OpOverload
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.verify.op.groups import public_factors, public_product
from runner.worker.verify.op.limits.sensitivity import Kind, Results
from runner.worker.verify.op.linalg import CONDITIONS
from runner.worker.verify.op.row import Row
from runner.worker.verify.op.table import base_name, row_of
from runner.worker.verify.references import Source, reference_of

# These are the names of arguments. An op that takes a dropout rate is random only if the rate is above 0.
DROPOUT_RATES = ("dropout", "dropout_p")
# These say which gradients a backward op must compute. Some devices return the others too, but unwritten.
GRADIENT_MASKS = ("output_mask", "grad_input_mask")
# These hold the offsets of sequences that are laid end to end.
SEQUENCE_OFFSETS = ("cum_seq_q", "cu_seqlens_q")

# This is the name of the logsumexp among the results of attention.
LOGSUMEXP = "output 1"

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

    # These arguments turn dropout off. FlashAttention refuses to return its mask if there is no dropout.
    NO_DROPOUT: ClassVar[Kwargs] = dict.fromkeys(DROPOUT_RATES, 0.0) | {
        "return_debug_mask": False,
        "dropout_state": None,
    }

    op: OpOverload
    packet: str  # Reports use this name, such as `aten.add_`.
    name: str  # The table uses this name, such as `add`.
    role: Role
    kind: Kind
    arguments: tuple[str, ...]
    defaults: Kwargs
    written: tuple[str, ...]  # These are the arguments that the op writes.
    fresh: tuple[bool, ...]  # For each returned value, this says whether it is new, and not one of those arguments.
    private: frozenset[str]  # These are the private arguments, with any like `out` that take a private result.
    gradient_mask: str  # This is the argument that says which results are wanted, if the op has one.
    per_tensor: bool  # The op takes lists of tensors, and treats each tensor independently.
    is_solver: bool  # The op is checked by the equations in `linalg/`, and not against a reference.

    # These follow from torch's naming conventions, which vendors' kernels follow too. See `conventions`.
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
        """Returns the public tensors that a call returned or wrote, under names such as `output 1` and `self[2]`."""
        if len(self.fresh) > 1:
            found = self._public_outputs(self.bind(args, kwargs), returned)
        elif self.grouped:
            found = {"output": public_product(returned, self.bind(args, kwargs))}
        else:
            found = {"output": returned} if any(self.fresh) and not self.private_results else {}
        if self.written:
            bound = self.bind(args, kwargs)
            found |= {name: bound.get(name) for name in self.written if name not in self.private}
        results = {}
        for name, value in found.items():
            if isinstance(value, (list, tuple)):
                results.update({f"{name}[{at}]": item for at, item in enumerate(value) if isinstance(item, Tensor)})
            elif isinstance(value, Tensor):
                results[name] = value
        return results

    def public(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns a call's arguments with None for the private ones, and without padding. It reads no tensor's values.

        The op itself cannot be called with these. They are for whatever looks at the call's inputs.
        """
        if self.grouped:
            return self._changed(args, kwargs, public_factors(self.bind(args, kwargs)))
        if not (self.private or self.saves_nothing_if):
            return args, kwargs
        changes: Kwargs = dict.fromkeys(self.private)
        bound = self.bind(args, kwargs) | changes
        if self.saved and self._saves_nothing(bound):
            changes |= dict.fromkeys(self.saved.names.split())
        if self.query_dim and self.is_backward:
            changes["logsumexp"] = self._without_padding(bound["logsumexp"], bound)
        return self._changed(args, kwargs, changes)

    def without_dropout(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """Returns the arguments of the same call with a dropout rate of 0, or None if there is no such other call.

        Attention's backward op needs no new forward pass, since dropout does not change the logsumexp and the reference
        takes `out` as it is given. A recurrent layer's reserve does depend on dropout, so its backward op gets None.
        """
        bound = self.bind(args, kwargs)
        if not any(map(bound.get, DROPOUT_RATES)) or (self.fused_layer and self.is_backward):
            return None
        return self._changed(args, kwargs, self.NO_DROPOUT)

    def _public_outputs(self, bound: Kwargs, returned: Any) -> Kwargs:
        """Names the public ones among the values that an op with several results returned."""
        hidden = [at for at, wanted in enumerate(bound.get(self.gradient_mask, ())) if not wanted]
        hidden += self.private_results
        if not self.is_backward and self._saves_nothing(bound):
            returned = returned[:1]
        outputs = enumerate(zip(returned, self.fresh, strict=False))
        found = {f"output {at}": value for at, (value, is_fresh) in outputs if is_fresh and at not in hidden}
        if self.query_dim and not self.is_backward:
            found[LOGSUMEXP] = self._without_padding(found.get(LOGSUMEXP), bound)
        return found

    def _saves_nothing(self, bound: Kwargs) -> bool:
        if not self.saves_nothing_if:
            return False
        name, value = self.saves_nothing_if
        return bool(bound.get(name) == value)

    def for_one_tensor(self, args: Args, kwargs: Kwargs, at: int) -> tuple[Args, Kwargs]:
        """Returns the arguments of a call on lists for one index. `scalars` may be a tensor with a number for each."""
        listed = (item for item in self.bind(args, kwargs).items() if isinstance(item[1], list) or item[0] == "scalars")
        return self._changed(args, kwargs, {name: value[at : at + 1] for name, value in listed})

    def _changed(self, args: Args, kwargs: Kwargs, changes: Kwargs) -> tuple[Args, Kwargs]:
        """Replaces those of the named arguments that the call passes."""
        positional = [changes.get(name, value) for name, value in zip(self.arguments, args, strict=False)]
        return positional, {name: changes.get(name, value) for name, value in kwargs.items()}

    def _without_padding(self, logsumexp: Tensor | None, bound: Kwargs) -> Tensor | None:
        """Returns a view of attention's logsumexp as [batch, heads, queries], or None if no such view exists.

        Sequences of several lengths may each have their own padding, in a layout that depends on torch's version.
        """
        query = bound["query"]
        packed = query.is_nested or any(offsets.numel() for offsets in tensors_among(map(bound.get, SEQUENCE_OFFSETS)))
        if logsumexp is None or packed or logsumexp.ndim < 3:
            return None
        return logsumexp[:, :, : query.shape[self.query_dim]].flatten(2)  # cuDNN adds a last dimension of size 1.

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
    undeclared = row.also_writes.split()
    return OpTraits(
        **vars(row),
        **conventions(name),
        op=op,
        packet=str(op.overloadpacket),
        name=name,
        role=_role(op, row),
        kind=_kind(op, row, is_foreach),
        arguments=tuple(argument.name for argument in schema.arguments),
        defaults={arg.name: arg.default_value for arg in schema.arguments if arg.has_default_value()},
        written=tuple(arg.name for arg in schema.arguments if is_written(arg) or arg.name in undeclared),
        fresh=tuple(not is_written(returned) for returned in schema.returns),
        private=_private_arguments(op, row),
        gradient_mask=next((argument.name for argument in schema.arguments if argument.name in GRADIENT_MASKS), ""),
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
        traits_of(op), **vars(row_of(reference.like)), **conventions(reference.like), name=reference.like, kind=kind
    )


def conventions(name: str) -> dict[str, Any]:
    return {
        "is_backward": "backward" in name,
        "is_loss": "loss" in name or "entropy" in name,
        "is_convolution": "convolution" in name,
        "precision_family": next((family for family in ("conv", "rnn") if family in name), "matmul"),
        "reads_only_shape": name.endswith("_like"),
        "writes_partially": any(word in name for word in ("index_", "scatter", "put", "masked_")),
    }


def _private_arguments(op: OpOverload, row: Row) -> frozenset[str]:
    schema = compat.schema_of(op)
    outs = [argument.name for argument in schema.arguments if argument.kwarg_only and is_written(argument)]
    named = {*row.private_arguments.split(), *(name for at, name in enumerate(outs) if at in row.private_results)}
    return frozenset(argument.name for argument in schema.arguments if argument.name in named)


def _role(op: OpOverload, row: Row) -> Role:
    if compat.is_composite(op):
        return Role.COMPOSITE
    if op.is_view or row.no_value or torch.Tag.inplace_view in op.tags or op.namespace in ("prim", "profiler"):
        return Role.NOTHING
    if reference_of(op).source not in (Source.KERNEL, Source.USER):
        return Role.COMPUTES
    if op.namespace != "aten":  # One without any tensor only asks for a fact, such as a library's version.
        schema = compat.schema_of(op)
        types = {str(value.type) for value in (*schema.arguments, *schema.returns)}
        return Role.NOTHING if types <= {"int", "bool", "float", "str"} else Role.FOREIGN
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
