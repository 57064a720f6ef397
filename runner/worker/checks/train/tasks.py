"""The tasks that a model is trained on. A task needs no download, and its batches depend only on the seed."""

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
START_TOKEN, LETTERS, WORD_LENGTH = 0, 26, 8


class Task(Protocol):
    name: str
    rates: tuple[float, ...]  # Each learning rate is tried only if the loss did not fall with the one before.
    distinct: bool  # whether each step of an epoch has batches of its own

    def batch(self, number: int) -> Arguments:
        """Returns new tensors on the CPU, with the same values for the same number."""

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        """Returns a positive scalar."""


def task_for(model: Model, batch_size: int | None) -> Task:
    if isinstance(model.held, Transformer):
        return WordReversal(model.held.head.out_features, batch_size or BATCH_SIZE, model.seed)
    if batch_size is not None:
        raise ValueError(f"`batch_size` is for the built-in text task; the batch of {model.name!r} is its `inputs`")
    return OutputRegression(model)


@dataclass
class WordReversal:
    """The task of the built-in transformer: to spell a word backwards, with one token for each letter."""

    vocab: int
    batch_size: int
    seed: int
    name: str = "reverse-words"
    rates: tuple[float, ...] = (1e-3, 1e-4, 1e-5)
    distinct: bool = True

    @trusted()
    def batch(self, number: int) -> Arguments:
        letters = min(LETTERS, self.vocab - 1)
        words = 1 + torch.randint(letters, (self.batch_size, WORD_LENGTH), generator=_generator(self.seed, number))
        answers = words.flip(1)
        return Arguments((words, functional.pad(answers[:, :-1], (1, 0), value=START_TOKEN), answers), {})

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        words, decoder_inputs, answers = batch.args
        logits = module(words, decoder_inputs)["logits"]
        return functional.cross_entropy(logits.flatten(0, 1).float(), answers.flatten())


class OutputRegression:
    """The task of any other model: to fit each output, divided by its initial RMS, to a fixed pattern of +-0.5.

    The loss starts at 0.25 or more, so even a trained model has something to learn. Every step sees the same batches,
    so a small enough learning rate must lower the loss.
    """

    name = "fit-outputs"
    rates: tuple[float, ...] = (1e-4, 1e-5, 1e-6)
    distinct = False

    def __init__(self, model: Model) -> None:
        self._model = model
        outputs = float64_reference(model, PassOptions(PRECISIONS["fp32"])).outputs
        self._initial_rms = {name: size_of(t).norm / math.sqrt(t.numel() or 1) for name, t in outputs.items()}

    def batch(self, number: int) -> Arguments:
        return self._model.inputs(number)

    def loss(self, module: nn.Module, batch: Arguments) -> Tensor:
        outputs = self._model.outputs(module, batch)
        return torch.stack([self._error(name, output) for name, output in outputs.items() if output.numel()]).mean()

    def _error(self, name: str, output: Tensor) -> Tensor:
        output = (torch.view_as_real(output) if output.is_complex() else output).float()
        with trusted():
            pattern = torch.randint(2, output.shape, generator=_generator(self._model.seed, 0)) - 0.5
        finite = output.masked_fill(output.isneginf(), 0)  # Masked logits are -inf.
        return (finite / (self._initial_rms.get(name) or 1.0) - pattern.to(output.device)).square().mean()


def _generator(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed + 0x51ED270B + 7919 * number)
