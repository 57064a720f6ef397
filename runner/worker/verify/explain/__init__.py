"""Explains a wrong op: where it was called, whose fault it is, and a script that reproduces it."""

from runner.worker.verify.explain.blame import Attribution, find_blame
from runner.worker.verify.explain.call_site import TORCH_FOLDER, CallSite, CallSites
from runner.worker.verify.explain.handover import save_call

__all__ = ["TORCH_FOLDER", "Attribution", "CallSite", "CallSites", "find_blame", "save_call"]
