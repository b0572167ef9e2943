"""Programs for `samples-mix` and `input-ignored`."""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1
BATCH, LENGTH, WIDTH, CLASSES = 6, 5, 8, 3


class Model(nn.Module):
    """A linear layer, then `compute` with the given layers in `m`, and a linear head."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        self.project, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x, *others):
        return self.head(self.compute(self, self.project(x), *others))


def data(*shape):
    return torch.randn(*shape, WIDTH), torch.randint(CLASSES, shape[:1])


def fit(model, loss_of=None, batches=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in batches or DataLoader(TensorDataset(*data(4 * BATCH, LENGTH)), BATCH):
        loss = loss_of(x, y) if loss_of else F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@faulty("samples-mix", says="rnn")
def lstm_is_not_batch_first_without_a_loader():
    def compute(m, x):
        x, _ = m.rnn(x)  # culprit
        return x[:, -1]

    fit(Model(compute, rnn=nn.LSTM(WIDTH, WIDTH)), batches=[data(BATCH, LENGTH) for _ in range(4)])


@faulty("samples-mix")
def view_in_place_of_transpose():
    def compute(m, x):
        x, _ = m.rnn(x.transpose(0, 1))
        return x.reshape(BATCH, LENGTH, WIDTH).mean(1)  # culprit

    fit(Model(compute, rnn=nn.GRU(WIDTH, WIDTH)))


@faulty("samples-mix", says="softmax")
def pooling_weights_sum_to_one_over_the_batch():
    def compute(m, x):
        x = m.norm(x.mT).mT
        weights = x.sum(-1, keepdim=True).softmax(0)  # culprit
        return (weights * x).sum(1)

    fit(Model(compute, norm=nn.BatchNorm1d(WIDTH)))


@faulty("samples-mix")
def tower_of_a_contrastive_loss_is_normalised_over_the_batch():
    model = Model(lambda m, x: x)

    def loss_of(x, _):
        first = F.normalize(model(x[:, 0]), dim=0)  # culprit
        second = F.normalize(model(x[:, 1]), dim=1)
        return F.cross_entropy(first @ second.T, torch.arange(BATCH))

    fit(model, loss_of)


@faulty("samples-mix")
def log_probabilities_over_the_batch():
    model = Model(lambda m, x: x.mean(1))

    def loss_of(x, y):
        log_probabilities = model(x).log_softmax(0)  # culprit
        return F.nll_loss(log_probabilities, y)

    fit(model, loss_of)


def sorted_by_length(restore):
    def compute(m, x):
        order = torch.arange(BATCH).roll(2)
        x = m.rnn(x[order])[0][:, -1]  # culprit
        return x[order.argsort()] if restore else x

    fit(Model(compute, rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True)))


@faulty("samples-mix", says="label")
def samples_stay_sorted():
    sorted_by_length(restore=False)


@correct("samples-mix")
def samples_are_sorted_and_restored():
    sorted_by_length(restore=True)


@correct("samples-mix", "input-ignored")
def batch_statistics_by_hand():
    def compute(m, x):
        x = x.mean(1)
        x = (x - x.mean(0)) / x.std(0)
        return x + x.std(0).mean()

    fit(Model(compute))


@correct("samples-mix", "input-ignored")
def manifold_mixup():
    fit(Model(lambda m, x: (0.7 * x + 0.3 * x[torch.randperm(BATCH)]).mean(1)))


@correct("samples-mix")
def neighbours_are_blended_by_slices():
    def compute(m, x):
        return (m.own(x) + 0.3 * torch.cat([x[1:], x[:1]])).mean(1)

    fit(Model(compute, own=nn.Linear(WIDTH, WIDTH)))


@correct("samples-mix", "input-ignored")
def contrastive_loss_by_broadcasting():
    model = Model(lambda m, x: x)

    def loss_of(x, _):
        similarity = F.cosine_similarity(model(x[:, :1]), model(x[:, 1])[None], dim=-1)
        return -(similarity.log_softmax(0) + similarity.log_softmax(1)).diag().mean()

    fit(model, loss_of)


@correct("samples-mix", "input-ignored")
def features_are_decorrelated_with_as_many_features_as_samples():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, BATCH))

    def loss_of(x, _):
        first, second = (F.normalize(model(x[:, view]), dim=0) for view in (0, 1))
        return (first.T @ second - torch.eye(BATCH)).square().sum()

    fit(model, loss_of)


@faulty("samples-mix", says="mean")
def gate_is_computed_from_the_mean_of_the_batch():
    def compute(m, x):
        summary = x.mean((0, 1))  # culprit
        return x.mean(1) * m.gate(summary).sigmoid()

    fit(Model(compute, gate=nn.Linear(WIDTH, WIDTH)))


@correct("samples-mix", "input-ignored")
def graph_of_series_with_edges_and_adjacency():
    def compute(m, x, edges, adjacency):
        x = x.mean(1)
        x = x.index_add(0, edges[1], x[edges[0]])
        return adjacency @ x.tanh()

    model, edges, adjacency = Model(compute), torch.randint(BATCH, (2, 20)), torch.rand(6, 6) / 3
    batches = [data(BATCH, LENGTH) for _ in range(4)]
    fit(model, lambda x, y: F.cross_entropy(model(x, edges, adjacency), y), batches)


@correct("samples-mix", "input-ignored")
def mixture_of_experts():
    def compute(m, x):
        x = x.flatten(0, 1)
        weights, choice = m.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            (rows,) = torch.where(choice == number)
            result.index_add_(0, rows, expert(x[rows]) * weights[rows, None])
        return result.view(BATCH, LENGTH, WIDTH).mean(1)

    experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
    fit(Model(compute, router=nn.Linear(WIDTH, 2), experts=experts))


@correct("samples-mix", "input-ignored")
def attention_over_one_set_of_points():
    model = Model(lambda m, x: m.layer(x), layer=nn.TransformerEncoderLayer(WIDTH, 2, WIDTH))
    fit(model, batches=[data(12) for _ in range(4)])


@correct("samples-mix", "input-ignored")
def survival_loss_over_the_batch():
    model = Model(lambda m, x: x.mean(1))

    def loss_of(x, _):
        risk = model(x).sum(1)
        return (risk.logcumsumexp(0) - risk).mean()

    fit(model, loss_of)


def few_shot(score, batches=None, **layers):
    """Each episode has BATCH classes, each with two supports and three queries."""
    model = Model(lambda m, x: x, **layers)

    def loss_of(x, _):
        embedded = model(x)
        queries, prototypes = embedded[:, 2:].flatten(0, 1), embedded[:, :2].mean(1)
        labels = torch.arange(BATCH).repeat_interleave(LENGTH - 2)
        return F.cross_entropy(score(model, queries[:, None], prototypes), labels)

    fit(model, loss_of, batches)


@correct("samples-mix")
def queries_are_scored_by_their_distance_to_prototypes():
    few_shot(lambda m, queries, prototypes: -(queries - prototypes).abs().sum(-1))


@correct("samples-mix")
def queries_are_scored_by_a_relation_network():
    def score(m, queries, prototypes):
        pairs = torch.cat(torch.broadcast_tensors(queries, prototypes), -1)
        return m.relation(pairs)[..., 0]

    relation = nn.Sequential(nn.Linear(2 * CLASSES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
    few_shot(score, [data(BATCH, LENGTH) for _ in range(4)], relation=relation)


def encoder(dropout=0.0, batch_first=True):
    return nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout, batch_first=batch_first)


def attend_within_and_between(within, between):
    def compute(m, x):
        x = m.within(x)  # culprit
        return m.between(x.mean(1)[None])[0]

    fit(Model(compute, within=within, between=between))


@correct("samples-mix")
def attention_within_and_between_samples():
    attend_within_and_between(encoder(), encoder())


@correct("samples-mix")
def unfused_attention_within_and_between_samples():
    attend_within_and_between(encoder(dropout=0.1), encoder(dropout=0.1))


@faulty("samples-mix", says="within")
def attention_before_that_between_samples_is_not_batch_first():
    attend_within_and_between(encoder(batch_first=False), encoder())


@faulty("samples-mix", says="second")
def second_attention_is_not_batch_first():
    def compute(m, x):
        return m.second(m.first(x)).mean(1)  # culprit

    fit(Model(compute, first=encoder(), second=encoder(batch_first=False)))


@faulty("samples-mix", says="attention")
def only_attention_takes_the_batch_for_one_sequence():
    def compute(m, x):
        return m.layer(x.mean(1, keepdim=True))[:, 0]  # culprit

    fit(Model(compute, layer=encoder(batch_first=False)))


@faulty("input-ignored", says="position 0")
def first_state_of_a_recurrent_layer_is_classified():
    def compute(m, x):
        x, _ = m.rnn(x)
        return m.mix(x[:, 0])  # culprit

    fit(Model(compute, rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True), mix=nn.Linear(WIDTH, WIDTH)))


def fit_with_context(compute, **layers):
    model = Model(compute, **layers)
    fit(model, lambda x, y: F.cross_entropy(model(x, torch.randn(BATCH, 4, WIDTH)), y))


@faulty("input-ignored", says="no influence")
def context_is_encoded_and_dropped():
    def compute(m, x, context):
        m.project(context)  # culprit
        return F.scaled_dot_product_attention(x, x, x).mean(1)

    fit_with_context(compute)


@faulty("input-ignored", says="no influence")
def mask_hides_the_whole_context():
    def compute(m, x, context):
        is_padding = torch.zeros(BATCH, 4, 1, dtype=torch.bool)
        context = m.project(context) * is_padding  # culprit
        return x.mean(1) + context.mean(1)

    fit_with_context(compute)


@faulty("input-ignored", says="no influence")
def gate_is_a_softmax_over_one_score():
    def compute(m, x, context):
        scores = m.project(context).sum((1, 2))[:, None]
        gate = scores.softmax(1)  # culprit
        return gate * x.mean(1)

    fit_with_context(compute)


@correct("input-ignored", "samples-mix")
def condition_is_dropped_for_guidance():
    def compute(m, x, context):
        keep = torch.zeros(BATCH, 1)
        return x.mean(1) + keep * m.project(context).mean(1)

    fit_with_context(compute)


@correct("input-ignored", "samples-mix")
def context_only_chooses_a_code():
    def compute(m, x, context):
        nearest = m.project(context).mean(1).argmax(-1)
        return x.mean(1) + m.codes(nearest)

    fit_with_context(compute, codes=nn.Embedding(WIDTH, WIDTH))


@correct("input-ignored", "samples-mix")
def context_enters_through_a_frozen_layer_of_zeros():
    def compute(m, x, context):
        with torch.no_grad():
            context = m.project(context)
        return x.mean(1) + m.zero(context).mean(1)

    zero = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    nn.init.zeros_(zero.weight)
    fit_with_context(compute, zero=zero)


main()
