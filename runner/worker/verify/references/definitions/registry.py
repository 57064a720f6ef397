"""Which function defines which op. Arguments are matched by name, so one function serves every spelling of an op."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from torch import Tensor

from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch.compat import schema_of, tree_leaves

Definition = Callable[[tuple[Any, ...], dict[str, Any], str], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}

# The name that the definitions use, and those that some schemas use instead.
_SPELLINGS = {
    "x": "self input",
    "grad": "grad_output grad_out grad_out_ grad_y",
    "eps": "epsilon",
    "momentum": "exponential_average_factor",
    "invstd": "save_invstd save_var",
    "training": "train update",
    "mask": "attn_mask attn_bias",
    "scales_w": "scales",
    "weight": "params",
    "mat1": "batch1",
    "mat2": "batch2",
    "cum_seq_q": "cu_seqlens_q",
    "cum_seq_k": "cu_seqlens_k",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# These choose a dtype, or which outputs are wanted, so a function need not take them.
NO_EFFECT = {"half_to_float", "input_dtype", "out_dtype", "dtype", "output_mask", "grad_input_mask"}


class NoReference(Exception):
    """This call has no value to compare. The text tells the user why."""

    def __init__(self, words: str = "", cause: Cause = Cause.NO_REFERENCE) -> None:
        self.why_not = WhyNot(cause, words)
        super().__init__(str(self.why_not))


def define(names: str, unused: str = "", any_tensor: bool = False) -> Callable[[Function], Function]:
    """Make a function the definition of these ATen overloads, and of their in-place forms.

    It is given the arguments that it names, and `device` if it names that. `unused` lists those that cannot change the
    result. Outputs that it leaves off at the end are private. Unless it takes `any_tensor`, a call on integers, complex
    numbers or a nested tensor is left to the op's own kernel, as if there were no definition.
    """

    def register(function: Function) -> Function:
        vars(function).update(unused=unused.split(), any_tensor=any_tensor)
        FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@cache
def definition_of(op: Any) -> Definition | None:
    namespace, _, name = op.name().partition("::")
    base, dot, overload = name.partition(".")
    if namespace != "aten":
        return None
    if name in FUNCTIONS:
        return Bound(op, FUNCTIONS[name])
    if base.endswith("_") and (pure := base[:-1] + dot + overload) in FUNCTIONS:
        bound = Bound(op, FUNCTIONS[pure])
        return lambda args, kwargs, device: args[0].copy_(bound(args, kwargs, device))
    return None


class Bound:
    """A function, fitted to the schema of one op."""

    def __init__(self, op: Any, function: Callable[..., Any]) -> None:
        schema, code = schema_of(op), function.__code__
        takes = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._op, self._function, self._returns = op, function, len(schema.returns)
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        names = {given: given if given in takes else _NAMES.get(given, given) for given in [*self._defaults, "device"]}
        self._taken = [(given, name) for given, name in names.items() if name in takes]
        known = {*takes, *NO_EFFECT, *vars(function)["unused"], "device"}
        self.unknown = [given for given, name in names.items() if not known & {given, name}]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> Any:
        first = args[0]
        unusual = isinstance(first, Tensor) and (first.is_nested or not first.is_floating_point())
        if unusual and not vars(self._function)["any_tensor"]:
            return self._op(*args, **kwargs)
        values = {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs, "device": device}
        for name in self.unknown:  # such as one that a later torch has added
            if isinstance(values[name], Tensor) or values[name] != self._defaults[name]:
                raise NoReference(f"its argument {name} has no definition")
        results = self._function(**{name: values[given] for given, name in self._taken})
        if self._returns < 2:
            return results[0] if isinstance(results, tuple) else results
        results = (*(results if isinstance(results, tuple) else [results]), *[None] * self._returns)[: self._returns]
        wanted = [*values.get("output_mask", values.get("grad_input_mask", ())), *[True] * self._returns]
        return tuple(result if wanted[at] else None for at, result in enumerate(results))


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Not every schema of batch norm admits that it writes the running statistics."""
    written = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(schema_of(op).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    ]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]
