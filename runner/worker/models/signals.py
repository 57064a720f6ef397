"""Seeded pictures and sounds for a model of transformers, in the size and the range that its processor gives."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A picture has this many pixels a side if neither the config nor the processor says.
DEFAULT_EDGE = 224
# A model that takes any size gets at most this many: a detector's own 800 would make its reference slow.
MAX_FREE_EDGE = 256
RATE, SECONDS = 16000, 1
# A model that takes any number of frames of audio features gets this many.
FRAMES = 100


def pictures(config: Any, processor: dict[str, Any], count: int, generator: torch.Generator) -> Tensor:
    """Returns smooth patches of colour with some noise. `processor` has the image processor's settings, or is empty."""
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    channels, frames = getattr(config, "num_channels", 3), getattr(config, "num_frames", None)
    size = _size(config, processor)
    patches = torch.rand(count * (frames or 1), channels, 7, 7, generator=generator)
    smooth = functional.interpolate(patches, size, mode="bilinear")
    values = 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=generator)
    if processor.get("do_normalize", True):
        mean, spread = (torch.tensor(processor.get(key) or 0.5).view(-1, 1, 1) for key in ("image_mean", "image_std"))
        values = (values - mean) / spread
    return values.unflatten(0, (count, frames)) if frames else values


def _size(config: Any, processor: dict[str, Any]) -> list[int]:
    own = getattr(config, "image_size", None)
    size = (processor.get("do_center_crop", True) and processor.get("crop_size")) or processor.get("size")
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    if isinstance(size, int) and not own:
        size = min(size, MAX_FREE_EDGE)
    size = size or own or DEFAULT_EDGE
    return [size, size] if isinstance(size, int) else list(size)


def sounds(config: Any, extractor: Any, name: str, count: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Returns clips of one length, from the feature extractor or, without one, in the shape that the config implies."""
    if extractor is not None:
        rate = extractor.sampling_rate
        features = extractor(list(_hums(count, rate, generator).numpy()), sampling_rate=rate, return_tensors="pt")
        return {key: value.float() if value.is_floating_point() else value for key, value in features.items()}
    config = getattr(config, "encoder", None) or config
    if shape := _shape_of_features(config):
        return {name: torch.randn(count, *shape, generator=generator) / 2}
    clips = _hums(count, RATE, generator)
    channels = getattr(config, "audio_channels", None)
    return {name: clips.unsqueeze(1).repeat(1, channels, 1) if channels else clips / clips.std()}


def _shape_of_features(config: Any) -> tuple[int, int] | None:
    """Returns the shape of one clip's features, or None for a model that takes the waveform itself."""
    if bins := getattr(config, "num_mel_bins", None):
        if positions := getattr(config, "max_source_positions", None):
            return bins, 2 * positions  # as in Whisper, whose convolutions halve the frames
        return getattr(config, "max_length", None) or FRAMES, bins
    width = getattr(config, "input_feat_per_channel", None) or getattr(config, "feature_projection_input_dim", None)
    return (FRAMES, width) if width else None


def _hums(count: int, rate: int, generator: torch.Generator) -> Tensor:
    """Returns a rising tone with the overtones of a voice, which swells and fades, over a little noise."""
    time = torch.arange(SECONDS * rate) / rate
    phase = 2 * math.pi * (100 + 120 * torch.rand(count, 1, generator=generator)) * (time + 0.2 * time**2)
    tone = torch.stack([(overtone * phase).sin() / overtone for overtone in range(1, 12)]).sum(0)
    return 0.2 * tone * (3 * math.pi * time).sin().square() + 0.01 * torch.randn(tone.shape, generator=generator)
