"""One page that needs nothing else: no script, font or request."""

from collections import Counter, defaultdict
from functools import cache
from html import escape

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from runner import __version__
from runner.core.results import Host, Outcome, Results
from runner.report import charts, text
from runner.report.fleet import standings
from runner.report.groups import Group, Places, failing_hosts, grouped, problems, standing, where
from runner.report.measures import steady_facts
from runner.report.peers import odd_ones

MAX_PROBLEMS = 50
MAX_ROWS = 1000  # for each outcome
MAX_MACHINES = 6
MAX_OUTPUT = 6000


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("runner.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")


def render(results: Results) -> str:
    groups = grouped(results.cases, Places(results))
    found = problems(results)
    return _template().render(
        text=text,
        standing=standing,
        share=charts.share,
        version=__version__,
        max_output=MAX_OUTPUT,
        results=results,
        counts={outcome.value: count for outcome in Outcome if (count := results.counts[outcome])},
        suites=text.some(list(dict.fromkeys(case.suite for case in results.cases))),
        failing=failing_hosts(results),
        problems=found[:MAX_PROBLEMS],
        more_problems=len(found[MAX_PROBLEMS:]),
        odd_ones=odd_ones(results),
        machines=_machines(results),
        errors=charts.case_errors(results),
        layers=charts.layer_errors(groups),
        timelines=charts.timelines(results),
        sampled=charts.sampled_timelines(results),
        distances=charts.distances(results),
        grid=charts.grid(results),
        rows=(rows := _rows(groups)),
        more_rows=len(groups) - len(rows),
        standings=standings(results),
    )


def framed(results: Results) -> str:
    """Returns the page for a notebook, in a frame of its own so that neither page's styles reach the other."""
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:8px;box-sizing:border-box;resize:vertical"
    return f'<iframe sandbox title="runner report" style="{style}" srcdoc="{escape(render(results))}"></iframe>'


def _machines(results: Results) -> list[tuple[str, dict[str, str]]]:
    """Returns the commonest set-up in full, then only what differs from it on the other hosts."""
    alike: dict[tuple[tuple[str, str], ...], list[Host]] = defaultdict(list)
    for host in results.hosts:
        if facts := steady_facts(host):
            alike[tuple(facts.items())].append(host)
    kinds = sorted(alike.items(), key=lambda item: -len(item[1]))[:MAX_MACHINES]
    usual = dict(kinds[0][0]) if kinds else {}
    machines = []
    for index, (items, hosts) in enumerate(kinds):
        facts = dict.fromkeys(usual, "absent") | dict(items)
        machines.append(
            (where(hosts), {key: fact for key, fact in facts.items() if not index or fact != usual.get(key)})
        )
    return machines


def _rows(groups: list[Group]) -> list[Group]:
    seen: Counter[Outcome] = Counter()
    rows = []
    for group in groups:
        seen[group.case.outcome] += 1
        if seen[group.case.outcome] <= MAX_ROWS:
            rows.append(group)
    return rows
