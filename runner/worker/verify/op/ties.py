"""Accepts the device's choice where an op is free to choose: among equal values, or among writes to one element."""

import torch
from torch import Tensor

from runner.worker.pytorch.arguments import Kwargs
from runner.worker.verify.compare import differing, unequal
from runner.worker.verify.op.limits.sensitivity import Results
from runner.worker.verify.op.row import Picks, Writes
from runner.worker.verify.op.traits import OpTraits


def with_ties_settled(traits: OpTraits, arguments: Kwargs, actual: Results, expected: Results) -> Results:
    """Returns the expected results that change once the device's valid choices are accepted."""
    *others, last = expected or [""]
    if last not in actual:
        return {}
    if traits.writes:
        return {last: _with_writes_settled(traits.writes, arguments, actual[last], expected[last])}
    if not traits.picks or expected[last].dtype is not torch.int64:
        return {}
    if not _picks_same_values(traits, arguments, actual[last], expected[last]):
        return {}
    if arguments.get("sorted") is False:  # The values must then come in the order of the device's indices.
        return {others[0]: arguments["self"].gather(arguments["dim"], actual[last]), last: actual[last]}
    return {last: actual[last]}


def _picks_same_values(traits: OpTraits, arguments: Kwargs, found: Tensor, expected: Tensor) -> bool:
    """Checks that the indices `found` pick the same values of the input as the indices `expected`."""
    source, dim = arguments.get("self"), arguments.get("dim")
    if source is None or found.shape != expected.shape or arguments.get("stable") or not source.ndim:
        return False
    if traits.picks is Picks.POOL:
        source, found, expected = (tensor.flatten(-traits.spatial_dims) for tensor in (source, found, expected))
        dim = -1
    elif dim is None:
        source, found, expected = source.flatten(), found.flatten(), expected.flatten()
        dim = 0
    elif found.ndim < source.ndim:
        found, expected = found.unsqueeze(dim), expected.unsqueeze(dim)
    if not found.numel() or found.min() < 0 or found.max() >= source.shape[dim]:
        return False
    if traits.picks is Picks.DISTINCT and (found.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    picked = [source.gather(dim, indices) for indices in (found, expected)]
    if arguments.get("sorted") is False:
        picked = [values.sort(dim).values for values in picked]
    return not unequal(*picked)


def _with_writes_settled(writes: Writes, arguments: Kwargs, found: Tensor, expected: Tensor) -> Tensor:
    """Returns `expected`, with the device's value wherever that is one of the values written to the element."""
    if arguments.get("accumulate") or arguments.get("reduce") or "value" in arguments:
        return expected
    if not found.shape == expected.shape == arguments["self"].shape:
        return expected
    # Reading a tensor of flat positions with the op's own indices tells where each value is written.
    positions = torch.arange(expected.numel()).view(expected.shape)
    if writes is Writes.SCATTER:
        targets = positions.gather(arguments["dim"], arguments["index"])
        values = arguments["src"][tuple(map(slice, targets.shape))]
    elif writes is Writes.INDEX_COPY:
        targets, values = positions.index_select(arguments["dim"], arguments["index"]), arguments["source"]
    elif writes is Writes.PUT:
        targets, values = positions.take(arguments["index"]).flatten(), arguments["source"].flatten()
    else:
        targets, values = torch.ops.aten.index(positions, arguments["indices"]), arguments["values"]
    targets, values = (tensor.flatten() for tensor in torch.broadcast_tensors(targets, values.to(expected.dtype)))
    won = ~differing(found.flatten()[targets].to(values.dtype), values)
    return expected.flatten().index_put((targets[won],), values[won]).view(expected.shape)
