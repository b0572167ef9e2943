"""Programs whose ranks train locally, and share only some of their layers."""

from distributed_parts import RANK, average, batches, broadcast, freeze_imports, mlp, sgd
from harness import faulty, main
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RANKS = 2


def train_in_rounds(end_round, local_steps):
    model = mlp()
    broadcast(model)
    optimizer = sgd(model)
    for round_number in range(3):
        for x, y in batches(local_steps, RANK + 10 * round_number):
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step()  # culprit
        end_round(model)


@faulty("gradients-differ", step=0, severity="info")
def personal_head_is_no_alarm():
    train_in_rounds(lambda model: average(each.data for each in model[0].parameters()), 2)


@faulty("gradients-differ", step=0, severity="info")
def personal_body_under_a_head_that_is_averaged_flat_is_no_alarm():
    def average_head(model):
        flat = parameters_to_vector(model[-1].parameters()).detach()
        average([flat])
        vector_to_parameters(flat, model[-1].parameters())

    train_in_rounds(average_head, 1)


@faulty("gradients-differ", step=0, severity="warning")
def averages_copies_of_the_shared_weights():
    train_in_rounds(lambda model: average(each.data.clone() for each in model[0].parameters()), 2)


freeze_imports()
main()
