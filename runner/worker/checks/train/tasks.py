"""What a model is trained on: its batches and its loss. Either task needs no download and is the same for a seed."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.core.trusted import trusted
from runner.worker.models.builtin import Transformer
from runner.worker.models.inputs import Arguments
from runner.worker.models.model import Model
from runner.worker.pytorch.dtypes import PRECISIONS
from runner.worker.verify.compare import size_of
from runner.worker.verify.float64 import PassOptions, float64_reference

BATCH_SIZE = 8
START, LETTERS, WORD_LENGTH = 0, 26, 8


class Task(Protocol):
    name: str
    rates: tuple[float, ...]  # learning rates, each tried only if the one before overshoots
    distinct: bool  # whether the steps of an epoch have batches of their own

    def batch(self, number: int) -> Arguments:
        """New tensors on the CPU, the same for the same number."""

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        """A positive scalar."""


def task_for(model: Model, batch_size: int | None) -> Task:
    if isinstance(model.held, Transformer):
        return Reversal(model.held.head.out_features, batch_size or BATCH_SIZE, model.seed)
    if batch_size is not None:
        raise ValueError(f"`batch_size` is for the built-in text task; the batch of {model.name!r} is its `inputs`")
    return Regression(model)


@dataclass
class Reversal:
    """Text to text: spell a word backwards, a token for each letter."""

    vocab: int
    batch_size: int
    seed: int
    name: str = "reverse-words"
    rates: tuple[float, ...] = (1e-3, 1e-4, 1e-5)
    distinct: bool = True

    @trusted()
    def batch(self, number: int) -> Arguments:
        shape, letters = (self.batch_size, WORD_LENGTH), min(LETTERS, self.vocab - 1)
        words = 1 + torch.randint(letters, shape, generator=_generator(self.seed, number))
        answers = words.flip(1)
        return Arguments((words, functional.pad(answers[:, :-1], (1, 0), value=START), answers), {})

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        words, so_far, answers = batch.args
        return functional.cross_entropy(module(words, so_far)["logits"].flatten(0, 1).float(), answers.flatten())


class Regression:
    """For any model: pull each output, in units of its first size, towards a fixed pattern of +-0.5.

    The loss starts at 0.25 or more, so even a trained model has something to learn. Every step sees the same
    batches, so a small enough learning rate must lower it.
    """

    name = "fit-outputs"
    rates: tuple[float, ...] = (1e-4, 1e-5, 1e-6)
    distinct = False

    def __init__(self, model: Model) -> None:
        self._model = model
        outputs = float64_reference(model, PassOptions(PRECISIONS["fp32"])).outputs
        self._units = {name: size_of(output).norm / math.sqrt(output.numel() or 1) for name, output in outputs.items()}

    def batch(self, number: int) -> Arguments:
        return self._model.inputs(number)

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        outputs = self._model.outputs(module, batch)
        return torch.stack([self._error(name, output) for name, output in outputs.items() if output.numel()]).mean()

    def _error(self, name: str, output: Tensor) -> Tensor:
        output = (torch.view_as_real(output) if output.is_complex() else output).float()
        with trusted():
            pattern = torch.randint(2, output.shape, generator=_generator(self._model.seed, 0)) - 0.5
        finite = output.masked_fill(output.isneginf(), 0)  # masked logits
        return (finite / (self._units.get(name) or 1.0) - pattern.to(output.device)).square().mean()


def _generator(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed + 0x51ED270B + 7919 * number)
