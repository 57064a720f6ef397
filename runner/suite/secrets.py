"""Finding the secrets that a suite holds, and keeping them out of the errors that quote it."""

import re
from dataclasses import replace
from functools import cache

from runner.core.documents.nodes import Node
from runner.core.documents.problems import Source, SuiteError
from runner.core.secrets.detection import CREDENTIAL, LIKELY
from runner.core.secrets.redaction import Redactor

# `name: value` on a line, for a file that is too broken to be read as a tree.
PAIR = re.compile(r"""([\w.-]{1,80})["']?[ \t]*[:=](?=[ \t]*(?:"([^"\n]+)|'([^'\n]+)|([^\s,{}\[\]]+)))""")


def learn_value(redact: Redactor, name: str, node: Node, variable: bool = True) -> None:
    """Learns the secrets in a value. Each counts under its own key or, in a credential's variable, under that."""
    seen: set[tuple[str, Node]] = set()  # aliases share nodes
    todo = [(name, node)]
    while todo:
        name, node = todo.pop()
        if isinstance(node.value, str):
            if "${" not in node.value:
                redact.learn(name, node.value, variable)
        elif node.value and (name, node) not in seen:
            seen.add((name, node))
            if name == "command" and isinstance(node.value, list):
                redact.learn_words(item.value for item in node.value if isinstance(item.value, str))
            inherited = variable and CREDENTIAL.search(name)
            items = node.value.items() if isinstance(node.value, dict) else ((name, item) for item in node.value)
            todo += [(name if inherited else key, item) for key, item in items]


def learn_fields(redact: Redactor, source: Source, fields: dict[str, Node]) -> None:
    """Learns the secrets in a suite's top-level values, such as a token in `env` or among a model's `args`."""
    redact.learn_urls(source.text)
    anywhere = re.search("token|secret|pass|credential|authorization|key", source.text.lower())  # spares a long walk
    for key, node in fields.items():
        if anywhere or key in ("vars", "env"):
            learn_value(redact, "", node, variable=key in ("vars", "env"))


def without_secrets(error: SuiteError, redact: Redactor) -> SuiteError:
    """Returns the error with its secrets hidden. An excerpt is masked before it is cut to its width."""

    @cache
    def masked(source: Source) -> Source:
        if source.name.startswith("--set ") and CREDENTIAL.search(source.name):
            return Source(source.name, re.sub(".", "*", source.text))
        for name, *values in PAIR.findall(source.text):
            if (CREDENTIAL.search(name) or LIKELY.search(name)) and "$" not in (value := "".join(values))[:1]:
                redact.learn(name, value, variable=name != "key")
        return Source(redact(source.name), redact.masked(source.text))

    return SuiteError(replace(p, source=masked(p.source), message=redact(p.message)) for p in error.problems)
