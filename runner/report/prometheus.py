"""Results as metrics, in the text format that node_exporter's textfile collector reads. No sample has a timestamp."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from runner.core.results import CaseResult, Outcome, Results
from runner.report.fleet import Node, nodes
from runner.report.measures import number, rates
from runner.report.states import WORST_FIRST, State, finding
from runner.report.text import printable

HEADER = "# runner metrics, format 1"
MAX_LABEL = 120  # bytes
MAX_CASES = 1000  # in a file, so that a large suite or fleet cannot flood the server
MAX_DEVICES = 64  # of a host
METRICS = {
    "runner_state": "0 OK, 1 WARNING, 2 CRITICAL, 3 UNKNOWN.",
    "runner_status_info": "The state with its reason, as one line.",
    "runner_device_state": "The state of one device.",
    "runner_run_timestamp_seconds": "When the run started.",
    "runner_run_duration_seconds": "How long the run took.",
    "runner_cases": "How many cases had each outcome.",
    "runner_cases_left_out": "How many cases have no series of their own.",
    "runner_case_outcome": "1, under the outcome that the case had.",
    "runner_case_duration_seconds": "How long the case took.",
    "runner_case_error_ratio": "The error over its limit. Above 1 it is too large.",
    "runner_case_flops_per_second": "The rate of verified matrix products.",
    "runner_case_bytes_per_second": "A rate of copies.",
}

Sample = tuple[str, dict[str, str], float]


def render(results: Results) -> str:
    series: dict[str, dict[str, float]] = defaultdict(dict)
    # Two files in the collector's folder must share no series: those of two suites, or of two ranks that are watched.
    suite = next((case.suite for case in results.cases if case.suite != "runner"), "")
    ranks = {host.rank for host in results.hosts}
    own = {"rank": str(*ranks)} if len(ranks) == 1 and None not in ranks else {}
    shown = set(map(id, sorted(results.cases, key=lambda case: not case.outcome.bad)[:MAX_CASES]))
    for node in nodes(results):
        for name, labels, value in _samples(node, results, shown):
            pairs = ({"host": node.name, "suite": suite} | own | labels).items()
            series[name][",".join(f'{key}="{_label(text)}"' for key, text in pairs)] = value
    lines = [HEADER]
    for name in filter(series.__contains__, METRICS):
        lines += [f"# HELP {name} {METRICS[name]}", f"# TYPE {name} gauge"]
        lines += [f"{name}{{{labels}}} {_value(value)}" for labels, value in series[name].items()]
    return "\n".join(lines) + "\n"


def _samples(node: Node, results: Results, shown: set[int]) -> Iterator[Sample]:
    verdict, counts = node.verdict, Counter(case.outcome for case in node.cases)
    yield "runner_state", {}, verdict.state
    yield "runner_status_info", {"status": verdict.line}, 1
    for device, state in list(_devices(node).items())[:MAX_DEVICES]:
        yield "runner_device_state", {"device": device}, state
    if node.started:
        yield "runner_run_timestamp_seconds", {}, node.started.timestamp()
    if not any(case.run for case in node.cases):  # a merge of several runs keeps only the longest time
        yield "runner_run_duration_seconds", {}, results.seconds
    for outcome in Outcome:
        yield "runner_cases", {"outcome": outcome.value}, counts[outcome]
    own = [case for case in node.cases if id(case) in shown]
    yield "runner_cases_left_out", {}, len(node.cases) - len(own)
    for case in own:
        yield from _of_case(case, node.name)


def _devices(node: Node) -> dict[str, State]:
    states: dict[str, State] = {}
    for case in node.cases:
        found = finding(case)
        if found or case.outcome is Outcome.PASSED:
            for device in found.devices if found else case.devices:
                both = (states.get(device, State.OK), found.state if found else State.OK)
                states[device] = min(both, key=WORST_FIRST.index)
    return states


def _of_case(case: CaseResult, host: str) -> Iterator[Sample]:
    labels = {"case": case.name.removesuffix(f"@{host}"), "check": case.check, "device": case.device or ""}
    yield "runner_case_outcome", labels | {"outcome": case.outcome.value}, 1
    if case.outcome is not Outcome.SKIPPED:
        yield "runner_case_duration_seconds", labels, case.seconds
    error, limit = number(case.values.get("error")), number(case.values.get("limit"))
    if limit is not None and "error" in case.values:  # an error of None stands for NaN, which no limit allows
        ratio = error / limit if error and limit else math.inf
        yield "runner_case_error_ratio", labels, 0 if error == 0 else ratio
    for key, rate in rates(case).items():
        if key == "tflops":
            yield "runner_case_flops_per_second", labels, rate * 1e12
        else:
            yield "runner_case_bytes_per_second", labels | {"rate": key}, rate * 1e9


def _label(text: str) -> str:
    """Escapes a label's value. A long one is cut and ends in a digest, so that two stay distinct."""
    text = printable(text)
    if len(data := text.encode()) > MAX_LABEL:
        text = f"{data[: MAX_LABEL - 11].decode(errors='ignore')}...{hashlib.sha256(data).hexdigest()[:8]}"
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _value(value: float) -> str:
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text := f"{float(value):.12g}", text)
