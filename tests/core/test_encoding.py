"""Every kind of file that a user hands over opens as people save it, or is refused with the cause."""

import json

import pytest

from runner import SuiteError
from runner.core.documents.document import read_document
from runner.core.documents.problems import Problems
from runner.core.stored.workload import read_calls
from runner.report import fleet, records, saved
from tests.report.records import case, run


def read_suite(path):
    root = read_document(path, path.name, problems := Problems())
    problems.raise_any()
    return root.value["name"].value


def read_record(path):
    path.with_suffix(".safetensors").touch()
    return records.read_description(str(path))


def indented(document):
    return json.dumps(document, indent=1, ensure_ascii=False)


WORKLOAD = {"format": 1, "kind": "workload", "runner": "0.1.0", "torch": "café", "calls": []}
FILES = {
    "suite": (read_suite, "checks: [detect]\nname: café\n"),
    "results": (lambda path: saved.load(str(path)), indented(json.loads(saved.render(run(case(message="café")))))),
    "workload": (lambda path: read_calls(str(path)), indented(WORKLOAD)),
    "record": (read_record, indented({"format": 2, "record": {"name": "café"}})),
    "hosts": (lambda path: fleet.read_hosts(str(path)), "node-1\ncafé\nnode-2\n"),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_reads_as_a_clean_one(tmp_path, kind, encoding):
    read, text = FILES[kind]
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read(tmp_path / "windows") == read(tmp_path / "clean")


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("damage", [lambda text: text.encode("cp1252"), lambda text: text.encode("utf-16")[:-1]])
def test_a_file_that_cannot_be_decoded_is_refused_with_the_cause(tmp_path, kind, damage):
    read, text = FILES[kind]
    (tmp_path / "file").write_bytes(damage(text))
    with pytest.raises((ValueError, SuiteError), match=r"not valid utf-.*; save it as UTF-8"):
        read(tmp_path / "file")
