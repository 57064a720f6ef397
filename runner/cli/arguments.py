"""Every command and its flags."""

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

from runner import __version__
from runner.cli.conventions import CONVENTIONS, DEFAULT
from runner.core.secrets.redaction import Redactor
from runner.core.watching import KERNEL_NAME
from runner.report.destinations import DEFAULT_JUNIT

SUITE = "a suite's path, or the name of a ready suite"
EXIT_CODES = """exit codes:
  0    something passed and nothing failed
  1    a failure or an error
  2    a bad suite or command line
  3    nothing was verified
  130  interrupted (143: terminated)"""
WATCH_EXIT_CODES = """exit codes:
  0    the job ended well, and all that was checked agreed
  1    a fault, a job that failed, or one that parts from its record
  2    a bad command line
  3    the job is not verified: too little of it was checked, watched or compared
  130  interrupted (143: terminated)"""
STATES = """state      means                       nagios  npd  slurm
OK         every device was verified   0       0    0
WARNING    something deserves a look   1       0    0
CRITICAL   the node is proven bad      2       1    1
UNKNOWN    the check could not tell    3       2    0"""
DEFAULT_DEADLINE = 50.0  # Slurm kills a health check after 60 s


class Refusal(Exception):
    """What is wrong with a command line."""


def build_parser(words: Sequence[str] = (), quiet: bool = False) -> argparse.ArgumentParser:
    """Returns the parser. It needs the command line's `words` to keep their secrets out of its errors.

    If `quiet`, it raises Refusal where it would print the usage and exit.
    """

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            redact = Redactor()
            redact.learn_words([*words, *map("=".join, pairwise(words))])  # also `--set token VALUE`
            if quiet:
                raise Refusal(redact(message))
            super().error(redact(message))

    parser = Parser(
        prog="runner",
        description="Check that this machine computes your models correctly.",
        epilog="Start with: runner run colab",
    )
    parser.add_argument("--version", action="version", version=f"runner {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *groups: Callable[[argparse.ArgumentParser], None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        for add in groups:
            add(sub)
        return sub

    run = command("run", "run suites and write a JUnit report", _suites, _selection, _json, _reports)
    run.formatter_class, run.epilog = argparse.RawDescriptionHelpFormatter, EXIT_CODES
    run.add_argument("--junit", metavar="PATH", default=DEFAULT_JUNIT, help="the JUnit report (default: %(default)s)")
    run.add_argument("--strict", action="store_true", help="also fail on warnings, and on skips that do apply here")
    run.add_argument("--fail-fast", action="store_true", help="skip the rest after the first failure or error")
    run.add_argument("--deadline", metavar="TIME", type=_duration, help="end within this time, the quick cases first")
    run.add_argument(
        "--record", metavar="DIR", help="keep what each model or job computes in this folder, before an upgrade"
    )
    run.add_argument("--against", metavar="DIR", help="fail each case whose model or job has moved since that record")

    watch = command("watch", "check a job of your own as it runs, unchanged", _watching, _json, _reports)
    watch.formatter_class, watch.epilog = argparse.RawDescriptionHelpFormatter, WATCH_EXIT_CODES
    watch.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"

    health = command("health", "check this node for a scheduler or a monitor, in one line", _selection, _json, _reports)
    health.formatter_class, health.epilog = argparse.RawDescriptionHelpFormatter, STATES
    _health(health)

    command("validate", "report every error in suites, without running them", _suites, _selection)

    listing = command("list", "list checks, models and ready suites, or a suite's cases", _selection, _json)
    listing.add_argument("suites", metavar="SUITE", nargs="*", help=SUITE)

    detect = command("detect", "show this machine's platform, devices and packages", _json)
    detect.add_argument("--target", default="auto", help="the device to try (default: %(default)s)")

    parse = command("parse", "show the configuration that an accelerator's name stands for", _json)
    parse.add_argument("name", metavar="NAME", help="such as a100x4, v5e-4 or gpu:h100:8")
    parse.add_argument("--catalog", default="default", help="default, gcp, or the path of your own")

    init = command("init", "write a suite that pins this machine, or one for a model")
    init.add_argument("path", metavar="PATH", nargs="?", default="suite.yaml", help="or - (default: %(default)s)")
    init.add_argument("--model", metavar="REF", help="package.module:Class, or a Hugging Face name or folder")
    init.add_argument("--overwrite", "--force", action="store_true", help="replace the suite, and the schema beside it")

    schema = command("schema", "print the suite schema as one file, for editors")
    schema.add_argument("--json", metavar="PATH", default="-", help="write it to this file instead")
    _overwrite(schema)

    selftest = command("selftest", "plant faults and show which cases catch them", _selection, _json)
    selftest.add_argument("suites", metavar="SUITE", nargs="*", help=SUITE)

    report = command("report", "merge, compare or convert saved results", _json, _reports)
    report.add_argument("results", metavar="RESULTS", nargs="+", help="JSON results that `runner run` has saved")
    report.add_argument("--junit", metavar="PATH", help="write a JUnit report")
    report.add_argument("--expect-hosts", metavar="FILE", help="fail on each host in this file that has no results")
    report.add_argument("--max-age", metavar="TIME", type=_duration, help="fail on each host whose results are older")
    return parser


def _health(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", metavar="SUITE", nargs="*", help=f"{SUITE} (default: health)")
    add("--junit", metavar="PATH", help="write a JUnit report")
    add("--convention", choices=CONVENTIONS, default=DEFAULT, help="whose exit codes to give (default: %(default)s)")
    add("--deadline", metavar="TIME", type=_duration, default=DEFAULT_DEADLINE, help="end within this (default: 50s)")
    busy = "leave a device alone that is in use (the default), or test every device within 256 MiB"
    add("--busy", choices=("skip", "share"), default="skip", help=busy)
    add("--lock", metavar="FILE", help="take turns by this file, as checks in separate containers must")


def _suites(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", metavar="SUITE", nargs="+", help=SUITE)


def _watching(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="COMMAND", nargs=argparse.REMAINDER, help="anything that starts Python, such as python train.py")
    add("--ops", choices=["distinct", "all"], default="distinct", help="each distinct call and then a sample, or all")
    add(
        "--overhead",
        metavar="SHARE",
        type=_share,
        default="5%",
        help="of the job's time, for that sample (default: 5%%)",
    )
    add(
        "--reference",
        metavar="NAME=MODULE:FUNCTION",
        type=_reference,
        action="append",
        default=[],
        help="check a custom op or a function against this plain torch function; repeatable",
    )
    add("--fail-fast", action="store_true", help="stop the job at the first fault")
    add("--strict", action="store_true", help="also fail if a part of the job could not be verified")
    add("--save-workload", metavar="PATH", help="keep the job's distinct calls, for the kernels check to replay")
    add("--record", metavar="DIR", help="keep sketches of what the job computes in this folder, where you trust it")
    add("--against", metavar="DIR", help="fail if the job parts from that record, and name the first op that does")
    add("--steps", metavar="N", type=_count, help="record or compare each op of this many first steps (default: 10)")
    add("--junit", metavar="PATH", default=DEFAULT_JUNIT, help="the JUnit report (default: %(default)s)")


def _selection(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, metavar: str, text: str, kind: Callable[[str], object] = str) -> None:
        parser.add_argument(flag, metavar=metavar, type=kind, action="append", default=[], help=f"{text}; repeatable")

    several("--target", "TARGET", "replace the suites' targets: cpu, cuda, cuda:1, cuda:*, mps, tpu, ...")
    several("-k", "TEXT", "only cases with this text in their name")
    several("--tag", "TAG", "only cases with this tag")
    several("--set", "NAME=VALUE", "set a suite's variable", _assignment)
    parser.add_argument("--seed", metavar="N", type=int, help="seed every case with this")


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="PATH", help="write JSON to this file, or - for standard output")
    _overwrite(parser)


def _overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="also replace a file that is not an earlier report")


def _reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="PATH", help="write a self-contained page")
    parser.add_argument("--markdown", metavar="PATH", help="write a Markdown summary")
    parser.add_argument("--prometheus", metavar="PATH", help="write metrics for node_exporter's textfile collector")
    parser.add_argument("--baseline", metavar="PATH", help="show what changed since these saved JSON results")


def _share(text: str) -> float:
    """Parses a share, such as `5%` or `0.05`. A bare number from 1 up can only mean percent."""
    with suppress(ValueError):
        number = float(text.removesuffix("%"))
        if 0 <= number <= 100:
            return number / 100 if text.endswith("%") or number >= 1 else number
    raise argparse.ArgumentTypeError(f"write a share from 0% to 100%, such as 5% or 0.05, not {text!r}")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"write a whole number from 1 up, not {text!r}")
    return int(text)


def _duration(text: str) -> float:
    from runner.core.documents.scalars import duration

    try:
        seconds = duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError("it must be more than 0")
    return seconds


def _reference(text: str) -> tuple[str, str]:
    name, _, reference = (part.strip() for part in text.partition("="))
    if not KERNEL_NAME.fullmatch(name) or not re.fullmatch(r"[\w.]+[:.][\w.]+", reference):
        examples = "mine::rms=plain:rms for a custom op, or fused:softmax=plain:softmax for a function"
        raise argparse.ArgumentTypeError(f"write {examples}, not {text!r}")
    return name, reference


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name.strip(), value
