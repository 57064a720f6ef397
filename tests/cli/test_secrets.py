"""No secret reaches the console or a report, wherever it was given and whatever goes wrong."""

import sys
from pathlib import Path

import pytest

import runner
from runner.cli import main
from runner.core.results.listener import Listener
from runner.engine.records import with_records
from runner.engine.run import execute
from runner.report import saved
from runner.report.destinations import Destinations
from runner.suite.plan import Request
from tests.report.records import FAILED, case, run

SECRET = "hf_Zq7Kp2Wx9Lm4Vb8Nc3"
LONG = SECRET + "Jd5Hg6" * 40
TELLER = """
    import json, os, sys
    from runner import Failure, check

    @check("tell", schema={"properties": {"what": {}, "api_key": {}}, "x-runner": {"scope": "host"}})
    def tell(ctx, *, what, api_key):
        text = json.dumps([what, api_key, os.environ.get("SERVICE_KEY")])
        print(text), print(text, file=sys.stderr), ctx.warn(text), ctx.progress(text), ctx.report(what=what)
        raise Failure(text)
"""
REPORTS = ["--junit=out/j.xml", "--json=out/r.json", "--html=out/r.html", "--markdown=out/r.md"]


def shown(capsys):
    return "".join([*capsys.readouterr(), *(path.read_text() for path in Path("out").glob("*"))])


@pytest.mark.parametrize(
    ("top", "option", "flags"),
    [
        ("", "what: '${hf_token}'", ["--set", "hf_token=%s"]),
        ("", "what: '${hf_token}'", ["--set", 'hf_token="%s"']),
        ("", "name: 'a-${hf_token}', hint: '${hf_token}'", ["--set", "hf_token=%s"]),
        ("", "what: '${index}'", ["--set", "index=https://me:%s@example.org"]),
        ("vars: {password: %s}", "what: 'it is ${password}'", []),
        ("vars: {credentials: {a: [%s]}}", "what: '${credentials}'", []),
        ("vars: {hf_token: '${other}'}", "what: '${hf_token}'", ["--set", "other=%s"]),
        ("", "what: '${env:UNSET_TOKEN:-%s}'", []),
        ("env: {SERVICE_KEY: '${x}'}", "what: 1", ["--set", "x=%s"]),
        ("", "api_key: %s", []),
    ],
)
def test_a_failing_run_shows_no_secret(project, capsys, top, option, flags):
    project.write("teller.py", TELLER)
    project.write("s.yaml", f"{top}\nplugins: teller\nchecks: [{{check: tell, {option}}}]".replace("%s", SECRET))
    flags = [flag.replace("%s", SECRET) for flag in flags]
    assert main(["list", "s.yaml", "--json=-", *flags]) == 0
    assert main(["run", "s.yaml", *REPORTS, *flags]) == 1
    text = shown(capsys)
    assert "[redacted]" in text and SECRET[3:9] not in text


@pytest.mark.parametrize("secret", ["abc", "hunter2", 'it\'s "ours"\\', "12345678"])
def test_the_rerun_line_has_a_placeholder_however_short_or_odd_the_secret(project, secret):
    project.write("teller.py", TELLER)
    project.write("s.yaml", "{plugins: teller, checks: [{check: tell, what: '${password}', hint: '${size}'}]}")
    (found,) = runner.run("s.yaml", variables={"password": secret, "size": 3}, quiet=True).cases
    assert found.rerun == "runner run s.yaml --set 'password=[redacted]' --set size=3 -k tell"
    assert len(secret) < 4 or (found.values["what"] == "[redacted]" and secret[-4:] not in found.message)


def test_progress_and_the_name_of_a_running_case_show_no_secret(project):
    heard = []

    class Ear(Listener):
        started = progress = staticmethod(lambda *words: heard.extend(words))

    project.write("teller.py", TELLER)
    project.write("s.yaml", "{plugins: teller, checks: [{check: tell, name: '${token}', what: '${token}'}]}")
    execute(Request(("s.yaml",), variables={"token": SECRET}), Destinations.of(), Ear())
    assert len(heard) == 3 and SECRET not in "".join(heard)


@pytest.mark.parametrize("secret", [SECRET, LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    ("suite", "flags"),
    [
        ("{vars: {hf_token: %s}, checks: [foward]}", []),
        ("vars: {hf_token: %s, broken: [}\nchecks: [forward]", []),
        ("vars:\n  hf_token: '%s\nchecks: [forward]", []),
        ("{vars: {a: 'https://me:%s@example.org'}, cheks: [forward]}", []),
        ("checks: [{check: forward, seed: '${hf_token}'}]", ["--set", "hf_token=%s"]),
        ("checks: [{check: forward, hint: '${hf_token}'}]", ["--set", "hf_token=[%s"]),
        ("checks: [forward]", ["--set", "hf_token=%s"]),
        ("checks: [forward]", ["hf_token=%s"]),
        ("checks: [forward]", ["--sett", "hf_token=%s"]),
        ("checks: [forward]", ["--set", "hf_token:%s"]),
        ("checks: [forward]", ["--hf-token", "%s"]),
        ("checks: [forward]", ["--hf-token=%s"]),
    ],
)
def test_a_refusal_shows_no_secret(project, capsys, suite, flags, secret):
    project.write("s.yaml", suite.replace("%s", secret))
    try:
        code = main(["run", "s.yaml", *(flag.replace("%s", secret) for flag in flags), *REPORTS])
    except SystemExit as refusal:
        code = refusal.code
    text = shown(capsys)
    assert code == 2 and SECRET[3:9] not in text and LONG[-6:] not in text


def test_results_that_were_saved_with_a_secret_are_shown_without_it(project, capsys):
    project.write(
        "old.json", saved.render(run(case(outcome=FAILED, rerun=f"runner run s --set hf_token={SECRET} -k a")))
    )
    assert main(["report", "old.json", *REPORTS]) == 1
    assert SECRET not in shown(capsys)


def test_a_command_that_cannot_start_shows_no_secret(project, capsys):
    project.write("s.yaml", "checks: [{check: workload, command: ['./absent --password hunter2']}]")
    assert main(["run", "s.yaml", *REPORTS]) == 1
    text = shown(capsys)
    assert main(["watch", *REPORTS, "--", "./absent --password hunter2"]) == 2
    for written in (text, shown(capsys)):
        assert "cannot start ./absent --password [redacted]" in written and "hunter2" not in written


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot unlink an open file")
def test_what_a_worker_prints_is_in_no_file_that_a_kill_would_leave(project):
    project.write(
        "teller.py",
        """
        import os, pathlib, sys
        from runner import check

        @check("tell", schema={"x-runner": {"scope": "host"}})
        def tell(ctx):
            print("printed"), print("printed", file=sys.stderr)
            files = pathlib.Path(os.environ["RUNNER_WORKER"]).iterdir()
            assert not [path for path in files if "printed" in path.read_text()]
            return {}
        """,
    )
    project.write("s.yaml", "{plugins: teller, checks: [tell]}")
    (found,) = runner.run("s.yaml", quiet=True).cases
    assert (found.outcome, found.stdout, found.stderr) == ("passed", "printed\n", "printed\n")


def test_a_record_is_made_of_prompts_without_their_secrets(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    suite = "{models: {m: {huggingface: a/b, prompts: ['use ${env:HF_TOKEN}']}}, checks: [{check: forward, model: m}]}"
    (recorded,) = with_records(project.plan(suite, record="records"), overwrite=False).cases
    assert recorded.options["model"]["prompts"] == ["use [redacted]"]
