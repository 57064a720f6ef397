"""Records a call as plain data (shapes, strides, dtypes and value ranges), and rebuilds it with random values."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import Args, Kwargs, tensors_among
from runner.worker.pytorch.dtypes import FP4
from runner.worker.pytorch.tensors import ALIGNMENT, copy_into, dense_strides, laid_out
from runner.worker.verify.op import FunctionOp, OpTraits, Role, row_of, traits_of, traits_of_custom_op
from runner.worker.verify.recording.rough_numbers import rough_bound, rounded, with_rough_numbers
from runner.worker.verify.references import KERNELS, Kernel, NoReference, find, kernel_of

Record = dict[str, Any]  # This is JSON, which schemas/workload.schema.json describes.
# A tensor's mean and standard deviation are estimated from at most this many elements.
MAX_SAMPLED = 2**12
# The range of an integer tensor is read from all of its elements if it has at most this many.
MAX_SCANNED = 2**20
# A value below this is taken to be a mask, as in attention.
MASK = -1e30
# Values of these types are recorded by their name in the `torch` module.
NAMED_TYPES = (torch.dtype, torch.layout, torch.memory_format)
# If a grouped product cuts its right operand, each group must be a multiple of 16 bytes long, or of one block of an
# MX scale, which is this many bytes. CUDA checks that with an assertion that leaves the device unusable.
GROUP_ALIGNMENT = 32
# A forward op is given these values for arguments that its backward op does not take.
FORWARD_DEFAULTS = {"eps": 1e-5, "momentum": 0.1, "exponential_average_factor": 0.1, "compute_log_sumexp": True}
# Like an op's private arguments, these hold what a forward op saved, so random values cannot stand in for them.
STATE = {"offset2bag", "is_target", "saved_norms", "save_mean"}


def record_of(traits: OpTraits, args: Args, kwargs: Kwargs, device: torch.device, exact: bool = False) -> Record:
    """Describes a call, with only rough ranges for its tensors. Its Python numbers are rounded too, unless `exact`.

    Raises NoReference for a call that plain data cannot describe.
    """

    def plain(value: Any, private: bool = False) -> Any:
        if isinstance(value, Tensor):
            return _of_tensor(value, device) | {"values": {} if private else _range(value.detach())}
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if isinstance(value, NAMED_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": "target" if value.type == device.type else "cpu"}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {"number": repr(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        raise NoReference(f"it takes a {type(value).__name__}")

    if traits.reads_storage:
        raise NoReference("it reads memory outside of its tensor")
    with compat.plain_torch(), trusted():
        named = dict(zip(traits.arguments, args, strict=False)) | kwargs
        if not exact:
            named = with_rough_numbers(traits, named)
        arguments = {name: plain(value, name in traits.private) for name, value in named.items()}
    record = {"op": str(traits.op), "arguments": arguments}
    if traits.custom:
        record["kernel"] = _of_kernel(traits.op)
    _round_integer_ranges(record, distinct=bool(traits.writes))
    return record


def traits_of_record(record: Record) -> OpTraits:
    """Returns the traits of a record's op. Raises NoReference if this version of torch cannot replay the call."""
    if "kernel" in record:
        return _traits_of_kernel(record["op"], **record["kernel"])
    _, name, overload = record["op"].split(".")
    op = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if not isinstance(op, compat.OpOverload) or not compat.has_kernel(op):
        raise NoReference(f"torch {torch.__version__} does not have it")
    if (traits := traits_of(op)).role is not Role.COMPUTES:
        raise NoReference(f"in torch {torch.__version__} it has no values to compare")
    if unknown := record["arguments"].keys() - {*traits.arguments}:
        raise NoReference(f"in torch {torch.__version__} it takes no {min(unknown)}")
    return traits


def _of_kernel(op: Any) -> Record:
    """Describes a user's kernel by its names. A workload never holds such a record."""
    kernel = kernel_of(op)
    call = {field.name: getattr(op, field.name) for field in fields(op)[1:]} if isinstance(op, FunctionOp) else None
    return {"names": kernel and (kernel.name, kernel.reference_name), "call": call}


def _traits_of_kernel(op: str, names: tuple[str, str] | None, call: Record | None) -> OpTraits:
    """In a new process, this also gives the kernel its reference."""
    if names and names[0] not in KERNELS:
        KERNELS[names[0]] = Kernel(names[0], find(names[0]), names[1], find(names[1]))
    if names and call:
        return FunctionOp(KERNELS[names[0]], **call).traits
    return traits_of_custom_op(attrgetter(op)(torch.ops))


def tensor_records(record: Record) -> list[Record]:
    """Returns the description of each tensor in a record, in the order of the arguments."""
    values = (item for value in record["arguments"].values() for item in (value if type(value) is list else [value]))
    return [value for value in values if isinstance(value, dict) and "shape" in value]


def draw_tensors(record: Record, seed: int = 0) -> list[Tensor]:
    """Returns random values on the host for each tensor in a record."""
    distinct = "kernel" not in record and bool(row_of(record["op"].split(".")[1]).writes)
    return [_draw(tensor, seed + at, distinct) for at, tensor in enumerate(tensor_records(record))]


def arguments_of(record: Record, values: Sequence[Tensor], device: torch.device) -> Kwargs:
    """Returns a record's arguments by name, with these values in its tensors."""
    remaining = iter(values)

    def real(value: Any) -> Any:
        if isinstance(value, list):
            return [real(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "shape" in value:
            place = torch.device("cpu") if value.get("host") else device
            return laid_out(next(remaining), value.get("strides"), value.get("offset", 0), place)
        if "number" in value:
            return complex(value["number"]) if "j" in value["number"] else float(value["number"])
        if "device" in value:
            return device if value["device"] == "target" else torch.device("cpu")
        return _named(value["torch"])

    return {name: real(value) for name, value in record["arguments"].items()}


def with_forward_results(traits: OpTraits, arguments: Kwargs) -> Kwargs:
    """Replaces the random arguments that would not be valid for the op.

    A backward op is right only for what its forward op saved, so that op is run. A forward op is left to make its own
    private arguments. Dropout is turned off, since it has no reference. A solver gets a suitable matrix.
    """
    if traits.matrix:
        _make_diagonally_dominant(traits, arguments)
        return arguments
    if traits.grouped and arguments["mat2"].ndim == 2:
        step = GROUP_ALIGNMENT // arguments["mat2"].itemsize
        with trusted():
            return arguments | {"offs": arguments["offs"] // step * step}
    if traits.is_backward and not traits.saved:
        if any(tensor.numel() for tensor in tensors_among(map(arguments.get, STATE | traits.private))):
            raise NoReference("it takes what its forward op saved, which cannot be made up")
        return arguments
    changes = traits.NO_DROPOUT | dict.fromkeys(traits.private.difference(traits.written))
    arguments = {name: changes.get(name, value) for name, value in arguments.items()}
    if not traits.saved:
        return arguments
    forward = traits_of(getattr(torch.ops.aten, traits.saved.forward).default)
    given = forward.defaults | FORWARD_DEFAULTS | traits.NO_DROPOUT | {"training": arguments.get("train", True)}
    if isinstance(weight := arguments.get("weight"), Tensor):  # cuDNN's and MIOpen's batch norms demand a bias.
        given["bias"] = weight
    given |= traits.defaults | arguments
    args, kwargs = forward.split({name: given.get(name) for name in forward.arguments})
    returned = forward.op(*args, **kwargs)
    # A reproducer is shrunk by trying other shapes, and cuDNN would read past the end of a gradient that is too small.
    gradients = [arguments.get(name) for name in traits.arguments if re.match("grad_(?!input)", name)]
    for gradient, result in zip(gradients, returned, strict=False):
        if isinstance(gradient, Tensor) and gradient.numel() != result.numel():
            raise NoReference("its gradient does not fit the result of its forward op")
    results = zip(traits.saved.names.split(), returned, strict=False)
    return arguments | {name: result for names, result in results for name in names.split("|") if name in arguments}


def _make_diagonally_dominant(traits: OpTraits, arguments: Kwargs) -> None:
    """Changes the op's matrix in place. The pivots of an LDL factorisation are set to swap nothing."""
    with trusted():
        matrix = arguments[traits.matrix]
        values = matrix.cpu()
        size, diagonal = values.shape[-1], values.diagonal(dim1=-2, dim2=-1)
        largest = float(values.abs().max()) if values.numel() else 0
        off_diagonal = (values - diagonal.diag_embed()) / (size * largest or 1)
        copy_into(matrix, (off_diagonal + (2 + diagonal.abs().tanh()).diag_embed()).to(matrix.device))
        if traits.ldl_pivots:
            pivots = arguments["pivots"]
            copy_into(pivots, torch.arange(1, size + 1).expand(pivots.shape).to(pivots.device))


def _named(name: str) -> Any:
    """Returns the dtype, layout or memory format with this name."""
    if not isinstance(found := getattr(torch, name, None), NAMED_TYPES):
        raise NoReference(f"torch {torch.__version__} has no {name}")
    return found


def _of_tensor(tensor: Tensor, device: torch.device) -> Record:
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_quantized:
        raise NoReference("it takes a sparse, nested or quantized tensor")
    record: Record = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    if list(tensor.stride()) != dense_strides(tensor.shape):
        record["strides"] = list(tensor.stride())
    if offset := tensor.storage_offset() % ALIGNMENT:
        record["offset"] = offset
    if tensor.device.type != device.type:
        record["host"] = True
    return record


def _range(tensor: Tensor) -> Record:
    if not tensor.numel() or tensor.dtype is FP4:  # Any bits are valid in fp4.
        return {}
    sample = tensor
    while sample.numel() > MAX_SAMPLED:  # An odd step keeps a pattern with an even period from skewing the sample.
        longest = sample.shape.index(max(sample.shape))
        sample = sample[(*[slice(None)] * longest, slice(None, None, 3))]
    sample = sample.cpu()
    if tensor.dtype is torch.bool:
        return {"mean": rounded(float(sample.double().mean()))} if tensor.numel() > 1 else {}
    if tensor.is_floating_point() or tensor.is_complex():
        return _float_range(sample)
    return _integer_range(tensor.cpu().long() if tensor.numel() <= MAX_SCANNED else sample.long())


def _integer_range(values: Tensor) -> Record:
    low, high = int(values.min()), int(values.max())
    # A single negative value among indices is a marker, such as the -100 that a loss ignores.
    if low < 0 <= high and bool(((values == low) | (values >= 0)).all()):
        low = int(values[values >= 0].min())
    record: Record = {"low": low, "high": high}
    if values.ndim == 1 and bool((values.diff() >= 0).all()):
        record["sorted"] = True
    return record


def _float_range(values: Tensor) -> Record:
    lowest = torch.finfo(torch.float16).min if values.dtype is torch.float16 else MASK
    values = torch.view_as_real(values.resolve_conj().to(torch.cdouble)) if values.is_complex() else values.double()
    masked = values <= lowest
    ordinary = values[(values > lowest) & (values < -MASK)]
    if not len(ordinary):
        ordinary = torch.zeros(1)
    low, high = float(ordinary.min()), float(ordinary.max())
    # The bounds are rounded outwards, so that a narrow range does not become a constant.
    record = {"low": rounded(low, away_from_zero=low < 0), "high": rounded(high, away_from_zero=high > 0)}
    record |= {"mean": rounded(float(ordinary.mean())), "std": rounded(float(ordinary.std(correction=0)))}
    if masked.any():
        record["masked"] = rounded(float(masked.double().mean()))
    return record


def _round_integer_ranges(record: Record, distinct: bool) -> None:
    """Rounds the ranges in place. If an op's indices must be `distinct`, their range is widened to include 0."""
    tensors = tensor_records(record)
    lengths = {length for tensor in tensors for length in (*tensor["shape"], math.prod(tensor["shape"]))}
    options = {value for value in record["arguments"].values() if type(value) is int}
    sizes = {size - back for size in lengths | options for back in (0, 1)}
    for values in (tensor["values"] for tensor in tensors if type(tensor["values"].get("low")) is int):
        low, high = rough_bound(values["low"], sizes), rough_bound(values["high"], sizes)
        values.update(low=min(low, 0) if distinct else low, high=high)


def _draw(tensor: Record, seed: int, distinct: bool) -> Tensor:
    shape, dtype, values = tensor["shape"], _named(tensor["dtype"]), tensor.get("values", {})
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape)
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < values.get("mean", 0.5)
    if FP4 is not None and dtype is FP4:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = int(values.get("low", 0)), int(values.get("high", 0))
        if values.get("sorted"):
            return torch.linspace(low, high, count, dtype=torch.float64).round().to(dtype).view(shape)
        if distinct:
            return (torch.arange(count) % min(high - low + 1, count or 1) + low).to(dtype).view(shape)
        return torch.randint(low, max(low + 1, min(high + 1, 2**63 - 1)), shape, generator=generator).to(dtype)
    numbers = _normal([*shape, 2] if dtype.is_complex else shape, values, seed)
    if "masked" in values:
        hidden = torch.rand(shape, generator=generator) < values["masked"]
        hidden[(..., 0) if shape else ()] = False  # A fully masked row has no right result.
        numbers.masked_fill_(hidden[..., None] if dtype.is_complex else hidden, torch.finfo(dtype).min)
    return (torch.view_as_complex(numbers) if dtype.is_complex else numbers).to(dtype)


def _normal(shape: Sequence[int], values: Record, seed: int) -> Tensor:
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    numbers.mul_(values.get("std", 1)).add_(values.get("mean", 0))
    return numbers.clamp_(values.get("low", -math.inf), values.get("high", math.inf))
