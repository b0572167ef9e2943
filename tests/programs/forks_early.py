"""Its fork handler is older than the recorder's, so it runs first, and calls what is observed."""

import importlib
import os
import random
import time


def reseed_late():
    time.sleep(0.5)  # until the parent has recorded more
    random.seed(1)


os.register_at_fork(after_in_child=reseed_late)
torch = importlib.import_module("torch")

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    if step == 2 and not os.fork():
        os._exit(0)
    optimizer.zero_grad()
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
os.wait()
