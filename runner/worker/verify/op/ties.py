"""Where values tie, an op may pick any of them, so two right results can differ in their indices."""

from typing import Any

import torch
from torch import Tensor

from runner.worker.verify.compare import differing, unequal

PICKING = {"argmax", "argmin", "max", "min", "topk", "sort", "median", "nanmedian", "kthvalue", "mode"}
PICKING |= {"cummax", "cummin"}
DISTINCT = ("topk", "sort")  # these pick no element twice
ONE_WRITER = ("scatter", "index_put", "_index_put_impl", "index_copy", "put")


def picks_as_well(name: str, source: Tensor, arguments: dict[str, Any], found: Tensor, expected: Tensor) -> bool:
    """Whether the indices `found` pick the same values of `source` as those `expected`, for the op of this name."""
    if found.shape != expected.shape or arguments.get("stable") or not source.ndim:
        return False
    dim = arguments.get("dim")
    if "max_pool" in name:
        dim = -int(name.partition("max_pool")[2][0])
        source, found, expected, dim = source.flatten(dim), found.flatten(dim), expected.flatten(dim), -1
    elif name not in PICKING:
        return False
    elif dim is None:
        source, found, expected, dim = source.flatten(), found.flatten(), expected.flatten(), 0
    elif found.ndim < source.ndim:
        found, expected = found.unsqueeze(dim), expected.unsqueeze(dim)
    if not found.numel() or found.min() < 0 or found.max() >= source.shape[dim]:
        return False
    if name in DISTINCT and (found.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    picked = [source.gather(dim, indices) for indices in (found, expected)]
    if arguments.get("sorted") is False:
        picked = [values.sort(dim).values for values in picked]
    return not unequal(*picked)


def with_ties_settled(
    name: str, arguments: dict[str, Any], actual: dict[str, Tensor], expected: dict[str, Tensor]
) -> dict[str, Tensor]:
    """What to expect of an ATen op, given the device's indices, if those are as right as the reference's."""
    *others, last = expected or [""]
    if name in ONE_WRITER and last in actual:
        return {last: _with_writers_settled(name, arguments, actual[last], expected[last])}
    if last not in actual or expected[last].dtype is not torch.int64 or "backward" in name:
        return {}
    if not picks_as_well(name, arguments.get("self", torch.empty(())), arguments, actual[last], expected[last]):
        return {}
    if arguments.get("sorted") is False:
        return {others[0]: arguments["self"].gather(arguments["dim"], actual[last]), last: actual[last]}
    return {last: actual[last]}


def bin_bounds(values: Tensor, bins: int, low: float, high: float, reach: float) -> tuple[Tensor, Tensor]:
    """The fewest and the most values that each bin of `histc` may hold, if an edge may be off by this share."""
    values = values[values.isfinite()].double().sort().values
    if low == high and len(values):
        low, high = float(values[0]), float(values[-1])
    low, high = (low - 1, high + 1) if low == high else (low, high)
    edges, slack = torch.linspace(low, high, bins + 1, dtype=torch.float64), reach * (abs(low) + abs(high))
    before, after = torch.searchsorted(values, edges - slack), torch.searchsorted(values, edges + slack, right=True)
    return (before[1:] - after[:-1]).clamp_min(0).double(), (after[1:] - before[:-1]).double()


def _with_writers_settled(name: str, arguments: dict[str, Any], found: Tensor, expected: Tensor) -> Tensor:
    """What to expect of an op that may put several values in one place. Any one of them may stay there."""
    if arguments.get("accumulate") or arguments.get("reduce") or "value" in arguments:
        return expected
    if not found.shape == expected.shape == arguments["self"].shape:
        return expected
    # Reading each element's own number with the same indices tells where each value is written.
    numbers = torch.arange(expected.numel()).view(expected.shape)
    if name == "scatter":
        places = numbers.gather(arguments["dim"], arguments["index"])
        values = arguments["src"][tuple(map(slice, places.shape))]
    elif name == "index_copy":
        places, values = numbers.index_select(arguments["dim"], arguments["index"]), arguments["source"]
    elif name == "put":
        places, values = numbers.take(arguments["index"]).flatten(), arguments["source"].flatten()
    else:
        places, values = torch.ops.aten.index(numbers, arguments["indices"]), arguments["values"]
    places, values = (tensor.flatten() for tensor in torch.broadcast_tensors(places, values.to(expected.dtype)))
    stayed = ~differing(found.flatten()[places].to(values.dtype), values)
    return expected.flatten().index_put((places[stayed],), values[stayed]).view(expected.shape)
