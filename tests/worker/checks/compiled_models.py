"""Small models for the tests of `compile`. Each takes a [4, 8] tensor first."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        return self.out(torch.tanh(x + self.shift))


class Kinked(Plain):
    """A model whose ReLU gets exact zeros, which any rounding may move to either side."""

    def forward(self, x):
        return self.out(torch.relu(x * (x.abs() > 1) + self.shift))


class Rounded(Plain):
    """A model whose ReLU gets zeros in float32, and values just above zero in float64."""

    def forward(self, x):
        return self.out(torch.relu((self.shift + 1 + 1e-9 * x.abs()).log() + x * (x.abs() > 1)))


class Broken(Plain):
    def forward(self, x):
        x = x + self.shift
        torch._dynamo.graph_break()
        return self.out(x)


class Scheduled(Plain):
    def forward(self, x, level, axis):
        return torch.softmax(super().forward(x), axis) * level


class Fixed(Plain):
    def forward(self, x):
        return super().forward(x.view(32)[:8])


class Averaging(Plain):
    """A model with state of each kind, of which only the count reaches the output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(8))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.average.copy_(torch.lerp(self.average, (x + self.shift).mean(0), 0.3))
        return super().forward(x) * self.calls


class Overwriting(Plain):
    def forward(self, x):
        y = super().forward(x)
        x.copy_(torch.sin(x))
        return y


class Picking(Plain):
    def forward(self, x):
        return torch.argmax(super().forward(x), -1)


class Tying(Plain):
    def forward(self, x):
        return torch.argmax(x * 0 + self.shift + 1, -1), super().forward(x)


class TwoHeads(Plain):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 2)

    def forward(self, x):
        return super().forward(x), self.other(x)


class Slope(Plain):
    def forward(self, x):
        return self.out(torch.func.grad(lambda y: (y * y.roll(1, 1)).abs().sum())(x) + self.shift).relu()


class Overflowing(Plain):
    def forward(self, x):
        return self.out((x + self.shift) * 1e6) / 1e6


class IllConditioned(Plain):
    def forward(self, x):
        return torch.sin(super().forward(x) * 200)


class Dropping(nn.Module):
    def __init__(self, how="module", rate=0.2):
        super().__init__()
        self.first, self.drop, self.out, self.how = nn.Linear(8, 64), nn.Dropout(rate), nn.Linear(64, 32), how

    def forward(self, x):
        if self.how == "checkpoint":
            return checkpoint(lambda x: self.out(self.drop(self.first(x).relu())), x, use_reentrant=False)
        hidden = self.first(x).relu()
        if self.how == "detached":
            hidden = hidden + (hidden * 3).detach()
        if self.how in ("literal", "always"):
            return self.out(functional.dropout(hidden, 0.2, self.training or self.how == "always"))
        return self.out(self.drop(hidden))


class Attention(nn.Module):
    """Inductor has a pattern that takes this permute for a transpose, and the shapes fit with eight of each."""

    def __init__(self, permute):
        super().__init__()
        self.parts, self.permute = nn.ModuleList(nn.Linear(8, 64) for _ in range(3)), permute

    def forward(self, x):
        query, key, value = (part(x).unflatten(-1, (8, 8)) for part in self.parts)
        key = key.permute(0, 2, 3, 1) if self.permute else key.transpose(1, 2).transpose(-2, -1)
        return (query.transpose(1, 2) @ key * 0.25).softmax(-1) @ value.transpose(1, 2)


class FullPrecisionHead(Plain):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.out((x + self.shift) * 1e5) / 1e5
