"""Writes the text of a reproducer.

The script runs the op twice: on the device as it was called, and on the CPU with its inputs upcast to float64. It exits
with 1 if the two differ by more than a limit. If the CPU lacks the op or shares its fault, the script instead holds
the right values of the few elements that are furthest off.
"""

import math
import os
import re
import textwrap
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from runner.core.secrets.redaction import PLACEHOLDER, Redactor
from runner.worker.pytorch.switches import VARIABLES
from runner.worker.verify.explain.kernel_script import kernel_call
from runner.worker.verify.explain.saved_call import SavedCall
from runner.worker.verify.explain.script_arguments import LINE_LENGTH, ArgumentCode, tensor_literal, variable_name
from runner.worker.verify.explain.wrong_result import (
    MAX_LIMIT_FACTOR,
    WrongResult,
    absolute_errors,
    clearest_error,
    wrong_result,
)
from runner.worker.verify.recording import traits_of_record

# A script that must hold the right values compares this many elements at most.
MAX_WRITTEN_OUT = 8

HEADER = '''"""{call} is wrong on {device}.

{description}
"""

import sys
{math_import}
import torch
{setup}

'''
DEFINITIONS = """def run(device, upcast=False):
    def put(values, strides=None, offset=0, device=device):
        if upcast:
            return values.double() if values.is_floating_point() else values.clone()
{put}

{statements}


{constants}
"""
PUT = "        return values.to(device, copy=True)"
PUT_STRIDED = """        strides = strides or values.stride()
        memory = values.new_zeros(offset + 1 + sum((size - 1) * step for size, step in zip(values.shape, strides)))
        once = tuple(slice(None if step else 1) for step in strides)
        memory.as_strided(values.shape, strides, offset)[once] = values[once]
        return memory.to(device).as_strided(values.shape, strides, offset)"""
COMPARISON = """
got = run("{device}")
{right}
gap = (got - right).where((got != right) & ~(got.isnan() & right.isnan()), 0)
error = (gap.{norm}() / right.nan_to_num(0, 0, 0).{norm}().clamp_min(1e-300)).item()
worst = gap.abs().nan_to_num(float("inf")).argsort(descending=True)[:6]
print("right", right[worst].tolist())
print("got  ", got[worst].tolist())
print(f"relative error {{error:.2g}}, limit {limit:.2g}")
sys.exit(0 if error <= {limit:.2g} else 1)
"""


@dataclass(frozen=True)
class Circumstances:
    """Holds what a script needs to know of the process in which the fault was found."""

    setup: Sequence[str]  # These statements set torch up as it was there.
    secret_variables: Collection[str]
    error: float | None  # This error was measured there. It is None if it was NaN.


def script_for(call: SavedCall, circumstances: Circumstances, wrong_here: bool) -> str:
    """Returns the script. `wrong_here` is False for a call that was wrong in the job, but is right in this process."""
    traits = traits_of_record(call.record)
    arguments = call.arguments()
    args, kwargs = traits.split(arguments)
    code = ArgumentCode(call, arguments)
    result = wrong_result(call)

    passed = [variable_name(name) for name in traits.arguments[: len(args)]]
    passed += [f"{name}={variable_name(name)}" for name in kwargs]
    op_call = f"torch.ops.{traits.op}({', '.join(passed)})"
    if result.name.startswith("output"):
        op_call = f"result = {op_call}"
    if traits.custom:
        op_call = kernel_call(traits, args, passed)
    statements = "\n".join([*code.assignments, op_call, f"return {_result_expression(result)}"])
    definitions = DEFINITIONS.format(
        put=PUT_STRIDED if code.has_layouts else PUT,
        statements=textwrap.indent(statements, "    "),
        constants=code.constants(),
    )

    norm, error = clearest_error(result.got, result.right)
    if not wrong_here and circumstances.error is not None:
        error = circumstances.error
    widest = MAX_LIMIT_FACTOR * result.limit
    limit = min(error / 2 if error > 0 else 1, widest)
    right = 'right = run("cpu", upcast=True)'
    if not _cpu_is_right(definitions, result, limit):
        at = absolute_errors(result.got, result.right).argsort(descending=True)[:MAX_WRITTEN_OUT].sort().values
        right = f"right = {tensor_literal(result.right[at])}  # by the op's definition, in float64"
        if len(at) < len(result.got):
            right = f"got = got[{at.tolist()}]\n{right}"
        norm, error = clearest_error(result.got[at], result.right[at])
        if wrong_here and error > 0:
            limit = min(error / 2, widest)

    not_finite = re.search(r"\b(inf|nan)\b", definitions + right)
    header = HEADER.format(
        call=traits.describe(tuple(args), kwargs),
        device=call.device,
        description=_description(call, circumstances, wrong_here),
        math_import="from math import inf, nan\n" if not_finite else "",
        setup="\n".join(["", *circumstances.setup, ""]) if circumstances.setup else "",
    )
    return header + definitions + COMPARISON.format(device=call.device, right=right, norm=norm, limit=limit)


def _cpu_is_right(definitions: str, result: WrongResult, limit: float) -> bool:
    """Returns whether the script's own float64 run on the CPU is well within the limit, and so can be its reference."""
    names: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
    with suppress(Exception):
        exec(definitions, names)
        return clearest_error(names["run"]("cpu", upcast=True), result.right)[1] <= limit / 8
    return False


def _result_expression(result: WrongResult) -> str:
    name, bracket, item = result.name.partition("[")
    if name.startswith("output"):
        expression = "result" + "".join(f"[{number}]" for number in name.split()[1:])
    else:
        expression = variable_name(name)
    expression += f"{bracket}{item}.cpu()"
    if result.is_sparse:
        expression += ".to_dense()"
    if result.part:
        expression += f"[{', '.join(f'{part.start}:{part.stop}' for part in result.part)}]"
    if result.is_complex:
        expression = f"torch.view_as_real({expression}.resolve_conj())"
    return f"{expression}.double().flatten()"


def _description(call: SavedCall, circumstances: Circumstances, wrong_here: bool) -> str:
    sentences = [f"Found by `runner`, with torch {torch.__version__}."]
    if call.values is None:
        sentences.append("Its values are made up.")
    else:
        sentences.append(
            "It needs the job's own values, which are below." if wrong_here else "It has the job's own values."
        )
    if not wrong_here:
        sentences.append("It failed only inside the job, and passed in a new process.")
    device = torch.device(call.device)
    with suppress(Exception):  # Not every type of device has a name.
        sentences.append(f"The device is: {getattr(torch, device.type).get_device_name(device.index)}.")
    if variables := kernel_variables(circumstances.secret_variables):
        sentences.append(f"It ran with {' '.join(variables)} in the environment.")
    if wrong_here:
        sentences.append("It exits 1 while the fault is there, and 0 once it is gone.")
    else:
        sentences.append("It exits 1 only if it runs with whatever caused the fault, such as a module of the job.")
    # A quote or a backslash could break the docstring.
    text = " ".join(sentences).replace('"', "").replace("\\", "/")
    return textwrap.fill(text, LINE_LENGTH, break_long_words=False, break_on_hyphens=False)


def kernel_variables(secret_variables: Collection[str], names: re.Pattern[str] = VARIABLES) -> list[str]:
    """Returns `NAME=value` for each environment variable that chooses kernels, with secrets left out."""
    redact = Redactor()
    variables = []
    for name in sorted(filter(names.fullmatch, os.environ)):
        value = PLACEHOLDER if name in secret_variables else redact.variable(name, os.environ[name])
        variables.append(f"{name}={value}")
    return variables
