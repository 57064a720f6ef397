from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from runner.cli.shared import claim_json, show, table
from runner.core.results import CaseResult, ExitCode
from runner.core.units import format_bytes
from runner.engine.survey import survey
from runner.machine.device import devices_of
from runner.report import kinds
from runner.report.text import advice


def main(arguments: Namespace) -> ExitCode:
    output = claim_json(arguments, kinds.DETECTION)
    results = survey(arguments.target)
    machine = results.hosts[0].facts
    values = next((case.values for case in results.cases if case.check == "detect"), {})
    cases = [
        {
            key: value
            for key, value in asdict(case).items()
            if key in ("name", "outcome", "message", "warnings", "diagnoses")
        }
        for case in results.cases
    ]
    lines = [*table({name: text for name, text in _rows(machine, values) if text}), *remarks(results.cases)]
    show(lines, {**values, "machine": machine, "cases": cases}, output)
    return results.exit_code


def remarks(cases: tuple[CaseResult, ...]) -> Iterator[str]:
    """Yields the failures and warnings. After a target's own failure, that of `detect` says nothing more."""
    failed = {case.target for case in cases if case.check == "target"}
    for case in cases:
        if case.outcome.bad and (case.check == "target" or case.target not in failed):
            yield f"\n{case.outcome.value.upper()} {case.name}"
            yield from (f"  {line}" for line in case.message.splitlines())
            if not case.diagnoses:
                yield from (f"  | {line}" for line in (case.details or case.stderr).splitlines()[-12:])
        yield from (f"  {label:<7}{text}" for label, text in advice(case) if label != "rerun")


def _rows(machine: dict[str, Any], values: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    yield "platform", ", ".join(machine["platforms"])
    yield "system", f"{machine['system']}, Python {machine['python']}"
    yield "packages", _pairs(machine["packages"])
    yield "torch build", machine.get("torch_build")
    yield "nvidia", _pairs(machine.get("nvidia", {}))
    for number, device in enumerate(devices_of(machine)):
        yield f"hardware {number}", _device(device.facts())
    yield "accelerator", values.get("accelerator")
    for device in values.get("devices", ()):
        yield f"device {device['device']}", _device(device)
    yield "bf16", values.get("bf16")
    yield "auto picks", values.get("auto")
    for state in ("available", "broken", "absent"):
        yield state, ", ".join(name for name, found in values.get("backends", {}).items() if found == state)
    yield "accelerate", _pairs(values.get("accelerate", {}))
    yield "/dev/shm", f"{format_bytes(machine['shm_free'])} free" if "shm_free" in machine else None
    yield from ((name, value or "(empty)") for name, value in machine["settings"].items())


def _device(facts: dict[str, Any]) -> str:
    details = _pairs({key: facts[key] for key in ("capability", "driver", "mig") if facts.get(key) is not None})
    flags = [flag for flag in ("integrated", "withheld") if facts.get(flag)]
    return ", ".join(
        filter(None, [facts["name"], facts.get("memory") and format_bytes(facts["memory"]), details, *flags])
    )


def _pairs(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())
