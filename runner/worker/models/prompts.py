"""Token ids for a model of transformers: the suite's prompts, or ours, through the checkpoint's tokenizer."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

SHORT = ("Translate to German: The old harbour is quiet in the early morning.", "The capital of France is")
STORY = (
    "The keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in her book.",
    "A supply boat came on the first Monday of each month with oil, flour, letters and a newspaper.",
    "Her brother, who mended nets in the village, thought that nobody should live so far from a baker.",
    "In the winter of the great storm the waves broke two windows, but the lamp did not go out.",
    "She counted the ships that passed, and could tell most of them by the sound of their engines.",
    "When the inspector asked why the brass was so bright, she said that there was little else to do.",
    "Gulls nested under the gallery in spring, and a grey seal slept on the landing at low tide.",
)
# Where there is no tokenizer, the two short prompts are random ids of these lengths.
RANDOM_LENGTHS = (16, 7)
# The long prompt has this many tokens: bf16 holds integers only up to 256, and many tables and tiles end at 512.
LONG = 600
CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
Tokens = list[int]


def context_of(config: Any, decoder: bool = False) -> int | None:
    """Returns the most positions that the model takes, or None if it has no limit."""
    part = getattr(config, "decoder" if decoder else "encoder", None) or getattr(config, "text_config", None) or config
    keys = CONTEXT_KEYS if decoder else CONTEXT_KEYS[1:]
    limit = next(filter(None, (getattr(part, key, None) for key in keys)), None)
    return limit if isinstance(limit, int) and limit > 0 else None


def tokenised(tokenizer: Any, prompt: str, chat: bool = False) -> Tokens:
    if chat:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("`chat: true` needs a chat template, and this model's tokenizer has none")
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return list(tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"])


def written(tokenizer: Any, chat: bool, long: bool) -> list[Tokens]:
    """Returns the default prompts. The long one never repeats a stretch of tokens, so that each position matters."""
    prompts = [tokenised(tokenizer, prompt, chat) for prompt in SHORT]
    if long:
        days = (f"Day {day}. {line}" for day, line in enumerate(islice(cycle(STORY), LONG // 15), 1))
        prompts[0] = shortened(tokenised(tokenizer, " ".join(days) + " On the last day", chat), LONG)
    return prompts


def drawn(config: Any, vocabulary: int, lengths: Sequence[int], generator: torch.Generator) -> list[Tokens]:
    """Returns prompts of random ids. None is special, as a model may take those for padding or for an image's place."""
    settings = vars(config) | vars(getattr(config, "text_config", None) or config)
    special = [value for key, value in settings.items() if key.endswith(("token_id", "token_index"))]
    taken = torch.tensor([i for ids in special for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int])
    every = torch.arange(vocabulary)
    ordinary = every[~torch.isin(every, taken)]
    prompts = [ordinary[torch.randint(len(ordinary), [length], generator=generator)].tolist() for length in lengths]
    end = settings.get("eos_token_id")
    if config.is_encoder_decoder and type(end) is int and end < vocabulary:  # a classifier on it reads this position
        return [[*prompt[:-1], end] for prompt in prompts]
    return prompts


def shortened(tokens: Tokens, room: int | None) -> Tokens:
    """Cuts a prompt to `room` tokens by removing its middle, since the special tokens are at the ends."""
    if room is None or len(tokens) <= room:
        return tokens
    return tokens[: room - room // 2] + tokens[len(tokens) - room // 2 :]


def padded(prompts: Sequence[Tokens], pad: int, left: bool, spare: int = 0) -> dict[str, Tensor]:
    """Returns the prompts as one batch with its mask. Even the longest prompt gets `spare` pads."""
    width = max(map(len, prompts)) + spare

    def rows(lists: Sequence[Tokens], filler: int) -> Tensor:
        gaps = [[filler] * (width - len(row)) for row in lists]
        return torch.tensor([gap + row if left else row + gap for gap, row in zip(gaps, lists, strict=True)])

    return {"input_ids": rows(prompts, pad), "attention_mask": rows([[1] * len(row) for row in prompts], 0)}
