"""The ways to get the logits of each step of a generation, each as a model that `verify` can run and judge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.core.trusted import is_trusted, trusted
from runner.worker.models import Model
from runner.worker.models.inputs import Arguments
from runner.worker.models.pretrained_inputs import accepted, is_causal, pad_token, start_token
from runner.worker.models.prompts import padded
from runner.worker.pytorch.compat import without_dispatch_modes, without_function_modes

TOKENS, MASK = "tokens", "attention_mask"
EAGER_UP_TO = 1024  # tokens; eager attention holds a score for every pair of them
BANNED = -6e4  # a logit under it is a mask, such as -1e9 or its dtype's least value, and would drown the others
Batch = dict[str, Tensor]


class Way(str, Enum):
    BATCH = "in a batch"
    ALONE = "alone"
    UNCACHED = "without the cache"


# The tokens that the last `generate` case chose for each model. `--record` saves the logits that follow them.
CHOSEN_TOKENS: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()


def name_of(step: int, prompt: int, way: Way) -> str:
    return f"step {step + 1} of prompt {prompt + 1}, {way.value}"


@dataclass(frozen=True, eq=False)
class Decoding(Model):
    """Its inputs are a padded batch and the `tokens` to go on with. Without those it chooses its own, and returns them.

    Each step's logits are less their mean. A softmax ignores that, and in GPT-2 it is thirty times their spread.
    """

    steps: int = 0
    way: Way = Way.BATCH
    stands_for: tuple[Way, ...] = ()  # makes it the reference of those ways, with its results under their names
    spare: int = 0  # pads that a prompt gets even when it is alone
    at_each_step: Callable[[], None] = lambda: None  # on the target

    @classmethod
    def of(cls, model: Model, batch: Batch, steps: int) -> "Decoding":
        return cls.like(model, given=Arguments((), batch), feed=None, steps=steps)

    def but(self, **changes: Any) -> "Decoding":
        return replace(self, **changes)

    def forced_to(self, tokens: Tensor) -> "Decoding":
        return self.but(given=Arguments((), self.given.kwargs | {TOKENS: tokens}))

    def as_reference(self, *ways: Way) -> "Decoding":
        """One pass over each prompt and its tokens. It shares no cache, padding or attention kernel with the others."""
        return self.but(way=Way.UNCACHED, stands_for=ways)

    def results(self, module: Any, inputs: Arguments) -> dict[str, Tensor]:
        batch = dict(inputs.kwargs)
        tokens = batch.pop(TOKENS, None)
        self._restore_tables(module)
        if is_trusted():
            self._choose_attention(module, batch)
        parts = [batch] if self.way is Way.BATCH else _each_alone(module, batch, self.spare)
        forced = [None] * len(parts) if tokens is None else tokens[:, : self.steps].chunk(len(parts))
        run = _in_one_pass if self.way is Way.UNCACHED else self._decoded
        logits, chosen = zip(*(run(module, *pair) for pair in zip(parts, forced, strict=True)), strict=True)
        rows = [row for some in logits for row in some]
        return ({TOKENS: torch.cat(chosen)} if tokens is None else {}) | {
            name_of(step, prompt, way): row[step]
            for step in range(self.steps)
            for prompt, row in enumerate(rows)
            for way in self.stands_for or (self.way,)
        }

    def _decoded(self, module: Any, batch: Batch, tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """Through `generate` itself, since that is where the cache, the mask and the positions are kept up."""
        import transformers

        seen: list[Tensor] = []

        def note(_: Tensor, scores: Tensor) -> Tensor:
            if not is_trusted():
                self.at_each_step()
            seen.append(scores)
            return scores if tokens is None else torch.zeros_like(scores).scatter(1, tokens[:, len(seen) - 1, None], 1)

        # Not the checkpoint's settings, which may sample, search beams, ban tokens or stop at the first step.
        module.generation_config = transformers.GenerationConfig(
            max_new_tokens=self.steps,
            do_sample=False,
            use_cache=True,
            pad_token_id=pad_token(module),
            decoder_start_token_id=start_token(module) if module.config.is_encoder_decoder else None,
            cache_implementation=getattr(module.generation_config, "cache_implementation", None),
            disable_compile=True,
        )
        # Whisper's own `generate` transcribes: it detects the language, cuts the sound up and tries again.
        generate = type(module).generate if "input_ids" in batch else transformers.GenerationMixin.generate
        sequences = generate(module, **batch, logits_processor=transformers.LogitsProcessorList([note]))
        if len(seen) != self.steps:
            raise ValueError(f"model {self.name!r} has a `generate` that took {len(seen)} steps, not {self.steps}")
        return _centred(torch.stack(seen, 1)), sequences[:, -self.steps :]

    def _restore_tables(self, module: nn.Module) -> None:
        """`from_pretrained` leaves rotary frequencies in float32 whatever the dtype. A cast of the model does not."""
        with without_function_modes(), without_dispatch_modes():  # the reference's would widen every weight
            saved = self.held.state_dict().keys()
            narrow = self.dtype is not torch.float32  # otherwise only its name tells such a table from any other
        with trusted(), without_dispatch_modes():
            for name, table in self.held.named_buffers():
                if table.dtype is torch.float32 and name not in saved and (narrow or "freq" in name):
                    owner, _, attribute = name.rpartition(".")
                    cast = module.get_buffer(name)
                    dtype = torch.promote_types(cast.dtype, torch.float32)
                    setattr(module.get_submodule(owner), attribute, table.to(cast.device, dtype, copy=True))

    def _choose_attention(self, module: Any, batch: Batch) -> None:
        """In float64. `eager` is the model's own definition of attention, and FlashAttention has no CPU kernel."""
        if not hasattr(module, "set_attn_implementation"):  # before transformers 4.54 it is fixed when it is built
            return
        own = str(module.config._attn_implementation)
        short = "input_ids" in batch and batch["input_ids"].shape[1] <= EAGER_UP_TO
        # transformers knowingly leaves Gemma 2's cap on the scores out of `sdpa`.
        differs = own == "sdpa" and getattr(module.config, "attn_logit_softcapping", None)
        if any(word in own for word in ("flash", "flex", "/")) or (self.stands_for and short and not differs):
            module.set_attn_implementation("eager")


def _each_alone(module: Any, batch: Batch, spare: int) -> list[Batch]:
    if "input_ids" not in batch:
        return [{name: tensor[row, None] for name, tensor in batch.items()} for row in range(len(batch[min(batch)]))]
    device = batch["input_ids"].device
    alone = (padded([prompt], pad_token(module), is_causal(module), spare) for prompt in unpadded(batch))
    return [{name: tensor.to(device) for name, tensor in one.items()} for one in alone]


@trusted()
def unpadded(batch: Batch) -> list[list[int]]:
    ids = batch["input_ids"].cpu()
    mask = batch[MASK].cpu().bool() if MASK in batch else torch.ones_like(ids, dtype=torch.bool)
    return [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]


def _in_one_pass(module: Any, prompt: Batch, tokens: Any) -> tuple[Tensor, Tensor]:
    steps = tokens.shape[1]
    if module.config.is_encoder_decoder:
        start = torch.full_like(tokens[:, :1], start_token(module))
        prompt = prompt | {"decoder_input_ids": torch.cat([start, tokens[:, :-1]], 1)}
    else:
        ids = torch.cat([prompt["input_ids"], tokens[:, :-1]], 1)
        prompt = {"input_ids": ids, MASK: torch.ones_like(ids)}
    last = dict.fromkeys(accepted(module) & {"logits_to_keep", "num_logits_to_keep"}, steps)
    logits = module(**prompt, **last, use_cache=False, return_dict=True).logits
    usable = logits.shape[1] == steps and not logits.is_inference()  # else it holds more, or cannot be written
    return _centred(logits if usable else logits[:, -steps:].clone()), tokens


def _centred(logits: Tensor) -> Tensor:
    """In place, and a step at a time, as the logits are most of what a small model's case holds."""
    with trusted(), without_dispatch_modes():
        logits = logits.float()
        logits.masked_fill_(logits < BANNED, -torch.inf)
        means = [step.nan_to_num(0, 0, 0).mean(-1, keepdim=True) for step in logits.unbind(1)]
        return logits.sub_(torch.stack(means, 1))
