import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from runner.cli.mistakes import for_watch
from runner.cli.shared import destinations_from, refuse
from runner.core.results import ExitCode
from runner.core.watching import Settings
from runner.engine.ranks.launcher import detect
from runner.engine.watch.command import Watching
from runner.report import kinds
from runner.report.destinations import FORMATS
from runner.report.outputs import Output


def main(arguments: Namespace) -> ExitCode:
    command = arguments.job[1:] if arguments.job[:1] == ["--"] else arguments.job
    if not command:
        return refuse("give the job's command after --, as in: runner watch -- python train.py")
    if launch := detect(os.environ):  # each rank watches by itself, and one's pass must not replace another's failure
        for name in (*FORMATS, "save_workload"):
            if (path := getattr(arguments, name)) and not Output(path, kinds.JUNIT).is_stream:
                setattr(arguments, name, str(Path(path).with_stem(f"{Path(path).stem}-rank{launch.rank}")))
    workload = Output(arguments.save_workload, kinds.WORKLOAD) if arguments.save_workload else None
    settings = Settings(arguments.ops == "all", arguments.overhead, arguments.fail_fast, keep_calls=bool(workload))
    settings = replace(settings, references=dict(arguments.reference))
    flags = [word for word in arguments.words[1 : -len(command)] if word != "--"]
    watching = Watching(settings, destinations_from(arguments), workload, arguments.strict)
    return watching.run(command, lambda: for_watch(flags, command))
