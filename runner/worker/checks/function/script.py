"""Writes the reproducer of a mismatch: a script that needs nothing but torch and the user's own modules."""

import ast
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from runner.worker.checks.function.subject import Subject
from runner.worker.checks.function.trials import Mismatch
from runner.worker.checks.kernels.layouts import EXPANDED, place, place_expanded
from runner.worker.pytorch.tensors import HOST
from runner.worker.verify.explain import tensor_literal

MAX_WRITTEN_OUT = 2**13  # A larger tensor of random values is drawn anew by the script, in the same range.
MAX_LIMIT = 0.05


@dataclass(frozen=True)
class Origin:
    """Where the function and its reference come from."""

    function: str
    reference: str
    folders: list[str]
    imports: list[str]

    @property
    def stem(self) -> str:
        return re.sub(r"\W+", "_", self.function.rpartition(":")[2])


class _Code(str):
    """Text that stands for itself in the `repr` of a list."""

    __repr__ = str.__str__


def script_for(subject: Subject, mismatch: Mismatch, origin: Origin, device: torch.device) -> str:
    """Returns the script. Raises ValueError if it cannot hold the arguments."""
    trial, reference, tensors = mismatch.trial, mismatch.reference, subject.inputs.tensors
    inputs = []
    for position, (operand, values) in enumerate(zip(reference.sample.operands, reference.operands, strict=True)):
        placed = place(values, trial.layout, position, operand.dtype or reference.dtype, HOST)
        described = _described(placed.view(placed.sent), drawn=tensors[position].given is None)
        options = (
            f"device={'cpu' if operand.host else str(device)!r}, grad={operand.gradient and reference.op.backward}"
        )
        inputs.append(f"    {tensors[position].name!r}: dict({described}, {options}),\n")
    upstream = []
    for name, values in reference.upstream.items():
        if trial.layout in EXPANDED:
            gradient = place_expanded(values, trial.layout, reference.dtype, HOST)
        else:
            placed = place(values, trial.layout, 1, reference.dtype, HOST)
            gradient = placed.view(placed.sent)
        number = int(name.partition(" ")[2] or 0)
        upstream.append(f"    {number}: dict({_described(gradient, drawn=True)}, device={str(device)!r}),\n")

    arguments = subject.inputs.arguments([_Code(f"inputs[{tensor.name!r}]") for tensor in tensors], trial.sizes)
    call = f"function(*{arguments.args!r}, **{arguments.kwargs!r})"
    try:
        ast.parse(call)
    except SyntaxError:
        raise ValueError("an argument cannot be written as code") from None
    scratch = [at for at in subject.mutable if f"operand {at}" not in reference.written]
    settings = {
        "folders": origin.folders,
        "imports": origin.imports,
        "function": origin.function,
        "reference": origin.reference,
        "environment": {"TRITON_INTERPRET": os.environ["TRITON_INTERPRET"]} if subject.interpreted else {},
        "tf32": subject.precision.name == "tf32",
        "scratch": [tensors[at].name for at in scratch],
        "dtypes": {
            _label(subject, name): subject.dtypes.get(name, reference.dtype)
            for name, measure in mismatch.measures.items()
            if measure.flaw == "dtype"
        },
        "limits": _limits(subject, mismatch),
    }
    template = Template(Path(__file__).with_name("script.py.txt").read_text(encoding="utf-8"))
    title = re.sub(r'["\\]', "", f"{subject.name} is wrong with {trial}")
    code: dict[str, Any] = {name: repr(value) for name, value in settings.items()}
    return template.substitute(code, title=title, call=call, inputs="".join(inputs), upstream="".join(upstream))


def _described(view: Tensor, drawn: bool) -> str:
    values = f"draw({list(view.shape)}, {view.min().item()}, {view.max().item()}, {view.dtype})"
    if view.numel() <= MAX_WRITTEN_OUT or not drawn:
        values = tensor_literal(view)
    return f"values={values}, strides={list(view.stride())}, offset={view.storage_offset()}"


def _limits(subject: Subject, mismatch: Mismatch) -> dict[str, float]:
    """Returns a limit on the relative L2 error of each wrong result, which is half of the error that it has."""
    limits = {}
    for name in mismatch.measures.keys() & mismatch.results.keys() & mismatch.reference.results.keys():
        actual, expected = mismatch.results[name].double(), mismatch.reference.results[name].double()
        if actual.shape == expected.shape and not mismatch.measures[name].flaw:
            error = float((actual - expected).norm() / expected.norm())
            limit = min(error / 2, MAX_LIMIT) if math.isfinite(error) else MAX_LIMIT
            limits[_label(subject, name)] = float(f"{limit:.2g}")
    return limits


def _label(subject: Subject, name: str) -> str:
    return "output 0" if name == "output" else subject.label(name)
