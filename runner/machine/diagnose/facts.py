"""What a rule may ask about a failure. Every fact is text, or None where it does not apply or is not known."""

import os
import re
from collections.abc import Callable
from functools import cached_property

from runner.core.units import format_bytes
from runner.machine import compiler, files, libraries
from runner.machine.device import Device, devices_of
from runner.machine.diagnose.symptoms import Symptoms
from runner.machine.reconcile import named
from runner.machine.settings import RECORDED, settings
from runner.machine.tpu import tpu_holders
from runner.machine.visibility import Visibility, visibility

AWAITED = re.compile(r"^expected an error containing (['\"]).*?\1, but", re.DOTALL)  # the words of `raises`
SMALL_SHM = 2**30


class Facts:
    def __init__(self, symptoms: Symptoms) -> None:
        self.result, self.machine, self.target = symptoms.result, symptoms.machine, symptoms.target
        self.options = symptoms.options
        self.whole_env = {**os.environ, **symptoms.env}
        self.env = settings(self.whole_env)  # only these can reach a report
        self.message = f"{AWAITED.sub('', self.result.message)}\n{self.result.details}"
        self.log = "\n".join([self.message, *self.result.warnings, self.result.stderr, symptoms.startup])

    def get(self, name: str) -> str | None:
        if name in RECORDED:
            return self.env.get(name)
        return str(value) if (value := FACTS[name](self)) else None

    def replacement(self, variable: str) -> str | None:
        """Returns the value of a suspected variable in a trial. None leaves it unset."""
        if variable.endswith("_VISIBLE_DEVICES"):
            return self.view.corrected  # never unset, which would uncover devices that someone hid
        if variable == "LD_LIBRARY_PATH":  # without the driver, no trial could pass
            return os.pathsep.join(libraries.driver_folders(self.env[variable])) or None
        return None

    @cached_property
    def lacking(self) -> str | None:
        """The backend that could not be used, if that is what failed."""
        unused = _group(r"(?m)^torch .* this machine's (\w+) devices", self.result.message)
        if self.result.check != "target" or unused:
            return unused if self.result.check in ("detect", "target") else None
        if "families" in self.target:
            return str(self.target["families"][0])
        written = (self.result.target or "auto").partition(":")[0]
        present = [device.family for device in devices_of(self.machine)]
        if written in ("auto", "accelerator"):
            return next(iter(present), written)
        return "rocm" if written == "cuda" and "rocm" in present and "cuda" not in present else written

    @cached_property
    def devices(self) -> list[Device]:
        """Those of the lacking backend that this process was given."""
        return [device for device in devices_of(self.machine, self.lacking or "") if not device.withheld]

    @cached_property
    def view(self) -> Visibility:
        return visibility(self.lacking or "", self.devices, self.env)

    @cached_property
    def libraries(self) -> list[str]:
        """Those that the worker had loaded or, if it could not say, those that LD_LIBRARY_PATH puts first."""
        loaded = _group(f"{libraries.NOTE}(.*)", self.log)
        return loaded.split(", ") if loaded else libraries.libraries_on(self.env.get("LD_LIBRARY_PATH", ""))


def _group(pattern: str, text: str) -> str | None:
    return match[1] if (match := re.search(pattern, text)) else None


def _driver_cuda(facts: Facts) -> str | None:
    if number := _group(r"found version (\d{4,5})\b", facts.log):
        return f"{int(number) // 1000}.{int(number) % 1000 // 10}"
    return facts.machine.get("nvidia", {}).get("cuda")


def _driver_behind(facts: Facts) -> bool:
    """Returns whether torch needs a newer major version of CUDA than the driver has. Minor ones do not matter."""
    needs, has = (
        _group(r"cuda (\d+)", facts.machine.get("torch_build", "")),
        _group(r"(\d+)", _driver_cuda(facts) or ""),
    )
    return bool(needs and has and int(needs) > int(has))


def _build_needed(facts: Facts) -> str:
    card = _group(r"sm_(\d+)", facts.target.get("architecture") or "")
    built = [int(number) for number in re.findall(r"_(\d+)", " ".join(facts.target.get("built_for", ())))]
    if card and built and not min(built) <= int(card) <= max(built):
        return "a newer" if int(card) > max(built) else "an older"
    return "another"


def _origins(facts: Facts) -> str:
    by_folder: dict[str, list[str]] = {}
    for path in facts.libraries:
        folder, _, name = path.rpartition("/")
        by_folder.setdefault(folder, []).append(name)
    return "; ".join(f"{', '.join(names)} from {folder}" for folder, names in by_folder.items())


def _shm_free(facts: Facts) -> str | None:
    return format_bytes(facts.machine["shm_free"], ",.0f", "MiB") if "shm_free" in facts.machine else None


FACTS: dict[str, Callable[[Facts], object]] = {
    # The case
    "check": lambda facts: facts.result.check,
    "outcome": lambda facts: facts.result.outcome.value,
    "trouble": lambda facts: getattr(facts.result.trouble, "value", facts.result.trouble),
    "dtype": lambda facts: facts.result.values.get("dtype") or facts.options.get("dtype") or "fp32",
    "kernel_family": lambda facts: facts.options.get("family"),
    "lacking": lambda facts: facts.lacking,
    # Its target, as far as it opened
    "torch_answers": lambda facts: "available" in facts.target,
    "family": lambda facts: next(iter(facts.target.get("families", ())), None),
    "name": lambda facts: facts.target.get("name"),
    "capability": lambda facts: facts.target.get("capability"),
    "architecture": lambda facts: facts.target.get("architecture"),
    "built_for": lambda facts: ", ".join(facts.target.get("built_for", ())),
    "build_needed": _build_needed,
    # The devices of the lacking backend
    "hardware": lambda facts: named(facts.devices),
    "withheld": lambda facts: named([d for d in devices_of(facts.machine, facts.lacking or "") if d.withheld]),
    "mig_instances": lambda facts: ",".join(str(device.mig) for device in facts.devices),
    "setting": lambda facts: facts.view.setting,
    "setting_fault": lambda facts: facts.view.fault,
    "corrected": lambda facts: facts.view.corrected,
    "hides_all": lambda facts: facts.view.setting and not facts.view.allowed,
    # The machine
    "platform": lambda facts: next(iter(facts.machine.get("platforms", ())), None),
    "torch": lambda facts: facts.machine.get("packages", {}).get("torch"),
    "torch_xla": lambda facts: facts.machine.get("packages", {}).get("torch-xla"),
    "numpy": lambda facts: facts.machine.get("packages", {}).get("numpy"),
    "build": lambda facts: facts.machine.get("torch_build"),
    "conflicts": lambda facts: "; ".join(facts.machine.get("conflicts", ())),
    "driver": lambda facts: facts.machine.get("nvidia", {}).get("driver"),
    "driver_cuda": _driver_cuda,
    "driver_behind": _driver_behind,
    "nvml": lambda facts: facts.machine.get("nvidia", {}).get("error"),
    "libcuda": lambda facts: next((path for path in facts.libraries if "/libcuda.so" in path), None),
    "libraries": _origins,
    "shm_free": _shm_free,
    "shm_small": lambda facts: facts.machine.get("shm_free", SMALL_SHM) < SMALL_SHM,
    "no_python_headers": lambda facts: compiler.lacks_python_headers(),
    "compile_cache": lambda facts: next(iter(compiler.cache_folders(facts.whole_env)), None),
    "noexec_cache": lambda facts: compiler.noexec_cache(facts.whole_env),
    "truncated_in_cache": lambda facts: compiler.truncated_in_cache(facts.whole_env),
    "kfd_forbidden": lambda facts: not os.access(files.ROOT / "dev/kfd", os.R_OK | os.W_OK),
    "tpu_holders": lambda facts: ", ".join(tpu_holders()),
}
