"""Programs that go back to an earlier state, and train on from there."""

import copy

import torch
from harness import correct, faulty, main
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

RANKS = 1
LENGTH = 6


def train_in_phases(lengths):
    """Each phase begins from the state after the first update."""
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, LENGTH)  # culprit
    parts = (model, optimizer, scheduler)

    def train(updates):
        for _ in range(updates):
            optimizer.zero_grad()
            model(torch.randn(32, 4)).square().mean().backward()
            optimizer.step()
            scheduler.step()

    train(1)
    early = copy.deepcopy([part.state_dict() for part in parts])
    for length in lengths:
        for part, state in zip(parts, early, strict=True):
            part.load_state_dict(state)
        train(length - 1)


@correct("schedule-spent")
def rewinds_at_the_end_of_the_schedule():
    train_in_phases([LENGTH, LENGTH, LENGTH])


@faulty("schedule-spent", step=11)
def runs_past_the_end_after_rewinding():
    train_in_phases([LENGTH, LENGTH + 3])


main()
