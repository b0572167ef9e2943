"""Programs for the rules on train and eval mode, in one process."""

import copy

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset, random_split

RANKS = 1


def network(norm=True):
    middle = [nn.BatchNorm1d(16)] if norm else []
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


def dataset(count=24):
    return TensorDataset(torch.randn(count, 4), torch.randint(3, (count,)))


def train(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def started(model):
    loader = DataLoader(dataset(), batch_size=8, shuffle=True)
    return model, torch.optim.Adam(model.parameters()), loader


@faulty("training-in-eval-mode", step=2)
def train_called_once_before_the_epochs():
    model, optimizer, _ = started(network(norm=False))
    loader, held_out = DataLoader(dataset(32), batch_size=8), DataLoader(dataset(8), batch_size=8)
    model.train()
    for _ in range(2):
        for index, (x, y) in enumerate(loader):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(model(x), y) / 2
            loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        model.eval()  # culprit
        with torch.inference_mode():
            [model(x) for x, _ in held_out]


class Functional(nn.Module):
    def __init__(self, obeys=True):
        super().__init__()
        self.hidden, self.out, self.obeys = nn.Linear(4, 16), nn.Linear(16, 3), obeys

    def forward(self, x):
        x = self.hidden(x).relu()
        x = F.dropout(x, 0.3, self.training) if self.obeys else F.dropout(x, 0.3)  # culprit
        return self.out(x)


@faulty("training-in-eval-mode", step=3)
def functional_dropout_stays_off():
    model, optimizer, loader = started(Functional())
    for _ in range(2):
        train(model, optimizer, loader)
        model.eval()  # culprit


@correct("training-in-eval-mode")
def frozen_backbone_and_frozen_statistics():
    backbone = network().requires_grad_(False)
    model, optimizer, loader = started(nn.Sequential(backbone, nn.Linear(3, 3)))
    backbone.eval()
    train(model, optimizer, loader)
    model.train()
    backbone.requires_grad_(True)[1].eval()
    train(model, optimizer, loader)


@correct("training-in-eval-mode")
def linear_probe_in_eval_mode():
    model = network().requires_grad_(False)
    model[-1] = nn.Linear(16, 3)
    train(*started(model.eval()))


@correct("training-in-eval-mode")
def attacks_in_eval_and_trains_in_train():
    model, optimizer, loader = started(network())
    for x, y in loader:
        model.eval()
        x.requires_grad_()
        F.cross_entropy(model(x), y).backward()
        model.train()
        train(model, optimizer, [(x.detach() + 0.1 * x.grad.sign(), y)])


@correct("training-in-eval-mode", "evaluation-in-train-mode")
def generator_trains_through_a_critic_in_eval():
    critic, critic_optimizer, loader = started(network())
    generator = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(generator.parameters())
    for x, y in loader:
        with torch.no_grad():
            fake = generator(torch.randn(8, 4))
        train(critic.train(), critic_optimizer, [(torch.cat([x, fake]), torch.cat([y, 2 - y]))])
        optimizer.zero_grad()
        F.cross_entropy(critic.eval()(generator(torch.randn(8, 4))), y).backward()
        optimizer.step()


@faulty("evaluation-in-train-mode", step=2)
def validates_on_an_equal_half():
    model, optimizer, _ = started(network(norm=False))
    loader, held_out = (DataLoader(half, 8) for half in random_split(dataset(32), [16, 16]))
    for _ in range(2):
        train(model, optimizer, loader)
        with torch.inference_mode():
            sum((model(x).argmax(1) == y).sum() for x, y in held_out)  # culprit


@faulty("evaluation-in-train-mode", step=3)
def validates_with_neither_eval_nor_no_grad():
    model, optimizer, loader = started(network())
    held_out = DataLoader(dataset(16), batch_size=8)
    for _ in range(2):
        train(model, optimizer, loader)
        sum(F.cross_entropy(model(x), y).item() for x, y in held_out)  # culprit


@faulty("evaluation-in-train-mode", step=3)
def validates_on_one_tensor():
    model, optimizer, loader = started(network())
    x, y = dataset(40).tensors
    for _ in range(3):
        train(model, optimizer, loader)
        with torch.no_grad():
            F.cross_entropy(model(x), y).item()  # culprit


@correct("evaluation-in-train-mode")
def recalibrates_after_averaging():
    model, optimizer, loader = started(network())
    averaged = swa_utils.AveragedModel(model)
    for _ in range(2):
        train(model, optimizer, loader)
        averaged.update_parameters(model)
    swa_utils.update_bn(loader, averaged)
    swa_utils.update_bn(DataLoader(dataset(16), batch_size=8), model)


@correct("evaluation-in-train-mode")
def pseudo_labels_from_an_unlabelled_loader():
    model, optimizer, loader = started(network())
    unlabelled = DataLoader(dataset(48), batch_size=16, shuffle=True)
    for (x, y), (u, _) in zip(loader, unlabelled, strict=True):
        with torch.no_grad():
            guess = model(u).argmax(1)
        train(model, optimizer, [(torch.cat([x, u + 0.1]), torch.cat([y, guess]))])


@correct("evaluation-in-train-mode", "dropout-in-eval")
def monte_carlo_dropout():
    model, optimizer, loader = started(network(norm=False))
    train(model, optimizer, loader)
    held_out = DataLoader(dataset(16), batch_size=8)
    with torch.no_grad():
        [torch.stack([model(x) for _ in range(4)]).std(0) for x, _ in held_out]
        [torch.cat([model(x) for x, _ in held_out]) for _ in range(3)]
        model.eval()[2].train()
        [model(x) for x, _ in held_out]


@correct("evaluation-in-train-mode", "resume-without-optimizer-state")
def double_q_learning():
    online, optimizer, _ = started(network(norm=False))
    target = copy.deepcopy(online).eval()
    for step in range(6):
        state, following = torch.randn(2, 8, 4)
        with torch.no_grad():
            online(torch.randn(1, 4)).argmax()
            value = target(following).gather(1, online(following).argmax(1, keepdim=True))
        optimizer.zero_grad()
        F.smooth_l1_loss(online(state)[:, :1], 1 + 0.9 * value).backward()
        optimizer.step()
        if step % 2:
            target.load_state_dict(online.state_dict())


@faulty("dropout-in-eval", step=3)
def functional_dropout_in_a_single_evaluation():
    model, optimizer, loader = started(Functional(obeys=False))
    train(model, optimizer, loader)
    with torch.no_grad():
        model.eval()(torch.randn(40, 4))


class FreshDropout(nn.Linear):
    def forward(self, x):
        return super().forward(nn.Dropout(0.2)(x))  # culprit


@faulty("dropout-in-eval", step=3)
def dropout_constructed_in_forward():
    model, optimizer, loader = started(FreshDropout(4, 3))
    train(model, optimizer, loader)
    model.eval()
    with torch.no_grad():
        [model(x) for x, _ in loader]


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 8), network()

    def forward(self, x):
        mean, spread = self.encoder(x).chunk(2, dim=1)
        return self.decoder(mean + spread.exp() * torch.randn_like(mean))


@correct()  # after a single call it is not known what draws, which is `info`
def variational_model_samples_once_in_eval():
    model, optimizer, loader = started(Variational())
    train(model, optimizer, loader)
    with torch.no_grad():
        model.eval()(torch.randn(40, 4))


@correct("dropout-in-eval")
def monte_carlo_with_dropout_that_is_always_on():
    model, optimizer, loader = started(Functional(obeys=False))
    train(model, optimizer, loader)
    x = torch.randn(16, 4)
    with torch.no_grad():
        torch.stack([model.eval()(x) for _ in range(5)]).var(0)


@correct("dropout-in-eval")
def variational_model_is_validated():
    model, optimizer, loader = started(Variational())
    train(model, optimizer, loader)
    with torch.no_grad():
        [model.eval()(x) for x, _ in loader]


main()
