"""Correct training recipes that come close to the rules on modes, data, losses and checkpoints."""

import copy
import itertools

import torch
import torch.nn.functional as F
from harness import correct, main
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

RANKS = 1


def network(out=3):
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, out)]
    return nn.Sequential(*layers)


def loader(count=24, **options):
    data = TensorDataset(torch.randn(count, 4), torch.randint(3, (count,)))
    return DataLoader(data, 8, **options)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def epoch(model, optimizer, batches):
    for x, y in batches:
        descend(optimizer, F.cross_entropy(model.train()(x), y))


@correct("evaluation-in-train-mode")
def gan_previews_fixed_noise_in_train_mode():
    generator, critic, fixed = network(4), network(1), torch.randn(8, 4)
    first, second = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
    for x, _ in loader(32):
        fake = generator(torch.randn(8, 4))
        descend(first, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x)).mean())
        descend(second, F.softplus(-critic(fake)).mean())
        with torch.no_grad():
            generator(fixed)


@correct("evaluation-in-train-mode")
def critic_steps_have_a_loader_of_their_own():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        epoch(model, optimizer, loader())
        descend(optimizer, sum(F.cross_entropy(model(x), y) for x, y in loader(16)))


@correct("evaluation-in-train-mode")
def replayed_memory_joins_every_other_loss():
    model, memory = network(), loader(16)
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(loader(40)):
        loss = F.cross_entropy(model(x), y)
        if step % 2:
            loss += sum(F.cross_entropy(model(old), label) for old, label in memory)
        descend(optimizer, loss)


@correct("evaluation-in-train-mode")
def statistics_are_refreshed_on_a_subset_of_the_training_data():
    model, batches = network(), loader(32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    epoch(model, optimizer, batches)
    model[1].reset_running_stats()
    with torch.no_grad():
        for x, _ in DataLoader(Subset(batches.dataset, range(16)), 8):
            model(x)
    torch.save(model.state_dict(), "refreshed.pt")


@correct("evaluation-in-train-mode")
def gradient_caching_embeds_twice():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for x, _ in loader(32):
        with torch.no_grad(), torch.random.fork_rng():
            embedded = torch.cat([model(half) for half in x.chunk(2)])
        scores = embedded.requires_grad_() @ embedded.T
        (cached,) = torch.autograd.grad(F.cross_entropy(scores, torch.arange(8)), embedded)
        optimizer.zero_grad()
        for half, gradient in zip(x.chunk(2), cached.chunk(2), strict=True):
            model(half).backward(gradient)
        optimizer.step()


@correct("evaluation-in-train-mode", "same-batch-every-step")
def few_labels_are_cycled_beside_many_unlabelled():
    model = network()
    teacher, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    labelled = itertools.chain.from_iterable(itertools.repeat(loader(8)))
    for (u, _), (x, y) in zip(loader(48), labelled, strict=False):
        with torch.no_grad():
            target = teacher(u).softmax(1)
        descend(optimizer, F.cross_entropy(model(x), y) + F.mse_loss(model(u).softmax(1), target))


@correct("same-batch-every-step")
def whole_graph_is_encoded_for_each_batch_of_edges():
    model, nodes = network(), torch.randn(12, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for edges in DataLoader(torch.randint(12, (40, 2)), 8, shuffle=True):
        embedded = model(nodes)
        descend(
            optimizer, -F.logsigmoid((embedded[edges[:, 0]] * embedded[edges[:, 1]]).sum(1)).mean()
        )


@correct("resume-without-optimizer-state", "saved-state-aliases-weights")
def lottery_ticket_is_rewound_once():
    model, batches = network(), loader()
    initial = copy.deepcopy(model.state_dict())
    epoch(model, torch.optim.Adam(model.parameters()), batches)
    model.load_state_dict(initial)
    epoch(model, torch.optim.Adam(model.parameters()), batches)


@correct("resume-without-optimizer-state")
def backbone_is_unfrozen_after_the_best_head_is_loaded():
    model, batches = network(), loader()
    model[:4].requires_grad_(False)
    epoch(model, torch.optim.Adam(model[4].parameters()), batches)
    torch.save(model.state_dict(), "head.pt")
    model.load_state_dict(torch.load("head.pt"))
    epoch(model, torch.optim.Adam(model.requires_grad_().parameters()), batches)


@correct("resume-without-optimizer-state")
def pretrained_weights_are_tuned_on_another_task():
    model, tuned = network(), network()
    epoch(model, torch.optim.Adam(model.parameters()), loader())
    torch.save(model.state_dict(), "task.pt")
    tuned.load_state_dict(torch.load("task.pt"))
    epoch(tuned, torch.optim.Adam(tuned.parameters()), loader())


@correct("weights-not-loaded")
def shards_are_loaded_one_after_the_other():
    model, served = network(), network()
    epoch(model, torch.optim.Adam(model.parameters()), loader())
    items = list(model.state_dict().items())
    for shard in (items[:4], items[4:]):
        served.load_state_dict(dict(shard), strict=False)
    served.eval()(torch.randn(8, 4))


@correct("saved-state-aliases-weights")
def one_live_checkpoint_is_saved_after_each_epoch():
    model, batches, state = network(), loader(), None
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        epoch(model, optimizer, batches)
        state = state or {"model": model.state_dict()}
        torch.save(state, "live.pt")


@correct("loss-broadcasts")
def soft_assignment_to_as_many_centres_as_samples():
    model, centres = network(1), torch.linspace(-1, 1, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in loader():
        descend(optimizer, F.cross_entropy(-((model(x) - centres) ** 2), y))


main()
