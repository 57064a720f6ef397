"""Implements `--record` and `--against` for a job: finds the first op at which two of its runs part.

`run.py` reads a trace as a graph of results. `lineup.py` pairs the results of two runs, `limits.py` says how far apart
a pair may be, and `compare.py` finds the first pair that is further apart. `causes.py` says why. `verdict.py` adds
what `constants.py` finds in compiled graphs, and what `later_steps.py` finds after the detailed steps.
"""

from runner.engine.watch.parting.case import Recording

__all__ = ["Recording"]
