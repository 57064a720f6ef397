"""The words that every report shares, and making foreign text safe to show."""

import re
from collections import Counter, defaultdict
from typing import Any

from runner.core.results import CaseResult, ExitCode, Host, Outcome, Place, Results
from runner.core.secrets.redaction import ESCAPE_SEQUENCE
from runner.core.units import format_bytes

UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
VERDICTS = {
    ExitCode.OK: "PASSED",
    ExitCode.FAILED: "FAILED",
    ExitCode.BAD_INPUT: "BAD SUITE",
    ExitCode.NOTHING_VERIFIED: "NOTHING VERIFIED",
    ExitCode.INTERRUPTED: "INTERRUPTED",
    ExitCode.TERMINATED: "INTERRUPTED",
}
RATES = {"tflops": "TFLOP/s", **dict.fromkeys(["bandwidth", "to_device", "to_host", "bus_bandwidth"], "GB/s")}
SIZES = {"bytes", "memory", "memory_tested", "used", "peak", "free", "limit", "weights", "moments"}
SIZES |= {"estimate_fp32", "estimate_mixed"}
SHARES = ("coverage", "sampled")  # how much of a watched job was verified
# The values on a passing case's line, before its error and limit. A check not listed shows its first few.
HEADLINES = {
    "autocast": ("dtype",),
    "backward": ("gradients",),
    "collectives": ("backend", "ranks", "bus_bandwidth"),
    "compile": ("compiler", "graphs"),
    "detect": ("accelerator", "memory", "driver"),
    "forward": (),
    "framework": ("version", "devices"),
    "generate": ("new_tokens", "agreement", "kl_divergence", "tokens_per_second"),
    "graph-replay": ("mechanism",),
    "kernels": ("ops", "samples"),
    "memory": ("peak", "estimate_fp32", "free"),
    "parallel": ("backend", "ranks", "gradients"),
    "parse": ("name", "count", "topology", "machine_type"),
    "place": ("parameters",),
    "precision": ("matmul", "conv", "bf16", "fp16"),
    "soak": ("tflops", "products", "memory_tested"),
    "throughput": ("tflops", "bandwidth", "to_device", "to_host"),
    "tpu-ordinals": ("devices", "layouts"),
    "train": ("initial_loss", "final_loss"),
    "transfer": ("pairs", "to_device", "to_host"),
    "workload": ("coverage", "sampled", "ops", "distinct"),
}
MAX_HEADLINE_VALUES = 4
CHARTED = ("layers", "samples", "sampled_over_time", "distance_over_steps")  # too long to list; the page draws them
MAX_DEVICES_NAMED = 8
EVIDENCE_LINES = 12
MESSAGE_LINES = 20
LINE_LENGTH = 1000


def printable(text: str) -> str:
    """Text without colour codes, and with what XML or a terminal cannot take spelled out."""
    if text.isascii() and text.isprintable():
        return text
    text = ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def figure(value: Any) -> str:
    """A reported value, short enough for a line."""
    if isinstance(value, float):
        if 0 < abs(value) < 0.1:
            return f"{value:.1e}"
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {figure(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([*map(figure, value[:16]), *(["..."] if value[16:] else [])]) + "]"
    return "none" if value is None else str(value)


def quantity(name: str, value: Any) -> str:
    """A reported value, with its unit where it is a rate or a size."""
    if name in SIZES and type(value) is int and 1024 <= value < 2**50:
        return format_bytes(value, ".1f")
    if name in SHARES and type(value) is float:
        return f"{value:g}"
    if name in RATES:
        return f"{f'{value:.2g}' if type(value) is float and value < 1 else figure(value)} {RATES[name]}"
    return figure(value)


def some(names: list[str], most: int = 5, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def clipped(text: str, most: int = MESSAGE_LINES) -> str:
    lines = text.split("\n")
    kept = [line if len(line) <= LINE_LENGTH else f"{line[:LINE_LENGTH]}..." for line in lines[:most]]
    return "\n".join(kept + ([f"... {len(lines) - most:,} more lines"] if len(lines) > most else []))


def ends(text: str, most: int) -> str:
    """The start and the end of a long output."""
    if len(text) <= most:
        return text
    return f"{text[: most // 4]}\n... {len(text) - most:,} characters left out ...\n{text[-(most - most // 4) :]}"


def headline(case: CaseResult) -> str:
    """A case in one line: the values that say most about a pass, or else its message."""
    if case.outcome is not Outcome.PASSED or case.message:
        return clipped(case.message.partition("\n")[0])
    values = case.values
    judged = ("error", "limit") if "error" in values else ()
    short = (key for key, value in values.items() if isinstance(value, (int, float, str)) and len(str(value)) < 40)
    keys = HEADLINES.get(case.check, [key for key in short if key not in judged])[:MAX_HEADLINE_VALUES]
    wanted = dict.fromkeys([*keys, *(() if RATES.keys() & keys else judged), "record_error", "against"])
    shown = [key for key in wanted if values.get(key) not in (None, "")]
    parts = [named(key, values[key]) for key in shown]
    if isinstance(excused := values.get("excused"), dict) and excused:
        parts.append(f"a mismatch excused in {' and '.join(excused)}")
    if isinstance(not_finite := values.get("not_finite"), dict) and not_finite:
        parts.append(f"a NaN or an infinity left by {some(list(not_finite), 3)}")
    return clipped(", ".join(parts), 1)


def named(key: str, value: Any) -> str:
    """A value with its name, unless the unit says it."""
    return quantity(key, value) if key == "tflops" else f"{key} {quantity(key, value)}"


def listed_values(case: CaseResult) -> dict[str, str]:
    values = {"device": case.device} | case.values
    return {key: quantity(key, value) for key, value in values.items() if value is not None and key not in CHARTED}


def evidence(case: CaseResult) -> str:
    """For an error with no known cause: the end of its traceback, or the start of the stack a dying worker dumped."""
    if case.outcome is not Outcome.ERROR or case.diagnoses:
        return ""
    if case.details:
        return clipped("\n".join(case.details.splitlines()[-EVIDENCE_LINES:]))
    lines = [line for line in case.stderr.splitlines() if line.strip() and not line.startswith("Extension modules")]
    dumps = [number for number, line in enumerate(lines) if line.startswith(("Fatal Python error", "Timeout ("))]
    start = max(0, dumps[-1] - 4) if dumps else max(0, len(lines) - EVIDENCE_LINES)
    return clipped("\n".join(lines[start : start + EVIDENCE_LINES]))


def advice(case: CaseResult) -> list[tuple[str, str]]:
    """What to tell the user after a case's message, as (label, text)."""
    lines = [("warn", warning) for warning in case.warnings]
    for diagnosis in case.diagnoses:
        lines += [("cause", diagnosis.cause), ("fix", diagnosis.fix)]
    lines.append(("hint", case.hint))
    if script := case.values.get("reproducer"):
        lines.append(("repro", f"python {script}"))
    lines.append(("rerun", case.rerun))
    return [(label, text) for label, text in lines if text]


def tally(results: Results) -> str:
    counts = results.counts
    parts = [f"{counts[outcome]:,} {outcome.value}" for outcome in Outcome if counts[outcome]]
    if warned := sum(bool(case.warnings) for case in results.cases):
        parts.append(f"{warned:,} with warnings")
    return ", ".join(parts).replace(" error", " errors" if counts[Outcome.ERROR] > 1 else " error") or "no cases"


def reason(results: Results) -> str:
    """Why a run did not pass, where no failed case says so."""
    if offenders := [case.name for case in results.strict_offenders if not case.outcome.bad]:
        return f"--strict rejects the skips and warnings of {some(offenders, 3)}"
    if results.exit_code is ExitCode.NOTHING_VERIFIED:
        runs = some([Host("", rank, run=run).label for run, rank in results.unverified if run or rank is not None])
        return f"no case passed on a device{runs and f' of {runs}'}; each skip gives its reason"
    return ""


def verified(results: Results) -> str:
    """The devices that were verified, by name, then what did pass on the others."""
    found = results.verified_devices()
    parts = [_whole_devices(results, found), _in_part(results, found), _by_jobs(results)]
    devices = "; ".join(filter(None, parts)) or "no device"
    return "; ".join(filter(None, [devices, _coverage(results)]))


def _coverage(results: Results) -> str:
    """`coverage` and `sampled` of each `workload` case, or of a watched job. Of several watched jobs, the lowest."""
    in_suites = [case for case in results.cases if case.check == "workload" and not case.device]
    parts = [_lowest_shares([case for case in results.cases if case.check == "job"])]
    parts += [f"{shares} in {case.name}" for case in in_suites if (shares := _lowest_shares([case]))]
    return some([part for part in parts if part], 4, "; ")


def _lowest_shares(cases: list[CaseResult]) -> str:
    found = {name: [c.values[name] for c in cases if type(c.values.get(name)) in (int, float)] for name in SHARES}
    return ", ".join(f"{name} {min(shares):g}" for name, shares in found.items() if shares)


def _by_jobs(results: Results) -> str:
    """A job chooses its own devices, so its case has none."""
    jobs = (case for case in results.cases if case.check == "workload" and case.outcome is Outcome.PASSED)
    listed = ((case.name, case.values.get("devices")) for case in jobs)
    return some([f"the ops of {name} on {', '.join(map(str, on))}" for name, on in listed if type(on) is list], 4, "; ")


def _in_part(results: Results, whole: list[tuple[Host, str]]) -> str:
    """For each other device, the checks of which every case passed."""
    done = {(host.place, device) for host, device in whole}
    outcomes: dict[tuple[Place, str], dict[str, bool]] = defaultdict(dict)
    for case in results.cases:
        for device in case.devices if case.outcome is not Outcome.SKIPPED else ():
            checks = outcomes[case.place, device]
            checks[case.check] = checks.get(case.check, True) and not case.outcome.bad
    passes = Counter((case.place, case.device) for case in results.cases if case.outcome is Outcome.PASSED)
    parts = []
    for host in results.hosts:
        for device in (device for device in host.devices if (host.place, device) not in done):
            if count := passes[host.place, device]:
                clean = some([check for check, passed in outcomes[host.place, device].items() if passed], 8)
                parts.append(f"only {clean or _cases(count)} on {_device(results, host, device)}")
    return some(parts, 4, "; ")


def _cases(count: int) -> str:
    return f"{count:,} case{'s' * (count > 1)}"


def _device(results: Results, host: Host, device: str) -> str:
    return f"{device} ({host.devices[device]})".removesuffix(" ()") + (f" of {host.label}" if results.hosts[1:] else "")


def _whole_devices(results: Results, found: list[tuple[Host, str]]) -> str:
    if len(found) > MAX_DEVICES_NAMED:
        products = Counter(host.devices[device] or device for host, device in found)
        machines = len({host.name for host, _ in found})
        counted = some([f"{count:,} x {product}" for product, count in products.most_common()])
        return counted + (f" on {machines:,} hosts" if machines > 1 else "")
    return ", ".join(_device(results, host, device) for host, device in found)


def flattened(facts: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested facts under dotted names. A list of plain values becomes one text."""
    flat: dict[str, Any] = {}
    for key, value in facts.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            flat[f"{prefix}{key}"] = ", ".join(map(figure, value)) if isinstance(value, list) else value
    return flat
