"""Makes inputs for a Hugging Face model whose suite gives none, from its prompts, its config and its processor."""

import inspect
import json
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.worker.models import prompts, signals
from runner.worker.models.inputs import Arguments
from runner.worker.models.prompts import Tokens

HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
SOUNDS = ("input_features", "input_values")
DECODER_TOKENS = 8


def is_transformers(module: nn.Module) -> bool:
    return "transformers.modeling_utils" in sys.modules and isinstance(
        module, sys.modules["transformers.modeling_utils"].PreTrainedModel
    )


def accepted(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def is_causal(module: Any) -> bool:
    return bool(module.can_generate()) and not module.config.is_encoder_decoder


def pad_token(module: Any) -> int:
    """Returns the id to pad with. Pads are masked, but some models find the end of a prompt by their config's id."""
    config = getattr(module.config, "text_config", None) or module.config
    named = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((token for token in named if type(token) is int and 0 <= token < vocabulary(module)), 0)


def start_token(module: Any) -> int:
    """Returns the token that the decoder of an encoder-decoder reads first."""
    configs = (getattr(module, "generation_config", None), module.config)
    named = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in named if type(token) is int and token < vocabulary(module)), pad_token(module))


def vocabulary(module: Any) -> int:
    parts = (getattr(module.config, name, None) for name in ("text_config", "decoder"))
    sizes = (getattr(config, "vocab_size", None) for config in (*parts, module.config))
    return next(filter(None, sizes), None) or len(module.get_input_embeddings().weight)


class Feed:
    """Makes a model's inputs when they are first needed, so a check that runs nothing fetches no tokenizer."""

    def __init__(self, module: Any, spec: dict[str, Any], seed: int) -> None:
        self._module, self._seed, self._name = module, seed, spec["name"]
        self.chat = spec.get("chat", False)
        self._source = spec.get("huggingface") or module.name_or_path
        given = spec["args"] if "huggingface" in spec and isinstance(spec["args"], dict) else {}
        self._options = {key: given[key] for key in HUB_OPTIONS if key in given}
        self.prompts: list[str] = spec.get("prompts", [])

    @classmethod
    def of(cls, module: nn.Module, spec: dict[str, Any], seed: int) -> "Feed | None":
        if "inputs" not in spec and is_transformers(module):
            return cls(module, spec, seed)
        if "prompts" in spec:
            raise ValueError(f"`prompts` are for a model of transformers; give model {spec['name']!r} `inputs` instead")
        return None

    def load(self) -> None:
        """Loads the tokenizer now, if the model reads text."""
        if self._main == "input_ids":
            _ = self.tokenizer

    def inputs(self, draw: int = 0) -> Arguments:
        """Returns inputs for a forward pass. Each `draw` has new values in the same shapes, but given prompts stay."""
        module, generator = self._module, self._generator(draw)
        made = self._main_input(generator, 0, False, shuffled=draw > 0)
        takes = accepted(module)
        if is_causal(module) and "attention_mask" in made and "position_ids" in takes:
            made["position_ids"] = (made["attention_mask"].cumsum(1) - 1).clamp(min=0)
        if {"input_ids", "pixel_values"} <= takes and (self._main == "pixel_values" or not module.can_generate()):
            made = self._text(generator, 0, False, draw > 0) | self._pictures(generator)  # it takes text and pictures
        if module.config.is_encoder_decoder and "decoder_input_ids" in takes and self._needs_a_target():
            length = min(DECODER_TOKENS, prompts.context_of(module.config, decoder=True) or DECODER_TOKENS)
            rows = prompts.drawn(
                module.config, vocabulary(module), [length] * len(next(iter(made.values()))), generator
            )
            made["decoder_input_ids"] = torch.tensor([[start_token(module), *row[:-1]] for row in rows])
        if type(module).__name__.endswith("ForMultipleChoice"):  # the rows are the choices of one question
            made = {name: tensor.unsqueeze(0) for name, tensor in made.items()}
        if lacking := [name for name in _required(module) if name not in made]:
            raise self._needs_inputs(lacking)
        return Arguments((), {name: tensor for name, tensor in made.items() if name in takes or name == self._main})

    def to_continue(self, new_tokens: int) -> dict[str, Tensor]:
        """Returns inputs for generation. If the suite gives no prompts, one of the default ones is long."""
        return self._main_input(self._generator(0), new_tokens if is_causal(self._module) else 0, True)

    def without_padding(self, outputs: dict[str, Tensor], inputs: Arguments) -> dict[str, Tensor]:
        """Zeroes the outputs at pads. A pad on the left attends to nothing, and healthy kernels differ there."""
        mask = inputs.kwargs.get("attention_mask")
        if mask is None or not is_causal(self._module):
            return outputs
        pads = (mask == 0).unsqueeze(-1)
        return {
            name: tensor.masked_fill(pads.to(tensor.device), 0)
            if tensor.ndim == 3 and tensor.shape[:2] == mask.shape
            else tensor
            for name, tensor in outputs.items()
        }

    @cached_property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or None if it has none: transformers would make up an empty one."""
        if not any(map(self._file, TOKENIZER_FILES)):
            return None
        import transformers

        try:
            return transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False, **self._options)
        except Exception as error:
            if self.prompts:
                raise ValueError(f"the tokenizer of model {self._name!r} cannot be loaded: {error}") from None
            return None  # as when it needs a package that is not installed; random ids test the device as well

    @property
    def _main(self) -> str:
        return str(self._module.main_input_name)

    def _generator(self, draw: int) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed + 7919 * draw + 0x9E3779B9)

    def _main_input(
        self, generator: torch.Generator, reserved: int, long: bool, shuffled: bool = False
    ) -> dict[str, Tensor]:
        if self._main == "input_ids" or (self.prompts and "input_ids" in accepted(self._module)):
            return self._text(generator, reserved, long, shuffled)
        if self.prompts:
            raise ValueError(f"model {self._name!r} takes {self._main} and no text, so remove its `prompts`")
        if self._main == "pixel_values":
            return self._pictures(generator)
        if self._main in SOUNDS:
            return signals.sounds(self._module.config, self._extractor, self._main, 2 if long else 1, generator)
        raise self._needs_inputs([self._main])

    def _needs_inputs(self, names: list[str]) -> ValueError:
        return ValueError(
            f"model {self._name!r} takes {', '.join(names)}, and only text, pictures and sound can be made up; "
            f"describe its `inputs`, as in `inputs: {{{names[0]}: {{shape: [2, 8]}}}}`"
        )

    def _text(self, generator: torch.Generator, reserved: int, long: bool, shuffled: bool) -> dict[str, Tensor]:
        """Returns a padded batch of prompts, which leaves `reserved` positions of the context for generated tokens."""
        context = prompts.context_of(self._module.config)
        if context and (offset := getattr(getattr(self._module.base_model, "embeddings", None), "padding_idx", None)):
            context -= offset + 1  # RoBERTa counts its positions from there
        room = None if context is None else context - reserved
        if room is not None and room < 1:
            raise ValueError(f"model {self._name!r} has a context of {context} tokens; ask for fewer `new_tokens`")
        rows = self._given(context, reserved) if self.prompts else self._default(generator, room, long)
        if shuffled and not self.prompts:
            rows = [_shuffled(row, generator) for row in rows]
        if len(rows) > 1 and not _takes_a_batch(self._module):
            if self.prompts:
                raise ValueError(f"model {self._name!r} takes one prompt; for more, give `args: {{pad_token_id: ID}}`")
            rows = rows[:1]
        return prompts.padded(rows, pad_token(self._module), left=is_causal(self._module))

    def _given(self, context: int | None, reserved: int) -> list[Tokens]:
        if self.tokenizer is None:
            raise ValueError(
                f"model {self._name!r} has no tokenizer to read its `prompts`; save one beside it, or remove them"
            )
        rows = [prompts.tokenised(self.tokenizer, prompt, self.chat) for prompt in self.prompts]
        for number, row in enumerate(rows, 1):
            which = f"prompt {number} of model {self._name!r}"
            if not row:
                raise ValueError(f"{which} has no token")
            if max(row) >= (size := vocabulary(self._module)):
                raise ValueError(f"{which} has the token {max(row)}, but the model has only {size}: wrong tokenizer?")
            if context and len(row) + reserved > context:
                more = f" and {reserved} `new_tokens`" if reserved else ""
                raise ValueError(f"{which} has {len(row)} tokens{more}, but the context holds {context}; shorten it")
        return rows

    def _default(self, generator: torch.Generator, room: int | None, long: bool) -> list[Tokens]:
        size = vocabulary(self._module)
        rows = prompts.written(self.tokenizer, self.chat, long) if self.tokenizer is not None else [[]]
        if not all(row and max(row) < size for row in rows):
            lengths = (prompts.LONG, prompts.RANDOM_LENGTHS[1]) if long else prompts.RANDOM_LENGTHS
            rows = prompts.drawn(self._module.config, size, lengths, generator)
        first = prompts.shortened(rows[0], room)
        return [first, prompts.shortened(rows[1], max(len(first) - 2, 1))]  # so that there is some padding

    def _pictures(self, generator: torch.Generator) -> dict[str, Tensor]:
        # Read as settings, since the image processor itself needs Pillow or torchvision.
        settings = self._json("preprocessor_config.json") or self._json("processor_config.json").get("image_processor")
        return {"pixel_values": signals.pictures(self._module.config, settings or {}, 2, generator)}

    def _needs_a_target(self) -> bool:
        """Returns False for a classifier or a question answerer, which makes its decoder's input from the encoder's."""
        return not type(self._module).__name__.endswith(("ForSequenceClassification", "ForQuestionAnswering"))

    @cached_property
    def _extractor(self) -> Any:
        if not (self._file("preprocessor_config.json") or "feature_extractor" in self._json("processor_config.json")):
            return None
        import transformers

        with suppress(ImportError):  # some need torchaudio
            return transformers.AutoFeatureExtractor.from_pretrained(
                self._source, trust_remote_code=False, **self._options
            )

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(Path(path).read_bytes()) if (path := self._file(name)) else {}

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        with suppress(OSError):
            return cached_file(self._source, name, **self._options) if self._source else None
        return None


def _required(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def _takes_a_batch(module: Any) -> bool:
    """Returns False for a classifier on a decoder that has no pad token, by which it finds the end of each row."""
    config = getattr(module.config, "text_config", None) or module.config
    classifies = type(module).__name__.endswith("ForSequenceClassification") and hasattr(module, "score")
    return not classifies or getattr(config, "pad_token_id", None) is not None


def _shuffled(tokens: Tokens, generator: torch.Generator) -> Tokens:
    """Shuffles all tokens but the first and the last, which may be special."""
    inner = tokens[1:-1]
    return [*tokens[:1], *(inner[i] for i in torch.randperm(len(inner), generator=generator)), *tokens[1:][-1:]]
