"""The family `loss`: losses and distances."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.worker.backends import Backend
from runner.worker.checks.kernels.table import PAST_16, STRIDED, Op, Operand, Sample, Shape, constant, indices, of
from runner.worker.pytorch.dtypes import Precision

SHAPE = (33, 65)
# A mean of this many terms has more than bf16 or fp16 can count.
LONG_MEAN = 4097


def _with_positive_weights(x: Tensor, target: Tensor, weight: Tensor, positive: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(x, target, weight, pos_weight=positive)


def _multilabel_margin(x: Tensor, first: Tensor, **options: Any) -> Tensor:
    """Gives each row three consecutive labels. The scores are scaled so that no two differ by the margin of 1."""
    places = torch.arange(x.shape[1], device=x.device)
    labels = ((first[:, None] + places) % x.shape[1]).where(places < 3, -1)
    return functional.multilabel_margin_loss(x * 1.5, labels, **options)


def _multilabel_margin_by_definition(x: Tensor, first: Tensor, reduction: str) -> Tensor:
    """Computes the reference. The op itself keeps a mask in a float tensor, and raises once that is perturbed."""
    labelled = (torch.arange(x.shape[1]) - first[:, None]) % x.shape[1] < 3
    hinges = (1 - 1.5 * (x[:, :, None] - x[:, None])).relu().where(labelled[:, :, None] & ~labelled[:, None], 0)
    losses = hinges.sum((1, 2)) / x.shape[1]
    return losses.mean() if reduction == "mean" else losses


def _soft_margin(x: Tensor, signs: Tensor, **options: Any) -> Tensor:
    return functional.soft_margin_loss(x, signs.to(x.dtype), **options)


def _other_losses() -> Iterator[Op]:
    # Odd eighths differ by multiples of a quarter, and the margins are chosen so that no term lies on its hinge.
    scores = of("eighths", *SHAPE)
    signs = constant("signs", *SHAPE)
    rows = (130, 33)
    classes = of("eighths", 65, 9), indices(9, 65)
    losses: list[tuple[str, list[Operand | Shape], dict[str, Any]]] = [
        ("soft_margin_loss", [SHAPE, signs], {}),
        ("multilabel_soft_margin_loss", [rows, constant("fraction", *rows)], {}),
        ("margin_ranking_loss", [scores, scores, signs], {"margin": 0.375}),
        ("hinge_embedding_loss", [scores, signs], {"margin": 0.25}),
        ("multi_margin_loss", [*classes], {"margin": 0.375}),
        ("multi_margin_loss", [*classes], {"margin": 0.375, "p": 2}),
        ("multilabel_margin_loss", [*classes], {}),
        ("poisson_nll_loss", [SHAPE, constant("positive", *SHAPE)], {}),
        ("gaussian_nll_loss", [SHAPE, SHAPE, of("positive", *SHAPE)], {}),
        # The hinge of these two is on a computed distance, so their margins are chosen to keep every term active.
        ("cosine_embedding_loss", [rows, rows, constant("signs", rows[0])], {"margin": -1}),
        ("triplet_margin_loss", [rows, rows, rows], {"margin": 16}),
    ]
    adapted: dict[str, Any] = {"soft_margin_loss": _soft_margin, "multilabel_margin_loss": _multilabel_margin}
    for name, operands, options in losses:
        call = adapted.get(name, getattr(functional, name))
        reference = _multilabel_margin_by_definition if name == "multilabel_margin_loss" else None
        each, mean = (Sample(*operands, **options, reduction=how) for how in ("none", "mean"))
        yield Op(name, call, [each], [mean], layouts=STRIDED[:2], reference=reference)


def _ctc() -> Iterator[Op]:
    def call(scores: Tensor, labels: Tensor, lengths: str, **options: Any) -> Tensor:
        sizes: list[Any] = [(12, 9, 11), (4, 2, 3)]  # the lengths of the inputs and of the labels
        if lengths == "tensors":
            sizes = [torch.tensor(each, device=scores.device) for each in sizes]
        return functional.ctc_loss(scores.log_softmax(2), labels + 1, sizes[0], sizes[1], **options)

    operands = (12, 3, 6), indices(5, 3, 4)
    more = [Sample(*operands, lengths="tuples", zero_infinity=True)]
    yield Op("ctc_loss", call, [Sample(*operands, lengths="tensors", reduction="none")], more, layouts=STRIDED[:2])


def _classification_losses() -> Iterator[Op]:
    def classes(rows: int, count: int, **options: Any) -> Sample:
        return Sample((rows, count), indices(count, rows), **options)

    labelled = [
        classes(1, 2),
        classes(65, 33),
        classes(65, 7, ignore_index=6, reduction="sum"),
        classes(65, 7, ignore_index=6),
        Sample((65, 7), indices(7, 65), constant("positive", 7)),
        Sample((2, 5, 7, 9), indices(5, 2, 7, 9), reduction="none"),
        classes(2, PAST_16, reduction="none"),
        classes(PAST_16, 2, reduction="none"),
        classes(LONG_MEAN, 3),
        Sample((2, 3, 45, 47), indices(3, 2, 45, 47), constant("positive", 3), ignore_index=2),
    ]
    first = [classes(130, 33, reduction="none")]
    soft = [classes(65, 33, label_smoothing=0.125), Sample(SHAPE, constant("fraction", *SHAPE), reduction="none")]
    yield Op("cross_entropy", functional.cross_entropy, first, labelled + soft, ranges=("unit", "tens", "deep"))
    yield Op("nll_loss", functional.nll_loss, first, labelled)


def _elementwise_losses() -> Iterator[Op]:
    # Each loss has a range for its input, or None for the usual ones, and a range for its target.
    pairs = {
        "mse_loss": (None, "unit"),
        "l1_loss": (None, "unit"),
        "smooth_l1_loss": (None, "unit"),
        "huber_loss": (None, "unit"),
        "binary_cross_entropy": ("fraction", "fraction"),
        "binary_cross_entropy_with_logits": (None, "fraction"),
        "kl_div": (None, "fraction"),
    }
    for name, (input_range, target_range) in pairs.items():
        reductions = [(SHAPE, "none"), (SHAPE, "mean"), ((9, 31), "sum"), ((PAST_16,), "none"), ((LONG_MEAN,), "mean")]
        samples = [Sample(shape, constant(target_range, *shape), reduction=how) for shape, how in reductions]
        ranges = [input_range] if input_range else ["unit", "tens"]
        yield Op(name, getattr(functional, name), samples[:1], samples[1:], ranges=ranges)
    fraction, positive = constant("fraction", *SHAPE), constant("positive", *SHAPE)
    options = {
        "smooth_l1_loss": Sample(SHAPE, SHAPE, beta=0.375, reduction="none"),
        "huber_loss": Sample(SHAPE, SHAPE, delta=1.5, reduction="none"),
        "binary_cross_entropy": Sample(of("fraction", *SHAPE), fraction, positive),
        "kl_div": Sample(SHAPE, SHAPE, log_target=True, reduction="batchmean"),
    }
    yield from (Op(name, getattr(functional, name), more=[sample]) for name, sample in options.items())
    balanced = Sample(SHAPE, fraction, positive, constant("positive", SHAPE[1]))
    yield Op("binary_cross_entropy_with_logits", _with_positive_weights, more=[balanced])


def loss(backend: Backend, precision: Precision) -> Iterator[Op]:
    yield from _classification_losses()
    yield from _elementwise_losses()
    yield from _other_losses()
    if precision.name == "fp32":  # torch has no CTC kernel in half precision
        yield from _ctc()
    yield Op("pairwise_distance", functional.pairwise_distance, [Sample((130, 33), (130, 33))])
    yield Op("cosine_similarity", functional.cosine_similarity, [Sample((130, 33), (130, 33))])
