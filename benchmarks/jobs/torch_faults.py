"""Ordinary code that meets a fault of torch 2.13 on the CPU: `python torch_faults.py NAME`."""

import sys

import torch
from torch import nn


def bag_frequency():
    """`scale_grad_by_freq` divides a row's gradient by another row's count."""
    bag = nn.EmbeddingBag(8, 4, mode="sum", scale_grad_by_freq=True)
    bag(torch.tensor([[1, 1, 3], [5, 1, 6]])).sum().backward()


def adaptive_pool():
    """Each window is added up in bf16, so the sum stops growing."""
    nn.AdaptiveAvgPool3d(2)(torch.rand(2, 4, 32, 32, 32).bfloat16())


def group_mean():
    """Each group is added up and counted in bf16."""
    groups, values = torch.randint(2, [4096]), torch.rand(4096, 8).bfloat16()
    torch.zeros(2, 8).bfloat16().index_reduce(0, groups, values, "mean", include_self=False)


def padded_encoder():
    """Under `no_grad` the padded positions come out as zeros, although every single op is right."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    with torch.no_grad():
        encoder(torch.randn(2, 8, 32), src_key_padding_mask=padding)


torch.manual_seed(0)
globals()[sys.argv[1].replace("-", "_")]()
