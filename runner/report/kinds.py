"""Each kind of file that a command writes, and how to know one again, from this release or an earlier one."""

import re
from dataclasses import dataclass

from runner.core.encoding import decode

HEAD = 2**16  # the bytes by which a file is judged


@dataclass(frozen=True)
class Kind:
    noun: str  # completes "which is not ..."
    start: str  # a regular expression for the start of the file, in which a space stands for any white space or none

    def recognises(self, head: bytes) -> bool:
        text = decode(head, "replace")  # the head may end in the middle of a character, or run on into binary data
        return bool(re.match(self.start.replace(" ", r"\s*"), text, re.DOTALL))


VERDICT = "(PASSED|FAILED|BAD SUITE|NOTHING VERIFIED|INTERRUPTED):"

JUNIT = Kind("a JUnit report of runner", r'<\?xml[^>]*> <testsuites [^>]*\bname="runner"')
RESULTS = Kind("the saved results of one run", r'\{ "format": \d+, "runner": "(?![^"]*", "derived")')
ANY_RESULTS = Kind("saved results", r'\{ "format": \d+, "runner": "')  # also a merge that `runner report` made
PAGE = Kind(
    "a page of runner",
    rf"""<!doctype html> <html lang="en"> <head>.{{,100}}default-src 'none';.{{,200}}<title>{VERDICT}""",
)
SUMMARY = Kind("a Markdown summary of runner", rf"## [✅❌] {VERDICT} (\d|no cases)")
METRICS = Kind("metrics of runner", r"# runner metrics, format \d")
DETECTION = Kind("from `runner detect`", r'\{ ("platform": .*)?"machine": \{ "platforms": \[')
LISTING = Kind(
    "from `runner list`",
    r'\{ "checks": \{[^\[]*?"forward": ".*"suites": \{'
    r'|\[ \{ "name": "[^\n]*", "check": "[\w-]+", "target": [^\n]*, "tags"',
)
ACCELERATOR = Kind("from `runner parse`", r'\{ "category": "(cpu" \}|[gt]pu", "name": "[^"]*", "(count|chips)":)')
SCHEMA = Kind("from `runner schema`", r'\{ "\$schema": "[^"]*", "title": "suite", "description": "A suite')
SELFTEST = Kind("from `runner selftest`", r'\{ ("format": \d+, )?"ok": (true|false), "exit_code": \d+, "healthy":')
WORKLOAD = Kind("a workload", r'\{ "format": \d+, "kind": "workload"')
SUITE = Kind("empty", "(?!)")  # a suite is there to be edited, so none counts as ours
