import pytest
import torch

from runner.core.watching import JOURNAL, Settings
from runner.engine.watch.findings import Findings
from runner.worker.pytorch.modes import Ops
from runner.worker.watch import regions, watch
from runner.worker.watch.hooks import Sight


@pytest.fixture
def watched(tmp_path_factory, monkeypatch):
    """Runs a function as a job, in this process, and returns what was found.

    The real hooks cannot be taken out of a process again, so a dispatch mode hands over the calls.
    """
    monkeypatch.setattr(Sight, "take", lambda _: None)
    monkeypatch.setattr(watch, "sees_all", lambda: True)
    monkeypatch.setattr(watch.Watch, "call_main_thread", lambda _: None)

    def run(job, **settings):
        folder = tmp_path_factory.mktemp("session")
        handler = watch.Watch(folder, Settings(**{"overhead": 1e3} | settings))  # time never runs out
        torch.manual_seed(0)
        with monkeypatch.context() as patch, Ops(handler):
            patch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)  # to restore it
            regions.in_backward_passes(handler.region, handler.before_backward)
            job()
        handler.journal.flush()
        findings = Findings(folder / JOURNAL)
        findings.read()
        return findings

    return run
