"""Compares the hardware with what a hosting platform says that it has provided."""

import os
import sys

from runner.accelerators.hardware import Hardware, parse_hardware


def hosting_mismatch(platforms: list[str], found: Hardware) -> str | None:
    """Returns how the hardware differs from what the platform promises, or None if it does not."""
    if "zerogpu" in platforms:
        if "spaces" in sys.modules:
            return "on ZeroGPU the `spaces` package answers for torch with canned values, so nothing is verified"
        return "ZeroGPU has lent this process no GPU" if found.kind == "cpu" else None
    flavor = os.environ.get("ACCELERATOR")
    if not flavor or not {"hf-spaces", "hf-jobs"} & set(platforms):
        return None
    try:
        promised = parse_hardware(flavor)
    except ValueError:
        return None  # The flavor names no hardware, so it promises none.
    return None if promised.describes(found) else f"the flavor is {flavor} (ACCELERATOR), but the hardware is {found}"
