"""JUnit XML, in the form that the Jenkins xunit schema and every common reader accept."""

from collections import defaultdict
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from runner.core.results import CaseResult, Host, Outcome, Place, Results
from runner.report.text import advice, ends, flattened, listed_values, printable

MAX_MESSAGE = 500
MAX_OUTPUT = 32_000  # characters; readers refuse very large nodes and files


def render(results: Results) -> str:
    groups: dict[tuple[Place, str], list[CaseResult]] = defaultdict(list)
    for case in results.cases:
        groups[case.place, case.suite if case.rank is None else ""].append(case)
    hosts = {host.place: host for host in results.hosts}
    offenders = {id(case) for case in results.strict_offenders}
    suites = [_suite(name, cases, hosts.get(place), results, offenders) for (place, name), cases in groups.items()]
    totals = {key: str(sum(int(suite.attrib[key]) for suite in suites)) for key in ("tests", "failures", "errors")}
    root = ElementTree.Element("testsuites", totals, name="runner", time=f"{results.seconds:.3f}")
    root.extend(suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _suite(
    name: str, cases: list[CaseResult], host: Host | None, results: Results, offenders: set[int]
) -> ElementTree.Element:
    facts = flattened({**host.facts, "devices": host.devices}) if host else {}
    element: ElementTree.Element = TestSuite(
        printable(_title(name, host or Host("", cases[0].rank, run=cases[0].run))),
        [_case(case, id(case) in offenders) for case in cases],
        hostname=host and printable(host.name),
        timestamp=printable(results.started[:19]),
        properties={printable(key): printable(str(value)) for key, value in facts.items()},
    ).build_xml_doc()
    # The library writes an attribute that the schema lacks, more decimals than it allows, and no time for zero.
    del element.attrib["disabled"]
    for timed in (element, *element.iter("testcase")):
        timed.set("time", f"{float(timed.get('time', 0)):.3f}")
    return element


def _title(suite: str, host: Host) -> str:
    if host.rank is not None:
        return host.label
    return f"{suite} on {host.run}" if host.run else suite


def _case(case: CaseResult, strict: bool) -> TestCase:
    notes = [f"{label}: {text}" for label, text in advice(case)]
    output = ["\n".join(map(": ".join, listed_values(case).items())), case.stdout]
    if case.outcome is Outcome.PASSED:
        output = [case.message, *notes, *output]
    test = TestCase(
        printable(case.name),
        classname=printable(f"{case.suite}.{case.check}"),
        elapsed_sec=case.seconds,
        stdout=_text(output),
        stderr=case.stderr and _text([case.stderr]),
    )
    if case.outcome is Outcome.PASSED and not strict:
        return test
    # Always a message and a body: the library drops a failure without the one, and readers one without the other.
    message = printable(case.message).strip() or case.outcome.value
    if strict and not case.outcome.bad:
        message = f"--strict: {case.warnings[0] if case.outcome is Outcome.PASSED else message}"
    body = _text([message, *notes, case.details or _last_words(case)])
    message = printable(message.partition("\n")[0][:MAX_MESSAGE]) or case.outcome.value
    if case.outcome is Outcome.ERROR:
        test.add_error_info(message, body)
    elif case.outcome is Outcome.FAILED or strict:
        test.add_failure_info(message, body)
    else:
        test.add_skipped_info(message, body)
    return test


def _text(parts: list[str]) -> str:
    return printable("\n".join(ends(part, MAX_OUTPUT) for part in parts if part))


def _last_words(case: CaseResult) -> str:
    """Returns the end of stderr for an error's body. A crash has no traceback, and some readers show no more."""
    return case.stderr[-4000:] if case.outcome is Outcome.ERROR else ""
