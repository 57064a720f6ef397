"""Trains a model of images and their captions. Each word on the command line changes one thing about it.

A comment such as `# shows: epsilon` marks the line at which that change must be found.
"""

import random
import sys

import torch
from common import DEVICE, print_digest
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

CHANGES = set(sys.argv[1:])
WIDTH, LENGTH, BATCH, STEPS = 64, 12, 16, 14
WORDS = [f"word{number}" for number in range(200)]
VOCABULARY = {word: at for at, word in enumerate(set(WORDS) if "set" in CHANGES else WORDS)}


class Samples:
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        own = random.Random(index)
        image = torch.tensor([own.gauss(0, 1) for _ in range(3 * 16 * 16)]).view(3, 16, 16)
        brightness = (random.Random() if "worker" in CHANGES else own).uniform(0.9, 1.1)
        return image * brightness, torch.tensor([VOCABULARY[own.choice(WORDS)] for _ in range(LENGTH + 1)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6 if "epsilon" in CHANGES else 1e-5)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)  # shows: epsilon
        heads = [layer(normed).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.up(x)
        hidden = F.silu(hidden) if "path" in CHANGES else F.gelu(hidden)  # shows: path
        hidden = F.dropout(hidden, 0.1 if "dropout" in CHANGES else 0)  # shows: draw
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(4))
        self.project, self.embed = nn.Linear(16 * 4 * 4, WIDTH), nn.Embedding(len(WORDS), WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, len(WORDS))

    def forward(self, images, tokens):
        seen = self.project(self.eye(images).flatten(1))  # shows: tf32
        logits = self.head(self.blocks(self.embed(tokens[:, :-1]) + seen[:, None]).tanh())  # shows: kernel
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make_optimizer():
    return torch.optim.AdamW(model.parameters(), 1e-3, foreach="foreach" in CHANGES, fused="fused" in CHANGES)


torch.backends.cuda.matmul.allow_tf32 = "tf32" in CHANGES
torch.manual_seed(0)
model = Model()
generator = torch.Generator().manual_seed(2 if "weights" in CHANGES else 1)
nn.init.normal_(model.head.weight, std=0.02, generator=generator)  # shows: weights
model.to(DEVICE)
optimizer = make_optimizer()
forward = torch.compile(model) if "compiled" in CHANGES else model
attention = (
    [SDPBackend.MATH]
    if "plain" in CHANGES
    else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
)
for step, (images, tokens) in enumerate(DataLoader(Samples(), BATCH, num_workers=1), 1):
    if step == 3 and "permuted" in CHANGES:
        images, tokens = (torch.tensor(batch.tolist()[::-1]) for batch in (images, tokens))
    if step == 4 and "draw" in CHANGES:
        torch.rand(1, device=DEVICE)
    if step == 6:  # The job is resumed from a checkpoint.
        saved, optimizer = optimizer.state_dict(), make_optimizer()
        if "resume" not in CHANGES:
            optimizer.load_state_dict(saved)
    images = images.to(DEVICE, copy=True)  # shows: permuted worker
    tokens = tokens.to(DEVICE, copy=True)  # shows: set
    with sdpa_kernel(attention), torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in CHANGES):
        loss = forward(images, tokens)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.param_groups[0]["lr"] = 1e-3 * min(step / (9 if "schedule" in CHANGES and step > 4 else 8), 1)
    optimizer.step()  # shows: resume schedule
    optimizer.zero_grad()
print_digest(model.state_dict().values())
