"""Programs for the rules on updates, in one process."""

import torch
from harness import correct, faulty, main
from torch import nn

RANKS = 1


@faulty("gradients-not-cleared", step=1)
def clears_the_wrong_optimizer():
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(part.parameters()) for part in (body, head)]
    for _ in range(3):
        optimizers[0].zero_grad()
        head(body(torch.randn(8, 4))).square().mean().backward()  # culprit
        for optimizer in optimizers:
            optimizer.step()


@correct("gradients-not-cleared")
def zeroes_in_place_by_hand():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    for _ in range(3):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.zero_()


main()
