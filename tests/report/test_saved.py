import json
from dataclasses import fields, replace
from pathlib import Path

import jsonschema
import pytest

from runner.core.resources import SCHEMAS
from runner.core.results import CaseResult, Diagnosis, Difference, ExitCode, Host, Results
from runner.report import html, junit, markdown
from runner.report.merge import merge
from runner.report.notebook import ShownResults
from runner.report.saved import FORMAT, NotResults, load, parse, render
from tests.report.records import MARKUP, case, every_outcome, rank_of, run, with_text

SCHEMA = json.loads((SCHEMAS / "report.schema.json").read_text())
SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize(
    "results",
    [
        every_outcome(),
        with_text(f"{MARKUP}\x00\ud800é"),
        merge([rank_of(3, 0), rank_of(3, 2), run()]),
        run(strict=True, stopped=ExitCode.INTERRUPTED, changes=(Difference("rate", "slower"),)),
    ],
)
def test_what_is_saved_fits_the_schema_and_reads_back_equal(results):
    jsonschema.validate(json.loads(render(results)), SCHEMA)
    assert parse(render(results)) == results


def test_the_schema_names_every_field():
    for record, name in [(CaseResult, "case"), (Host, "host"), (Diagnosis, "diagnosis"), (Difference, "finding")]:
        assert {field.name for field in fields(record)} == set(SCHEMA["$defs"][name]["properties"])
    assert set(json.loads(render(run(), ["a.json"]))) == set(SCHEMA["properties"])


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_sample_of_every_format_opens_whole(number):
    path = SAMPLES / f"format-{number}.json"
    stored, results = json.loads(path.read_text()), load(str(path))
    assert stored.pop("format") == number and stored.pop("runner")
    assert contains(json.loads(render(results)), stored)
    for report in (junit, html, markdown):
        assert results.cases[0].common_name.partition("]")[0] in report.render(results)


def test_nan_and_infinity_are_saved_as_null():
    results = run(case(values={"error": float("nan"), "rates": [float("inf")], "note": "NaN"}))
    assert json.loads(render(results))["cases"][0]["values"] == {"error": None, "rates": [None], "note": "NaN"}


def test_unknown_keys_are_ignored_and_optional_ones_default():
    found = parse('{"format": 1, "new": 1, "cases": [{"name": "a", "suite": "s", "check": "c", "outcome": "passed"}]}')
    assert found == Results((CaseResult("a", "s", "c", "passed"),))


def damaged(**changes):
    document = json.loads(render(run()))
    document["cases"][0].update(changes)
    return json.dumps(document)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "not JSON"),
        ("<testsuites/>", "not JSON"),
        (render(run())[:100], "not JSON"),
        ("[]", "no format number"),
        ('{"format": "1"}', "no format number"),
        ('{"format": 99, "cases": []}', "format 99.*upgrade"),
        ('{"format": 1}', "has no 'cases'"),
        ('{"format": 1, "cases": {}}', "cases is not a list"),
        ('{"format": 1, "cases": [], "hosts": [{"name": "a", "devices": {"cpu": 1}}]}', r"hosts\[0\].devices.cpu"),
        ('{"format": 1, "cases": [], "stopped": 0}', "stopped"),
        (damaged(outcome="fine"), r"cases\[0\].outcome is not one of passed"),
        (damaged(name=None), r"cases\[0\].name is not text"),
        (damaged(seconds=-1), r"cases\[0\].seconds"),
        (damaged(warnings="abc"), r"cases\[0\].warnings is not a list"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_with_the_reason(text, why):
    with pytest.raises(NotResults, match=why):
        parse(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_redirected_by_powershell_opens(tmp_path, encoding):
    (tmp_path / "r.json").write_text(render(run()), encoding=encoding)
    assert load(str(tmp_path / "r.json")) == run()


def test_the_repr_is_one_short_line():
    assert repr(ShownResults.of(every_outcome())) == "<Results FAILED: 1 passed, 1 failed, 1 error, 1 skipped>"
    assert repr(ShownResults.of(replace(run(), cases=()))) == "<Results NOTHING VERIFIED: no cases>"
