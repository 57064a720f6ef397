"""A rule, and the file of them."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from runner.core.documents.loader import read_shipped_yaml
from runner.core.results import Diagnosis
from runner.machine.diagnose.facts import Facts

PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Rule:
    id: str
    cause: str
    fix: str
    message: str = ""  # to be found in the case's message or traceback
    log: str = ""  # to be found in those, its warnings or its stderr
    facts: dict[str, str | None] = field(default_factory=dict)  # each to match as a whole; None: to be absent
    suspects: dict[str, str] = field(default_factory=dict)  # variables, of which one must be set to such a value
    trouble: str = ""  # a `Trouble` that says nothing against the machine, where the rule shows that it is not at fault

    def suspect(self, facts: Facts) -> str | None:
        """Returns the variable to try the case without."""
        return next((name for name, wanted in self.suspects.items() if _matches(wanted, facts.get(name))), None)

    def apply(self, facts: Facts) -> Diagnosis | None:
        variable = self.suspect(facts)
        if self.suspects and not variable:
            return None
        captured = {"variable": variable, "value": facts.get(variable)} if variable else {}
        for pattern, text in ((self.message, facts.message), (self.log, facts.log)):
            if not (match := re.search(pattern, text)):
                return None
            captured |= match.groupdict()
        if not all(_matches(wanted, facts.get(name)) for name, wanted in self.facts.items()):
            return None

        def filled(template: str) -> str:
            return PLACEHOLDER.sub(lambda match: captured.get(match[1]) or facts.get(match[1]) or "unknown", template)

        return Diagnosis(self.id, filled(self.cause), filled(self.fix))


def _matches(wanted: str | None, value: str | None) -> bool:
    return wanted is value if wanted is None or value is None else bool(re.fullmatch(wanted, value, re.DOTALL))


@cache
def rules() -> tuple[Rule, ...]:
    return tuple(Rule(**rule) for rule in read_shipped_yaml(Path(__file__).with_name("rules.yaml")))
