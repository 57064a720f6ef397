"""Makes tensors and objects from a suite's descriptions of arguments. Random values are drawn on the CPU."""

import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.worker.pytorch.compat import tree_leaves, tree_map_only
from runner.worker.pytorch.dtypes import DTYPES

ON_HOST = "_stays_on_host"


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: list[Any] | dict[str, Any]) -> "Arguments":
        return cls((), given) if isinstance(given, dict) else cls(tuple(given), {})

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Arguments":
        """Applies `change` to each tensor. A tensor that is passed twice stays one, which self-attention depends on."""
        changed = {id(tensor): change(tensor) for tensor in self.tensors()}
        for tensor in filter(_stays_on_host, self.tensors()):
            keep_on_host(changed[id(tensor)])
        return Arguments(*tree_map_only(Tensor, lambda tensor: changed[id(tensor)], tuple(self)))

    def to(self, device: torch.device) -> "Arguments":
        """Moves the tensors to the device, except those that must stay on the host."""
        return self.map(lambda tensor: tensor if _stays_on_host(tensor) else tensor.to(device))

    def tensors(self) -> list[Tensor]:
        return list({id(leaf): leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor)}.values())


def keep_on_host(tensor: Tensor) -> Tensor:
    vars(tensor)[ON_HOST] = True
    return tensor


def _stays_on_host(tensor: Tensor) -> bool:
    return ON_HOST in vars(tensor)


def built(description: Any, seed: int) -> Any:
    # The seed is offset, or the first input would repeat the numbers of the first weight.
    return _built(description, torch.Generator().manual_seed(seed + 0x9E3779B9))


def _built(item: Any, generator: torch.Generator) -> Any:
    if isinstance(item, list):
        return [_built(part, generator) for part in item]
    if not isinstance(item, dict):
        return item
    if "$tensor" in item:
        return _tensor(item["$tensor"], generator)
    if "$object" not in item:
        return {key: _built(part, generator) for key, part in item.items()}
    spec = item["$object"]
    found = pkgutil.resolve_name(spec["import"])
    if spec.get("call", "args" in spec or inspect.isclass(found)):
        return Arguments.of(_built(spec.get("args", []), generator)).call(found)
    return found


def _tensor(spec: dict[str, Any], generator: torch.Generator) -> Tensor:
    shape = spec.get("shape")
    if "file" in spec:
        tensor = _from_file(spec["file"], spec.get("key"))
    elif "values" in spec:
        tensor = torch.tensor(spec["values"])
    elif "int" in spec:
        tensor = torch.randint(spec["int"][0], spec["int"][1], spec["shape"], generator=generator)
    elif "lengths" in spec:
        lengths = torch.tensor(spec["lengths"]).view(-1, *[1] * (len(spec["shape"]) - 1))
        tensor = (torch.arange(spec["shape"][-1]) < lengths).expand(spec["shape"]).long()
    elif "fill" in spec:
        exact = "dtype" in spec or isinstance(spec["fill"], bool)
        tensor = torch.full(spec["shape"], spec["fill"] if exact else float(spec["fill"]))
    else:
        tensor = torch.randn(spec["shape"], generator=generator)
        tensor = tensor > 0 if spec.get("dtype") == "bool" else tensor
    if shape is not None and list(tensor.shape) != shape:
        raise ValueError(f"an input has `shape: {shape}`, but its contents have the shape {list(tensor.shape)}")
    tensor = tensor.to(DTYPES[spec["dtype"]]) if "dtype" in spec else tensor
    return keep_on_host(tensor) if spec.get("device") == "cpu" else tensor


def _from_file(path: str, key: str | None) -> Tensor:
    found = read_tensors(path)
    if isinstance(found, Tensor) and key is None:
        return found
    names = list(found) if isinstance(found, dict) else []
    if key is None and len(names) == 1:
        key = names[0]
    if key not in names:
        raise ValueError(f"`key` must name one of the tensors in {path}: {', '.join(map(str, names[:20])) or 'none'}")
    return torch.as_tensor(found[key])


def read_tensors(path: str) -> Any:
    """Returns a file's tensor, or its tensors by name. No format is read in a way that could run code."""
    try:
        return _read_tensors(path)
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read ({type(error).__name__}). It must hold tensors alone, such as a `state_dict()` and "
            "not a pickled model; if it is a Git LFS pointer, run `git lfs pull`"
        ) from error


def _read_tensors(path: str) -> Any:
    match Path(path).suffix.lower():
        case ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        case ".npy" | ".npz":
            import numpy

            arrays = numpy.load(path)
            if isinstance(arrays, numpy.ndarray):
                return torch.from_numpy(arrays)
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        case _:
            return torch.load(path, map_location="cpu", weights_only=True)
