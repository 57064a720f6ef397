"""Faults of generation, planted in the Python of transformers. Every op stays right on its own inputs.

With `dtype`, a fault strikes only in that one, as if it lay in a path for the device: float64 is then right.
"""

import inspect
from unittest.mock import patch

import torch
import transformers
from torch.nn import functional


def stale_cache(dtype=None, beyond=0):
    """Once the cache is longer than `beyond`, every entry that is added to it repeats the first."""
    healthy = transformers.DynamicCache.update

    def update(self, keys, values, layer, *args, **kwargs):
        if keys.shape[-2] == 1 and dtype in (None, keys.dtype) and self.get_seq_length(layer) > beyond:
            keys, values = vars(self).setdefault("first", {}).setdefault(layer, (keys, values))
        return healthy(self, keys, values, layer, *args, **kwargs)

    return patch.object(transformers.DynamicCache, "update", update)


def _arguments_changed(kind, change, dtype):
    healthy = kind.forward

    def forward(self, *args, **kwargs):
        return healthy(self, *args, **(kwargs | change(self, kwargs) if dtype in (None, self.dtype) else kwargs))

    forward.__signature__ = inspect.signature(healthy)
    return patch.object(kind, "forward", forward)


def wrong_position(kind, dtype=None, change=lambda positions: positions % 512):
    """A new token's position wraps around, as in a table of 512 entries."""

    def changed(_, kwargs):
        positions = kwargs.get("position_ids")
        return {"position_ids": change(positions)} if positions is not None and positions.shape[-1] == 1 else {}

    return _arguments_changed(kind, changed, dtype)


def rounded_position(kind):
    """Positions pass through the model's dtype, which in bf16 cannot count past 256."""

    def changed(module, kwargs):
        positions = kwargs.get("position_ids")
        return {} if positions is None else {"position_ids": positions.to(module.dtype).long()}

    return _arguments_changed(kind, changed, None)


def leaking_pad(kind, dtype=None):
    """The pads are attended to."""

    def changed(_, kwargs):
        mask = kwargs.get("attention_mask")
        return {} if mask is None else {"attention_mask": torch.ones_like(mask)}

    return _arguments_changed(kind, changed, dtype)


def wrong_attention(dtype=None, factor=2.0):
    """The scores are scaled wrongly."""
    healthy = functional.scaled_dot_product_attention

    def attention(query, *args, **kwargs):
        return healthy(query * factor if dtype in (None, query.dtype) else query, *args, **kwargs)

    return patch.object(functional, "scaled_dot_product_attention", attention)
