"""Symptoms plus facts to a cause and a fix. The knowledge is in rules.yaml."""

from collections.abc import Callable, Mapping
from typing import Any

from runner.core.results import CaseResult, Diagnosis, Outcome
from runner.machine.diagnose.symptoms import Symptoms

__all__ = ["Symptoms", "diagnose", "diagnose_op"]

Trial = Callable[[Mapping[str, str | None]], bool]  # does the case pass with these variables changed? None unsets


def diagnose(symptoms: Symptoms, passes_with: Trial | None) -> tuple[Diagnosis, ...]:
    """The first rule that matches, after a suspected setting that a trial has not confirmed. Nothing if none does."""
    from runner.machine.diagnose.facts import Facts  # a run in which nothing fails needs neither
    from runner.machine.diagnose.rules import rules

    facts = Facts(symptoms)
    found: list[Diagnosis] = []
    for rule in rules():
        if (rule.suspects and found) or not (diagnosis := rule.apply(facts)):  # a case is rerun once at most
            continue
        if not (variable := rule.suspect(facts)) or not passes_with:
            return (*found, diagnosis)
        value = facts.replacement(variable)
        how = f"with {variable}={value}" if value else "without it"
        if passes_with({variable: value}):
            return (Diagnosis(rule.id, diagnosis.cause, f"{diagnosis.fix} (the case passes {how})"),)
        found.append(Diagnosis(rule.id, f"perhaps {diagnosis.cause}", f"{diagnosis.fix} (the case still fails {how})"))
    return tuple(found)


def diagnose_op(message: str, family: str, machine: dict[str, Any]) -> tuple[Diagnosis, ...]:
    """Diagnoses a wrong op that has its blame. Its suspect settings have been tried, so none is guessed at."""
    result = CaseResult("", "", "workload", Outcome.FAILED, message=message)
    symptoms = Symptoms(result, machine, {}, {"families": [family], "available": []}, "")
    return tuple(found for found in diagnose(symptoms, lambda _: False) if not found.cause.startswith("perhaps"))
