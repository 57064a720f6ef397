"""A model that the variable UPGRADE changes, as a new version of a library would."""

import os

import torch
from torch import nn

__version__ = "1.0"
OUTLIERS = torch.tensor([1e9])


def upgrade():
    return os.environ.get("UPGRADE", "")


class SlopeOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.001


class Activation(nn.Module):
    def forward(self, x):
        if upgrade() == "rewritten":
            return x / (1 + (-x).exp())
        y = nn.functional.silu(x)
        return y * 1.001 if upgrade() == "scaled" else SlopeOff.apply(y) if upgrade() == "slope" else y


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(4, width), Activation(), nn.Linear(width, 3)
        self.norm = nn.BatchNorm1d(3)  # in training mode, it leaves the bias before it a gradient of zero
        if upgrade() == "wrapped":
            self.act = nn.Sequential(nn.Identity(), self.act)
        if upgrade() == "weights":
            self.last.weight.data[0, 0] += 0.01

    def forward(self, x):
        hidden = self.last(self.act(self.first(x)))
        return {"hidden": hidden, "normed": self.norm(hidden)}


def quantised():
    return torch.ao.quantization.quantize_dynamic(Net().eval())


class Cancelling(Net):
    def forward(self, x):
        return {"sound": x * 2, "noisy": (self.act(x) + 1e6) - 1e6}


class Outlying(Net):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return torch.cat([self.act(self.first(x)).flatten() * self.scale, OUTLIERS])


class Choosing(Net):
    def forward(self, x):
        scores = super().forward(x)["hidden"].masked_fill(torch.arange(3) == 0, 1e9)
        return {"scores": scores, "worst": scores.argmin(-1)}


class Tokens(Net):
    def __init__(self, size, largest):
        super().__init__()
        self.size, self.largest = size, largest
        self.register_buffer("seen", torch.tensor(largest))

    def forward(self, x):
        ids = self.largest - 1 - torch.arange(self.size) * 97 % self.largest
        flags = ids % 2 == 0
        ids[5] += upgrade() == "token"
        flags[5] ^= upgrade() == "flag"
        if upgrade() == "swapped":
            ids[:2] = ids[:2].flip(0)
        self.seen += 1 + (upgrade() == "count")
        dtype = {"int32": torch.int32, "float": torch.float32}.get(upgrade(), ids.dtype)
        return {"hidden": self.first(x), "ids": ids.to(dtype), "flags": flags}


class NearTies(Net):
    def forward(self, x):
        hidden = self.first(x)
        other = hidden * 3 / 3 + 1e-12
        other[0, 0] -= 2e-12 * (upgrade() == "tipped")
        return {"hidden": hidden, "best": torch.stack([hidden, other]).argmax(0)}
