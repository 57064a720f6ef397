"""A job's distinct calls, as a file. schemas/workload.schema.json describes it."""

import json
import math
from itertools import islice
from typing import Any

from runner import __version__
from runner.core.encoding import NotText
from runner.core.resources import read_schema
from runner.core.stored.reading import Limits, OverLimit

FORMAT = 1
MOST_OF_AN_OP = 48  # a job whose shapes keep changing has no end of distinct calls
MOST_HELD = 2**14  # calls
MOST_ELEMENTS = 2**40  # of one tensor, which is more than any device holds
LIMITS = Limits(size=16 * 2**20, depth=16)

Record = dict[str, Any]


class Workload:
    def __init__(self) -> None:
        self._calls: dict[bool, dict[str, Record]] = {False: {}, True: {}}  # by whether they ran on an accelerator

    def __bool__(self) -> bool:
        return any(self._calls.values())

    def add(self, call: Record, device: str, informative: bool) -> None:
        """Adds a call. Of calls that differ only in their values one is kept, if possible not one on zeros."""
        calls, key = self._calls[device != "cpu"], json.dumps(_without_values(call))
        if (key in calls and informative) or (key not in calls and len(calls) < MOST_HELD):
            calls[key] = call

    def text(self, torch: str) -> str:
        """Returns the file's text. If the job used an accelerator, its calls on the CPU are left out."""
        by_op: dict[str, list[Record]] = {}
        for call in (self._calls[True] or self._calls[False]).values():
            by_op.setdefault(call["op"], []).append(call)
        lines = [json.dumps(call, separators=(",", ":")) for calls in by_op.values() for call in _some(calls)]
        head = json.dumps({"format": FORMAT, "kind": "workload", "runner": __version__, "torch": torch})
        while True:
            text = f'{head[:-1]}, "calls": [\n' + ",\n".join(lines) + "\n]}\n"
            if len(text) <= LIMITS.size:
                return text
            longest = max(map(len, lines))  # such as a `cat` of thousands of tensors
            lines = [line for line in lines if len(line) < 0.9 * longest]


def read_calls(path: str) -> list[Record]:
    """Raises ValueError for any other file."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match

    try:
        saved = LIMITS.parse(LIMITS.read(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (OverLimit, NotText) as error:
        raise ValueError(f"{path} is {error}") from None
    except ValueError:
        saved = None
    if not isinstance(saved, dict) or saved.get("kind") != "workload":
        raise ValueError(f"{path} is not a workload; `runner watch --save-workload` writes one")
    if isinstance(saved.get("format"), int) and saved["format"] > FORMAT:
        raise ValueError(f"{path} is a workload of format {saved['format']}; update runner to read it")
    if isinstance(saved.get("calls"), list) and len(saved["calls"]) > MOST_HELD:
        raise ValueError(f"{path} is too large: it may have at most {MOST_HELD:,} calls")
    if fault := best_match(islice(Draft202012Validator(read_schema("workload")).iter_errors(saved), 10)):
        raise ValueError(f"{path} is damaged: {fault.json_path}: {fault.message[:160]}")
    for call in saved["calls"]:
        if _elements(list(call["arguments"].values())) > MOST_ELEMENTS:
            raise ValueError(f"{path} is too large: a tensor of {call['op']} has more than 2^40 elements")
    return list(saved["calls"])


def _elements(argument: Any) -> int:
    """Counts the elements of the largest tensor in an argument, with the gaps that its strides leave."""
    if isinstance(argument, list):
        return max(map(_elements, argument), default=0)
    if not isinstance(argument, dict) or "shape" not in argument:
        return 0
    if len(argument["shape"]) > 64:  # torch has no such tensor, and the product would take long
        return MOST_ELEMENTS + 1
    steps = zip(argument["shape"], argument.get("strides", ()), strict=False)
    return max(math.prod(argument["shape"]), argument.get("offset", 0) + sum((size - 1) * step for size, step in steps))


def _some(calls: list[Record]) -> list[Record]:
    """Returns at most MOST_OF_AN_OP of the calls, evenly spread, with the first and the last."""
    if len(calls) <= MOST_OF_AN_OP:
        return calls
    return [calls[round(at * (len(calls) - 1) / (MOST_OF_AN_OP - 1))] for at in range(MOST_OF_AN_OP)]


def _without_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_values(item) for key, item in value.items() if key != "values" or "shape" not in value}
    if isinstance(value, list):
        return list(map(_without_values, value))
    return "float" if isinstance(value, float) else value
