"""A call of an op as plain data, which another process can load and run."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from runner.accelerators.arithmetic import Arithmetic
from runner.core.trusted import trusted
from runner.core.watching import SESSION, in_any_python
from runner.worker.pytorch import compat
from runner.worker.pytorch.arguments import tensors_of_call
from runner.worker.pytorch.switches import CAREFUL, set_switch, switch, switches
from runner.worker.pytorch.tensors import ALIGNMENT, is_sparse, laid_out
from runner.worker.verify.explain.call_site import PACKAGE_FOLDERS
from runner.worker.verify.op import CallCheck, OpTraits, Sampling
from runner.worker.verify.recording import (
    Record,
    arguments_of,
    draw_tensors,
    record_of,
    traits_of_record,
    with_forward_results,
)
from runner.worker.verify.references import NoReference, defining_modules, kernel_of

# A call whose tensors have more elements than this in all is saved without their values.
MAX_SAVED_ELEMENTS = 2**24
# This much of a large saved call is judged when the call is run again.
SAMPLE = Sampling(piece=2**20, most=8)
# `main` answers with these exit codes, which no error of Python's gives.
EXIT_RIGHT = 10
EXIT_WRONG = 11
# A new process has this many seconds to import torch and run one op.
NEW_PROCESS_TIMEOUT = 180


@dataclass(frozen=True)
class SavedCall:
    """Holds all that is needed to run a call again and to judge it."""

    record: Record  # The record has the op, its options, and each tensor's shape, layout and range of values.
    values: list[Tensor] | None  # The tensors are kept on the host. With None, values are drawn from the ranges.
    device: str
    arithmetic: Arithmetic
    switches: dict[str, bool]  # These are torch's switches as they were, by their paths under `torch`.
    device_setup: list[str]  # These Python statements make the device available, at the precision that it had.

    def arguments(self) -> dict[str, Any]:
        """Returns new arguments for the op, by name, with the tensors on the device."""
        device = torch.device(self.device)
        if self.values is not None:
            return arguments_of(self.record, self.values, device)
        arguments = arguments_of(self.record, draw_tensors(self.record), device)
        return with_forward_results(traits_of_record(self.record), arguments)

    def run_checked(self, sample: Sampling = SAMPLE) -> tuple[CallCheck, Any]:
        """Runs the call and judges it. Returns the check, and what the op returned."""
        traits = traits_of_record(self.record)
        args, kwargs = traits.split(self.arguments())
        check = CallCheck(traits, args, kwargs, torch.device(self.device), self.arithmetic, sample)
        returned = traits.op(*args, **kwargs)
        check.judge(returned)
        return check, returned


def fresh_check(check: CallCheck, device: torch.device) -> CallCheck:
    """Returns an unjudged check of the same call on `device`, with its arguments as they were before the op ran."""

    def copy(tensor: Tensor, written: bool) -> Tensor:
        place = device if tensor.device.type == device.type else tensor.device
        if is_sparse(tensor):
            return tensor.detach().cpu().to(place, copy=True)
        if place == tensor.device and not written and not (tensor.is_cpu and tensor.is_shared()):
            return tensor.detach()
        # The copy goes through the host, since the link between two devices may be broken too.
        return laid_out(tensor.detach().cpu(), tensor.stride(), int(tensor.storage_offset()) % ALIGNMENT, place)

    return check.again(device, copy)


def saved_call_of(check: CallCheck) -> SavedCall:
    """Returns the whole call that `check` judged, as it was before the op ran."""
    before = fresh_check(check, check.device)
    return _saved_with(check, before.args, before.kwargs)


def saved_piece_of(check: CallCheck) -> SavedCall:
    """Returns the piece of the call that `check` judged last, as a call of its own."""
    piece = _saved_with(check, check.piece.args, check.piece.kwargs)
    # The check has copied to the host whatever the op overwrites. Those tensors belong on the device again.
    whole = record_of(check.traits, check.args, check.kwargs, check.device, exact=True)["arguments"]
    for name, argument in piece.record["arguments"].items():
        for tensor, original in zip(_as_list(argument), _as_list(whole[name]), strict=False):
            if isinstance(tensor, dict) and not original.get("host"):
                tensor.pop("host", None)
    return piece


def _as_list(argument: Any) -> list[Any]:
    return argument if type(argument) is list else [argument]


def _saved_with(check: CallCheck, args: Sequence[Any], kwargs: dict[str, Any]) -> SavedCall:
    values = None
    with compat.plain_torch(), trusted():
        tensors = list(tensors_of_call(args, kwargs))
        if sum(tensor.numel() for tensor in tensors) <= MAX_SAVED_ELEMENTS:
            values = [tensor.detach().cpu().clone() for tensor in tensors]
    record = record_of(check.traits, args, kwargs, check.device, exact=True)
    kind = check.device.type
    setup = device_setup(kind) + (_imports_for(check.traits) if check.traits.custom else [])
    return SavedCall(record, values, str(check.device), check.arithmetic, switches(kind), setup)


def _imports_for(traits: OpTraits) -> list[str]:
    """Returns the statements that make a kernel and its reference known. Raises NoReference if none would."""
    kernel = kernel_of(traits.op)
    names = [kernel.name, kernel.reference_name] if kernel else [traits.op.name()]
    modules = sorted({module for name in names for module in defining_modules(name)})
    if not modules or "__main__" in modules or any("<" in name for name in names):
        raise NoReference("no script can import the kernel and its reference")
    folders = set()
    for module in modules:
        file = Path(getattr(sys.modules.get(module), "__file__", None) or PACKAGE_FOLDERS[0])
        if not any(part in file.parts for part in PACKAGE_FOLDERS):
            folders.add(str(file.absolute().parents[module.count(".") + (file.stem == "__init__")]))
    statements = [f"import sys; sys.path[:0] = {sorted(folders)!r}"] if folders else []
    if os.environ.get("TRITON_INTERPRET") == "1":
        statements.append('import os; os.environ["TRITON_INTERPRET"] = "1"')
    return statements + [f"import {module}" for module in modules]


def device_setup(device_type: str) -> list[str]:
    """Returns the statements that a new process needs for a device which comes from outside torch's own tree.

    Many such devices multiply float32 in a lower precision by default. A check turns that off, and a reproducer that
    did not would fail on a healthy device too.
    """
    if device_type in CAREFUL:
        return []
    if device_type == "tpu":
        return [f'torch.set_float32_matmul_precision("{torch.get_float32_matmul_precision()}")']
    if device_type == "xla":
        if precision := compat.xla_matmul_precision():
            return ["import torch_xla.backends", f'torch_xla.backends.set_mat_mul_precision("{precision}")']
        return ["import torch_xla"]
    vendor = {}
    with suppress(ImportError):  # The Python of a watched job may have no YAML parser.
        from runner.accelerators.hardware import tables

        vendor = tables()["out_of_tree"].get(device_type, {})
    imports = [f"import {vendor['package']}"] if vendor.get("package") in sys.modules else []
    paths = [path for path in vendor.get("fast_float32", ()) if switch(path) is not None]
    return imports + [f"torch.{path} = {bool(switch(path))}" for path in paths]


def save_calls(calls: Sequence[SavedCall], path: Path | IO[bytes]) -> None:
    with compat.plain_torch():
        torch.save([vars(call) | {"arithmetic": asdict(call.arithmetic)} for call in calls], path)


def load_calls(path: Path | IO[bytes]) -> list[SavedCall]:
    saved = torch.load(path, weights_only=True)
    return [SavedCall(**fields | {"arithmetic": Arithmetic(**fields["arithmetic"])}) for fields in saved]


def set_up(device: str, statements: list[str], saved_switches: dict[str, bool]) -> list[str]:
    """Sets this process up like the one that saved a call. Returns the statements with which a script does so."""
    exec("\n".join(statements), {"torch": torch})
    defaults = switches(torch.device(device).type)
    changed = {path: value for path, value in saved_switches.items() if defaults.get(path) != value}
    for path, value in changed.items():
        set_switch(path, value)
    return statements + [f"torch.{path} = {value}" for path, value in changed.items()]


def right_in_a_new_process(call: SavedCall, without: Collection[str]) -> bool | None:
    """Returns whether the call is right `without` these environment variables, or None if it could not be judged."""
    env = {name: value for name, value in os.environ.items() if name not in (SESSION, *without)}
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        path = Path(folder, "call.pt")
        save_calls([call], path)
        command = in_any_python(sys.executable, "worker.verify.explain.saved_call", str(path))
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=NEW_PROCESS_TIMEOUT
        )
    return {EXIT_RIGHT: True, EXIT_WRONG: False}.get(done.returncode)


def main(path: str) -> int:
    """Judges a saved call. This is what the process of `right_in_a_new_process` runs."""
    (call,) = load_calls(Path(path))
    set_up(call.device, call.device_setup, call.switches)
    check, _ = call.run_checked()
    if check.wrong:
        return EXIT_WRONG
    return 1 if check.why_not else EXIT_RIGHT
