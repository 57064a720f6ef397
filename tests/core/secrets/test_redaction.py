import json
import random
import shlex
import urllib.parse
from contextlib import closing

import pytest

from runner.core.documents.problems import quote
from runner.core.process.capture import KEPT_BYTES, Capture
from runner.core.results import CaseResult, Diagnosis, Outcome
from runner.core.secrets.redaction import Redactor
from runner.worker.main import MAX_TEXT, _shortened

SECRET = "s3cr3t-0123456789"


@pytest.mark.parametrize(
    "env",
    [
        {"HF_TOKEN": SECRET},
        {"AWS_SECRET_ACCESS_KEY": SECRET},
        {"MYSQL_PWD": SECRET},
        {"PIP_INDEX_URL": f"https://me:{SECRET}@example.org/simple"},
        {"REPOSITORY": f"https://{SECRET}@example.org/a.git"},
        {"SIGNING_KEY": f"BEGIN\n{SECRET}\nEND"},
    ],
)
def test_a_secret_is_removed_at_every_depth(env):
    result = CaseResult(
        "a", "b", "c", Outcome.FAILED, stderr=SECRET, values={SECRET: [SECRET]}, diagnoses=(Diagnosis("r", SECRET, ""),)
    )
    cleaned = Redactor(env)(result)
    assert SECRET not in repr(cleaned)
    assert (cleaned.outcome, cleaned.stderr) == (Outcome.FAILED, "[redacted]")


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("PGPASSWORD", "pw", "pw"),
        ("DB_PASS", "secret", "secret"),
        ("MYSQL_PWD", "root", "root"),
        ("ADMIN_PASSWORD_2024", "4821", "4821"),
        ("LICENSE_KEY", "ab12cd", "ab12cd"),
        ("BROKER", "amqp://me:guest@example.org", "guest"),
    ],
)
def test_a_short_password_is_hidden(name, value, secret):
    assert Redactor({name: value})(f"denied: {secret}, 'a\\n{secret}'") == "denied: [redacted], 'a\\n[redacted]'"


@pytest.mark.parametrize("value", ["1", "0", "true", "No", "128", "x", "", "4821", "pw", "cpu", "error"])
def test_a_short_password_leaves_the_rest_of_a_report_as_it_is(value):
    message = "x: 1 of 128 is true, No; 0.4821 upwards"
    result = CaseResult("a", "b", "c", Outcome.FAILED, "cpu", "cpu", 1, message=message, values={"error": 1})
    assert Redactor({"DB_PASSWORD": value, "SORT_KEY": "of", "MAX_TOKEN": "4821"})(result) == result


@pytest.mark.parametrize(
    "command",
    [
        ["python", "a.py", "--password", "hunter2"],
        ["python", "a.py", "--db-pass=hunter2"],
        ["sh", "-c", "cd a && API_TOKEN='hunter2' python a.py"],
        ["python a.py --wandb-key hunter2"],
        ["python", "a.py", "postgres://me:hunter2@db"],
    ],
)
def test_a_jobs_command_line_tells_its_secrets(command):
    redact = Redactor()
    redact.learn_words(command)
    assert redact("a.py: denied hunter2") == "a.py: denied [redacted]"


def test_ordinary_values_stay():
    env = {"PWD": "/home/some/where", "TOKENIZERS_PARALLELISM": "disabled", "USE_AUTH": "true"}
    assert Redactor(env)("/home/some/where disabled true") == "/home/some/where disabled true"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pass", "backward"),
        ("max_tokens", "10000000"),
        ("eos_token", "<|endoftext|>"),
        ("token_mixer", "attention"),
        ("use_auth_token", "true"),
        ("tokenizer", "bert-base-uncased"),
    ],
)
def test_the_words_of_machine_learning_are_no_secrets(name, value):
    redact = Redactor()
    redact.learn(name, value)
    assert redact(f"found {value}") == f"found {value}"


@pytest.mark.parametrize(
    "text",
    [
        "next_token = logits.argmax(-1); load(token=None, eos_token='</s>'); pass `token=<your_token>`",
        "forward[auto,transformer,fp32] /home/me/project/suite.yaml",
        "ssh://git@example.org/a.git http://localhost:8080/me@example.org http://localhost:8080...",
        "http://[::1]:80/a@b hf://datasets/a/b@main https://example.org/?key=attention&max_tokens=10000000&a=1",
    ],
)
def test_what_only_starts_like_a_secret_stays(text):
    assert Redactor({"A_PASSWORD": "transformer2024!", "MY_CREDENTIALS": "/home/me/project/key.json"})(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach https://me:{}@example.org/a",
        "postgres://:{}@db",
        "GET https://example.org/a?x=1&access_token={}",
        "runner run s.yaml --set hf_token={} -k a",
        "at train.py:3: connect(password='{}').load()",
        '{{"api_key": "{}"}}',
        "DB_PASSWORD={} python train.py",
        "https://me:{}\n[... 1,024 bytes left out ...]\n",
        "\n[... 1,024 bytes left out ...]\n{}@example.org",
    ],
)
def test_a_secret_that_nobody_declared_is_known_by_its_place(text):
    assert Redactor()(text.format("hunter2")) == text.format("[redacted]")


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("s3://AKIA1234:{}@bucket/model.pt", "wJalr/K7MDENG+bPxRf"),
        ("postgres://me:{}@db/x", "it's-Zq7Kp2Wx"),
        ("https://example.org/w.pt?sv=2020&sig={}", "Zq7Kp2Wx9Lm4%3D"),
        ("https://example.org/w.pt?X-Amz-Signature={}&X-Amz-Expires=60", "9f86d081884c7d65"),
        ("https://example.org/w.pt?key={}", "AIzaZq7Kp2Wx9Lm4"),
    ],
)
def test_a_urls_secret_is_hidden_in_it_and_once_learned_anywhere(url, secret):
    redact = Redactor()
    assert redact(url.format(secret)) == url.format("[redacted]")
    redact.learn("weights", url.format(secret))
    assert redact(f"denied: {secret}") == "denied: [redacted]"


def test_colour_codes_within_a_secret_do_not_hide_it():
    coloured = f"key {SECRET[:7]}\x1b[1;36m{SECRET[7:12]}\x1b[0m{SECRET[12:]}"
    assert Redactor({"HF_TOKEN": SECRET})(coloured) == "key [redacted]"


def captured(text, tmp_path):
    capture = Capture(tmp_path / "stream")
    with closing(capture):
        capture.file.write(text.encode())
        return capture.take()


@pytest.mark.parametrize("seed", range(300))
def test_no_part_of_a_secret_survives_any_quoting_or_cut(seed, tmp_path):
    chance = random.Random(seed)
    alphabet = "BCDFGHJKMNPQ23456789" + chance.choice(["", "\"'\\", " %&/+@:", "é密\t"])
    secret = "Z" + "".join(chance.choices(alphabet, k=chance.randint(10, 120))) + "Z"
    quotings = [str, repr, ascii, json.dumps, shlex.quote, lambda text: urllib.parse.quote(text, safe="")]
    quoted = chance.choice(quotings)(secret)
    inside = chance.randint(1, len(quoted) - 1)
    cuts = [
        lambda: chance.choice(quotings[:4])(quoted),
        lambda: captured("x" * (KEPT_BYTES - inside) + quoted + "x" * 3 * KEPT_BYTES, tmp_path),
        lambda: captured("x" * 3 * KEPT_BYTES + quoted + "x" * (KEPT_BYTES - inside), tmp_path),
        lambda: _shortened("x" * (MAX_TEXT // 2 - inside) + quoted + "x" * MAX_TEXT),
        lambda: _shortened("x" * MAX_TEXT + quoted + "x" * (MAX_TEXT // 2 - inside)),
        lambda: quote("x" * max(0, 77 - inside) + secret + "x" * 80),
        lambda: f"the token {secret[: max(inside, 10)]} is not valid",
    ]
    redact = Redactor()
    redact.learn(chance.choice(["hf_token", "DB_PASSWORD", "apiKey", "wandb-key"]), secret)
    (cleaned,) = redact([f"before {chance.choice(cuts)()} after"])
    assert cleaned.startswith("before ") and cleaned.endswith(" after")
    assert not [start for start in range(len(secret) - 4) if secret[start : start + 5] in cleaned]


def test_a_secret_after_a_quote_that_is_never_closed_is_learnt():
    redact = Redactor()
    redact.learn_words(["python job.py --hf_token 'Zq8vLm3XpT7w"])
    assert "Zq8vLm3XpT7w" not in redact("cannot start python job.py --hf_token 'Zq8vLm3XpT7w")
