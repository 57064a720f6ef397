"""Builds the model that a suite describes, and keeps it until another is asked for."""

import gc
import inspect
import json
import pkgutil
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from runner.core.contract import CannotCheck
from runner.core.process.collector import uncollected
from runner.core.trusted import trusted
from runner.worker.models.builtin import build_builtin
from runner.worker.models.computation import FunctionModule
from runner.worker.models.footprint import COPIES, Demand, Weights, growing, sized_on_meta
from runner.worker.models.graphs import load_graph, movable
from runner.worker.models.inputs import Arguments, built, read_tensors
from runner.worker.models.lending import Lender, is_large
from runner.worker.models.model import CASTS, Model
from runner.worker.models.on_host import on_host
from runner.worker.models.patches import Patches
from runner.worker.models.pretrained_inputs import Feed
from runner.worker.models.quantised import activation_quantisation, has_packed_weights
from runner.worker.user_modules import make_importable

# Training scripts keep the weights under one of these keys.
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
# DistributedDataParallel and torch.compile put these before the name of each weight.
WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")
# Garbage is collected only after a model with more parameters than this: it takes longer than checking a small one.
WORTH_COLLECTING = 10**6
ANY_USE = Demand()
CHECKS_WITH_INPUTS = COPIES.keys() - {"place"}
Admit = Callable[[Weights], None]
_kept: dict[str, Model] = {}
# For each model that has a reference: what loading the reference has patched, and what loading the model has. This
# outlives the models, as a module patches only when it is first imported.
_patches: dict[str, tuple[Patches, Patches]] = defaultdict(lambda: (Patches(), Patches()))


def load_model(
    spec: dict[str, Any], seed: int, demand: Demand = ANY_USE, progress: Callable[[str], None] = lambda text: None
) -> Model:
    """Returns the model. Raises CannotCheck, if possible before loading, if `demand` would not fit in memory."""
    key = json.dumps([spec, seed])
    if key not in _kept:
        held = sum(parameter.numel() for model in _kept.values() for parameter in model.held.parameters())
        # Suites go back and forth between the built-in models, which are small and run no code of the user's.
        staying = {name: model for name, model in list(_kept.items())[-2:] if model.builtin and held < WORTH_COLLECTING}
        _kept.clear()
        _kept.update(staying)
        if held > WORTH_COLLECTING:
            gc.collect()  # a real model is full of cycles, and two must not be held at once
        if "builtin" not in spec:
            progress(f"loading model {spec['name']}")
        if "reference" in spec:
            model = _with_reference(spec, seed, demand)
        else:
            model = _seeded(spec, seed, partial(demand.admit, spec, loaded=False))
        if not _is_instance(spec):
            lender = Lender(model.held, lambda: _seeded(spec, seed, partial(ANY_USE.admit, spec, loaded=False)).held)
            model = replace(model, lender=lender)
        if model.feed and demand.check in CHECKS_WITH_INPUTS:
            model.feed.load()
        _kept[key] = model
    demand.admit(spec, Weights.of(_kept[key].held), loaded=True)
    return _kept[key]


def forget_users_models() -> None:
    """Drops the models that are not built in. In a notebook, their code or weights may change between two cases."""
    for key in [key for key, model in _kept.items() if not model.builtin]:
        del _kept[key]


def _seeded(spec: dict[str, Any], seed: int, admit: Admit) -> Model:
    with trusted(), torch.random.fork_rng(devices=[]):  # a case draws the same numbers if the model was kept
        torch.default_generator.manual_seed(seed)
        return _load(spec, seed, admit)


def _with_reference(spec: dict[str, Any], seed: int, demand: Demand) -> Model:
    """Loads a model and its reference, so that neither runs with the classes and functions that the other patches.

    The reference comes first, so that the libraries which it uses are seen before the model can patch them. Afterwards
    the model's patches are in place, except within the reference's `surroundings`.
    """
    other = spec["reference"]
    theirs, own = _patches[spec.get("import", "") + " " + other.get("import", "")]

    @contextmanager
    def surroundings() -> Iterator[None]:
        with own.switched(applied=False), theirs.switched(applied=True):
            yield

    with surroundings():
        if "import" in other:
            make_importable(other["path"], other["import"])
            pkgutil.resolve_name(other["import"])
        with theirs.recording():
            reference = _seeded(other, seed, partial(demand.admit, other, loaded=False))
    with own.recording():
        model = _seeded(spec, seed, partial(demand.admit, spec, loaded=False))
    source = reference if model.given is None and not model.feed else model
    reference = replace(reference, given=source.given, feed=source.feed, surroundings=surroundings)
    return replace(model, given=source.given, feed=source.feed, reference=reference)


def _is_instance(spec: dict[str, Any]) -> bool:
    """Returns whether `import` names a module that exists already, and so cannot be built again."""
    return "import" in spec and isinstance(pkgutil.resolve_name(spec["import"]), nn.Module)


def _load(spec: dict[str, Any], seed: int, admit: Admit) -> Model:
    inputs = spec.get("inputs")
    if "builtin" in spec:
        builtin = build_builtin(spec["builtin"], spec["args"])
        module, inputs = builtin.module, inputs or [{"$tensor": tensor} for tensor in builtin.inputs]
    else:
        make_importable(spec["path"], spec.get("import", ""))
        module, examples = _of_the_user(spec, seed, admit)
        module, inputs = movable(module, "exported" in spec), examples if inputs is None else inputs
        if has_packed_weights(module) or any(map(activation_quantisation, module.parameters())):
            for parameter in module.parameters():
                parameter.requires_grad_(False)  # no gradient passes through the rounding of an activation
    if "weights" in spec:
        _load_weights(module, spec["weights"])
    lazy = any(map(nn.parameter.is_lazy, module.parameters()))
    if lazy or any(t.is_floating_point() and t.dtype not in CASTS for t in (*module.parameters(), *module.buffers())):
        module.float()
    rates = _make_repeatable(module.cpu(), train=spec.get("mode") == "train")
    model = Model(spec["name"], module, inputs, spec.get("output"), seed, "builtin" in spec, "huggingface" in spec)
    model = replace(model, feed=Feed.of(module, spec, seed), spread="device_map" in spec, dropout=rates, spec=spec)
    if lazy:
        with torch.no_grad(), on_host(), model.uncompiled():
            model.inputs().call(module)
    return model


def _of_the_user(spec: dict[str, Any], seed: int, admit: Admit) -> tuple[nn.Module, Arguments | None]:
    """Returns a model that is not built in, and any inputs that come with it."""
    if "exported" in spec:
        admit(Weights(Path(spec["exported"]).stat().st_size, 0, 0, torch.float32))
        return load_graph(spec["exported"])
    if "huggingface" in spec:
        try:
            return _pretrained(spec, Arguments.of(built(spec["args"], seed)).kwargs, admit), None
        except (OSError, ValueError, ImportError) as error:
            if not _is_refusal(error):
                raise
            why = f"{type(error).__name__}: {str(error).strip()}"
            raise CannotCheck(f"model {spec['name']!r} cannot be loaded: {why}") from None

    def build() -> nn.Module:
        return _imported(
            spec["import"], Arguments.of(built(spec["args"], seed)), "inputs" in spec or "reference" in spec
        )

    pkgutil.resolve_name(spec["import"])  # what a module does as it is imported cannot be done a second time
    with growing(spec["name"], build, admit):
        return build(), None


def _is_refusal(error: Exception) -> bool:
    """Returns whether transformers refused a name or a class, or asked for a package, and is not itself broken."""
    if isinstance(error, ImportError):
        return type(error) is ImportError and not error.name and not error.__cause__
    return not isinstance(error, CannotCheck)


def _imported(reference: str, arguments: Arguments, has_inputs: bool) -> nn.Module:
    found = pkgutil.resolve_name(reference)
    is_the_model = not any(arguments) and (isinstance(found, nn.Module) or (has_inputs and _needs_arguments(found)))
    module = found if is_the_model else arguments.call(found)
    if isinstance(module, nn.Module):
        return module
    if not callable(module) or isinstance(module, type):
        raise TypeError(
            f"{reference} gave a {type(module).__name__}; `import` must lead to a torch.nn.Module or a function"
        )
    return FunctionModule(module)


def _needs_arguments(found: Any) -> bool:
    """Returns whether this is a function that cannot be called without arguments, and so builds no model."""
    if isinstance(found, type) or not callable(found):
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):  # A function in C has no signature.
        return True
    return False


@cache
def _transformers() -> Any:
    try:
        with uncollected():
            import transformers
            import transformers.modeling_utils  # most of what a model imports
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ModuleNotFoundError(f"{error}; `huggingface` needs: pip install 'accelerator-runner[hf]'") from None
    return transformers


def _pretrained(spec: dict[str, Any], options: dict[str, Any], admit: Admit) -> nn.Module:
    transformers = _transformers()
    transformers.logging.disable_progress_bar()
    source, options = spec["huggingface"], options | {"trust_remote_code": False}
    name = spec.get("class")
    if name is None:
        named = transformers.AutoConfig.from_pretrained(source, **options).architectures or []
        name = next((name for name in named if hasattr(transformers, name)), "AutoModel")
    if not hasattr(transformers, name):
        raise ValueError(f"transformers {transformers.__version__} has no class {name!r}")
    if weights := sized_on_meta(partial(_from_config, transformers, name, source, options)):
        admit(weights)
    if Version(transformers.__version__).major < 5 and "dtype" not in options:  # it upcast every checkpoint
        options.setdefault("torch_dtype", "auto")
    return getattr(transformers, name).from_pretrained(source, **options)


def _from_config(transformers: Any, name: str, source: str, options: dict[str, Any]) -> nn.Module:
    """Builds the model in the dtype that loading will give it, from the config alone: nothing large is downloaded."""
    config, kind = transformers.AutoConfig.from_pretrained(source, **options), getattr(transformers, name)
    if getattr(config, "quantization_config", None) or "quantization_config" in options:
        raise NotImplementedError("the config does not say how large quantised weights are")
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype") or torch.float32
    module = kind.from_config(config) if name.startswith("Auto") else kind(config)
    return module.to(getattr(torch, dtype, torch.bfloat16) if isinstance(dtype, str) else dtype)


def _load_weights(module: nn.Module, path: str) -> None:
    weights = read_tensors(path)
    if not isinstance(weights, dict):
        raise TypeError(f"{path} holds a {type(weights).__name__}, not a state dict")
    state = module.state_dict(keep_vars=True)
    weights = next((weights[key] for key in CHECKPOINT_KEYS if isinstance(weights.get(key), dict)), weights)
    weights = {name if name in state else WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    given = {id(tensor): weights[name] for name, tensor in state.items() if name in weights}
    tied = {name: given[id(tensor)] for name, tensor in state.items() if id(tensor) in given}  # saved only once
    module.load_state_dict(tied | weights)
    for tensor in state.values():
        saved = given.get(id(tensor))
        if isinstance(saved, torch.Tensor) and saved.dtype in CASTS and is_large(tensor):
            tensor.data = tensor.data.to(saved.dtype) if saved.itemsize < tensor.itemsize else tensor.data


def _make_repeatable(module: nn.Module, train: bool) -> dict[tuple[str, str], float]:
    """Removes what would make two healthy runs differ. Returns the dropout rates that it set to zero."""
    rates = {}
    with suppress(NotImplementedError):  # an exported graph stays in the mode in which it was made
        module.train(train)
    for path, part in module.named_modules():
        if isinstance(part, nn.RNNBase):
            part.train()  # cuDNN has no backward for a recurrent layer in eval mode
        if getattr(part, "training", False):
            drops = any(word in type(part).__name__ for word in ("Drop", "StochasticDepth"))
            for name, value in vars(part).items():
                if isinstance(value, float) and ("drop" in name or (drops and name == "p")):
                    rates[path, name] = value
                    setattr(part, name, 0.0)
    return rates
