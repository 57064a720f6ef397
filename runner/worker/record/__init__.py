"""`--record` and `--against`: keeping what a case's model computes, and holding a later run against that."""

import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner import __version__
from runner.core.contract import Context, Failure, Skip, Values
from runner.core.trusted import trusted
from runner.machine.packages import packages
from runner.report.outputs import DestinationError
from runner.worker.checks.generate import decoding_of
from runner.worker.checks.generate.decoding import CHOSEN_TOKENS, Way
from runner.worker.models import Model
from runner.worker.models.inputs import Arguments
from runner.worker.models.outputs import select_outputs
from runner.worker.pytorch.dtypes import dtype_name
from runner.worker.record.moved import LIMIT, movement, unseen_by
from runner.worker.record.stored import Record, Unusable, read, write
from runner.worker.record.trace import Trace, trace_of, with_weights
from runner.worker.verify.compare import same_values, worst
from runner.worker.verify.whole_pass import GRADIENT


@dataclass(frozen=True)
class Recording:
    """What the engine asks for one case. `record` and `against` are the paths of JSON files."""

    case: str
    keeps: str  # `outputs`, `gradients` or `steps`, from the check's schema
    record: str | None
    against: str | None
    overwrite: bool

    def around(self, ctx: Context, options: dict[str, Any], check: Callable[[], Values]) -> Values:
        """Only a case that passed, or was inconclusive, is recorded. One that fails still says what has moved."""
        try:
            values = check()
        except Skip as skip:
            if skip.applicable:
                self._settle(ctx, options)
            raise
        except Failure as failure:
            if self.against:
                try:
                    replace(self, record=None)._settle(ctx, options)
                except Failure as moved:
                    failure.args = (f"{failure}\n{moved}",)
                except (Exception, Skip):
                    pass  # the failure stands, whatever else is wrong
            raise
        self._settle(ctx, options)
        return values

    @trusted()
    def _settle(self, ctx: Context, options: dict[str, Any]) -> None:
        model, trace = self._subject(options), None
        gradients = self.keeps == "gradients" and any(p.requires_grad for p in model.held.parameters())
        case = {"case": self.case, "keeps": self.keeps, "given": _described(options["model"], model)}
        if self.against:
            try:
                model, trace = self._compare(ctx, read(self.against), case, model, gradients)
            except Unusable as reason:
                again = "make it with --record, under the versions that you trust"
                raise Failure(f"the record {self.against} {reason}\n{again}") from None
        if self.record:
            ctx.progress("recording")
            trace = with_weights(trace_of(model, gradients) if trace is None or gradients else trace, model)
            try:
                record = Record(case, model.seed, _versions(model), _named(model.inputs()), trace)
                write(record, self.record, self.overwrite)
            except DestinationError as error:
                raise OSError(str(error)) from None
            ctx.report(recorded=self.record)

    def _subject(self, options: dict[str, Any]) -> Model:
        model: Model = options["model"]
        if self.keeps != "steps":
            return replace(model, given=model.inputs())
        decoding = decoding_of(model, options["new_tokens"])
        return decoding.forced_to(CHOSEN_TOKENS.get(model, torch.zeros(0))).as_reference(Way.UNCACHED)

    def _compare(
        self, ctx: Context, record: Record, case: dict[str, Any], model: Model, gradients: bool
    ) -> tuple[Model, Trace]:
        ctx.progress("comparing with the record")
        old, new = record.versions, _versions(model)
        changed = {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}
        ctx.report(changed_versions=changed)
        listed = ", ".join(f"{name} {was or 'none'} -> {now or 'none'}" for name, (was, now) in changed.items())
        versions = f"changed since the record: {listed or 'no version'}"
        if case != record.case:
            was, now = next((record.case[key], case[key]) for key in case if record.case[key] != case[key])
            raise Unusable(f"does not fit: it is for {was}, and this case has {now}")
        model = _replaying(ctx, model, record, made="inputs" not in case["given"])
        try:
            found = movement(model, gradients, record.trace)
        except Unusable as reason:
            raise Unusable(f"{reason}\n{versions}") from None
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise Unusable(f"does not fit: the model refuses its inputs: {error}\n{versions}") from None
        closest = worst(*(one for one in found.comparison.measures if not one.inconclusive))
        ctx.report(record_error=closest.error, record_limit=closest.limit)
        if found.comparison.mismatches:
            ctx.report(first_moved=found.module)
            lines = [f"the model has moved since its record, {found.where}", str(found.comparison), versions]
            lines += [f"the record has the seed {record.seed}, and this case {model.seed}"] * (
                record.seed != model.seed
            )
            raise Failure("\n".join(lines))
        if not closest.elements:
            raise Skip("inconclusive: float32's rounding alone would move this model beyond any limit on its record")
        for one in found.comparison.measures:
            if one.inconclusive and one.error > LIMIT and not one.name.startswith(GRADIENT):
                how = "has changed" if one.name in found.trace["integers"] else f"has moved by {one.error:.2g}"
                raise Skip(f"inconclusive: {one.name} {how}, but so float32's rounding moves it")
        if unseen := unseen_by(record.trace, found.trace):
            ctx.warn(
                f"a record of format 1 may miss a small change in {', '.join(unseen)}; make it again with --record"
            )
        return model, found.trace


def _named(inputs: Arguments) -> dict[str, Tensor]:
    return select_outputs({**dict(enumerate(inputs.args)), **inputs.kwargs})


def _described(own: Model, subject: Model) -> dict[str, Any]:
    """What the suite says of the inputs. Their values, and all that we make ourselves, come from the record."""
    described: dict[str, Any] = {"prompts": own.feed.prompts, "chat": own.feed.chat} if own.feed else {}
    if not own.feed:
        shapes = _named(own.inputs()).items()
        described["inputs"] = {name: f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in shapes}
    return described | ({"new_tokens": subject.steps} if hasattr(subject, "steps") else {})


def _replaying(ctx: Context, model: Model, record: Record, made: bool) -> Model:
    inputs = model.inputs()
    now = _named(inputs)
    if record.case["given"].get("prompts") and not same_values(now["input_ids"], record.inputs["input_ids"]):
        ctx.warn("the prompts now give other tokens than when they were recorded; the recorded ones were compared")
    if made or record.case["keeps"] == "steps":
        return replace(model, given=Arguments((), record.inputs))
    recorded = {id(tensor): record.inputs[name] for name, tensor in now.items()}
    return replace(model, given=inputs.map(lambda tensor: recorded.get(id(tensor), tensor)))


def _versions(model: Model) -> dict[str, str]:
    """Of the usual packages, and of those that the model's classes come from."""
    own = {type(part).__module__.partition(".")[0] for part in model.held.modules()} - {"runner"}
    imported = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(own | {"torch"})}
    found = {name: str(version) for name, version in imported.items() if version}
    return {"python": platform.python_version(), "runner": __version__, **packages(), **found}
