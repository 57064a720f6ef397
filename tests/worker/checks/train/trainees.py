"""Models that make a training check hard, each in its own way."""

import torch
from torch import nn


class Attention(nn.Module):
    """The key's bias has no gradient in exact arithmetic."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, states):
        return (self.query(states) @ self.key(states).mT).softmax(-1) @ self.value(states)


class Adapter(nn.Module):
    """The base is frozen, `down` gets a gradient only once `up` has left zero, and `gate` never does."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.gate = nn.Parameter(torch.ones(8))
        nn.init.zeros_(self.up.weight)

    def forward(self, states):
        return self.base(states) + self.up(self.down(states)) + 0 * self.gate


class SpareHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, states):
        return self.body(states)


class Tied(nn.Module):
    """Takes tokens, masks a logit with -inf, and also returns a scalar."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.embedding(tokens).relu())
        masked = logits.masked_fill(torch.arange(16, device=logits.device) == 3, -torch.inf)
        return {"logits": masked, "penalty": logits.square().mean()}


class Sensitive(nn.Module):
    """Its weights are so small that a step of 1e-4 overshoots."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) * 1e-6)

    def forward(self, states):
        return states @ self.weight


class Stateful(nn.Module):
    """Its forward pass replaces a buffer, counts its calls, and sets a weight from the first batch."""

    def __init__(self):
        super().__init__()
        self.scale, self.layer, self.calls = nn.Parameter(torch.ones(8)), nn.Linear(8, 8), 0
        self.register_buffer("recent", torch.zeros(8))

    def forward(self, states):
        if not self.calls:
            self.scale.data.copy_(1 / states.std((0, 1)))
        self.calls += 1
        result = self.layer(states * self.scale) + self.recent.abs()
        self.recent = self.recent + states.mean((0, 1))
        return result


class Greedy(nn.Module):
    """Few weights, and an activation of `elements` floats."""

    def __init__(self, elements):
        super().__init__()
        self.weight, self.elements = nn.Parameter(torch.ones(1)), elements

    def forward(self, states):
        return (self.weight * torch.ones(self.elements, device=states.device)).sum() + states


def described(name, inputs=({"shape": [2, 4, 8]},), **more):
    """Returns the arguments of `run_check` for a model of this module, or for `torch.nn:NAME`."""
    reference = name if ":" in name else f"tests.worker.checks.train.trainees:{name}"
    return {"model": "own", "models": {"own": {"import": reference, "inputs": list(inputs), **more}}}


TOKENS = [{"shape": [2, 6], "int": [0, 16]}]
