"""Judges the results of a whole pass, of any callable, against its float64 reference."""

from runner.worker.verify.whole_pass.judge import SEEDS_TO_TRY, judge_pass
from runner.worker.verify.whole_pass.limits import Limits
from runner.worker.verify.whole_pass.pairs import GRADIENT, other_grad_mode
