"""Imports a package with kernels inside its first forward pass, as frameworks do."""

import torch
from torch import nn


class Attention(nn.Linear):
    def forward(self, inputs):
        import flash_attn

        return flash_attn.attend(super().forward(inputs))


model = Attention(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(2, 3)).mean().backward()
    optimizer.step()
