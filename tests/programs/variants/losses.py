"""Programs for the rules on losses, in one process."""

import warnings

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn

RANKS = 1


def classifier(*tail, classes=3):
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, classes), *tail)


def fit(model, loss_of, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(torch.randn(8, 4), torch.randint(3, (8,)))
        loss.backward()
        optimizer.step()


@faulty("loss-broadcasts", step=0)
def huber_on_a_column_of_targets():
    model, criterion = classifier(classes=1), nn.SmoothL1Loss()
    fit(model, lambda x, y: criterion(model(x).squeeze(), y[:, None].float()))  # culprit


@faulty("loss-broadcasts", step=0)
def broadcasts_with_warnings_silenced():
    warnings.filterwarnings("ignore")
    model = classifier(classes=1)
    fit(model, lambda x, y: F.mse_loss(model(x), y.float()))  # culprit


@faulty("loss-broadcasts", step=0)
def squared_error_by_hand():
    model = classifier(classes=1)
    fit(model, lambda x, y: ((model(x) - y.float()) ** 2).mean())  # culprit


@correct("loss-broadcasts")
def last_batch_of_one_is_squeezed():
    model = classifier(classes=1)
    fit(model, lambda x, y: F.mse_loss(model(x[:1]).squeeze(), y[:1].float()))


@correct("loss-broadcasts")
def quantile_regression_compares_all_pairs():
    model = classifier(classes=8)

    def loss_of(x, y):
        quantiles, targets = model(x)[:, :, None], torch.randn(8, 1, 8)
        errors = F.smooth_l1_loss(quantiles, targets, reduction="none")
        levels = (torch.arange(8)[:, None] + 0.5) / 8
        return (errors * (levels - (targets < quantiles).float()).abs()).mean()

    fit(model, loss_of)


@correct("loss-broadcasts")
def every_head_regresses_on_one_target():
    model = classifier(classes=5)
    fit(model, lambda x, y: F.mse_loss(model(x).T, y[None].float()))


@correct("loss-broadcasts")
def pairwise_ranking_and_smoothness():
    model = classifier(classes=1)

    def loss_of(x, y):
        scores = model(x)
        ranking = F.softplus(scores - scores.T)[y[:, None] < y].mean()
        return ranking + (scores - scores.T).square().mean()

    fit(model, loss_of)


@faulty("activation-applied-twice", step=0)
def sigmoid_before_logit_loss_under_autocast():
    model, criterion = classifier(nn.Sigmoid(), classes=1), nn.BCEWithLogitsLoss()

    def loss_of(x, y):
        with torch.autocast("cpu"):
            return criterion(model(x).flatten(), (y > 0).float())  # culprit

    fit(model, loss_of)


@faulty("activation-applied-twice", step=0)
def softmax_of_masked_tokens():
    model = classifier(nn.Softmax(dim=-1))

    def loss_of(x, y):
        scores = model(x.view(2, 4, 4))  # culprit
        kept = torch.arange(8).view(2, 4) % 4 < 3
        return F.cross_entropy(scores[kept], y.view(2, 4)[kept], label_smoothing=0.1)

    fit(model, loss_of)


@faulty("activation-applied-twice", step=0)
def distils_probabilities_at_a_temperature():
    student, teacher = classifier(nn.Softmax(dim=1)), classifier().requires_grad_(False)

    def loss_of(x, y):
        soft = F.softmax(teacher(x) / 2, dim=1)
        guess = F.log_softmax(student(x) / 2, dim=1)  # culprit
        return F.kl_div(guess, soft, reduction="batchmean")

    fit(student, loss_of)


@faulty("activation-applied-twice", step=0)
def policy_gives_probabilities_as_logits():
    policy = classifier(nn.Softmax(dim=1))

    def loss_of(x, y):
        actions = torch.distributions.Categorical(logits=policy(x))  # culprit
        return -(actions.log_prob(y) * torch.randn(8)).mean()

    fit(policy, loss_of)


@faulty("loss-needs-log-probabilities", step=0)
def nll_of_raw_logits():
    model, criterion = classifier(), nn.NLLLoss()
    fit(model, lambda x, y: criterion(model(x), y))  # culprit


@faulty("loss-needs-log-probabilities", step=0)
def nll_of_probabilities():
    model = classifier(nn.Softmax(dim=1))
    fit(model, lambda x, y: F.nll_loss(model(x), y))  # culprit


@correct("activation-applied-twice", "loss-needs-log-probabilities")
def mixture_of_softmaxes():
    model = classifier(classes=8)

    def loss_of(x, y):
        gate, experts = model(x).split([2, 6], dim=1)
        mixed = (gate.softmax(1)[:, :, None] * experts.view(8, 2, 3).softmax(2)).sum(1)
        return F.nll_loss(mixed.log(), y)

    fit(model, loss_of)


@correct("activation-applied-twice", "loss-needs-log-probabilities")
def distils_logits_and_repeats_a_log_softmax():
    student, teacher = classifier(nn.LogSoftmax(dim=1)), classifier()

    def loss_of(x, y):
        scores = student(x)
        soft = F.cross_entropy(scores / 2, F.softmax(teacher(x).detach() / 2, dim=1))
        return soft + F.nll_loss(scores, y) + F.cross_entropy(scores, y)

    fit(student, loss_of)


@correct("activation-applied-twice")
def two_students_teach_each_other():
    pair = nn.ModuleList([classifier(), classifier()])
    fit(pair, lambda x, y: F.cross_entropy(pair[0](x), pair[1](x).softmax(1)))


@correct("activation-applied-twice")
def learned_soft_labels_for_a_logit_loss():
    pair = nn.ModuleList([classifier(), classifier(nn.Sigmoid())])
    fit(pair, lambda x, y: F.binary_cross_entropy_with_logits(pair[0](x), pair[1](x)))


@correct("loss-needs-log-probabilities")
def margin_picked_out_with_nll():
    model = classifier()

    def loss_of(x, y):
        logits = model(x)
        return logits.logsumexp(1).mean() + F.nll_loss(logits, y)

    fit(model, loss_of)


main()
