"""An AdamW that can skip bad steps should count those it takes. The counter is never raised, so the
bias correction of the first step is applied for ever and the effective learning rate drifts far
above the one that was asked for."""

# /// case
# ranks = 1
# expect = ["update", "schedule"]
# step = 1
# experiment = true
# since = 0
# source = "https://github.com/allenai/OLMo-core/pull/317"
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class SkipStepAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.01):
        super().__init__(parameters, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
        self.take = torch.tensor(1.0)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["step"] = torch.zeros(())
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(p), torch.zeros_like(p)
                p.mul_(1 - self.take * group["lr"] * group["weight_decay"])
                state["exp_avg"].lerp_(p.grad, self.take * (1 - beta1))
                state["exp_avg_sq"].lerp_(p.grad.square(), self.take * (1 - beta2))
                count = state["step"] + 1  # culprit
                scale = (state["exp_avg_sq"] / (1 - beta2**count)).sqrt() + group["eps"]
                p.sub_(self.take * group["lr"] / (1 - beta1**count) * state["exp_avg"] / scale)
                if FIXED:
                    state["step"] += self.take


torch.manual_seed(0)
inputs = torch.randn(960, 8)
labels = (inputs @ torch.randn(8, 4)).argmax(1)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = SkipStepAdamW(model.parameters(), lr=1e-3)  # culprit

model.train()
for x, y in loader:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.take = loss.isfinite().float()
    before = model[2].weight.detach().clone()
    optimizer.step()  # culprit

largest = (model[2].weight.detach() - before).abs().max() / 1e-3
print(f"evidence: largest_update_over_lr={largest.item():.2f}")
