"""A call that went wrong, saved so that another process can run it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.trusted import trusted
from runner.core.watching import SESSION, in_any_python
from runner.worker.pytorch import compat
from runner.worker.pytorch.switches import set_switch, switches
from runner.worker.verify.op import (
    CallCheck,
    Record,
    Sampling,
    arguments_of,
    draw_tensors,
    record_of,
    split_arguments,
    tensors_among,
    traits_of_record,
    with_forward_results,
)

MOST_SAVED = 2**24  # elements
SAMPLE = Sampling(piece=2**20, most=8)
RIGHT, WRONG = 10, 11  # exit codes that no error of Python's gives
PATIENCE = 180  # seconds for a new process to import torch and run one op


@dataclass(frozen=True)
class SavedCall:
    record: Record
    values: list[Tensor] | None  # on the host; None stands for made-up ones
    device: str
    arithmetic: Arithmetic
    switches: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        values = draw_tensors(self.record) if self.values is None else self.values
        arguments = arguments_of(self.record, values, torch.device(self.device))
        return with_forward_results(traits_of_record(self.record), arguments) if self.values is None else arguments

    def checked(self, sample: Sampling = SAMPLE) -> tuple[CallCheck, Any]:
        """Run it. Returns its check, and what the op returned."""
        traits = traits_of_record(self.record)
        args, kwargs = split_arguments(traits, self.arguments())
        check = CallCheck(traits, args, kwargs, torch.device(self.device), self.arithmetic, sample)
        check.judge(returned := traits.op(*args, **kwargs))
        return check, returned


def saved_call_with(check: CallCheck, args: Any, kwargs: dict[str, Any]) -> SavedCall:
    """The same op on these arguments, with their values unless those are too many."""
    with compat.plain_torch(), trusted():
        tensors = list(tensors_among((*args, *kwargs.values())))
        few = sum(tensor.numel() for tensor in tensors) <= MOST_SAVED
        values = [tensor.detach().cpu().clone() for tensor in tensors] if few else None
    record = record_of(check.traits, args, kwargs, check.device, exact=True)
    return SavedCall(record, values, str(check.device), check.arithmetic, switches(check.device.type))


def saved_piece_of(check: CallCheck) -> SavedCall:
    """The piece that was judged last, as a call of its own."""
    example = saved_call_with(check, check.piece.args, check.piece.kwargs)
    whole = record_of(check.traits, check.args, check.kwargs, check.device)["arguments"]
    for name, value in example.record["arguments"].items():  # what was overwritten has been kept on the host
        for tensor, was in zip(*([v] if type(v) is not list else v for v in (value, whole[name])), strict=False):
            if isinstance(tensor, dict) and not was.get("host"):
                tensor.pop("host", None)
    return example


def save_calls(examples: Sequence[SavedCall], path: Path) -> None:
    with compat.plain_torch():
        torch.save([vars(example) | {"arithmetic": asdict(example.arithmetic)} for example in examples], path)


def load_calls(path: Path) -> tuple[list[SavedCall], dict[str, Any]]:
    """Also sets torch's switches as they were, and returns those that it changed."""
    saved = torch.load(path, weights_only=True)
    examples = [replace(SavedCall(**fields), arithmetic=Arithmetic(**fields["arithmetic"])) for fields in saved]
    now = switches(torch.device(examples[0].device).type)
    changed = {path: value for path, value in examples[0].switches.items() if now.get(path) != value}
    for switch, value in changed.items():
        set_switch(switch, value)
    return examples, changed


def right_in_a_new_process(example: SavedCall, without: Collection[str]) -> bool | None:
    """Without these environment variables. None if it could not be judged there."""
    env = {name: value for name, value in os.environ.items() if name not in (SESSION, *without)}
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        save_calls([example], path := Path(folder, "example.pt"))
        command = in_any_python(sys.executable, "worker.verify.explain.saved_call", str(path))
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE)
    return {RIGHT: True, WRONG: False}.get(done.returncode)


def main(path: str) -> int:
    check, _ = load_calls(Path(path))[0][0].checked()
    return WRONG if check.wrong else 1 if check.why_not else RIGHT
