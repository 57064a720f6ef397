"""Trains one small model after another, each of which enlarges rounding in its own way.

python sensitive.py [bf16] [plain]

`plain` chooses plain attention, a loop over experts, and `foreach` optimizers.
Each model makes 8 steps, at a high learning rate.
"""

import sys

import torch
import transformers
from common import DEVICE, print_digest
from torch import nn
from torch.nn import functional as F

PLAIN, STEPS = "plain" in sys.argv, 8
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 300, "num_hidden_layers": 2}


def language(config):
    config._attn_implementation = "eager" if PLAIN else "sdpa"
    if isinstance(config, transformers.MixtralConfig):
        config._experts_implementation = "eager" if PLAIN else "grouped_mm"
    masked = isinstance(config, transformers.BertConfig)
    model = (transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM).from_config(config)

    def loss():
        tokens = torch.randint(300, (4, 24)).to(DEVICE)
        mask = (torch.arange(24) < torch.tensor([[24], [20], [9], [15]])).long().to(DEVICE)
        return model(tokens, attention_mask=mask, labels=tokens).loss

    return model, loss


def convnet():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 32), nn.Flatten(), nn.Linear(32 * 16, 10))
    labels = torch.randint(10, (16,)).to(DEVICE)
    return model, lambda: F.cross_entropy(model(torch.rand(16, 3, 32, 32).to(DEVICE) + 3), labels)


def regression():
    """Its targets are far from 0 and it is near them, so its residuals cancel."""
    model = nn.Sequential(nn.Linear(8, 64), nn.LeakyReLU(), nn.Linear(64, 1))
    nn.init.constant_(model[2].bias, 1000)
    data = torch.randn(64, 8).to(DEVICE)
    return model, lambda: F.mse_loss(model(data).float(), 1000 + data[:, :1] / 10) + (model(data) - 1000).abs().mean()


def contrastive():
    """Its logits are large, and it keeps only the highest of them."""
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 16))

    def loss():
        data = torch.randn(32, 32).to(DEVICE)
        first, second = (F.normalize(model(one)) for one in (data, data + torch.randn(32, 32).to(DEVICE) / 10))
        logits = 100 * first @ second.T
        entropy = -(logits.softmax(1) * (logits.softmax(1) + 1e-12).log()).sum(1).mean()
        return F.cross_entropy(logits, torch.arange(32).to(DEVICE)) + logits.topk(3).values.std() / 100 + entropy

    return model, loss


def recurrent():
    model = nn.GRU(16, 32, 2)
    return model, lambda: (model(torch.randn(20, 4, 16).to(DEVICE))[0].float() * 30).sin().square().mean()


NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = [
    lambda: language(transformers.LlamaConfig(**SIZES, num_attention_heads=4, initializer_range=0.2)),
    lambda: language(transformers.MixtralConfig(**SIZES, num_attention_heads=4, num_key_value_heads=2)),
    lambda: language(transformers.BertConfig(**SIZES, num_attention_heads=4, **NO_DROPOUT)),
    convnet,
    regression,
    contrastive,
    recurrent,
]
for make in MODELS:
    torch.manual_seed(0)
    model, loss_of = make()
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-2, foreach=PLAIN)
    for _ in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in sys.argv):
            loss = loss_of()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
print_digest(model.parameters())
