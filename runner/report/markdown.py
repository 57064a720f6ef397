"""A summary in GitHub's Markdown. Foreign text is always code, where no link, mention, emoji or tag is recognised."""

import re
from collections.abc import Iterator

from runner.core.results import Difference, Results
from runner.report.fleet import standings
from runner.report.groups import Group, Places, failing_hosts, grouped, problems, standing
from runner.report.peers import odd_ones
from runner.report.text import VERDICTS, clipped, evidence, headline, printable, reason, tally, verified

LIMIT = 1024 * 1024  # bytes; GitHub drops the whole of a step's summary that is larger
MAX_PROBLEMS = 50
MAX_ROWS = 500
CUT = "\n\n*The rest does not fit here; the JUnit report has every case.*\n"
MARKS = {"passed": "✅", "warned": "⚠️", "failed": "❌", "error": "💥", "skipped": "⏭️"}


def render(results: Results, limit: int = LIMIT) -> str:
    """As many whole blocks as fit in `limit` bytes, the most important first."""
    text, room = "", limit - len(CUT)
    for block in _blocks(results):
        room -= len(block.encode()) + 1
        if room < 0:
            return text and text + CUT
        text += f"{block}\n"
    return text


def _blocks(results: Results) -> Iterator[str]:
    yield f"## {MARKS['passed' if results.ok else 'failed']} {VERDICTS[results.exit_code]}: {tally(results)}\n"
    lines = {"Why": reason(results), "Failing": failing_hosts(results), "Verified": verified(results)}
    yield "".join(f"- **{label}** {_code(text)}\n" for label, text in lines.items() if text)
    found = problems(results)
    yield from map(_problem, found[:MAX_PROBLEMS])
    if len(found) > MAX_PROBLEMS:
        yield f"And {len(found) - MAX_PROBLEMS:,} more.\n"
    if results.changes is not None:
        yield _findings("Since the baseline", list(results.changes))
    if odd := odd_ones(results):
        yield _findings("Odd ones out", odd)
    groups = grouped(results.cases, Places(results))
    yield "### Cases\n\n| Outcome | Case | Result |\n|---|---|---|"
    for group in groups[:MAX_ROWS]:
        case = group.case
        cells = (group.title if group.where else group.name, headline(case))
        row = " | ".join(_code(cell).replace("|", "\\|") for cell in cells)
        yield f"| {MARKS[standing(case)]} {case.outcome.value} | {row} |"
    if len(groups) > MAX_ROWS:
        yield f"\nAnd {len(groups) - MAX_ROWS:,} more."
    for title, hosts in standings(results).items():
        yield f"\n### {title}\n" if hosts else f"\n### {title}\n\nNone."
        yield from (f"- {_code(name)} {_code(why)}" for name, why in hosts[:MAX_ROWS])
        if len(hosts) > MAX_ROWS:
            yield f"\nAnd {len(hosts) - MAX_ROWS:,} more."


def _problem(group: Group) -> str:
    case = group.case
    body = printable("\n".join(filter(None, [clipped(case.message), evidence(case)])))
    fence = _ticks(body, 3)
    notes = "".join(f"- **{label}** {_code(text)}\n" for label, text in group.advice)
    return f"### {MARKS[standing(case)]} {_code(group.title)}\n\n" + (body and f"{fence}\n{body}\n{fence}\n\n") + notes


def _findings(title: str, findings: list[Difference]) -> str:
    lines = [f"- {_code(f'{finding.kind}: {finding.text}')}\n" for finding in findings[:MAX_PROBLEMS]]
    more = f"- And {len(findings) - MAX_PROBLEMS:,} more.\n" if findings[MAX_PROBLEMS:] else ""
    return f"### {title}\n\n" + ("".join(lines) or "Nothing changed.\n") + more


def _code(text: str) -> str:
    line = clipped(printable(text).replace("\n", " ")).strip()
    ticks, space = _ticks(line, 1), " " if "`" in line else ""
    return line and f"{ticks}{space}{line}{space}{ticks}"


def _ticks(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that it cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
