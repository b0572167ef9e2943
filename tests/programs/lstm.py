"""An LSTM with dropout between its layers, which cuDNN draws from a state of its own."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    inputs = torch.randn(5, 4, 8, device=sys.argv[1])
    optimizer.zero_grad()
    (model(inputs)[0] - inputs).square().mean().backward()
    optimizer.step()
