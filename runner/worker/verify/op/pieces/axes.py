"""Says along which axes a call falls apart into smaller, independent calls of the same op.

As in an einsum, dimensions get labels, and those with the same label are cut together. For `mm`, the rows of the left
operand and of the result are `i`, and the columns of the right operand and of the result are `j`. The inner dimension
has no label, so it is never cut. An argument that is a list of sizes is labelled like a shape, and a single size like a
list of one. Throughout, `bound` has the call's arguments by name, with the defaults filled in.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.worker.pytorch.arguments import Kwargs, holds_tensor, tensors_among
from runner.worker.verify.op.limits.sensitivity import Kind
from runner.worker.verify.op.row import Cut
from runner.worker.verify.op.traits import OpTraits

Label = int | str
Axes = dict[int, Label]  # It labels each dimension that can be cut. A negative dimension counts from the end.
ALL_RESULTS = "*"
# The reference holds attention's scores and a convolution's unfolded columns only once, or a block at a time, while it
# holds several copies of an operand. So their elements count as only this fraction of an operand's (empirical).
SCORES_WEIGHT = 1 / 8
COLUMNS_WEIGHT = 1 / 4


@dataclass(frozen=True)
class Split:
    """One way to cut a call. Its pieces give only the results that it names."""

    arguments: dict[str, Axes]
    results: dict[str, Axes]
    # These are the element counts and labels of large tensors that the reference creates, which add to a piece's size.
    created: tuple[tuple[float, Iterable[Label]], ...] = ()
    # For an axis that is cut only between groups, as in a group norm, this is the number of groups.
    lengths: dict[Label, int] = field(default_factory=dict)
    # Each piece gets these arguments in place of the call's own.
    replaced: Kwargs = field(default_factory=dict)

    def axes_of(self, result: str) -> Axes | None:
        """Returns the axes of a result, or None if this split does not give that result."""
        return self.results.get(result, self.results.get(ALL_RESULTS))


WHOLE = Split({}, {ALL_RESULTS: {}})


def splits_of(traits: OpTraits, bound: Kwargs) -> list[Split]:
    """Returns splits that together give all of a call's results, or none for an op that cannot be cut."""
    if traits.cut:
        return list(SPLITTERS[traits.cut](traits, bound))
    if traits.kind is Kind.POINTWISE:
        return list(_elementwise(traits, bound))
    return list(_matrices(traits, bound)) if traits.is_solver else []


def labelled_dims(axes: Axes, ndim: int) -> list[tuple[int, Label]]:
    """Returns the labelled dimensions that a tensor with `ndim` dimensions has, counted from the front."""
    return [(dim % ndim, label) for dim, label in axes.items() if -ndim <= dim < ndim]


def factors_of(traits: OpTraits) -> tuple[str, ...]:
    """Returns the names of the left and right operands of a matrix product."""
    return traits.arguments[1:3] if traits.has_bias else traits.arguments[:2]


def _leading(count: int, but: Collection[int] = ()) -> Axes:
    return {dim: dim for dim in range(count) if dim not in but}


def _present(bound: Kwargs, names: str, axes: Axes) -> dict[str, Axes]:
    """Gives these axes to each of the named arguments that the call has."""
    return {name: axes for name in names.split() if bound.get(name) is not None}


def _tensors(bound: Kwargs, axes: Axes) -> dict[str, Axes]:
    """Gives these axes to every tensor argument."""
    return {name: axes for name, value in bound.items() if holds_tensor(value)}


def _elementwise(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    shapes = [tensor.shape for tensor in tensors_among(bound.values())]
    axes: Axes = {-back: back for back in range(1, max(map(len, shapes), default=0) + 1)}
    size = math.prod(max(shape[dim] for shape in shapes if len(shape) >= -dim) for dim in axes)
    yield Split(_tensors(bound, axes), {ALL_RESULTS: axes}, ((size, axes.values()),))


def _filled(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    axes = _leading(len(bound["size"]))
    yield Split({"size": axes}, {ALL_RESULTS: axes}, ((math.prod(bound["size"]), axes.values()),))


def _product(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    left, right = factors_of(traits)
    result: Axes = {-3: "b", -2: "i", -1: "j"}
    operands: dict[str, Axes] = {left: {-3: "b", -2: "i"}, right: {-3: "b", -1: "j"}}
    if traits.has_bias:
        operands[traits.arguments[0]] = result
    yield Split(
        operands, {ALL_RESULTS: result}, ((bound[left].shape[:-1].numel() * bound[right].shape[-1], ("b", "i", "j")),)
    )


def _reduction(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    dims = bound.get("dim")
    count = next(tensors_among([bound["self"]])).ndim  # `_foreach_norm` takes a list.
    if count and dims is not None and dims != []:
        kept = _leading(count, [dim % count for dim in ([dims] if isinstance(dims, int) else dims)])
        yield Split({"self": kept}, {ALL_RESULTS: kept if bound.get("keepdim") else dict(enumerate(kept))})
    elif "other" in bound:  # This overload of `max` or `min` is elementwise.
        yield from _elementwise(traits, bound)


def _along_dim(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    if count := max(tensor.ndim for tensor in tensors_among(bound.values())):
        axes = _leading(count, [bound["dim"] % count])
        cut = {name: axes for name in _tensors(bound, axes) if name != "index"} | _present(bound, "input_sizes", axes)
        yield Split(cut, {ALL_RESULTS: axes}, ((math.prod(bound.get("input_sizes", [0])), axes.values()),))


def _stacked(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    count = bound["tensors"][0].ndim
    new = bound["dim"] % (count + 1)
    yield Split({"tensors": _leading(count)}, {ALL_RESULTS: {dim + (dim >= new): dim for dim in range(count)}})


def _spatial(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    axes = _leading(bound[traits.arguments[0]].ndim - traits.spatial_dims)
    yield Split(_tensors(bound, axes) | _present(bound, "input_size", axes), {ALL_RESULTS: axes})


def _layer_norm(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    count = len(bound["normalized_shape"])
    rows = _leading(bound["input"].ndim - count)
    by_row = _present(bound, "grad_out input mean rstd", rows)
    if not traits.is_backward:
        yield Split(by_row, {ALL_RESULTS: rows})
        return
    yield Split(by_row, {"output 0": rows})
    columns: Axes = {-back: -back for back in range(1, count + 1)}
    cut = _present(bound, "grad_out input weight bias normalized_shape", columns)
    yield Split(cut, dict.fromkeys(["output 1", "output 2"], columns))


def _group_norm(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    lengths: dict[Label, int] = {"g": bound["group"]}
    groups = _present(bound, "weight bias C group", {0: "g"})
    images = _present(bound, "grad_out input mean rstd", {0: "b", 1: "g"}) | _present(bound, "N", {0: "b"})
    yield Split(images | groups, {"output 0" if traits.is_backward else ALL_RESULTS: {0: "b", 1: "g"}}, lengths=lengths)
    if traits.is_backward:
        images = _present(bound, "grad_out input mean rstd", {1: "g"})
        yield Split(images | groups, {"output 1": {0: "g"}, "output 2": {0: "g"}}, lengths=lengths)


def _batch_norm(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    images = _present(bound, "input grad_out grad_output", {1: "c"})
    channels = {name: axes for name, axes in _tensors(bound, {0: "c"}).items() if not name.startswith("reserve")}
    yield Split(channels | images, {"output 0": {1: "c"}, ALL_RESULTS: {0: "c"}})


def _convolution(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    """Cuts along the batch `b`, and along input channels `i`, output channels `o` or, if there are any, groups `g`."""
    image, weight, groups = bound["input"], bound["weight"], bound["groups"]
    ins, outs = ("g", "g") if groups > 1 else ("i", "o")
    filters: Axes = {0: ins, 1: outs} if bound["transposed"] else {0: outs, 1: ins}
    if groups > 1:
        filters = {0: "g"}
    shrinking = 1 if bound["transposed"] else math.prod(bound["stride"])
    columns = image.numel() * weight.shape[2:].numel() / shrinking * COLUMNS_WEIGHT, ("b", ins)
    output = image.numel() / max(image.shape[1], 1) * len(weight) / shrinking, ("b", outs)
    axes: dict[str, Axes] = {"input": {0: "b", 1: ins}, "grad_output": {0: "b", 1: outs}, "weight": filters}
    axes |= {"groups": {0: "g"}, "bias": {0: outs}, "bias_sizes": {0: outs}}

    def split(labels: tuple[str, ...], results: dict[str, Axes], **replaced: Any) -> Split:
        cut: dict[str, Axes] = {
            name: {dim: label for dim, label in axes[name].items() if label in labels} for name in axes if name in bound
        }
        return Split(cut, results, (columns, output), {"g": groups}, replaced)

    if not traits.is_backward:
        yield split(("b", outs), {ALL_RESULTS: {0: "b", 1: outs}})
        return
    of_image, *of_weights = bound["output_mask"]
    if of_image:
        yield split(("b", ins), {"output 0": {0: "b", 1: ins}}, output_mask=[True, False, False])
    if any(of_weights):
        yield split((ins, outs), {"output 1": filters, "output 2": {0: outs}}, output_mask=[False, *of_weights])


def _attention(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    """Cuts along the batch and the heads, and along the queries too for a forward op that is not causal."""
    query, key = bound["query"], bound["key"]
    if query.ndim != 4 or len(query) != len(key) or bound.get("grad_input_mask", [False])[-1]:
        return
    heads: Axes = {0: "b", 1: "h"}
    rows: Axes = heads if traits.is_backward or bound["is_causal"] else heads | {2: "q"}
    cut = _present(bound, "grad_out grad_out_ key value out logsumexp", heads) | {"query": rows}
    cut |= _present(bound, "attn_mask attn_bias", {dim - 4: label for dim, label in rows.items()})
    scores = query.shape[:3].numel() * key.shape[2] * SCORES_WEIGHT
    yield Split(cut, {ALL_RESULTS: rows}, ((scores, rows.values()),), {"h": key.shape[1]})


def _embedding(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    indices = bound["indices"]
    if traits.is_backward:
        table = bound["num_weights"] * bound["grad_output"].shape[-1]
        yield Split({"grad_output": {-1: "d"}}, {ALL_RESULTS: {-1: "d"}}, ((table, "d"),))
    else:
        rows = _leading(indices.ndim)
        made: tuple[int, list[Label]] = indices.numel() * bound["weight"].shape[-1], ["d", *rows]
        yield Split({"weight": {-1: "d"}, "indices": rows}, {ALL_RESULTS: rows | {-1: "d"}}, (made,))


def _loss_gradient(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    if bound["self"].ndim > 1:
        yield Split(_present(bound, "grad_output self target", {0: "b"}), {ALL_RESULTS: {0: "b"}})


def _sparse_bag_gradient(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    yield Split({"grad": {-1: "d"}}, {ALL_RESULTS: {-1: "d"}}, ((bound["num_weights"] * bound["grad"].shape[-1], "d"),))


def _matrices(traits: OpTraits, bound: Kwargs) -> Iterator[Split]:
    """Cuts a solver's batch of matrices, unless one of its operands is broadcast."""
    tensors = {name: value for name, value in bound.items() if getattr(value, "ndim", 0) and name not in traits.written}
    batch = max((tensor.shape[:-2] for tensor in tensors.values()), key=len)
    if all(tensor.shape[: -1 if name == "pivots" else -2] == batch for name, tensor in tensors.items()):
        yield Split(dict.fromkeys(tensors, _leading(len(batch))), {ALL_RESULTS: _leading(len(batch))})


SPLITTERS: dict[Cut, Callable[[OpTraits, Kwargs], Iterable[Split]]] = {
    Cut.NEVER: lambda traits, bound: (),
    Cut.ELEMENTWISE: _elementwise,
    Cut.FILL: _filled,
    Cut.REDUCTION: _reduction,
    Cut.ALONG_DIM: _along_dim,
    Cut.STACK: _stacked,
    Cut.MATMUL: _product,
    Cut.CONVOLUTION: _convolution,
    Cut.ATTENTION: _attention,
    Cut.SPATIAL: _spatial,
    Cut.LAYER_NORM: _layer_norm,
    Cut.GROUP_NORM: _group_norm,
    Cut.BATCH_NORM: _batch_norm,
    Cut.EMBEDDING: _embedding,
    Cut.SPARSE_BAG: _sparse_bag_gradient,
    Cut.NLL_BACKWARD: _loss_gradient,
}
