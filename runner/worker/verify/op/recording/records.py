"""A call as plain data: its shapes, strides, dtypes and value ranges. And the same call again, on made-up values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.core.trusted import trusted
from runner.worker.pytorch import compat
from runner.worker.verify.op.arguments import tensors_among
from runner.worker.verify.op.check import fill
from runner.worker.verify.op.recording.rough_numbers import rough_bound, rounded, with_rough_numbers
from runner.worker.verify.op.ties import ONE_WRITER
from runner.worker.verify.op.traits import OpTraits, Role, traits_of
from runner.worker.verify.references import NoReference

Record = dict[str, Any]  # schemas/workload.schema.json describes it
LOOKED_AT = 2**12  # elements of a tensor, for its mean and spread
MASK = -1e30  # a value below this hides something
ALIGNMENT = 16  # elements; an offset matters only as far as it misaligns a tensor
NAMED = (torch.dtype, torch.layout, torch.memory_format)
# A backward op is right only for what its forward op saved. These are that op's results, by the backward's names.
SAVED = {
    **dict.fromkeys(["native_layer_norm", "native_group_norm"], "_ mean rstd"),
    "_fused_rms_norm": "_ rstd",
    "native_batch_norm": "_ save_mean save_invstd",
    **dict.fromkeys(["cudnn_batch_norm", "miopen_batch_norm"], "_ save_mean save_var reserveSpace"),
    **{f"max_pool{count}d_with_indices": "_ indices" for count in (2, 3)},
    **{f"adaptive_max_pool{count}d": "_ indices" for count in (2, 3)},
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], "_ total_weight"),
    "log_sigmoid_forward": "_ buffer",
    "_scaled_dot_product_flash_attention_for_cpu": "out logsumexp",
    "_scaled_dot_product_efficient_attention": "out logsumexp philox_seed philox_offset",
    **dict.fromkeys(
        ["_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"],
        "out logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset",
    ),
}
UNSAVED = {"eps": 1e-5, "momentum": 0.1, "exponential_average_factor": 0.1, "compute_log_sumexp": True}
# Other backward ops that take one of these cannot be made up.
STATE = {"workspace", "reserve", "log_alpha", "offset2bag", "logsumexp", "is_target", "saved_norms", "save_mean"}

# Random matrices would not suit these, which need one that is positive definite, or a factor that is well-conditioned.
NEAR_IDENTITY = {"linalg_cholesky_ex": "self", "cholesky_inverse": "self", "linalg_solve_triangular": "self"}
NEAR_IDENTITY |= {"cholesky_solve": "input2", "_cholesky_solve_helper": "A", "triangular_solve": "A"}
NEAR_IDENTITY |= {"cholesky": "self", "linalg_lu_solve": "LU", "linalg_ldl_solve": "LD"}


def record_of(traits: OpTraits, args: Any, kwargs: dict[str, Any], device: torch.device, exact: bool = False) -> Record:
    """Describe a call, with only rough ranges for its tensors. Its Python numbers are rounded too, unless `exact`.

    Raises NoReference for a call that plain data cannot describe.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _of_tensor(value, device)
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if isinstance(value, NAMED):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": "target" if value.type == device.type else "cpu"}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {"number": repr(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        raise NoReference(f"it takes a {type(value).__name__}")

    if traits.name == "as_strided_copy":
        raise NoReference("it reads memory outside of its tensor")
    with compat.plain_torch(), trusted():
        named = dict(zip(traits.arguments, args, strict=False)) | kwargs
        named = named if exact else with_rough_numbers(traits.op, named)
        record = {"op": str(traits.op), "arguments": {name: plain(value) for name, value in named.items()}}
    _round_integer_ranges(record, distinct=traits.name in ONE_WRITER)
    return record


def traits_of_record(record: Record) -> OpTraits:
    _, name, overload = record["op"].split(".")
    op = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if not hasattr(op, "overloadpacket") or not compat.has_kernel(op):
        raise NoReference(f"torch {torch.__version__} does not have it")
    if (traits := traits_of(op)).role is not Role.COMPUTES:
        raise NoReference(f"in torch {torch.__version__} it has no values to compare")
    if unknown := record["arguments"].keys() - {*traits.arguments}:
        raise NoReference(f"in torch {torch.__version__} it takes no {min(unknown)}")
    return traits


def tensor_records(record: Record) -> list[Record]:
    values = (item for value in record["arguments"].values() for item in (value if type(value) is list else [value]))
    return [value for value in values if isinstance(value, dict) and "shape" in value]


def draw_tensors(record: Record, seed: int = 0) -> list[Tensor]:
    """Values on the host for each of its tensors."""
    in_turn = record["op"].split(".")[1].removesuffix("_") in ONE_WRITER
    return [_drawn(tensor, seed + at, in_turn) for at, tensor in enumerate(tensor_records(record))]


def arguments_of(record: Record, values: Sequence[Tensor], device: torch.device) -> dict[str, Any]:
    """By name, with these values in its tensors."""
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
            return (complex if "j" in value["number"] else float)(value["number"])
        if "device" in value:
            return device if value["device"] == "target" else torch.device("cpu")
        return _named(value["torch"])

    return {name: real(value) for name, value in record["arguments"].items()}


def with_forward_results(traits: OpTraits, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a backward op, with what its forward op gives for them in the place of made-up values."""
    if traits.name in NEAR_IDENTITY:
        return _with_suitable_matrix(traits, arguments)
    stem = traits.name.removesuffix("_backward")
    forward = next((name for name in (stem, f"{stem}_forward") if name in SAVED and stem != traits.name), None)
    if forward is None:
        state = tensors_among(arguments.get(name) for name in STATE)
        if "backward" in traits.name and any(tensor.numel() for tensor in state):
            raise NoReference("it takes what its forward op saved, which cannot be made up")
        return arguments
    op = traits_of(getattr(torch.ops.aten, forward).default)
    given = UNSAVED | {"training": arguments.get("train", True)} | traits.defaults | arguments
    args, kwargs = split_arguments(op, {name: given.get(name, op.defaults.get(name)) for name in op.arguments})
    results = zip(SAVED[forward].split(), op.op(*args, **kwargs), strict=False)
    return arguments | {name: result for name, result in results if name in arguments}


def _with_suitable_matrix(traits: OpTraits, arguments: dict[str, Any]) -> dict[str, Any]:
    """Make the matrix diagonally dominant, in place. The pivots of an LDL factorisation then swap nothing."""
    with trusted():
        values = (matrix := arguments[NEAR_IDENTITY[traits.name]]).cpu()
        size, middle = values.shape[-1], values.diagonal(dim1=-2, dim2=-1)
        values = (values - middle.diag_embed()) / (size * float(values.abs().max()) or 1 if values.numel() else 1)
        fill(matrix, (values + (2 + middle.abs().tanh()).diag_embed()).to(matrix.device))
        if traits.name == "linalg_ldl_solve":
            fill(pivots := arguments["pivots"], torch.arange(1, size + 1).expand(pivots.shape).to(pivots.device))
    return arguments


def split_arguments(traits: OpTraits, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Those that can be given by position, and the others."""
    count = sum(not argument.kwarg_only for argument in compat.schema_of(traits.op).arguments)
    count = next((at for at, name in enumerate(traits.arguments[:count]) if name not in arguments), count)
    rest = {name: arguments[name] for name in traits.arguments[count:] if name in arguments}
    return [arguments[name] for name in traits.arguments[:count]], rest


def laid_out(values: Tensor, strides: Sequence[int] | None, offset: int, device: torch.device) -> Tensor:
    """A copy with these strides. It is arranged on the host, as the device's own strided copy may be what is wrong."""
    strides = strides or dense_strides(values.shape)
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    memory = torch.zeros(span if values.numel() else offset, dtype=values.dtype)
    fill(memory.as_strided(values.shape, strides, offset), values)
    return memory.to(device).as_strided(values.shape, strides, offset)


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


def _named(name: str) -> Any:
    if not isinstance(found := getattr(torch, name, None), NAMED):
        raise NoReference(f"torch {torch.__version__} has no {name}")
    return found


def _of_tensor(tensor: Tensor, device: torch.device) -> Record:
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_quantized:
        raise NoReference("it takes a sparse, nested or quantized tensor")
    layout = {
        "strides": list(tensor.stride()) != dense_strides(tensor.shape) and list(tensor.stride()),
        "offset": tensor.storage_offset() % ALIGNMENT,
        "host": tensor.device.type != device.type,
    }
    record = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    return record | {key: value for key, value in layout.items() if value} | {"values": _range(tensor.detach())}


def _range(tensor: Tensor) -> Record:
    if not tensor.numel():
        return {}
    some = tensor
    while some.numel() > LOOKED_AT:  # every third, so that no even pattern is all that is left
        some = some[(*[slice(None)] * some.shape.index(max(some.shape)), slice(None, None, 3))]
    some = some.cpu()
    if tensor.dtype is torch.bool:
        return {"mean": rounded(float(some.double().mean()))} if tensor.numel() > 1 else {}
    if not (tensor.is_floating_point() or tensor.is_complex()):
        whole = tensor.cpu().long() if tensor.numel() <= LOOKED_AT**2 // 16 else some.long()
        low, high = int(whole.min()), int(whole.max())
        if low < 0 <= high and bool(((whole == low) | (whole >= 0)).all()):  # a mark, such as the -100 of a loss
            low = int(whole[whole >= 0].min())
        ascends = whole.ndim == 1 and bool((whole.diff() >= 0).all())
        return {"low": low, "high": high} | ({"sorted": True} if ascends else {})
    some = torch.view_as_real(some.resolve_conj().to(torch.cdouble)) if some.is_complex() else some.double()
    lowest = MASK if tensor.dtype is not torch.float16 else torch.finfo(torch.float16).min
    hidden, kept = some <= lowest, some[(some > lowest) & (some < -MASK)]
    kept = kept if len(kept) else torch.zeros(1)
    found: Record = {"low": kept.min(), "high": kept.max(), "mean": kept.mean(), "std": kept.std(correction=0)}
    found |= {"masked": hidden.double().mean()} if hidden.any() else {}
    # The bounds move outwards, so that a narrow range does not become a constant.
    away_from_zero = {"low": found["low"] < 0, "high": found["high"] > 0}
    return {key: rounded(float(value), bool(away_from_zero.get(key))) for key, value in found.items()}


def _round_integer_ranges(record: Record, distinct: bool) -> None:
    """`distinct` is for an op whose indices must all differ, so that their range must not become narrower."""
    tensors = tensor_records(record)
    lengths = {length for tensor in tensors for length in (*tensor["shape"], math.prod(tensor["shape"]))}
    options = {value for value in record["arguments"].values() if type(value) is int}
    sizes = {size - back for size in lengths | options for back in (0, 1)}
    for values in (tensor["values"] for tensor in tensors if type(tensor["values"].get("low")) is int):
        low, high = rough_bound(values["low"], sizes), rough_bound(values["high"], sizes)
        values.update(low=min(low, 0) if distinct else low, high=high)


def _drawn(tensor: Record, seed: int, in_turn: bool) -> Tensor:
    shape, dtype, values = tensor["shape"], _named(tensor["dtype"]), tensor.get("values", {})
    generator, count = torch.Generator().manual_seed(seed), math.prod(shape)
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < values.get("mean", 0.5)
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = int(values.get("low", 0)), int(values.get("high", 0))
        if values.get("sorted"):
            return torch.linspace(low, high, count, dtype=torch.float64).round().to(dtype).view(shape)
        if in_turn:
            return (torch.arange(count) % min(high - low + 1, count or 1) + low).to(dtype).view(shape)
        return torch.randint(low, max(low + 1, min(high + 1, 2**63 - 1)), shape, generator=generator).to(dtype)
    numbers = normal([*shape, *[2] * dtype.is_complex], values, seed)
    if "masked" in values:
        hidden = torch.rand(shape, generator=generator) < values["masked"]
        hidden[(..., 0) if shape else ()] = False  # a row that is all mask has no right result
        numbers.masked_fill_(hidden[..., None] if dtype.is_complex else hidden, torch.finfo(dtype).min)
    return (torch.view_as_complex(numbers) if dtype.is_complex else numbers).to(dtype)


def normal(shape: Sequence[int], values: Record, seed: int) -> Tensor:
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    numbers.mul_(values.get("std", 1)).add_(values.get("mean", 0))
    return numbers.clamp_(values.get("low", -math.inf), values.get("high", math.inf))
