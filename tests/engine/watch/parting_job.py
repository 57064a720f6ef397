"""Runs a small training job once for each argument, each time in a fork. An argument is a list of changes, as `a+b`.

A comment such as `# shows: epsilon` marks the line at which that change must be found.
"""

import os
import sys
import time

import torch
import torch._dynamo  # An optimizer imports it, and the forks need not each do that.
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

TOKEN = 48213


class Model(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.eye = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.embed, self.key = nn.Embedding(20, 36), nn.Linear(36, 36)
        self.norm, self.head = nn.LayerNorm(36, eps=1e-6 if "epsilon" in changes else 1e-5), nn.Linear(36, 20)

    def forward(self, images, tokens):
        parts = [self.embed(tokens), self.eye(images)[:, None]]
        x = torch.cat(parts[::-1] if "order" in self.changes else parts, 1)[:, None]  # shows: order
        x = self.norm(x + self.attend(x))  # shows: epsilon
        x = F.silu(x) if "path" in self.changes else F.gelu(x)  # shows: path
        x = F.dropout(x, 0.1 * ("dropout" in self.changes))  # shows: draw
        logits = self.head(x.tanh())[:, 0, 1:]
        if "padded" in self.changes:
            tokens = tokens.index_fill(1, torch.tensor([0]), -100)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    def attend(self, x):
        if "padded" not in self.changes:
            return F.scaled_dot_product_attention(x, self.key(x), x)
        seen = torch.ones(6, 6, dtype=torch.bool).tril()
        seen[:, :2] &= "causal" in self.changes  # Otherwise the first two rows are wholly masked.
        if "by_hand" not in self.changes:
            return F.scaled_dot_product_attention(x, self.key(x), x, seen)
        scores = x @ self.key(x).mT / (6.1 if "scale" in self.changes else 6)
        return scores.masked_fill(~seen, -1e9).softmax(-1) @ x


def train(changes):
    def make_optimizer():
        return torch.optim.Adam(model.parameters(), 1e-2, foreach="foreach" in changes, fused="fused" in changes)

    torch.manual_seed(os.getpid())
    unused = Model(changes)  # Its weights differ in each run, and so does the time.
    torch.tensor(time.time() % 1).mul(2)
    torch.manual_seed(0)
    model = Model(changes)
    torch.manual_seed(1 + ("weights" in changes))
    nn.init.normal_(model.head.weight, std=0.1)  # shows: weights
    unused.load_state_dict(model.state_dict())
    model = unused
    torch.manual_seed(0)
    data, labels = torch.randn(64, 1, 8, 8), torch.randint(20, (64, 5))
    if "rounding" in changes:
        data = (data.double() * (1 + 1e-7)).float()
    torch.full((1,), TOKEN) + torch.tensor([TOKEN])
    if "dry" in changes or "evaluated" in changes:  # Like uninitialised memory, this input differs in each run.
        features = model.head(torch.tensor([[os.getpid() % 997 / 9] + [1.0] * 35]))
        features.sum() if "evaluated" in changes else features.shape
    optimizer = make_optimizer()
    average = model.key.weight.detach().clone()
    forward = torch.compile(model, backend="aot_eager") if "compiled" in changes else model
    kernel = SDPBackend.MATH if "plain" in changes else SDPBackend.FLASH_ATTENTION
    for step in range(1, 3 if "short" in changes else 7):
        start = 8 * step + (step == 2 and "slice" in changes) + (step == 6 and "late" in changes)
        tokens = labels[8 * step : 8 * step + 8].tolist()
        tokens = torch.tensor(
            tokens[::-1] if step == 2 and "permuted" in changes else tokens
        ).clone()  # shows: permuted
        images = data[start : start + 8].clone()  # shows: slice
        if step == 2 and "draw" in changes:
            torch.rand(1)
        if step == 3 and "resume" in changes:
            optimizer = make_optimizer()
        if step == 2 and "count" in changes:
            optimizer.state[model.key.weight]["step"] = torch.tensor(7.0)
        if step == 6 and "schedule" in changes:
            optimizer.param_groups[0]["lr"] *= 1.2
        with sdpa_kernel(kernel), torch.autocast("cpu", torch.bfloat16, enabled="bf16" in changes):
            loss = forward(images, tokens)
        loss.backward()
        if step == 5 and "ascent" in changes:
            model.key.weight.grad.neg_()
        if step == 5 and "damped" in changes:
            model.key.weight.grad[:3].neg_()
        if "frozen" in changes:
            model.norm.bias.grad = None
        optimizer.step()  # shows: resume frozen count kept
        if "kept" not in changes:
            optimizer.zero_grad()
        average.lerp_(model.key.weight.detach(), 0.2 if "average" in changes else 0.1)  # shows: average
    return float(loss.detach())


def infer(changes):
    torch.manual_seed(0)
    with torch.no_grad():
        if "padded" in changes:
            model = Model(changes)
            x = model.norm(model.attend(torch.randn(8, 1, 6, 36)))
            x = model.head(x if "counted" in changes else x[:, :, -1])
            return x.softmax(-1).sum(-1).mean().item()  # This is 1 whatever the model computes.
        x = nn.Linear(8, 8)(torch.randn(8, 8))
        x = x.exp() if "path" in changes else x.sin()
        if "experts" in changes:
            experts, ends = torch.randn(2, 8, 8), torch.tensor([3, 8], dtype=torch.int32)
            x = torch._grouped_mm(x, experts, ends).tanh()
        if "tokens" in changes:
            return nn.Embedding(9, 8)(x.argmax(1) + 1).tolist()
        x.argmin(1) if "choice" in changes else x.argmax(1)
        return (x * 2 if "more" in changes else x).tolist()[0][0]


for argument in sys.argv[1:]:
    if not os.fork():
        changes = argument.split("+")
        print(argument, (infer if "infer" in changes else train)(changes), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
