"""Names for the hardware that is really there, whatever a cloud sells: for `expect: {accelerator: ...}`.

A model is a few words, such as `a100-sxm4-80gb`. A name asks for every device that has all of its words.
"""

import math
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from runner.accelerators.catalog import Tpu, load_catalog
from runner.accelerators.parser import normalised
from runner.core.documents.loader import read_shipped_yaml

MEMORY_FLOOR = 0.88  # cards report as little as 91% of their nominal gigabytes read as GiB
COUNTED = re.compile(r"(?:(.+?)[-x:=])?(\d{1,2}|\*)")
SIZED = re.compile(r"(.+?)(?:[-:](\d{1,6}(?:x\d{1,3}){0,2}))?(?:-tpu)?")
SERIES = re.compile(r"\b(rtx|gtx|rx|max|(?<=rtx-)pro)(?=\d|pro\d)")  # people write both rtx4090 and rtx-4090
FORMS = "expected an accelerator's name, such as a100x4, h100-80gb, v4-8, any or cpu"


@dataclass(frozen=True)
class Hardware:
    kind: str  # cpu, gpu, tpu, or any of the last two
    words: tuple[str, ...] = ()  # none for every model of the kind
    count: int | None = None  # GPUs, or a TPU slice's chips; None for any number

    def describes(self, found: "Hardware") -> bool:
        """Returns whether `found` is what this name asks for."""
        if found.kind not in (("gpu", "tpu") if self.kind == "any" else (self.kind,)):
            return False
        asked, has = set(map(_stem, self.words)), set(map(_stem, found.words))
        if card := _card(found.words):
            has |= {f"{card['gb']}gb", *card.get("also", ())}
        same_model = asked <= has and has.intersection(tables()["variants"]) <= asked
        return (same_model or not asked) and self.count in (None, found.count)

    def __str__(self) -> str:
        """Returns a name that `parse_hardware` reads back."""
        model = "-".join(self.words) or self.kind
        if self.kind == "tpu" and self.words and self.count:
            return f"{model}-{self.count * _cores_per_chip(model)}"
        if self.count is None:
            return f"{model}x*" if self.words else model
        return model if self.count == 1 and self.words and not COUNTED.fullmatch(model) else f"{model}x{self.count}"


@cache
def tables() -> dict[str, Any]:
    return read_shipped_yaml(Path(__file__).with_name("hardware.yaml"))


def parse_hardware(text: str) -> Hardware:
    """Raises ValueError for text that can name no hardware."""
    if len(text) > 200:
        raise ValueError(FORMS)
    if text == "any":  # the main suite says this, and need not read the tables for it
        return Hardware(text)
    typed = re.sub(r"\((?:r|tm|s:[^)]*|idx:[^)]*)\)|[()]", " ", text.lower())  # trademarks, and Slurm's socket lists
    name = normalised(tables()["spellings"].get("-".join(typed.replace("_", " ").split()), typed))
    if re.fullmatch(r"gpu|tpu|any|cpu(?:-[a-z]+)?", name):  # Hugging Face has cpu-basic, cpu-xl and more
        return Hardware(name[:3])
    if tpu := _parse_tpu(name):
        return tpu
    counted = COUNTED.fullmatch(name)
    model, count = (counted[1] or "gpu", counted[2]) if counted else (name, "1")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", model) or not count.strip("0") or model in ("cpu", "tpu"):
        raise ValueError(FORMS)
    number = None if count == "*" else int(count)
    if model in ("gpu", "any"):
        return Hardware(model, (), number)
    if not (words := _words(model)):
        raise ValueError(f"{text.strip()!r} names no model; write `gpu` for any GPU, or a name such as a100x4")
    return Hardware("gpu", words, number)


def identify(name: str, memory: int | None = None, count: int = 1) -> Hardware:
    """Identifies an accelerator from its product name and how many devices of that name the runtime shows."""
    if chip := _chip(name):
        return Hardware("tpu", (chip,), math.ceil(count / devices_per_chip(name)))
    if name.upper().startswith("TPU"):
        return Hardware("tpu")
    words = _words(name)
    if memory and not _card(words):  # a name such as A100-PG509-200 leaves the size out
        sizes = {card["gb"] for card in tables()["gpus"].values() if MEMORY_FLOOR <= memory / 2**30 / card["gb"] <= 1}
        words = next((sized for gb in sorted(sizes) if _card(sized := (*words, f"{gb}gb"))), words)
    return Hardware("gpu", words, count)


def devices_per_chip(name: str) -> int:
    """Returns how many devices a runtime shows for one TPU chip of this product name."""
    return int(tables()["tpus"].get(_chip(name), {}).get("devices", 1))


def peak_rates(name: str, memory: int | None) -> dict[str, float]:
    """Returns one device's datasheet peaks: `fp32`, `tf32`, `fp16` and `bf16` in TFLOP/s, and `bandwidth` in GB/s.

    Only the known ones; none for an unknown device, or for a slice of a card.
    """
    if chip := _chip(name):
        row = tables()["tpus"][chip]
        return {key: rate / row["devices"] for key, rate in row.get("rates", {}).items()}
    words = identify(name, memory).words
    card = _card(words)
    if not card or "mig" in words or (memory and memory < MEMORY_FLOOR * card["gb"] * 2**30):
        return {}
    return {key: float(rate) for key, rate in card["rates"].items()}


def function_errors(name: str) -> dict[str, float]:
    """Returns the error in ULPs of the float32 functions that a TPU of this product name only approximates."""
    row = tables()["tpus"].get(_chip(name), {})
    return dict(tables()["ulps"][row["ulps"]] if "ulps" in row else list(tables()["ulps"].values())[-1])


def _words(name: str) -> tuple[str, ...]:
    text = name.lower().replace("max-q", "maxq").replace("rtxpro", "rtx-pro")
    words = re.findall(r"[a-z0-9][a-z0-9.+]*", SERIES.sub(r"\1-", text))
    return tuple(word for word in words if word not in tables()["filler"])


def _stem(word: str) -> str:
    return re.sub(r"^sxm\d$", "sxm", word)


def _card(words: tuple[str, ...]) -> dict[str, Any] | None:
    rows = [row for row in tables()["gpus"] if set(row.split("-")) <= set(words)]
    return tables()["gpus"][max(rows, key=lambda row: row.count("-"))] if rows else None


def _chip(kind: str) -> str | None:
    chips = tables()["tpus"].items()
    return next((chip for chip, row in chips if kind.strip().lower() in map(str.lower, row["kinds"])), None)


def _sold_as(chip: str) -> tuple[tuple[str, ...], Tpu | None]:
    """Returns a chip's names, and its entry in Google Cloud's catalog."""
    for name, tpu in load_catalog("gcp").tpus.items():
        if chip in (name, *tpu.aliases):
            return (name, *tpu.aliases), tpu
    return (chip,), None


def _cores_per_chip(chip: str) -> int:
    sold = _sold_as(chip)[1]
    return sold.cores_per_chip if sold else 1


def _parse_tpu(name: str) -> Hardware | None:
    sized = SIZED.fullmatch(name)
    if not sized or not name.startswith(("v", "tpu")):
        return None
    model, size = sized.groups()
    chip = next((chip for chip in tables()["tpus"] if model in _sold_as(chip)[0]), None)
    chip = chip or _chip(f"TPU {model.replace('-', ' ')}")
    if not chip:
        return None
    if size is None:
        sold = _sold_as(chip)[1]
        return Hardware("tpu", (chip,), sold.default_chips if sold else 1)
    per_chip = 1 if "x" in size else _cores_per_chip(chip)  # a topology counts chips, a size cores
    chips, odd = divmod(math.prod(map(int, size.split("x"))), per_chip)
    if odd or not chips:
        raise ValueError(f"no {chip} slice has size {size}; write one like {chip}-8, which counts cores")
    return Hardware("tpu", (chip,), chips)


def vendors_float32_switches() -> dict[str, list[str]]:
    """Returns, for each out-of-tree device type, the switches that make its float32 products faster and coarser."""
    return {kind: known.get("fast_float32", []) for kind, known in tables()["out_of_tree"].items()}
