"""Three steps of a layer whose gradient has 4 MB."""

import torch

model = torch.nn.Linear(1000, 1000)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 1000)).square().mean().backward()
    optimizer.step()
