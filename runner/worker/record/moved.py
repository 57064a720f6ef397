"""Today's trace against the record's: has the model moved beyond float32's rounding, and where first?"""

import math
from dataclasses import dataclass, replace

import torch

from runner.worker.models import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.record.stored import Unusable
from runner.worker.record.trace import JUDGED, UNDER, Sketch, Trace, cutoffs_in, module_of, trace_of, with_weights
from runner.worker.verify.compare import MAX_LIMIT, Comparison, Measure, defect, measure, within
from runner.worker.verify.whole_pass import GRADIENT

# Tables and initial weights are made in float32, so even the reference may move by that much between two builds.
LIMIT = PRECISIONS["fp32"].layer_limit
NOTICED = 2e-6  # the same for naming a module, whose change the modules after it may have magnified
MARGIN = 5  # times what simulated rounding does to a tensor, if that is more
OUTWEIGHED = 100  # outliers with this many times the norm of the other elements hide a change of 0.2% in those
EXACT_UP_TO = 2**22  # a sketch in float32 shows a change of one in an integer while its numbers are under this


@dataclass(frozen=True)
class Movement:
    comparison: Comparison
    trace: Trace
    module: str | None = None  # the first that moved; empty for the model itself
    where: str = ""


def movement(model: Model, gradients: bool, old: Trace) -> Movement:
    new = trace_of(model, gradients, old)
    _require_fit(old, new)
    comparison = _judged(old, new, new)
    if not comparison.mismatches:
        return Movement(comparison, new)
    rounded = trace_of(model, gradients, old, rounded=True)
    comparison = _judged(old, new, rounded)
    if not comparison.mismatches:
        return Movement(comparison, new)

    def moved(section: str, new: Trace = new, rounded: Trace = rounded) -> list[str]:
        shared = (name for name, one in new[section].items() if one.shape == old[section].get(name, [None])[0])
        return [name for name in shared if not _measured(section, name, old, new, rounded, NOTICED).ok]

    in_backward = all(found.name.startswith(GRADIENT) for found in comparison.mismatches)
    entries = moved("modules") or (moved("backward") if in_backward else [])
    if entries:
        module = module_of(entries[0])
        kind = type(dict(model.held.named_modules())[module]).__name__
        where = f"first moved in {'' if moved('modules') else 'the backward pass of '}{module or model.name} ({kind})"
    else:
        module, where = None, "no module that both versions have returns anything else"
    weighed = with_weights(new, model)
    if changed := moved("weights", weighed, weighed):
        where += f"\nthe weights differ, first {changed[0]}: the checkpoint, the seed or the initialisation has changed"
    return Movement(comparison, new, module, where)


def unseen_by(old: Trace, new: Trace) -> list[str]:
    """Returns the outputs in which a record of format 1 could miss a change: large integers, or beside outliers."""
    if "integers" in old:
        return []
    sketches, outliers = old["outputs"], cutoffs_in(new)
    large = [
        name for name in sketches if name in new["integers"] and sketches[name].values.abs().median() > EXACT_UP_TO
    ]
    drowned = []
    for name in sketches.keys() & outliers.keys():
        smallest = new["inliers"][f"{name}{UNDER}{min(outliers[name]):.3g}"]
        if sketches[name].values.norm() > OUTWEIGHED * smallest.values.norm():
            drowned.append(name)
    return sorted(large + drowned)


def _require_fit(old: Trace, new: Trace) -> None:
    """A new output is nothing that a user relied on. A new parameter is another model."""
    for section, prefix in JUDGED.items():
        for name in {**old[section], **(new[section] if section == "gradients" else {})}:
            before, now = (f"{side[section][name].shape}" if name in side[section] else "absent" for side in (old, new))
            if before != now:
                raise Unusable(f"does not fit: {prefix}{name} was {before}, and is now {now}")
    for name in old["outputs"] if "integers" in old else ():
        before, now = ("integers" if name in side["integers"] else "floats" for side in (old, new))
        if before != now:
            raise Unusable(f"does not fit: {name} held {before}, and now holds {now}")


def _judged(old: Trace, new: Trace, rounded: Trace) -> Comparison:
    measures = []
    for section, prefix in (JUDGED | {"inliers": ""}).items():
        for name in old.get(section, {}):
            if section == "outputs" and name in new["integers"]:
                measures.append(_measured_exactly(name, old, new, rounded).named(name))
            else:
                found = _measured(section, name, old, new, rounded, LIMIT).named(prefix + name)
                # A gradient that is zero but for rounding has no limit either, and proves nothing.
                measures.append(replace(found, inconclusive=found.ok and found.limit > MAX_LIMIT))
    return Comparison(tuple(measures))


def _measured_exactly(name: str, old: Trace, new: Trace, rounded: Trace) -> Measure:
    """Compares an integer or boolean output. A record without its checksum has a sketch that repeats bit for bit."""
    section = "integers" if "integers" in old else "outputs"
    if torch.equal(old[section][name].values, new[section][name].values):
        return within("it has changed", 0, LIMIT)
    own = new["outputs"][name]
    error, noise = (_distance(other["outputs"].get(name, own), own) for other in (old, rounded))
    if noise and error <= MARGIN * noise:  # rounding changes it too, as it does the argmax of a near tie
        return replace(within("it has changed", 1, 1), inconclusive=True)
    return defect("it has changed, and integers and booleans must stay exactly as they were")


def _measured(section: str, name: str, old: Trace, new: Trace, rounded: Trace, floor: float) -> Measure:
    own = new[section][name]
    error = _distance(own, old[section][name])
    if math.isnan(error):
        return defect("it is NaN")
    noise = _distance(rounded[section].get(name, own), own)
    return within("it has moved", error, max(floor, MARGIN * noise))


def _distance(one: Sketch, other: Sketch) -> float:
    """Relative to the larger, so that it is finite where one is zero."""
    pair = sorted([one.values, other.values], key=lambda values: float(values.double().norm()))
    return measure("", pair[0], pair[1], math.inf).l2
