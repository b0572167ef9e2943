"""Loops, most without a DataLoader, whose model gets one input again and again."""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1
MANY = 17  # more steps than a batch is repeated for on purpose


def start(inputs=4, outputs=1):
    model = nn.Linear(inputs, outputs)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def descend(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return model, descend


@faulty("same-batch-every-step", step=1, remedy="just fetched")
def prefetched_batch_is_never_swapped_in():
    model, descend = start()
    stream = ({"x": x} for x in torch.randn(6, 16, 4))
    batch = next(stream)
    for _ in range(5):
        _upcoming = next(stream)
        descend(model(batch["x"]).square().mean())  # culprit


@faulty("same-batch-every-step", step=1)
def static_input_is_not_refilled():
    model, descend = start(16)
    static = torch.randn(8, 4, 4)
    for _ in range(5):
        _staged = torch.randn(8, 4, 4)
        descend(model(static.flatten(1)).square().mean())  # culprit


@faulty("same-batch-every-step", step=1, remedy="Advance the position")
def offset_is_never_advanced():
    model, descend = start()
    data, offset = torch.randn(64, 4), 0
    for _ in range(MANY):
        x = data[offset : offset + 8]
        descend(model(x).square().mean())  # culprit


@faulty("same-batch-every-step", step=1)
def sampling_generator_is_made_for_each_batch():
    model, descend = start()
    data = torch.randn(64, 4)
    for _ in range(MANY):
        x = data[torch.randint(64, (8,), generator=torch.Generator().manual_seed(0))]
        descend(model(x).square().mean())  # culprit


@faulty("same-batch-every-step", step=1, severity="info")
def same_slice_in_the_first_steps():
    model, descend = start()
    data = torch.randn(64, 4)
    for _ in range(5):
        x = data[:8]
        descend(model(x).square().mean())  # culprit


@faulty("same-batch-every-step", step=1, remedy="targets")
def loss_gets_the_targets_that_were_peeked_at():
    (model, descend), criterion = start(), nn.MSELoss()
    loader = DataLoader(TensorDataset(torch.randn(32, 4), torch.randn(32, 1)), 8, shuffle=True)
    _, targets = next(iter(loader))
    for x, _y in loader:
        descend(criterion(model(x), targets))  # culprit


@correct("same-batch-every-step")
def one_batch_is_overfitted_on_purpose():
    model, descend = start()
    data = torch.randn(64, 2, 2)
    batch = data[:8]
    for _ in range(MANY):
        x = batch.flatten(1)
        descend(model(x).square().mean())


@correct("same-batch-every-step")
def full_batch_is_sliced_from_a_table_with_the_validation_rows():
    model, descend = start()
    data = torch.randn(64, 4)
    for _ in range(5):
        x = data[:48]
        descend(model(x).square().mean())


@correct("same-batch-every-step")
def full_batch_is_one_column_of_a_wide_table():
    model, descend = start(1)
    table = torch.randn(16, 12)
    for _ in range(5):
        x = table[:, :1]
        descend(model(x).square().mean())


@correct("same-batch-every-step")
def whole_trajectory_is_predicted_from_its_first_state():
    model, descend = start(4, 40)
    trajectory = torch.randn(10, 4)
    for _ in range(5):
        initial = trajectory[0]
        descend(F.mse_loss(model(initial), trajectory.flatten()))


@correct("same-batch-every-step")
def grid_is_rebuilt_beside_a_finer_one_for_plotting():
    model, descend = start(1)
    _fine = torch.linspace(0, 1, 100)[:, None]
    for _ in range(5):
        x = torch.linspace(0, 1, 10)[:, None]
        descend(F.mse_loss(model(x), x.sin()))


@correct("same-batch-every-step")
def fixed_design_with_new_noise_in_its_targets():
    model, descend = start(1)
    x = torch.randn(32, 1)
    for _ in range(5):
        noise = torch.randn_like(x)
        descend(F.mse_loss(model(x), 2 * x + noise))


class Propagation(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = nn.Parameter(torch.randn(12, 4))

    def forward(self, edges):
        return self.nodes.index_add(0, edges[0], self.nodes[edges[1]])


@correct("same-batch-every-step")
def whole_graph_with_new_negative_edges():
    model, edges = Propagation(), torch.randint(12, (2, 30))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        negative = torch.randint(12, (2, 30))
        nodes = model(edges)
        scores = [(nodes[pair[0]] * nodes[pair[1]]).sum(1) for pair in (edges, negative)]
        optimizer.zero_grad()
        F.softplus(scores[1] - scores[0]).mean().backward()
        optimizer.step()


@correct("same-batch-every-step")
def whole_graph_beside_a_shuffled_copy():
    model, descend = start()
    features = torch.randn(16, 4)
    for _ in range(5):
        corrupted = features[torch.randperm(16)]
        descend(F.softplus(-model(features)).mean() + F.softplus(model(corrupted)).mean())


@correct("same-batch-every-step")
def several_epochs_on_each_rollout():
    model, descend = start()
    for _ in range(2):
        rollout = torch.randn(16, 4)
        for _ in range(5):
            descend(model(rollout).square().mean())


@correct("same-batch-every-step")
def new_validation_batch_in_each_step_of_full_batch_training():
    model, descend = start()
    x = torch.randn(16, 4)
    for _ in range(5):
        descend(model(x).square().mean())
        held_out = torch.randn(16, 4)
        with torch.no_grad():
            model(held_out)


@correct("same-batch-every-step")
def rehearses_the_first_batch_beside_each_new_one():
    (model, descend), criterion = start(), nn.MSELoss()
    loader = DataLoader(TensorDataset(torch.randn(32, 4), torch.randn(32, 1)), 8, shuffle=True)
    old_x, old_y = next(iter(loader))
    for x, y in loader:
        descend(criterion(model(x), y) + criterion(model(old_x), old_y))


main()
