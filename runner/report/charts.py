"""The page's charts and grid as plain numbers: positions are percentages, so the page can be any width."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from runner.core.results import CaseResult, Host, Results
from runner.report.groups import Group, Places, standing, where
from runner.report.measures import number
from runner.report.text import figure

MAX_BARS = 60
MAX_CHARTS = 8
MAX_LINES = 8
MAX_POINTS = 300
MAX_HOST_ROWS = 32  # above this, hosts that did alike share a row
MAX_GRID_ROWS = 200
TIME_UNITS = ((86400, "days"), (3600, "h"), (60, "min"))
DISTANCES = ("loss", "weights")
WORST_FIRST = ("error", "failed", "warned", "passed", "skipped")


@dataclass(frozen=True)
class Measured:
    name: str
    error: float | None  # None for NaN
    limit: float
    note: str = ""

    @property
    def share(self) -> float:
        """Of the limit."""
        if self.error is None or (self.error > 0 and not self.limit):
            return math.inf
        return self.error / (self.limit or 1)


@dataclass(frozen=True)
class Bars:
    """Errors and limits on one logarithmic axis, from 10**low to 10**high."""

    title: str
    rows: list[Measured]
    left_out: int
    low: int
    high: int

    def x(self, value: float | None) -> float:
        if value is None:
            return 100
        return round(100 * (math.log10(value) - self.low) / (self.high - self.low), 2) if value > 0 else 0

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / 6)
        return [(self.x(10.0**power), f"1e{power}") for power in range(self.low + 1, self.high, step)]


@dataclass(frozen=True)
class Line:
    label: str
    points: str
    bad: bool


@dataclass(frozen=True)
class Timeline:
    title: str
    lines: list[Line]
    left_out: int
    top: float
    seconds: float

    @property
    def ticks(self) -> list[str]:
        """The times at the start, the middle and the end, in the largest unit of which the chart spans three."""
        size, unit = next(((size, unit) for size, unit in TIME_UNITS if self.seconds >= 3 * size), (1, "s"))
        return [f"{figure(round(self.seconds * part / size, 1))} {unit}" for part in (0, 0.5, 1)]


@dataclass(frozen=True)
class Distances:
    """How far a job is from its record in each step, on a logarithmic axis from 10**low to 10**high."""

    title: str
    lines: list[Line]
    low: int
    high: int
    steps: int
    parted: tuple[int, float] | None  # the step in which the runs part, and its position


@dataclass(frozen=True)
class Grid:
    checks: list[str]
    rows: list[tuple[str, tuple[str, ...]]]  # a label, and for each check its worst standing, or "" for no case
    left_out: int


def case_errors(results: Results) -> Bars | None:
    """Returns one row for each case: where it ran on several hosts, the worst of them."""
    places = Places(results)
    worst: dict[str, tuple[Measured, CaseResult]] = {}
    for case in results.cases:
        if (row := _measured(case.common_name, case.values)) and (
            row.name not in worst or row.share > worst[row.name][0].share
        ):
            worst[row.name] = row, case
    return _bars("", [Measured(row.name, row.error, row.limit, places.of([case])) for row, case in worst.values()])


def layer_errors(groups: list[Group]) -> list[Bars]:
    """Returns a chart for each case that reports layers, failures first."""
    charts = []
    for group in sorted(groups, key=lambda group: not group.case.outcome.bad):
        rows = [_measured(str(layer.get("name", "")), layer) for layer in _records(group.case, "layers")]
        if chart := _bars(group.title, [row for row in rows if row]):
            charts.append(chart)
    return charts[:MAX_CHARTS]


def timelines(results: Results) -> list[Timeline]:
    """Returns a chart of the rate for each case that reports samples."""
    return _timelines(results, "samples", "tflops", lambda case: case.common_name)


def sampled_timelines(results: Results) -> list[Timeline]:
    """Returns a chart of `sampled` for each `workload` case of a suite, and one for all devices of a watched job."""
    return _timelines(results, "sampled_over_time", "sampled", lambda c: c.check if c.device else c.common_name, top=1)


def _timelines(
    results: Results, key: str, value: str, title: Callable[[CaseResult], str], top: float | None = None
) -> list[Timeline]:
    """Draws `value` of the records under `key`. Of many cases with one title: the failed, the lowest, a middle one."""
    places = Places(results)
    series: dict[str, list[tuple[CaseResult, list[tuple[float, float]]]]] = defaultdict(list)
    for case in results.cases:
        if key not in case.values:
            continue
        pairs = ((number(sample.get("seconds")), number(sample.get(value))) for sample in _records(case, key))
        if points := [(seconds, rate) for seconds, rate in pairs if seconds is not None and rate is not None]:
            series[title(case)].append((case, points))
    charts = []
    for name, found in series.items():
        found.sort(key=lambda item: (not item[0].outcome.bad, fmean(rate for _, rate in item[1])))
        drawn = found if len(found) <= MAX_LINES else [*found[: MAX_LINES - 1], found[max(len(found) // 2, MAX_LINES)]]
        seconds = max(second for _, points in drawn for second, _ in points) or 1
        height = top or _round_up(max(rate for _, points in drawn for _, rate in points))
        lines = []
        for case, points in drawn:
            label = places.of([case]) or case.device or ""
            if case.device and label != case.device and name != case.common_name:  # the title names no device
                label = f"{case.device} of {label}"
            lines.append(Line(label, _polyline(points, seconds, height), case.outcome.bad))
        charts.append(Timeline(name, lines, len(found) - len(drawn), height, seconds))
    return sorted(charts, key=lambda chart: not chart.lines[0].bad)[:MAX_CHARTS]


def distances(results: Results) -> list[Distances]:
    """Returns a chart for each job that was compared with a record. The same bits are drawn on the axis."""
    charts = []
    for case in sorted(results.cases, key=lambda case: not case.outcome.bad):
        records = _records(case, "distance_over_steps")
        pairs = {name: [(number(one.get("step")), number(one.get(name))) for one in records] for name in DISTANCES}
        series = {name: [(x, y) for x, y in found if x and x >= 1 and y is not None] for name, found in pairs.items()}
        if not any(series.values()):
            continue
        parted = number(place.get("step")) if isinstance(place := case.values.get("parted"), dict) else None
        steps = max(2, parted or 0, *(step for points in series.values() for step, _ in points))
        powers = [math.log10(y) for points in series.values() for _, y in points if y > 0] or [-7]
        high = math.ceil(max(powers))
        low = high - 2 * math.ceil((high - min(powers) + 0.5) / 2)  # The middle tick is a whole power too.
        lines = []
        for name, points in series.items():
            heights = [(step - 1, math.log10(y) - low if y > 0 else 0) for step, y in points]
            lines += [Line(name, _polyline(heights, steps - 1, high - low), False)] if heights else []
        mark = (int(parted), round(100 * (parted - 1) / (steps - 1), 2)) if parted else None
        charts.append(Distances(case.name, lines, low, high, int(steps), mark))
    return charts[:MAX_CHARTS]


def grid(results: Results) -> Grid:
    places = Places(results)
    checks = list(dict.fromkeys(case.check for case in results.cases))
    found: dict[object, tuple[Host, dict[str, str]]] = {}
    for case in results.cases:
        if case.place not in found:
            found[case.place] = places.host(case), {}
        cells = found[case.place][1]
        cells[case.check] = min(cells.get(case.check, "skipped"), standing(case), key=WORST_FIRST.index)
    rows = [(host.label or "run", tuple(cells.get(check, "") for check in checks)) for host, cells in found.values()]
    if len(rows) > MAX_HOST_ROWS:
        alike: dict[tuple[str, ...], list[Host]] = defaultdict(list)
        for (host, _), (_, pattern) in zip(found.values(), rows, strict=True):
            alike[pattern].append(host)
        rows = [(where(hosts), pattern) for pattern, hosts in alike.items()]
        rows.sort(key=lambda row: min(WORST_FIRST.index(cell) for cell in row[1] if cell))
    return Grid(checks, rows[:MAX_GRID_ROWS], len(rows[MAX_GRID_ROWS:]))


def _measured(name: str, values: dict[str, Any]) -> Measured | None:
    error, limit = number(values.get("error")), number(values.get("limit"))
    if limit is None or limit < 0 or "error" not in values or (error is None and values["error"] is not None):
        return None
    return Measured(name, error, limit)


def _records(case: CaseResult, key: str) -> list[dict[str, Any]]:
    found = case.values.get(key)
    return [record for record in found if isinstance(record, dict)] if isinstance(found, list) else []


def _bars(title: str, rows: list[Measured]) -> Bars | None:
    """Keeps the rows nearest their limits, in their order."""
    if not rows:
        return None
    nearest = sorted(range(len(rows)), key=lambda index: -rows[index].share)[:MAX_BARS]
    kept = [rows[index] for index in sorted(nearest)]
    powers = [math.log10(value) for row in kept for value in (row.error, row.limit) if value and value > 0] or [0]
    low = max(-300, math.floor(min(powers) - 0.3))
    return Bars(title, kept, len(rows) - len(kept), low, max(low + 2, math.ceil(max(powers) + 0.3)))


def _polyline(points: list[tuple[float, float]], seconds: float, top: float) -> str:
    """Thinned to each stretch's slowest sample, so that a dip is never lost. One sample is drawn as a dot."""
    step = math.ceil(len(points) / MAX_POINTS)
    kept = [min(points[start : start + step], key=lambda point: point[1]) for start in range(0, len(points), step)]
    return " ".join(f"{100 * x / seconds:.2f},{100 - 100 * y / top:.2f}" for x, y in [kept[0], *kept])


def _round_up(value: float) -> float:
    if value < 1e-300:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12) if step * unit > 1.02 * value)


def share(row: Measured) -> str:
    """Returns an error in terms of its limit, in words."""
    if row.error is None:
        return "or infinite"
    if row.share > 1:
        return "over" if math.isinf(row.share) else f"{figure(float(f'{row.share:.2g}'))}\u00d7 the limit"
    return f"{row.share:.0%} of the limit" if row.share >= 0.01 or not row.share else "<1% of the limit"
