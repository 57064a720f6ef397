import os
import sys
from pathlib import Path

import pytest

from runner.engine.checkpoint import STILL_RUNNING, begin
from runner.report import kinds, markdown, saved
from runner.report.destinations import Destinations
from runner.report.outputs import DestinationError, Output
from tests.report.records import FAILED, case, every_outcome, run

pytestmark = pytest.mark.usefixtures("project")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links and /dev/null")


def test_discarding_removes_every_old_report():
    destinations = Destinations.of(junit="a/j.xml", json="r.json", html="r.html", markdown="r.md")
    destinations.write(run())
    assert all(Path(path).stat().st_size for path in destinations.files(run()))
    destinations.discard()
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_a_reader_of_the_old_file_never_sees_the_new_one_half_written(project):
    path = project.write("j.xml", "old")
    os.link(path, "opened")
    Output("j.xml", kinds.JUNIT).write("new")
    assert (Path("opened").read_text(), path.read_text()) == ("old", "new")


def test_a_write_that_fails_leaves_no_part_behind(monkeypatch):
    def fill_the_disk(path, data):
        path.write_text(data[:2].decode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(DestinationError, match=r"cannot write j\.xml: No space"):
        Output("j.xml", kinds.JUNIT).write("whole")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("path", ["file/j.xml", ".", ""])
def test_an_unwritable_place_is_refused_before_the_run(project, path):
    project.write("file", "")
    with pytest.raises(DestinationError, match="cannot write"):
        Destinations.of(junit=path).claim()


def test_one_bad_place_does_not_cost_the_other_reports(project):
    project.write("file", "")
    with pytest.raises(DestinationError):
        Destinations.of(junit="file/j.xml", json="r.json").write(run())
    assert saved.load("r.json") == run()


@pytest.mark.parametrize("paths", [{"junit": "r", "json": "./r"}, {"junit": "-", "json": "-"}])
def test_two_reports_cannot_share_a_place(paths):
    with pytest.raises(DestinationError, match="same place"):
        Destinations.of(**paths)


@pytest.mark.parametrize("name", ["input", "other.yaml"])
def test_an_input_is_never_overwritten(project, name):
    path = project.write(name, "precious")
    with pytest.raises(DestinationError, match="would overwrite"):
        Destinations.of(json=name).claim(["input"])
    assert path.read_text() == "precious"


@posix
def test_links_and_devices_are_written_through():
    Path("link.json").symlink_to("real.json")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    destinations = Destinations.of(json="link.json", junit="pipe")
    destinations.claim()
    destinations.write(run())
    assert Path("link.json").is_symlink() and saved.load("real.json") == run()
    assert Path("pipe").is_fifo() and os.read(reader, 5) == b"<?xml"
    os.close(reader)


def test_the_baseline_may_be_the_file_that_is_replaced(project):
    project.write("r.json", saved.render(run()))
    destinations = Destinations.of(json="r.json", baseline="r.json")
    destinations.claim()
    reported = destinations.write(run(case(outcome=FAILED)))
    assert [change.kind for change in reported.changes] == ["failing"] and saved.load("r.json") == reported
    with pytest.raises(DestinationError, match="would overwrite"):
        Destinations.of(html="r.json", baseline="r.json")


@pytest.mark.parametrize(("name", "why"), [("absent.json", "cannot read absent.json"), ("j.xml", "j.xml: not JSON")])
def test_a_bad_baseline_is_reported_and_fails_nothing(project, name, why):
    project.write("j.xml", "<testsuites/>")
    reported = Destinations.of(baseline=name).write(run())
    assert reported.ok and why in reported.changes[0].text


@pytest.mark.parametrize("room", [markdown.LIMIT - 10, 400, 3])
def test_the_job_summary_is_added_to_within_its_limit(project, monkeypatch, room):
    earlier = "x" * (markdown.LIMIT - room)
    path = project.write("summary", earlier)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    Destinations.of().write(every_outcome())
    text = path.read_text(encoding="utf-8")
    assert text.startswith(earlier) and path.stat().st_size <= markdown.LIMIT
    assert ("FAILED" in text, "does not fit" in text) == (room > 3, room == 400)


def test_a_job_summary_that_cannot_be_written_fails_nothing(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "not/mounted")
    assert Destinations.of().write(run()).ok
    assert "cannot add to the job summary" in capsys.readouterr().err


def started(**paths):
    destinations = Destinations.of(**paths)
    begin(destinations, (), run(STILL_RUNNING, case(name=os.urandom(4).hex())))
    return destinations


@pytest.mark.parametrize("ends_last", [0, 1])
def test_two_runs_side_by_side_keep_all_their_reports(ends_last):
    both = [started(json="r.json", prometheus="m.prom") for _ in range(2)]
    results = [run(), run(case(outcome=FAILED))]
    for at in (1 - ends_last, ends_last):
        both[at].write(results[at])
    assert [saved.load(one.files(run())[0]) for one in both] == results
    assert sorted(map(str, Path().iterdir())) == ["m.prom", "m.prom.other", "r-2.json", "r.json"]


def test_a_run_after_another_replaces_its_report():
    started(json="r.json")  # it was killed
    started(json="r.json").write(run(case(outcome=FAILED)))
    started(json="r.json").write(run())
    assert [saved.load(str(path)) for path in Path().iterdir()] == [run()]


def test_a_file_that_appears_during_a_run_is_kept():
    destinations = started(json="results.json")
    Path("results.json").write_text('{"accuracy": 0.9}')
    destinations.write(run())
    assert (Path("results.json").read_text(), saved.load("results-2.json")) == ('{"accuracy": 0.9}', run())
