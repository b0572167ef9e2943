"""Programs for the law that a resume goes on from its checkpoint, in one process."""

import copy
from itertools import islice

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, CosineAnnealingWarmRestarts, LambdaLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 1


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def job(lr=0.01):
    model = network()
    return model, torch.optim.Adam(model.parameters(), lr=lr)


def noise(count):
    return [(x, x.flip(1)) for x in torch.randn(count, 8, 4)]


def samples(count=48):
    x = torch.randn(count, 4)
    return TensorDataset(x, x.flip(1))


def train(model, optimizer, batches, scheduler=None, rates=()):
    rates = iter(rates)
    for x, y in batches:  # culprit
        optimizer.param_groups[0]["lr"] = next(rates, optimizer.param_groups[0]["lr"])
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def states(*parts):
    return copy.deepcopy([part.state_dict() for part in parts])


def trained(batches, lr=0.01, **options):
    model, optimizer = job(lr)
    train(model, optimizer, batches, **options)
    return states(model, optimizer)


def resumed(saved):
    model, optimizer = job()
    model.load_state_dict(saved[0])  # culprit
    optimizer.load_state_dict(saved[1])  # culprit
    return model, optimizer


# Weights and optimizer state


@faulty("resume-with-wrong-state", step=3)
def optimizer_lists_its_parameters_in_another_order():
    weights, moments = trained(noise(3))
    model = network()
    optimizer = torch.optim.Adam([*model[2].parameters(), *model[0].parameters()])  # culprit
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, noise(2))


@faulty("resume-with-wrong-state", step=3)
def head_is_initialised_after_the_load():
    model, optimizer = resumed(trained(noise(3)))
    model[2].reset_parameters()
    train(model, optimizer, noise(2))


@faulty("resume-with-wrong-state", step=6)
def best_weights_meet_the_last_optimizer():
    model, optimizer = job(lr=0.05)
    train(model, optimizer, noise(3))
    best = states(model)
    train(model, optimizer, noise(3))
    train(*resumed(best + states(optimizer)), noise(2))


@faulty("resume-with-wrong-state", step=3)
def learned_scale_begins_again():
    saved = None
    for _ in range(2):
        model, scale = network(), nn.Parameter(torch.tensor(2.0))
        optimizer = torch.optim.Adam([*model.parameters(), scale])
        if saved:
            model.load_state_dict(saved[0])  # culprit
            optimizer.load_state_dict(saved[1])
        train(lambda x, model=model, scale=scale: scale * model(x), optimizer, noise(3))
        saved = states(model, optimizer)


def against_a_target(model, optimizer, target):
    for x, _ in noise(3):
        with torch.no_grad():
            y = target(x)
        train(model, optimizer, [(x, y + 1)])


@faulty("resume-with-wrong-state", step=3)
def random_target_network_is_made_anew():
    model, optimizer = job()
    against_a_target(model, optimizer, network())
    against_a_target(*resumed(states(model, optimizer)), network())


class Centred(nn.Linear):
    """Keeps the mean of its inputs, and its last output for the next call."""

    def __init__(self, *, saves_mean):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4), persistent=saves_mean)
        self.register_buffer("carried", torch.zeros(8, 4), persistent=False)

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        y = super().forward(x - self.mean + self.carried)
        self.carried = y.detach()
        return y


def resume_centred(**options):
    saved = None
    for _ in range(2):
        model = Centred(**options)
        optimizer = torch.optim.Adam(model.parameters())
        if saved:
            model.load_state_dict(saved[0])  # culprit
            optimizer.load_state_dict(saved[1])
        train(model, optimizer, noise(3))
        saved = states(model, optimizer)


@faulty("resume-with-wrong-state", step=3)
def running_mean_is_not_in_the_state():
    resume_centred(saves_mean=False)


@correct("resume-with-wrong-state")
def only_the_carried_state_begins_again():
    resume_centred(saves_mean=True)


def resume_averaged(*, loads_average):
    saved = None
    for _ in range(2):
        model, optimizer = resumed(saved) if saved else job()
        average = copy.deepcopy(model).requires_grad_(False)
        if saved and loads_average:
            average.load_state_dict(saved[2])
        for batch in noise(3):
            train(model, optimizer, [batch])
            for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
                ours.lerp_(theirs.detach(), 0.2)
        torch.save(states(model, optimizer, average), "averaged.pt")
        saved = torch.load("averaged.pt")


@faulty("resume-with-wrong-state", step=3)
def average_is_saved_and_not_loaded():
    resume_averaged(loads_average=False)


@correct("resume-with-wrong-state")
def average_is_loaded():
    resume_averaged(loads_average=True)


@correct("resume-with-wrong-state")
def target_network_is_copied_from_the_model():
    model, optimizer = job()
    against_a_target(model, optimizer, copy.deepcopy(model))
    model, optimizer = resumed(states(model, optimizer))
    against_a_target(model, optimizer, copy.deepcopy(model))


@correct("resume-with-wrong-state")
def checkpoint_is_in_bfloat16():
    weights, moments = trained(noise(3))
    train(*resumed([{k: v.bfloat16() for k, v in weights.items()}, moments]), noise(2))


@correct("resume-with-wrong-state")
def weights_are_pruned_after_the_load():
    model, optimizer = resumed(trained(noise(3)))
    with torch.no_grad():
        model[0].weight[model[0].weight.abs() < 0.2] = 0
    train(model, optimizer, noise(2))


@correct("resume-with-wrong-state")
def weights_are_clamped_after_each_update():
    model, optimizer = job()
    for batch in noise(3):
        train(model, optimizer, [batch])
        model[0].weight.data.clamp_(-0.05, 0.05)
    train(*resumed(states(model, optimizer)), noise(2))


@correct("resume-with-wrong-state")
def rolls_back_and_skips_a_spike():
    model, optimizer = job()
    batches = iter(DataLoader(samples(), 4))
    train(model, optimizer, islice(batches, 3))
    weights, moments = states(model, optimizer)
    train(model, optimizer, islice(batches, 2))
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, batches, rates=[0.001])


@faulty("resume-without-optimizer-state", step=3)
def second_of_two_optimizers_is_forgotten():
    saved = None
    for _ in range(2):
        (actor, actors), (critic, critics) = job(), job()
        if saved:
            actor.load_state_dict(saved[0])
            actors.load_state_dict(saved[1])
            critic.load_state_dict(saved[2])  # culprit
        for batch in noise(3):
            train(actor, actors, [batch])
            train(critic, critics, [batch])
        saved = states(actor, actors, critic)


# The rate

WARM_UP_AND_DECAY = [0.002, 0.006, 0.01, 0.009, 0.008, 0.007, 0.006, 0.005, 0.004]


@faulty("rate-jumps-on-resume", step=6)
def warm_up_by_hand_begins_again():
    saved = trained(noise(6), rates=WARM_UP_AND_DECAY)
    train(*resumed(saved), noise(3), rates=WARM_UP_AND_DECAY)


@faulty("rate-jumps-on-resume", step=8)
def rate_follows_the_epoch_in_place_of_the_step():
    saved = trained(noise(8), rates=WARM_UP_AND_DECAY)
    train(*resumed(saved), noise(3), rates=WARM_UP_AND_DECAY[2:])


@faulty("rate-jumps-on-resume", step=4)
def decayed_rate_is_overwritten_from_the_settings():
    saved = trained(noise(4), rates=[0.01, 0.01, 0.001, 0.001])
    train(*resumed(saved), noise(2), rates=[0.01])


def scheduled(make_scheduler, steps):
    model, optimizer = job()
    scheduler = make_scheduler(optimizer)
    train(model, optimizer, noise(steps), scheduler)
    return states(model, optimizer, scheduler)


def linear(optimizer):
    return LambdaLR(optimizer, lambda step: 1 - step / 20)


@faulty("rate-jumps-on-resume", step=6)
def scheduler_is_built_after_the_optimizer_is_loaded():
    saved = scheduled(linear, 6)
    model, optimizer = resumed(saved)
    scheduler = linear(optimizer)
    scheduler.load_state_dict(saved[2])
    train(model, optimizer, noise(3), scheduler)


@faulty("rate-jumps-on-resume", step=6)
def scheduler_is_loaded_and_also_wound_forward():
    saved = scheduled(linear, 6)
    model, optimizer = resumed(saved)
    scheduler = linear(optimizer)
    scheduler.load_state_dict(saved[2])
    for _ in range(6):
        scheduler.step()
    train(model, optimizer, noise(3), scheduler)


@faulty("rate-jumps-on-resume", step=3, severity="info")
def rate_is_lowered_by_hand():
    train(*resumed(trained(noise(3))), noise(2), rates=[0.001])


@correct("rate-jumps-on-resume")
def rate_by_hand_goes_on():
    for stop in (2, 6):
        saved = trained(noise(stop), rates=WARM_UP_AND_DECAY)
        train(*resumed(saved), noise(3), rates=WARM_UP_AND_DECAY[stop:])


@correct("rate-jumps-on-resume")
def cyclic_rate_by_hand_goes_on():
    rates = [0.002, 0.004, 0.006, 0.004] * 3
    for stop in (4, 8):
        train(*resumed(trained(noise(stop), rates=rates)), noise(3), rates=rates[stop:])


@correct("rate-jumps-on-resume")
def warm_restart_falls_on_the_resume():
    weights, moments, position = scheduled(lambda o: CosineAnnealingWarmRestarts(o, 4), 4)
    model, optimizer = job()
    scheduler = CosineAnnealingWarmRestarts(optimizer, 4)
    for part, state in (model, weights), (optimizer, moments), (scheduler, position):
        part.load_state_dict(state)
    train(model, optimizer, noise(3), scheduler)


@correct("rate-jumps-on-resume")
def fine_tunes_with_a_new_optimizer_and_schedule():
    loader = DataLoader(samples(), 4)
    model, optimizer = job(lr=0.001)
    model.load_state_dict(trained(islice(loader, 9), lr=0.1)[0])
    train(model, optimizer, [(x, -y) for x, y in loader], CosineAnnealingLR(optimizer, 12))


# The loss


def learns(targets, steps=18, saved=None):
    model, optimizer = resumed(saved) if saved else job(lr=0.1)
    train(model, optimizer, [(x, targets(x)) for x in torch.randn(steps, 64, 4) / 2 + 1])
    return states(model, optimizer)


@faulty("loss-jumps-on-resume", step=18)
def targets_come_in_another_order():
    levels = torch.tensor([2.0, 1.0, -1.0, -2.0])
    learns(lambda x: x * levels.flip(0), 3, learns(lambda x: x * levels))


@faulty("loss-jumps-on-resume", step=18)
def normalisation_is_fitted_anew():
    learns(lambda x: x - 1, 3, learns(lambda x: x + 2))


@correct("loss-jumps-on-resume")
def loss_goes_on():
    learns(lambda x: x + 2, 3, learns(lambda x: x + 2))


@correct("loss-jumps-on-resume")
def second_stage_adds_a_term_to_the_loss():
    model, optimizer = resumed(learns(lambda x: x + 2))
    for x in torch.randn(3, 64, 4) / 2 + 1:
        y = model(x)
        (F.mse_loss(y, x + 2) + 3 * y.abs().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


@correct("loss-jumps-on-resume")
def goes_on_with_another_dataset():
    x = torch.randn(18 * 32, 4) / 2
    saved = trained(DataLoader(TensorDataset(x, x + 3), 32), lr=0.1)
    train(*resumed(saved), DataLoader(TensorDataset(x[:96] + 1, x[:96] - 3), 32))


def task(offset):
    x = torch.randn(18 * 32, 4) / 2
    return TensorDataset(x, x + offset)


def learns_in_turn(tasks):
    saved = None
    for data in tasks:
        model, optimizer = resumed(saved) if saved else job(lr=0.1)
        train(model, optimizer, DataLoader(data, 32, shuffle=True))
        saved = states(model, optimizer)


@faulty("loss-jumps-on-resume", step=18)
def dataset_is_built_again_with_another_encoding():
    x = torch.randn(18 * 32, 4) / 2
    learns_in_turn(TensorDataset(sign * x, x + 3 * sign) for sign in (1, -1))


@faulty("loss-jumps-on-resume", step=18)
def second_dataset_has_the_same_samples_with_other_labels():
    x = torch.randn(18 * 32, 4) / 2
    first = TensorDataset(x, torch.full((len(x), 1), 3.0))
    second = TensorDataset(x, torch.full((len(x), 1), -3.0))
    learns_in_turn([first, second])


@faulty("loss-jumps-on-resume", step=18, severity="info")
def second_task_was_prepared_beside_the_first():
    first, second = task(3.0), task(-3.0)
    learns_in_turn([first, second])


@faulty("loss-jumps-on-resume", step=18, severity="info")
def second_task_comes_from_another_line():
    saved = trained(DataLoader(task(3.0), 32), lr=0.1)
    x = torch.randn(18 * 32, 4) / 2
    train(*resumed(saved), DataLoader(TensorDataset(x, x - 3), 32))


# The place in the data


def shuffled(data, seed):
    return DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))


@faulty("resume-loses-place-in-data", step=5)
def last_batch_comes_twice():
    data = samples()
    train(*resumed(trained(islice(shuffled(data, 0), 5))), islice(shuffled(data, 0), 4, None))


@faulty("resume-loses-place-in-data", step=3)
def skips_samples_in_place_of_batches():
    data = samples(64)
    train(*resumed(trained(islice(shuffled(data, 0), 3))), islice(shuffled(data, 0), 12, None))


@faulty("resume-loses-place-in-data", step=3)
def sampler_starts_too_far_on():
    data = samples()
    saved = trained(islice(DataLoader(data, 4), 3))
    train(*resumed(saved), DataLoader(data, 4, sampler=range(24, 48)))


@faulty("resume-loses-place-in-data", step=6)
def skips_within_another_shuffle():
    data = samples()
    train(*resumed(trained(islice(shuffled(data, 0), 6))), islice(shuffled(data, 1), 6, None))


@faulty("resume-loses-place-in-data", step=4)
def stream_begins_again_and_the_budget_ends():
    loader = DataLoader(samples(), 4)
    train(*resumed(trained(islice(loader, 4))), islice(loader, 4))


def epochs(data, numbers):
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    loader = DataLoader(data, 4, sampler=sampler)
    for number in numbers:
        sampler.set_epoch(number)
        yield from loader  # culprit


@faulty("resume-loses-place-in-data", step=6)
def finished_epoch_is_trained_again():
    data = samples(12)
    train(*resumed(trained(epochs(data, [0, 1]))), epochs(data, [1, 2]))


def drawn(data, steps):
    for _ in range(steps):
        yield data[torch.randint(len(data), (8,))]


@faulty("resume-loses-place-in-data", step=5)
def random_batches_are_seeded_as_at_the_start():
    data, saved = samples(), None
    for _ in range(2):
        torch.manual_seed(1)
        model, optimizer = resumed(saved) if saved else job()
        for x, y in drawn(data, 5):
            F.mse_loss(model(x), y).backward()  # culprit
            optimizer.step()
            optimizer.zero_grad()
        saved = states(model, optimizer)


@faulty("resume-loses-place-in-data", step=4, severity="info")
def interrupted_epoch_begins_again():
    data = samples(24)
    train(*resumed(trained(islice(shuffled(data, 0), 4))), shuffled(data, 0))


@correct("resume-loses-place-in-data")
def resumes_between_epochs():
    data = samples(14)
    train(*resumed(trained(epochs(data, [0]))), epochs(data, [1]))
    loader = DataLoader(samples(14), 4)
    train(*resumed(trained(islice(loader, len(loader)))), loader)


@correct("resume-loses-place-in-data")
def reshuffles_and_begins_a_new_epoch():
    data = samples(24)
    train(*resumed(trained(islice(shuffled(data, 0), 4))), shuffled(data, 1))


def augmented_and_fetched_ahead(batches):
    ahead = next(batches)
    for batch in batches:
        yield ahead[0] + torch.randn(4, 4) / 10, ahead[1]
        ahead = batch


@correct("resume-loses-place-in-data")
def resumes_twice_in_mid_epoch():
    for prepare in (iter, augmented_and_fetched_ahead):
        loader = DataLoader(samples(), 4)
        saved = trained(islice(prepare(iter(loader)), 3))
        for done in (3, 6):
            model, optimizer = resumed(saved)
            train(model, optimizer, islice(prepare(islice(loader, done, None)), 3))
            saved = states(model, optimizer)


@correct("resume-loses-place-in-data")
def repeats_the_steps_that_a_crash_lost():
    loader = DataLoader(samples(), 4)
    model, optimizer = job()
    batches = iter(loader)
    train(model, optimizer, islice(batches, 3))
    saved = states(model, optimizer)
    train(model, optimizer, islice(batches, 2))
    train(*resumed(saved), islice(loader, 3, None))


@correct("resume-loses-place-in-data")
def cycles_through_a_list():
    batches = noise(3) * 4
    train(*resumed(trained(batches[:5])), batches[5:])


main()
