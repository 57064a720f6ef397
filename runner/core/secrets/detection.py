"""What counts as a secret, and the forms that one takes on its way into a message."""

import json
import re
from urllib.parse import quote, unquote

# A name that can only be a credential's, even among a model's arguments.
CREDENTIAL_ENDING = (
    r"(?:(?<!pad_|[be]os_|unk_|sep_|cls_|max_|num_)(?<!mask_)token|secret|pass(?:word|wd|phrase)|credentials?"
    r"|authorization|(?:api|access|private|secret)[_-]?key)[_-]?\d*"
)
CREDENTIAL = re.compile(f"{CREDENTIAL_ENDING}$", re.I)
PASSWORD = re.compile(r"PASS(?:WORD|WD|PHRASE)|[_.-](?:PASS|PWD?)$", re.I)  # other names of variables that hold one
# A name that is likely to be one where it is a variable's.
LIKELY = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS(?:W|PHRASE)|CREDENTIAL|COOKIE|WEBHOOK|AUTHORIZATION|CONNECTION_?STRING|_PWD$"
    r"|(?:^|[_.-])(?:(?:API|ACCESS|PRIVATE)?KEY|PASS|AUTH|PAT|DSN|JWT)(?:[_.-]|$)",
    re.I,
)
# A URL's password with a slash or a quote in it, which should have been escaped. Digits after the colon are a port.
UNESCAPED = r"(?!\[)[^/:@\s]*:(?!\d+\b)([^@\s\"]{1,200})@"
URL_SECRET = re.compile(rf"://(?:[^/:@\s]*:([^/\s\"']+)@|([^/\s\"']{{8,}})@|{UNESCAPED})")  # or a token as the user
QUERY = re.compile(r"[?&]([\w.-]+)=([^\s&'\"\\]+)")
SIGNATURE = re.compile(r"(?:^|-)sig(?:nature)?$", re.I)  # of a link to a cloud's storage, which it opens to anyone
MIN_LENGTH = 8  # a shorter value may be an ordinary word, so it is hidden with more care
# Switches, small numbers and single characters. Hiding these would make a report unreadable, and protect nothing.
ORDINARY = re.compile(r"true|false|yes|no|on|off|none|null|auto|[\W\d]{,3}|\d\.\d{1,5}|.", re.I)
# Variables of machine learning, such as `pass=backward`, `total_tokens=10000000` and `eos_token=<|endoftext|>`.
JARGON = re.compile(r"(?i:key|pass|.*token.*)=(?:[a-z<>\[\]|]+|\d+)")


def in_environment(name: str, value: str) -> bool:
    """Returns whether a variable holds a secret. The shorter its value is, the clearer its name must be."""
    if CREDENTIAL.search(name) or PASSWORD.search(name):
        return not ORDINARY.fullmatch(value)
    return bool(LIKELY.search(name)) and (len(value) >= MIN_LENGTH or is_distinctive(value))


def is_distinctive(value: str) -> bool:
    """Returns whether a short value is unlike any word or number, as `hunter2` is."""
    return len(value) > 4 and not value.isalpha() and any(map(str.isalpha, value))


def in_suite(name: str, value: str, variable: bool) -> bool:
    """Returns whether a suite's value is a secret. Outside its variables, `key` and `pass` mean something else."""
    if CREDENTIAL.search(name):
        return not ORDINARY.fullmatch(value)
    return variable and in_environment(name, value) and not JARGON.fullmatch(f"{name}={value}")


def in_query(name: str, value: str) -> bool:
    if "${" in value:  # a suite's variable, still to be filled in
        return False
    return bool(CREDENTIAL.search(name) or SIGNATURE.search(name)) or in_suite(name, value, variable=True)


def url_secrets(text: str) -> set[str]:
    if "://" not in text:
        return set()
    found = [
        *map("".join, URL_SECRET.findall(text)),
        *(value for name, value in QUERY.findall(text) if in_query(name, value)),
    ]
    return {form for secret in found for form in (secret, unquote(secret)) if not ORDINARY.fullmatch(form)}


def spellings(secret: str) -> set[str]:
    """Returns the secret, its lines, and its forms as Python, JSON, a URL or a shell quotes it once or twice."""

    def quoted(text: str) -> set[str]:
        data = text.encode(errors="backslashreplace")
        literals = (repr(text), ascii(text), repr(data)[1:], json.dumps(text), json.dumps(text, ensure_ascii=False))
        in_single_quotes = (repr(f'{text}"')[1:-2], text.replace("'", "'\"'\"'"), text.replace("'", "''"))
        return {text, *(literal[1:-1] for literal in literals), *in_single_quotes, quote(data, safe="")}

    lines = {line for line in map(str.strip, secret.splitlines()) if len(line) >= MIN_LENGTH}
    return lines | {twice for once in quoted(secret) for twice in quoted(once)}
