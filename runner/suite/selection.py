"""`-k` and `--tag`: the cases asked for, with those they need."""

import re
from collections import defaultdict
from collections.abc import Iterator

from runner.core.documents.problems import Problem, Source, SuiteError, quote, suggest
from runner.core.results.rank_names import without_rank
from runner.suite.plan import Case, Request

SEE_NAMES = "`runner list SUITE` shows the names"


def select(cases: list[Case], request: Request) -> tuple[tuple[Case, ...], tuple[str, ...]]:
    """The cases, and a warning for each `-k` or `--tag` that chose none. It is an error if all of them chose none."""
    if not request.keywords and not request.tags:
        return tuple(cases), ()
    planned = {(case.entry.name, case.target) for case in cases}
    chosen: list[Case] = []
    asked: list[Case] = []
    needed: dict[str, set[str | None]] = defaultdict(set)  # entry -> the targets it is needed on; None is all
    for case in reversed(cases):  # an entry needs earlier ones only
        on = needed.get(case.entry.name)
        is_needed = on and (case.target is None or None in on or case.target in on)
        asked += (wanted := _asked_for(case, request))
        picked = [case] if is_needed else wanted
        for name in case.entry.needs if picked else ():
            needed[name].add(case.target if (name, case.target) in planned else None)
        chosen += reversed(picked)
    warnings = tuple(_unmatched(cases, asked, request))
    if not chosen:
        raise SuiteError(Problem(Source("selection"), warning) for warning in warnings)
    return tuple(reversed(chosen)), warnings


def _unmatched(cases: list[Case], asked: list[Case], request: Request) -> Iterator[str]:
    tags = sorted({tag for case in cases for tag in case.entry.tags})
    unknown = [tag for tag in dict.fromkeys(request.tags) if tag not in tags]
    yield from (f"no case has the tag {quote(tag)}{suggest(tag, tags)}" for tag in unknown)
    if unknown and set(unknown) == set(request.tags):  # then no name had a chance
        return
    for keyword in dict.fromkeys(request.keywords):
        if not any(_matches(case, keyword) for case in asked):
            yield f"no selected case has {quote(keyword)} in its name; {SEE_NAMES}"
    for tag in dict.fromkeys(request.tags) if asked else ():
        if tag in tags and not any(tag in case.entry.tags for case in asked):
            yield f"-k leaves no case with the tag {quote(tag)}"


def _asked_for(case: Case, request: Request) -> list[Case]:
    def named(case: Case) -> bool:
        return any(_matches(case, keyword) for keyword in request.keywords)

    if request.tags and not set(request.tags) & set(case.entry.tags):
        return []
    if not request.keywords or named(case):
        return [case]
    if not case.each_device:
        return []
    # A rerun command names one of the devices that `cuda:*` stood for.
    indices = sorted({int(index) for keyword in request.keywords for index in re.findall(r":(\d{1,3})", keyword)})
    return list(filter(named, map(case.on_device, indices)))


def _matches(case: Case, keyword: str) -> bool:
    """Returns whether a keyword selects the case. A name from a cluster's report does, whichever rank it names."""
    name = case.name
    return keyword in name or without_rank(keyword) in name
