"""The one rule for every file that a command writes."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import runner
from runner.cli import main
from runner.core.stored import reading
from runner.report import html, junit, kinds, markdown, saved
from runner.report.merge import merge
from runner.report.outputs import DestinationError, Output, write_new
from tests.report.records import FAILED, MARKUP, case, every_outcome, host, rank_of, run, with_text
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("project")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/stdout, links and mounts")
PARSE = "checks: [{check: parse, accelerator: l4, expect: {count: 1}}]"
RENDERERS = {"junit": junit, "json": saved, "html": html, "markdown": markdown}
FOREIGN = [
    PARSE,
    '<?xml version="1.0" encoding="utf-8"?>\n<project><modelVersion>4.0.0</modelVersion></project>',
    '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite name="runner"/></testsuites>',
    '{"format": 1, "cases": []}',
    '{"checks": ["forward"], "models": {}}',
    '{"$schema": "http://json-schema.org/draft-07/schema#", "title": "mine"}',
    '<!doctype html>\n<html lang="en">\n<head><title>PASSED: my exam</title>',
    "## Notes\n\n## ✅ PASSED: 1 passed\n",
    "\n",
    "[]",
    b"\x89PNG\xff\xfe\0\0",
]


def everything():
    return {path: (path.read_bytes(), path.stat().st_mode) for path in Path().rglob("*") if path.is_file()}


def fleet(project, *names):
    parts = [run(case(seconds=float(index)), on=host(name)) for index, name in enumerate(names)]
    return [str(project.write(f"{index}.json", saved.render(part))) for index, part in enumerate(parts)]


@pytest.mark.parametrize("seed", range(100))
def test_only_an_empty_file_or_an_earlier_report_of_its_kind_is_replaced_or_nothing_is_touched(project, capsys, seed):
    chance = random.Random(seed)
    project.write("in.json", saved.render(run()))
    earlier = merge([chance.choice([run(), every_outcome(), with_text(MARKUP)])])
    own = {name: module.render(earlier) for name, module in RENDERERS.items()}
    own["json"] = saved.render(earlier, [source := os.path.join("..", "in.json")])  # noqa: PTH118
    overwrite, allowed, paths = chance.random() < 0.2, True, {}
    for name in chance.sample(sorted(RENDERERS), chance.randint(1, 4)):
        paths[name] = path = Path(f"out/{name}{chance.choice(['', '.xml', '.json', '.yaml'])}")
        there = chance.choice([None, "", own[name], own[name], chance.choice([*own.values(), *FOREIGN, *FOREIGN])])
        if there is not None:
            project.write(path, there if isinstance(there, bytes) else there.encode())
            path.chmod(chance.choice([0o600, 0o640, 0o664, 0o755]))
        allowed &= overwrite or there in (None, "", own[name])
    before = everything()
    code = main(["report", "in.json", *(f"--{n}={path}" for n, path in paths.items()), *["--overwrite"] * overwrite])
    after = everything()
    if not allowed:
        assert (code, after) == (2, before) and "--overwrite" in capsys.readouterr().err
        return
    assert code == 0 and after.keys() == {Path("in.json"), *paths.values()}
    for name, path in paths.items():
        assert after[path][0].decode() == (
            saved.render(run(), [source]) if name == "json" else RENDERERS[name].render(run())
        )
        assert after[path][1] == before.get(path, after[path])[1]


COMMANDS = [["list"], ["list", "colab"], ["schema"], ["parse", "l4"], ["parse", "v4-8"], ["parse", "cpu"]]


@pytest.mark.parametrize("command", [*COMMANDS, ["detect"], ["selftest"], ["run", "colab"]], ids=" ".join)
def test_no_command_overwrites_a_suite_or_a_saved_run(project, command):
    project.write("suite.yaml", PARSE)
    project.write("a.json", saved.render(run()))
    before = everything()
    for path in ["suite.yaml"] + ["a.json"] * (command[0] != "run"):
        assert main([*command, "--json", path]) == 2
    assert everything() == before


@pytest.mark.parametrize("command", [*COMMANDS, ["detect", "--target=cpu"], ["selftest", "suite.yaml"]], ids=" ".join)
def test_each_command_knows_its_own_file_and_no_other_does(project, command):
    project.write("suite.yaml", PARSE)
    project.write("out.json", "mine")
    assert main([*command, "--json", "out.json", "--overwrite"]) != 2
    head = Output("out.json", kinds.RESULTS).head()
    assert sum(kind.recognises(head) for kind in vars(kinds).values() if isinstance(kind, kinds.Kind)) == 1
    assert main([*command, "--json", "out.json"]) != 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_results_of_a_release_are_known_however_they_were_saved(encoding):
    text = (ROOT / "tests/released/v0_1/results.json").read_text()
    assert kinds.RESULTS.recognises(text.encode(encoding))


def test_a_run_from_python_follows_the_rule_too(project):
    project.write("suite.yaml", PARSE)
    pom = project.write("pom.xml", FOREIGN[1])
    with pytest.raises(DestinationError, match=r"would overwrite pom\.xml"):
        runner.run("suite.yaml", junit="pom.xml")
    assert pom.read_text() == FOREIGN[1]
    assert runner.run("suite.yaml", junit="pom.xml", overwrite=True).ok and "parse[l4]" in pom.read_text()


def test_a_refused_command_line_deletes_no_file_of_the_users(project):
    pom = project.write("pom.xml", FOREIGN[1])
    with pytest.raises(SystemExit):
        main(["run", "--junit", "pom.xml"])
    assert pom.read_text() == FOREIGN[1]


def test_not_even_overwrite_replaces_what_the_command_reads(project):
    suite = project.write("suite.yaml", PARSE)
    assert main(["run", "suite.yaml", "--json", "./suite.yaml", "--overwrite"]) == 2
    assert suite.read_text() == PARSE


@pytest.mark.parametrize("flag", ["--json", "--html", "--junit", "--markdown"])
@pytest.mark.parametrize("hosts", ["ab", "abc", "aaa"])
def test_a_glob_after_a_flag_costs_no_hosts_run(project, flag, hosts):
    files = fleet(project, *hosts)
    before = everything()
    assert main(["report", flag, *files]) == main(["report", flag, *files, "absent.json"]) == 2
    assert everything() == before


def test_the_same_merge_is_made_again_from_newer_or_more_files(project):
    a, b, c = fleet(project, *"abc")
    assert main(["report", a, b, "--json", "out/m.json"]) == 0
    project.write(a, saved.render(run(case(outcome=FAILED), on=host("a"))))
    assert main(["report", a, b, c, "--json", "out/m.json"]) == 1
    assert len(saved.load("out/m.json").hosts) == 3


@pytest.mark.parametrize("merged_from", [(), ["gone.json", "also-gone.json"]], ids=["release 0.1", "today"])
def test_an_earlier_merge_is_replaced_only_by_one_that_contains_it(project, merged_from):
    a, b, c = fleet(project, *"abc")
    earlier = project.write("m.json", text := saved.render(merge([saved.load(a), saved.load(b)]), merged_from))
    newer_a = str(project.write("newer.json", saved.render(run(case(seconds=9.0), on=host("a")))))
    for inputs in ([c], [a, c], [newer_a, b], ["absent"]):
        assert (main(["report", *inputs, "--json", "m.json"]), earlier.read_text()) == (2, text)
    assert main(["report", a, b, c, "--json", "m.json"]) == 0


def test_a_host_whose_file_has_gone_leaves_a_merge_only_as_a_missing_host(project):
    a, b = fleet(project, *"ab")
    project.write("hosts.txt", "a b")
    assert main(["report", a, b, "--json", "m.json"]) == 0
    assert main(["report", a, "--json", "m.json"]) == 2
    assert main(["report", a, "--json", "m.json", "--expect-hosts", "hosts.txt"]) == 1


def test_a_run_replaces_a_merge_only_if_that_is_its_baseline(project):
    project.write("suite.yaml", PARSE)
    project.write("m.json", saved.render(run(), ["a.json"]))
    assert main(["run", "suite.yaml", "--json", "m.json"]) == 2
    assert main(["run", "suite.yaml", "--baseline", "m.json", "--json", "m.json"]) == 0


def test_a_new_file_replaces_none_and_repeats_none():
    names = [write_new("out/a.py", data) for data in (b"one", b"two", b"one", b"two")]
    assert names == ["out/a.py", "out/a-2.py"] * 2
    Path("out/a.py").write_text("one, with my notes")
    assert (write_new("out/a.py", b"one"), Path("out/a.py").read_text()) == ("out/a-3.py", "one, with my notes")


def test_a_refused_run_keeps_the_baseline_that_it_would_have_replaced(project):
    last = project.write("last.json", text := saved.render(run(case(outcome=FAILED))))
    project.write("suite.yaml", "checks: [foward]")
    assert main(["run", "suite.yaml", "--baseline", "last.json", "--json", "last.json"]) == 2
    assert main(["report", "absent.json", "--baseline", "last.json", "--json", "last.json"]) == 2
    assert last.read_text() == text


@linux
@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1", "link", "/dev/fd/7"])
def test_a_descriptor_is_written_where_the_shell_pointed_it(project, path):
    Path("link").symlink_to("/proc/self/fd/1")
    log = project.write("log", "earlier\n")
    (saved_run,) = fleet(project, "a")
    script = f'"$0" -m runner report "$1" --json {path} {7 if "7" in path else 1}>>log'
    assert subprocess.run(["sh", "-c", script, sys.executable, saved_run], env=project.environment()).returncode == 0
    earlier, results = log.read_text().splitlines()
    assert (earlier, json.loads(results)["exit_code"], Path("link").is_symlink()) == ("earlier", 0, True)


@linux
def test_a_file_that_is_mounted_into_a_container_is_written_in_place(project):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    project.write("suite.yaml", PARSE)
    outside, _ = project.write("outside", ""), project.write("inside", "")
    script = 'mount --bind outside inside && "$0" -m runner run suite.yaml --json inside'
    subprocess.run(["unshare", "-rm", "sh", "-c", script, sys.executable], env=project.environment(), check=True)
    assert saved.load(str(outside)).ok


@linux
def test_saved_results_have_limits_of_size_and_depth(project, capsys, monkeypatch):
    monkeypatch.setattr(reading, "WRITER_WAIT", 0)
    os.truncate(project.write("large.json", "{"), saved.LIMITS.size + 1)
    project.write("deep.json", saved.render(run(case(values={"a": json.loads("[" * 200 + "]" * 200)}))))
    os.mkfifo("pipe")
    refusals = {"large.json": "at most 1 GiB", "deep.json": "100 levels", "/dev/zero": "not JSON", "pipe": "not JSON"}
    for path, why in refusals.items():
        assert main(["report", path]) == 2 and why in capsys.readouterr().err
    monkeypatch.setattr(saved, "LIMITS", replace(saved.LIMITS, size=3 * reading.CHUNK))
    with pytest.raises(saved.NotResults, match="at most 3 MiB"):
        saved.load("/dev/urandom")


@linux
def test_saved_results_may_come_through_a_pipe(project):
    (path,) = fleet(project, "a")
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        assert main(["report", f"/dev/fd/{cat.stdout.fileno()}"]) == 0


def test_the_merge_of_the_other_ranks_does_not_replace_a_ranks_own_file(project):
    texts = [saved.render(rank_of(2, rank, run_id="one")) for rank in range(2)]
    first, second = (project.write(f"rank{rank}.json", text) for rank, text in enumerate(texts))
    assert main(["report", "--json", str(first), str(second)]) == 2 and first.read_text() == texts[0]
