"""Weights with gradients, for comparing one AdamW with another."""

import torch
from torch import nn

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.95)}


def weights_in_groups(shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    weights = [nn.Parameter((torch.randn(shape, generator=generator) / 50).to(device)) for shape in shapes]
    groups = [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": 0.3},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    return weights, groups


def give_gradients(weights, step, factor=1.0):
    """Sizes differ by column over four powers of ten. The first weight gets no gradient in step 1."""
    generator = torch.Generator().manual_seed(step)
    for index, weight in enumerate(weights):
        sizes = torch.logspace(-4, 0, weight.shape[-1]) if weight.dim() else 1
        gradient = torch.randn(weight.shape, generator=generator) * sizes * factor
        weight.grad = None if (index, step) == (0, 1) else torch.empty_like(weight).copy_(gradient)
