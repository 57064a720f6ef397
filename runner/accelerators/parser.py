"""An accelerator's name, in any common spelling, to its configuration."""

import re
from dataclasses import asdict
from typing import Any

from runner.accelerators.catalog import Catalog, Gpu, GpuConfig, Tpu, TpuConfig, load_catalog

Config = GpuConfig | TpuConfig | None
PREFIX = re.compile(r"^(?:gres/)?(?:gpu[:-]|tpu[:-])")


def parse_accelerator(spec: str, catalog: str = "default") -> Config:
    """Returns the configuration for a name such as `a100x4` or `v5e-4`, or None for `cpu`. Raises ValueError."""
    try:
        return _parse(spec, load_catalog(catalog))
    except ValueError as error:
        if catalog == "default" and _gcp_answer(spec):
            raise ValueError(f"{error} Google Cloud does sell it: use `catalog: gcp`.") from None
        raise


def get_category(spec: str, catalog: str = "default") -> str:
    """Returns `cpu`, `gpu` or `tpu`."""
    return _category(parse_accelerator(spec, catalog))


def describe_accelerator(spec: str, catalog: str = "default") -> dict[str, Any]:
    """Returns the values that the `parse` check and command report."""
    config = parse_accelerator(spec, catalog)
    values = {"category": _category(config), **(asdict(config) if config else {})}
    if catalog == "default" and config and (other := _gcp_answer(spec)) and other != config:
        differences = ", ".join(f"{key} {value}" for key, value in asdict(other).items() if values[key] != value)
        values["note"] = f"`catalog: gcp` differs: {differences}"
    return values


def normalised(spec: str) -> str:
    """Returns the name in lower case, without a scheduler's prefix, and with no space around a separator."""
    text = re.sub(r" ?([-:=]) ?| ?(x) ?(?=\d+\b)(?<!rtx )", r"\1\2", " ".join(spec.lower().replace("_", "-").split()))
    return PREFIX.sub("", text.replace(" ", "-"))


def _category(config: Config) -> str:
    if config is None:
        return "cpu"
    return "gpu" if isinstance(config, GpuConfig) else "tpu"


def _gcp_answer(spec: str) -> Config:
    try:
        return _parse(spec, load_catalog("gcp"))
    except ValueError:
        return None


def _parse(spec: str, catalog: Catalog) -> Config:
    text = normalised(spec)
    if text == "cpu":
        return None
    gpus = {alias: name for name, gpu in catalog.gpus.items() for alias in (*gpu.aliases, name)}
    tpus = {alias: name for name, tpu in catalog.tpus.items() for alias in (*tpu.aliases, name)}
    counted = re.fullmatch(r"(.+)[-x:=](\d{1,6})", text)
    sized = re.fullmatch(r"(.+?)[-:](\d{1,6}(?:x\d+)*)", text)
    if text in gpus:
        return _gpu(gpus[text], catalog.gpus[gpus[text]], None)
    if text in tpus:
        return catalog.tpus[tpus[text]].topologies[catalog.tpus[tpus[text]].default_chips]
    if counted and counted[1] in gpus:
        return _gpu(gpus[counted[1]], catalog.gpus[gpus[counted[1]]], int(counted[2]))
    if sized and sized[1] in tpus:
        return _tpu(spec, tpus[sized[1]], catalog.tpus[tpus[sized[1]]], sized[2])
    raise ValueError(
        f"Unknown accelerator {spec[:80]!r}. Choose cpu, a GPU ({', '.join(catalog.gpus)}; NAMExN for several) "
        f"or a TPU ({', '.join(catalog.tpus)}; NAME-SIZE or NAME-TOPOLOGY)."
    )


def _gpu(name: str, gpu: Gpu, count: int | None) -> GpuConfig:
    if count is not None and count not in gpu.counts:
        raise ValueError(f"A count of {count} is not supported for {name}. Choose {', '.join(map(str, gpu.counts))}.")
    return GpuConfig(name, count or 1, gpu.gke_label, gpu.machine_types.get(count or 1))


def _tpu(spec: str, name: str, tpu: Tpu, size: str) -> TpuConfig:
    if "x" in size:
        choices = {config.topology: config for config in tpu.topologies.values()}
        problem = f"Unknown accelerator {spec[:80]!r}: {name} has no such topology"
    else:
        choices = {str(chips * tpu.cores_per_chip): config for chips, config in tpu.topologies.items()}
        problem = f"A size of {size} is not supported for {name}"
    if size not in choices:
        raise ValueError(f"{problem}. Choose {', '.join(f'{name}-{choice}' for choice in choices)}.")
    return choices[size]
