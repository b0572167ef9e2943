"""A memory-saving RMS normalisation has a hand-written backward. It treats the root mean square as
a constant and omits the term that flows through it, so every layer before it gets a gradient that
is not the loss's, and the fit is worse."""

# /// case
# ranks = 1
# expect = ["update", "loss", "numerics"]
# step = 0
# experiment = true
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        inverse_rms = (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        y = x * inverse_rms
        ctx.save_for_backward(y, inverse_rms)
        return y

    @staticmethod
    def backward(ctx, grad):  # culprit
        y, inverse_rms = ctx.saved_tensors
        if FIXED:
            grad = grad - y * (grad * y).mean(-1, keepdim=True)
        return grad * inverse_rms  # culprit


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.mix, self.out = nn.Linear(6, 32), nn.Linear(32, 6), nn.Linear(6, 3)

    def forward(self, x):
        h = self.mix(F.silu(self.up(x)))
        return self.out(RMSNormFunction.apply(h))  # culprit


torch.manual_seed(0)
inputs = torch.randn(896, 6)
targets = inputs @ torch.randn(6, 3) * 0.6
loader = DataLoader(TensorDataset(inputs[:640], targets[:640]), batch_size=32, shuffle=True)
model = Regressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for _epoch in range(4):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)  # culprit
        loss.backward()  # culprit
        optimizer.step()

model.eval()
with torch.no_grad():
    print(f"evidence: held_out_error={F.mse_loss(model(inputs[640:]), targets[640:]):.3f}")
