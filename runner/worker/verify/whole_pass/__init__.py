"""Judges the results of a whole pass, of any callable, against its float64 reference."""

from runner.worker.verify.whole_pass.judge import is_random, judge_pass
from runner.worker.verify.whole_pass.limits import Limits
from runner.worker.verify.whole_pass.pairs import GRADIENT
