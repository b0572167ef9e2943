"""Averages, target networks and references that follow their source or not, on one rank."""

import copy
import io

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

RANKS = 1
LONG = 20  # enough steps for a target network that nothing writes to be reported
SHORT = 8
HELD_OUT = torch.linspace(-1, 1, 24).view(6, 4)


def network(*, norm=False):
    middle = nn.BatchNorm1d(8) if norm else nn.Tanh()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 2))


def adam(model, lr=0.01):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=lr)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, optimizer, steps=1):
    for _ in range(steps):
        inputs = torch.randn(8, 4)
        update(optimizer, F.mse_loss(model(inputs), inputs[:, :2]))


def bootstrap(online, target, optimizer):
    state, next_state = torch.randn(2, 8, 4)
    with torch.no_grad():
        backup = state[:, :1] + 0.9 * target(next_state)  # culprit
    update(optimizer, F.mse_loss(online(state), backup))


def match(student, teacher, optimizer, *, noise=0.0):
    inputs = torch.randn(8, 4)
    with torch.no_grad():
        anchor = teacher(inputs)  # culprit
    outputs = student(inputs + noise * torch.randn(8, 4))
    update(optimizer, F.mse_loss(outputs, inputs[:, :2]) + 0.1 * F.mse_loss(outputs, anchor))


@torch.no_grad()
def evaluate(model):
    model.eval()
    model(HELD_OUT)  # culprit
    model.train()


@torch.no_grad()
def blend(averages, weights, share=0.1):
    for average, weight in zip(averages, weights, strict=False):
        average.lerp_(weight, share)  # culprit


def cloned(model):
    return [each.detach().clone() for each in model.parameters()]


def put(model, tensors):
    for parameter, tensor in zip(model.parameters(), tensors, strict=True):
        parameter.data.copy_(tensor)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.target = network(), network().requires_grad_(False)
        self.target.load_state_dict(self.online.state_dict())


# Faults


@faulty("copy-does-not-follow", step=4)
def target_loads_its_own_state():
    online = network()
    target, optimizer = copy.deepcopy(online), adam(online)
    for step in range(1, 2 * SHORT):
        bootstrap(online, target, optimizer)
        if step % 4 == 0:
            target.load_state_dict(target.state_dict())  # culprit


@faulty("copy-does-not-follow", step=1)
def soft_update_is_out_of_place():
    online = network()
    target, optimizer = copy.deepcopy(online), adam(online)
    for _ in range(LONG):
        bootstrap(online, target, optimizer)
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.lerp(fast.data, 0.1)


@faulty("copy-does-not-follow", step=1, remedy="update it in place")
def soft_update_spends_its_generator():
    agent = Agent()
    optimizer, weights = adam(agent), agent.online.parameters()
    for _ in range(LONG):
        bootstrap(agent.online, agent.target, optimizer)
        blend(agent.target.parameters(), weights)


@faulty("copy-does-not-follow", step=1, remedy="add up to 1")
def soft_update_adds_the_whole_weight():
    online = network()
    target, optimizer = copy.deepcopy(online), adam(online)
    for _ in range(SHORT):
        bootstrap(online, target, optimizer)
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.mul_(0.9).add_(fast.data)


@faulty("copy-does-not-follow", step=1)
def actor_is_never_refreshed():
    learner = network()
    actor, optimizer = copy.deepcopy(learner), adam(learner)  # culprit
    for _ in range(LONG):
        states = torch.randn(3, 4)
        with torch.no_grad():
            actions = torch.stack([actor(state) for state in states]).argmax(1)
        update(optimizer, F.cross_entropy(learner(states), actions))


@faulty("copy-does-not-follow", step=8)
def averaged_model_is_never_updated():
    model = network()
    average = AveragedModel(model)
    fit(model, adam(model), SHORT)
    evaluate(model)
    evaluate(average)


@faulty("copy-does-not-follow", step=8)
def averaged_model_is_only_saved():
    model = network()
    average = AveragedModel(model)
    fit(model, adam(model), SHORT)
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, "both.pt")  # culprit


@faulty("copy-does-not-follow", step=8)
def shadow_weights_are_exported_unstepped():
    model = network()
    shadow = cloned(model)
    fit(model, adam(model), SHORT)
    evaluate(model)
    put(model, shadow)
    torch.save(model.state_dict(), "export.pt")  # culprit


@faulty("copy-does-not-follow", step=6)
def shadow_weights_are_swapped_in_unstepped():
    model = network()
    shadow, optimizer = cloned(model), adam(model)
    for _ in range(3):
        fit(model, optimizer, 6)
        trained = cloned(model)
        put(model, shadow)
        evaluate(model)
        put(model, trained)


@faulty("copy-does-not-follow", step=8, remedy="every parameter")
def average_skips_the_last_layer():
    model = network()
    average, optimizer = copy.deepcopy(model), adam(model)
    for _ in range(SHORT):
        fit(model, optimizer)
        blend(average[0].parameters(), model.parameters())
    evaluate(average)


@faulty("copy-does-not-follow", step=8, remedy="every parameter")
def shadow_weights_are_stepped_in_part():
    model = network()
    shadow, optimizer = cloned(model), adam(model)
    for _ in range(SHORT):
        fit(model, optimizer)
        blend(shadow[:2], model.parameters())
    put(model, shadow)
    evaluate(model)


@faulty("copy-does-not-follow", step=8)
def checkpoint_holds_a_copy_that_is_never_called():
    model = network()
    average = copy.deepcopy(model)
    fit(model, adam(model), SHORT)
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, "both.pt")  # culprit


@faulty("copy-does-not-follow", step=8, remedy="buffers")
def average_leaves_out_running_statistics():
    model = network(norm=True)
    average, optimizer = copy.deepcopy(model), adam(model)
    for _ in range(SHORT):
        fit(model, optimizer)
        blend(average.parameters(), model.parameters())
    evaluate(average)


@faulty("copy-does-not-follow", step=1, severity="info")
def momentum_encoder_or_reference_of_random_weights():
    student = network()
    teacher, optimizer = copy.deepcopy(student), adam(student)
    for _ in range(LONG):
        match(student, teacher, optimizer)


@faulty("copy-does-not-follow", step=1)
def teacher_is_averaged_in_a_dictionary():
    student = network()
    teacher, optimizer = copy.deepcopy(student), adam(student)
    for _ in range(LONG):
        match(student, teacher, optimizer)
        state = teacher.state_dict()
        for name, weight in student.state_dict().items():
            state[name] = 0.9 * state[name] + 0.1 * weight


@faulty("copy-does-not-follow", step=1, severity="info")
def teacher_may_skip_the_head_that_does_not_follow():
    class Encoder(nn.Sequential):
        def forward(self, inputs, *, with_head=True):
            features = self[0](inputs)
            return self[2](features) if with_head else features

    student = Encoder(*network())
    teacher, optimizer = copy.deepcopy(student), adam(student)  # culprit
    for _ in range(SHORT):
        inputs = torch.randn(8, 4)
        with torch.no_grad():
            features = teacher(inputs, with_head=False)
        update(optimizer, F.mse_loss(student(inputs), features[:, :2]))
        blend(teacher[0].parameters(), student[0].parameters())


@faulty("copy-aliases-source", step=0)
def target_is_assigned_the_live_state():
    online, target = network(), network()
    target.load_state_dict(online.state_dict(), assign=True)  # culprit
    optimizer = adam(online)
    for _ in range(SHORT):
        bootstrap(online, target, optimizer)


@faulty("copy-aliases-source", step=0)
def reference_points_at_the_policys_data():
    policy, reference = network(), network()
    for frozen, live in zip(reference.parameters(), policy.parameters(), strict=True):
        frozen.data = live.data
    optimizer = adam(policy)
    for _ in range(SHORT):
        match(policy, reference, optimizer)


@faulty("copy-aliases-source", step=2, severity="info")
def average_is_updated_in_the_trained_weights():
    model, average = network(), network()  # culprit
    for slow, live in zip(average.parameters(), model.parameters(), strict=True):
        slow.data = live.data
    optimizer = adam(model)
    for step in range(SHORT):
        fit(model, optimizer)
        for slow, live in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.mul_(0.9).add_(live.data, alpha=0.1)
        if step % 2:
            evaluate(average)


@faulty("copy-aliases-source", step=6)
def target_is_a_shallow_copy():
    online = network()
    target, optimizer = copy.copy(online), adam(online)
    for step in range(1, LONG):
        bootstrap(online, target, optimizer)
        if step % 6 == 0:
            target.load_state_dict(online.state_dict())  # culprit


# Look-alikes


@correct("copy-aliases-source")
def weights_are_decayed_and_clipped_by_hand():
    model = network()
    live, optimizer = [each.data for each in model.parameters()], adam(model)
    for step in range(SHORT):
        fit(model, optimizer)
        for weight in live:
            weight.clamp_(-5, 5)
            if step > 2:
                weight.add_(weight, alpha=-0.01)


@correct("copy-aliases-source", "copy-does-not-follow")
def average_is_swapped_in_after_every_update():
    model = network()
    live, shadow, optimizer = model.state_dict(), cloned(model), adam(model)
    for _ in range(SHORT):
        fit(model, optimizer)
        blend(shadow, live.values())
        trained = cloned(model)
        put(model, shadow)
        evaluate(model)
        put(model, trained)


@correct("copy-aliases-source", "copy-does-not-follow")
def lottery_ticket_is_masked_evaluated_and_trained():
    model = network()
    initial = cloned(model)
    fit(model, adam(model, lr=0.1), SHORT)
    pairs = zip(initial, model.parameters(), strict=True)
    put(model, [old * (new.abs() > 0.2) if old.dim() == 2 else old for old, new in pairs])
    evaluate(model)
    fit(model, adam(model), 2)


@correct("copy-does-not-follow", "copy-aliases-source")
def target_is_refreshed_once():
    online = network()
    target, optimizer = copy.deepcopy(online), adam(online)
    for step in range(LONG):
        bootstrap(online, target, optimizer)
        if step % (LONG - 1) == 0:
            target.load_state_dict(online.state_dict())


@correct("copy-does-not-follow", "copy-aliases-source")
def target_is_made_anew():
    online = network()
    optimizer = adam(online)
    for steps in (LONG, 2):
        target = copy.deepcopy(online)
        for _ in range(steps):
            bootstrap(online, target, optimizer)


@correct("copy-does-not-follow", "copy-aliases-source")
def trial_ends_before_the_first_refresh():
    agent = Agent()
    optimizer = adam(agent)
    for step in range(SHORT):
        if step % 1000 == 0:
            agent.target.load_state_dict(agent.online.state_dict())
        bootstrap(agent.online, agent.target, optimizer)


@correct("copy-does-not-follow", "copy-aliases-source")
def slow_average_leaves_a_norms_ones_as_they_are():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    target, optimizer = copy.deepcopy(model), adam(model, lr=1e-5)
    for _ in range(SHORT):
        bootstrap(model, target, optimizer)
        blend(target.parameters(), model.parameters(), 1e-4)


@correct("copy-does-not-follow", "copy-aliases-source")
def pretrained_reference_stays_frozen():
    torch.save(network().state_dict(), "pretrained.pt")
    policy = network()
    policy.load_state_dict(torch.load("pretrained.pt"))
    reference, optimizer = copy.deepcopy(policy), adam(policy)
    for _ in range(LONG):
        match(policy, reference, optimizer)
    evaluate(reference)
    torch.save({"policy": policy.state_dict(), "reference": reference.state_dict()}, "both.pt")


@correct("copy-does-not-follow", "copy-aliases-source")
def noisy_student_with_a_new_head():
    teacher = network()
    fit(teacher, adam(teacher), 3)
    student = copy.deepcopy(teacher)
    student[2].reset_parameters()
    optimizer = adam(student)
    for _ in range(LONG):
        match(student, teacher, optimizer, noise=0.1)


@correct("copy-does-not-follow", "copy-aliases-source")
def random_network_distillation():
    predictor, target = network(), network()
    optimizer = adam(predictor)
    for _ in range(LONG):
        match(predictor, target, optimizer, noise=0.1)


@correct("copy-does-not-follow", "copy-aliases-source")
def cloned_layers_of_which_one_is_frozen():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(copy.deepcopy(layer).requires_grad_(False), layer, nn.Linear(4, 2))
    fit(model, adam(model), SHORT)
    evaluate(model)
    torch.save(model.state_dict(), "model.pt")


@correct("copy-does-not-follow", "copy-aliases-source")
def weight_averaging_recomputes_its_statistics():
    model = network(norm=True)
    average, optimizer = AveragedModel(model), adam(model)
    for step in range(SHORT):
        fit(model, optimizer)
        if step >= SHORT // 2:
            average.update_parameters(model)
    update_bn([HELD_OUT], average)
    evaluate(average)


@correct("copy-does-not-follow", "copy-aliases-source")
def folds_start_from_the_same_weights():
    model = network()
    initial = copy.deepcopy(model)
    for _ in range(2):
        fit(model, adam(model), SHORT)
        model.load_state_dict(initial.state_dict())
    evaluate(model)


@correct("copy-does-not-follow", "copy-aliases-source")
def range_test_undoes_its_steps():
    model = network()
    initial, optimizer = cloned(model), adam(model)
    for rate in torch.logspace(-5, -1, SHORT).tolist():
        optimizer.param_groups[0]["lr"] = rate
        fit(model, optimizer)
    put(model, initial)
    evaluate(model)


@correct("copy-does-not-follow", "copy-aliases-source")
def best_snapshot_precedes_the_unfreezing():
    model = network()
    optimizer = adam(model)
    model[0].requires_grad_(False)
    fit(model, optimizer, 4)
    best = copy.deepcopy(model)
    model[0].requires_grad_(True)
    fit(model, optimizer, 4)
    evaluate(best)


@correct("copy-does-not-follow", "copy-aliases-source")
def reptile_moves_the_model_that_its_clone_starts_from():
    meta, clone = network(), network()
    for _ in range(3):
        clone.load_state_dict(meta.state_dict())
        fit(clone, adam(clone), 3)
        blend(meta.parameters(), clone.parameters(), 0.5)
        evaluate(meta)
    adapted = copy.deepcopy(meta)
    fit(adapted, adam(adapted), SHORT)
    evaluate(adapted)
    torch.save(meta.state_dict(), io.BytesIO())


@correct("copy-does-not-follow", "copy-aliases-source")
def server_averages_clients_that_it_also_teaches():
    server = network()
    for _ in range(6):
        client = copy.deepcopy(server)
        optimizer = adam(client)
        for _ in range(2):
            match(client, server, optimizer)
        put(server, client.parameters())


@correct("copy-does-not-follow", "copy-aliases-source")
def shadow_weights_are_used_before_the_averaging_begins():
    model = network()
    shadow, optimizer = cloned(model), adam(model)
    for epoch in range(3):
        fit(model, optimizer, 5)
        if epoch == 2:
            blend(shadow, model.parameters(), 0.5)
        trained = cloned(model)
        put(model, shadow)
        evaluate(model)
        torch.save(model.state_dict(), "average.pt")
        put(model, trained)


@correct("copy-does-not-follow", "copy-aliases-source")
def view_of_the_weights_only_acts():
    learner, actor = network(), network()
    actor.load_state_dict(learner.state_dict(), assign=True)
    optimizer = adam(learner)
    for _ in range(SHORT):
        states = torch.randn(3, 4)
        with torch.no_grad():
            actions = torch.stack([actor(state) for state in states]).argmax(1)
        update(optimizer, F.cross_entropy(learner(states), actions))


main()
