"""Along which axes a call falls apart into smaller calls of the same op.

As in an einsum, dimensions with the same label are cut together. A list of sizes is labelled as a shape is, and a
single size as a list of one.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.worker.verify.op.arguments import tensors_among
from runner.worker.verify.op.limits.sensitivity import Kind
from runner.worker.verify.op.linalg import CONDITIONS
from runner.worker.verify.op.traits import OpTraits

Axes = dict[int, Any]  # a label for each dimension that can be cut
Bound = dict[str, Any]
EVERY = "*"  # every result
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}  # the place of the left operand
BROADCASTING = r"_to_copy|copy|clone|where|masked_fill|neg|abs|relu|threshold_backward|zero|(zeros|ones)_like|m..imum"
REDUCING = r"(nan)?sum|mean|prod|a(rg)?m(ax|in)|max|min|(var|std)(_mean)?|(linalg_vector_)?norm|logsumexp|any|all"
ALONG_ONE = r"_(log_|safe_)?softmax(_backward_data)?|cum(sum|prod)|sort|topk|cat|glu|slice_backward|index_select"
SPATIAL = r"(_?adaptive_)?(max|avg)_pool\dd.*|_?upsample_.*\dd.*|(reflection|replication)_pad\dd.*"
# The reference holds these once, or a block at a time, where it holds several copies of an operand.
SCORES, COLUMNS = 1 / 8, 1 / 4


@dataclass(frozen=True)
class Split:
    """One way to cut a call. It gives only the results that it names."""

    arguments: dict[str, Axes]
    results: dict[str, Axes]
    between: tuple[tuple[float, Any], ...] = ()  # the elements and labels of what is made, where that may be large
    lengths: dict[Any, int] = field(default_factory=dict)  # where an axis has fewer units than elements
    fixed: Bound = field(default_factory=dict)  # arguments that change


def splits_of(traits: OpTraits, bound: Bound) -> list[Split]:
    """Together they give all of its results. There is none for an op that cannot be cut."""
    if traits.kind is Kind.POINTWISE and not re.match("_amp|full$", traits.name):
        return list(_elementwise(traits, bound))
    way = next((way for names, way in WAYS if re.fullmatch(names, traits.name)), None)
    return list(way(traits, bound)) if way else []


def _leading(count: int, but: Any = ()) -> Axes:
    return {dim: dim for dim in range(count) if dim not in but}


def _present(bound: Bound, names: str, axes: Axes) -> dict[str, Axes]:
    return {name: axes for name in names.split() if bound.get(name) is not None}


def _tensors(bound: Bound, axes: Axes) -> dict[str, Axes]:
    return {name: axes for name, value in bound.items() if any(True for _ in tensors_among([value]))}


def _elementwise(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    shapes = [tensor.shape for tensor in tensors_among(bound.values())]
    axes = {-back: back for back in range(1, max(map(len, shapes), default=0) + 1)}
    size = math.prod(max(shape[dim] for shape in shapes if len(shape) >= -dim) for dim in axes)
    yield Split(_tensors(bound, axes), {EVERY: axes}, ((size, axes.values()),))


def _filled(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    axes = _leading(len(bound["size"]))
    yield Split({"size": axes}, {EVERY: axes}, ((math.prod(bound["size"]), axes.values()),))


def _product(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    *bias, left, right = traits.arguments[: PRODUCTS[traits.name] + 2]
    result = {-3: "b", -2: "i", -1: "j"}
    operands = {left: {-3: "b", -2: "i"}, right: {-3: "b", -1: "j"}} | dict.fromkeys(bias, result)
    yield Split(operands, {EVERY: result}, ((bound[left].shape[:-1].numel() * bound[right].shape[-1], "bij"),))


def _reduction(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    dims, count = bound.get("dim"), next(tensors_among([bound["self"]])).ndim  # `_foreach_norm` takes a list
    if count and dims is not None and dims != []:
        kept = _leading(count, [dim % count for dim in ([dims] if isinstance(dims, int) else dims)])
        yield Split({"self": kept}, {EVERY: kept if bound.get("keepdim") else dict(enumerate(kept))})
    elif "other" in bound:
        yield from _elementwise(traits, bound)


def _along_one(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    if count := max(tensor.ndim for tensor in tensors_among(bound.values())):
        axes = _leading(count, [bound["dim"] % count])
        cut = {name: axes for name in _tensors(bound, axes) if name != "index"} | _present(bound, "input_sizes", axes)
        yield Split(cut, {EVERY: axes}, ((math.prod(bound.get("input_sizes", [0])), axes.values()),))


def _stacked(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    count = bound["tensors"][0].ndim
    new = bound["dim"] % (count + 1)
    yield Split({"tensors": _leading(count)}, {EVERY: {dim + (dim >= new): dim for dim in range(count)}})


def _spatial(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    axes = _leading(bound[traits.arguments[0]].ndim - int(re.findall(r"(\d)d", traits.name)[0]))
    yield Split(_tensors(bound, axes) | _present(bound, "input_size", axes), {EVERY: axes})


def _layer_norm(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    count = len(bound["normalized_shape"])
    rows = _leading(bound["input"].ndim - count)
    by_row = _present(bound, "grad_out input mean rstd", rows)
    if "backward" not in traits.name:
        yield Split(by_row, {EVERY: rows})
        return
    yield Split(by_row, {"output 0": rows})
    columns = {-back: -back for back in range(1, count + 1)}
    cut = _present(bound, "grad_out input weight bias normalized_shape", columns)
    yield Split(cut, dict.fromkeys(["output 1", "output 2"], columns))


def _group_norm(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    backward, lengths = "backward" in traits.name, {"g": bound["group"]}
    groups = _present(bound, "weight bias C group", {0: "g"})
    images = _present(bound, "grad_out input mean rstd", {0: "b", 1: "g"}) | {"N": {0: "b"}}
    yield Split(images | groups, {"output 0" if backward else EVERY: {0: "b", 1: "g"}}, lengths=lengths)
    if backward:
        images = _present(bound, "grad_out input mean rstd", {1: "g"})
        yield Split(images | groups, {"output 1": {0: "g"}, "output 2": {0: "g"}}, lengths=lengths)


def _batch_norm(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    images = _present(bound, "input grad_out grad_output", {1: "c"})
    channels = {name: {0: "c"} for name in _tensors(bound, {}) if not name.startswith("reserve")}
    yield Split(channels | images, {"output 0": {1: "c"}, EVERY: {0: "c"}})


def _convolution(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    image, weight, groups = bound["input"], bound["weight"], bound["groups"]
    ins, outs = ("g", "g") if groups > 1 else ("i", "o")
    filters = {0: "g"} if groups > 1 else dict(enumerate("io" if bound["transposed"] else "oi"))
    shrinking = 1 if bound["transposed"] else math.prod(bound["stride"])
    columns = image.numel() * weight.shape[2:].numel() / shrinking * COLUMNS, ("b", ins)
    made = image.numel() / max(image.shape[1], 1) * len(weight) / shrinking, ("b", outs)

    def split(labels: tuple[str, ...], results: dict[str, Axes], **fixed: Any) -> Split:
        axes = {"input": {0: "b", 1: ins}, "grad_output": {0: "b", 1: outs}, "weight": filters, "groups": {0: "g"}}
        axes |= {"bias": {0: outs}, "bias_sizes": {0: outs}}
        cut = {name: {d: label for d, label in axes[name].items() if label in labels} for name in axes if name in bound}
        return Split(cut, results, (columns, made), {"g": groups}, fixed)

    if "backward" not in traits.name:
        yield split(("b", outs), {EVERY: {0: "b", 1: outs}})
        return
    of_image, *of_weights = bound["output_mask"]
    if of_image:
        yield split(("b", ins), {"output 0": {0: "b", 1: ins}}, output_mask=[True, False, False])
    if any(of_weights):
        yield split((ins, outs), {"output 1": filters, "output 2": {0: outs}}, output_mask=[False, *of_weights])


def _attention(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    query, key = bound["query"], bound["key"]
    backward = "backward" in traits.name
    if query.ndim != 4 or len(query) != len(key) or bound.get("grad_input_mask", [False])[-1]:
        return
    heads = {0: "b", 1: "h"}
    rows = heads if backward or bound["is_causal"] else heads | {2: "q"}
    cut = _present(bound, "grad_out grad_out_ key value out logsumexp", heads) | {"query": rows}
    cut |= _present(bound, "attn_mask attn_bias", {dim - 4: label for dim, label in rows.items()})
    scores = query.shape[:3].numel() * key.shape[2] * SCORES
    yield Split(cut, {EVERY: rows}, ((scores, rows.values()),), {"h": key.shape[1]})


def _embedding(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    indices = bound["indices"]
    if "backward" in traits.name:
        table = bound["num_weights"] * bound["grad_output"].shape[-1]
        yield Split({"grad_output": {-1: "d"}}, {EVERY: {-1: "d"}}, ((table, "d"),))
    else:
        rows = _leading(indices.ndim)
        made = indices.numel() * bound["weight"].shape[-1], ("d", *rows)
        yield Split({"weight": {-1: "d"}, "indices": rows}, {EVERY: rows | {-1: "d"}}, (made,))


def _loss_gradient(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    if bound["self"].ndim > 1:
        yield Split(_present(bound, "grad_output self target", {0: "b"}), {EVERY: {0: "b"}})


def _sparse_bag_gradient(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    yield Split({"grad": {-1: "d"}}, {EVERY: {-1: "d"}}, ((bound["num_weights"] * bound["grad"].shape[-1], "d"),))


def _matrices(traits: OpTraits, bound: Bound) -> Iterator[Split]:
    """A batch of matrices, if none of the operands is broadcast."""
    tensors = {name: value for name, value in bound.items() if getattr(value, "ndim", 0) and name not in traits.written}
    batch = max((tensor.shape[:-2] for tensor in tensors.values()), key=len)
    if all(tensor.shape[: -1 if name == "pivots" else -2] == batch for name, tensor in tensors.items()):
        yield Split(dict.fromkeys(tensors, _leading(len(batch))), {EVERY: _leading(len(batch))})


WAYS: tuple[tuple[str, Callable[[OpTraits, Bound], Iterator[Split]]], ...] = (
    ("|".join(PRODUCTS), _product),
    (BROADCASTING, _elementwise),
    ("(new_)?(zeros|ones|full)", _filled),
    (REDUCING, _reduction),
    (ALONG_ONE, _along_one),
    ("stack", _stacked),
    (SPATIAL, _spatial),
    ("(native_layer|_fused_rms)_norm(_backward)?", _layer_norm),
    ("native_group_norm(_backward)?", _group_norm),
    ("(native|cudnn|miopen)_batch_norm(_backward)?|_native_batch_norm_legit.*", _batch_norm),
    ("convolution(_backward)?", _convolution),
    ("_scaled_dot_product_(flash|efficient|cudnn)_attention.*", _attention),
    ("embedding(_dense_backward)?", _embedding),
    ("nll_loss(2d)?_backward", _loss_gradient),
    ("_embedding_bag_sparse_backward", _sparse_bag_gradient),
    ("|".join(CONDITIONS), _matrices),
)
