"""Finding the smallest call that is still wrong."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from operator import itemgetter
from typing import Any

from runner.worker.verify.compare import worst
from runner.worker.verify.explain.saved_call import SavedCall, saved_piece_of
from runner.worker.verify.op import Record, Sampling, split_arguments, tensor_records, traits_of_record

CLEAR = 2  # times its limit: a smaller call must still be so wrong, or the script could not tell it from rounding
SECONDS = 30
MOST_TIED = 8  # places of one size, among which some are tried apart from the others
SIZES = {"size", "normalized_shape", "input_sizes", "input_size", "output_size", "bias_sizes", "num_weights"}
SIZES |= {"N", "C", "HxW", "groups", "end"}

Spot = tuple[int, int]  # which of a call's shapes, and which size in it


def severity(example: SavedCall) -> float:
    """How many times its limit it is off: 0 for a call that is right, or no valid call at all."""
    with suppress(Exception):
        if example.device != "cpu":  # there a wrong index only raises, where it would break a device for good
            with suppress(NotImplementedError):
                args, kwargs = split_arguments(
                    traits := traits_of_record(example.record), replace(example, device="cpu").arguments()
                )
                traits.op(*args, **kwargs)
        check, _ = example.checked()
        return worst(*check.wrong).severity if check.wrong and not check.why_not else 0
    return 0


def made_up(example: SavedCall, improved: Callable[[SavedCall], object]) -> bool:
    """Shrink a call on made-up values. False if those do not fail."""
    # Terms of one sign make a sum's error plain, where terms of both would hide it.
    tries = [replace(example, record=record, values=None) for record in (example.record, _positive(example.record))]
    needed, best = max(((min(severity(one), CLEAR), one) for one in tries), key=itemgetter(0))
    if needed:
        _shrink(best, needed, improved)
    return bool(needed)


def own_values(example: SavedCall, improved: Callable[[SavedCall], object]) -> bool:
    """Find the smallest piece of a call that fails as a call of its own. False if the call does not fail."""
    if not example.values or not (needed := min(severity(example), CLEAR)):
        return False
    for size in (2**power for power in range(8, 20, 2)):
        with suppress(Exception):
            check, _ = example.checked(Sampling(size, 256))
            if check.wrong and severity(piece := saved_piece_of(check)) >= needed:
                example = piece
                break
    # What a forward op saved would not fit other shapes, and nor would the pivots of a factorisation.
    if "backward" in example.record["op"] or "pivots" in example.record["arguments"]:
        improved(example)
    else:
        _shrink(example, needed, improved)
    return True


def _shrink(best: SavedCall, needed: float, improved: Callable[[SavedCall], object]) -> None:
    with suppress(ValueError):  # it may still have too many values for a script
        improved(best)
    deadline = time.monotonic() + SECONDS

    def fails(record: Record) -> bool:
        nonlocal best
        if time.monotonic() > deadline or record == best.record:
            return False
        corners = (tuple(map(slice, tensor["shape"])) for tensor in tensor_records(record))
        values = best.values and [whole[corner] for whole, corner in zip(best.values, corners, strict=True)]
        if severity(smaller := replace(best, record=record, values=values)) < needed:
            return False
        best = smaller
        return True

    before = None
    while before != best.record:
        before = best.record
        any(map(fails, () if best.values else _single_items(best.record)))
        for simpler in (_without_offsets, _contiguous):
            fails(simpler(best.record))
        for spots in _groups(best.record):
            _lower(best.record, spots, fails)
        improved(best)


def _lower(record: Record, spots: tuple[Spot, ...], fails: Callable[[Record], bool]) -> None:
    """Try 1, 2, 4 and so on, then close in on the size at which the fault begins."""
    sizes = {_shapes(record)[shape][at] for shape, at in spots}
    low, high = 0, min(sizes)
    for size in (2**power for power in range((high - 1).bit_length() if len(sizes) == 1 else 0)):
        if fails(_resized(record, spots, size)):
            high = size
            break
        low = size
    else:
        return
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails(_resized(record, spots, middle)) else (middle, high)


def _groups(record: Record) -> Iterator[tuple[Spot, ...]]:
    """Equal sizes usually must stay equal, so they are first shrunk together, the largest first."""
    tied: dict[int, list[Spot]] = {}
    for number, shape in enumerate(_shapes(record)):
        for at, size in enumerate(shape):
            tied.setdefault(size, []).append((number, at))
    groups = [tied[size] for size in sorted(tied, reverse=True) if size > 1]
    yield from map(tuple, groups)
    for spots in (spots for spots in groups if 1 < len(spots) <= MOST_TIED):
        yield from (some for count in (1, 2) if count < len(spots) for some in combinations(spots, count))


def _shapes(record: Record) -> list[list[int]]:
    """Those of its tensors, then its other sizes."""
    others = (value for name, value in record["arguments"].items() if name in SIZES and type(value) in (int, list))
    return [*(tensor["shape"] for tensor in tensor_records(record)), *(v if type(v) is list else [v] for v in others)]


def _resized(record: Record, spots: tuple[Spot, ...], size: int) -> Record:
    record = copy.deepcopy(record)
    tensors, shapes = tensor_records(record), _shapes(record)
    layouts = [(list(tensor["shape"]), tensor.get("strides")) for tensor in tensors]
    old = shapes[spots[0][0]][spots[0][1]]
    for number, at in spots:
        shapes[number][at] = size
    arguments = record["arguments"]
    names = [name for name, value in arguments.items() if name in SIZES and type(value) in (int, list)]
    for name, shape in zip(names, shapes[len(tensors) :], strict=True):
        arguments[name] = shape if type(arguments[name]) is list else shape[0]
    for tensor, (shape, strides) in zip(tensors, layouts, strict=True):
        if strides:
            tensor["strides"] = _alike(shape, strides, tensor["shape"])
        values = tensor.get("values", {})
        # Integers that may be indices into this axis, as they fill more than half of it.
        if type(values.get("high")) is int and old // 2 <= values["high"] + 1 <= old:
            values.update(low=min(values["low"], size - 1), high=min(values["high"], size - 1))
    return record


def _alike(shape: list[int], strides: list[int], new: list[int]) -> list[int]:
    """Strides in the same order for a new shape, with a gap wherever there was one."""
    found, dense, step = [0] * len(shape), 1, 1
    for dim in sorted((dim for dim in range(len(shape)) if strides[dim]), key=lambda dim: (strides[dim], -dim)):
        found[dim] = step * (2 if strides[dim] > dense and shape[dim] > 1 else 1)
        dense, step = strides[dim] * shape[dim], found[dim] * new[dim]
    return found


def _single_items(record: Record) -> Iterator[Record]:
    """An op on lists of tensors, on one of each."""
    arguments = record["arguments"]
    first = next(iter(arguments.values()), None)
    count = len(first) if type(first) is list and first and type(first[0]) is dict else 0
    for at in range(count if count > 1 else 0):
        listed = {name: [v[at]] if type(v) is list and len(v) == count else v for name, v in arguments.items()}
        yield record | {"arguments": listed}


def _positive(record: Record) -> Record:
    def change(tensor: Record) -> None:
        if (values := tensor.get("values", {})).get("std") and values["low"] < 0 < values["high"]:
            values.update(low=0.0, mean=values["high"] / 2)

    return _changed(record, change)


def _without_offsets(record: Record) -> Record:
    return _changed(record, lambda tensor: tensor.pop("offset", None))


def _contiguous(record: Record) -> Record:
    return _changed(record, lambda tensor: tensor.pop("strides", None))


def _changed(record: Record, change: Callable[[Record], Any]) -> Record:
    record = copy.deepcopy(record)
    for tensor in tensor_records(record):
        change(tensor)
    return record
