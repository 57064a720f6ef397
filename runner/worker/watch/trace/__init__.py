"""Writes the trace of a job, for `runner watch --record` and `--against`. `engine/watch/parting` compares two."""

from runner.worker.watch.trace.tracer import Tracer

__all__ = ["Tracer"]
