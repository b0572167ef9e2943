"""Programs for `reads-own-target` and `target-shift`: tokens, real values and labels."""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn

RANKS = 1
VOCAB, WIDTH, LENGTH, BATCH, FEATURES = 30, 16, 10, 6, 4


class Model(nn.Module):
    """Holds the layers that it is given. Its forward pass is `compute`, with them in `m`."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def language_model(compute, **layers):
    return Model(compute, embed=nn.Embedding(VOCAB, WIDTH), head=nn.Linear(WIDTH, VOCAB), **layers)


def recurrent_language_model():
    return language_model(lambda m, ids: m.head(m.rnn(m.embed(ids))[0]), rnn=lstm())


def lstm(features=WIDTH):
    return nn.LSTM(features, WIDTH, batch_first=True)


def encoder():
    return nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.1, batch_first=True)


def tokens(length=LENGTH):
    return torch.randint(1, VOCAB, (BATCH, length))


def series(length=LENGTH):
    return torch.randn(BATCH, length, FEATURES).cumsum(1)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def fit(model, loss_of, make_batch=tokens):
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(4):
        loss_of(make_batch()).backward()
        optimizer.step()
        optimizer.zero_grad()


def fit_next_token(model):
    fit(model, lambda ids: cross_entropy(model(ids[:, :-1]), ids[:, 1:]))


@faulty("reads-own-target", says="its own target")
def causal_mask_one_too_wide_in_bfloat16():
    def compute(m, ids):
        with torch.autocast("cpu"):
            x = m.embed(ids)
            later = torch.ones(ids.shape[1], ids.shape[1]).triu(2).bool()
            weights = (m.query(x) @ x.mT / WIDTH).masked_fill(later, -1e4).softmax(-1)
            x = x + weights @ x  # culprit
            return m.head(x)

    fit_next_token(language_model(compute, query=nn.Linear(WIDTH, WIDTH)))


@faulty("reads-own-target", says="conv")
def centred_convolution_before_causal_layer():
    def compute(m, ids):
        x = m.conv(m.embed(ids).mT).mT  # culprit
        return m.head(m.rnn(x)[0])

    fit_next_token(language_model(compute, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1), rnn=lstm()))


@faulty("reads-own-target")
def bidirectional_gru_on_frozen_embeddings():
    def compute(m, ids):
        x = m.embed(ids.T)
        x, _ = m.rnn(x)  # culprit
        return m.head(x).transpose(0, 1)

    model = language_model(compute, rnn=nn.GRU(WIDTH, WIDTH // 2, bidirectional=True))
    model.embed.requires_grad_(False)
    fit_next_token(model)


def decode_step_by_step(m, source, target, lag):
    _, state = m.rnn(m.embed(source))
    loss = 0
    for t in range(1, target.shape[1]):
        x, state = m.decoder(m.embed(target[:, t - lag, None]), state)
        loss = loss + F.cross_entropy(m.head(x[:, 0]), target[:, t])  # culprit
    return loss


@faulty("reads-own-target", says="not shifted")
def decoder_is_fed_its_target():
    model = language_model(decode_step_by_step, rnn=lstm(), decoder=lstm())
    fit(model, lambda ids: model(tokens(5), ids, 0))


@correct("reads-own-target", "target-shift", "samples-mix")
def decoder_copies_the_encoders_input():
    model = language_model(decode_step_by_step, rnn=lstm(), decoder=lstm())
    fit(model, lambda ids: model(ids, ids, 1))


@faulty("reads-own-target", says="mask")
def masked_tokens_stay_visible():
    model = language_model(lambda m, ids: m.head(m.layer(m.embed(ids))), layer=encoder())

    def loss_of(ids):
        chosen = torch.rand(ids.shape) < 0.4
        ids.masked_fill(chosen, 0)
        return F.cross_entropy(model(ids)[chosen], ids[chosen])  # culprit

    fit(model, loss_of)


@faulty("reads-own-target")
def forecaster_without_causal_mask():
    def compute(m, x):
        x = m.project(x)
        x = m.layer(x)  # culprit
        return m.head(x)

    layers = {"project": nn.Linear(FEATURES, WIDTH), "head": nn.Linear(WIDTH, FEATURES)}
    model = Model(compute, layer=encoder(), **layers)
    fit(model, lambda x: (model(x[:, :-1]) - x[:, 1:]).square().mean(), series)


def forecaster(horizon):
    def compute(m, x):
        return m.head(m.rnn(x)[0][:, -1]).view(BATCH, horizon, FEATURES)

    return Model(compute, rnn=lstm(FEATURES), head=nn.Linear(WIDTH, horizon * FEATURES))


@faulty("reads-own-target")
def horizon_overlaps_window():
    model = forecaster(3)
    fit(model, lambda x: F.l1_loss(model(x[:, :8]), x[:, 7:]), series)  # culprit


@faulty("reads-own-target", says="feature 5")
def scaled_label_among_features():
    model = nn.Sequential(nn.Linear(6, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def loss_of(table):
        return F.huber_loss(model((table - 0.5) / 0.3)[:, 0], table[:, -1])  # culprit

    fit(model, loss_of, lambda: torch.rand(16, 6))


def masked_patches(compare_hidden):
    def compute(m, x, hidden):
        x = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
        return m.head(m.layer(m.project(x.masked_fill(hidden[..., None], 0))))

    layers = {"project": nn.Linear(FEATURES, WIDTH), "head": nn.Linear(WIDTH, FEATURES)}
    model = Model(compute, layer=encoder(), **layers)

    def loss_of(x):
        hidden = torch.rand(x.shape[:2]) < 0.5
        errors = (model(x, hidden) - x).pow(2).mean(-1)  # culprit
        return (errors * (hidden == compare_hidden)).mean()

    fit(model, loss_of, series)


@faulty("reads-own-target", says="mask")
def visible_patches_are_scored():
    masked_patches(compare_hidden=False)


@correct("reads-own-target")
def hidden_patches_are_scored():
    masked_patches(compare_hidden=True)


@correct("reads-own-target")
def forecaster_of_a_periodic_signal():
    model = forecaster(2)

    def waves():
        phases = torch.rand(BATCH, 1, FEATURES, dtype=torch.float64) * 6
        return (phases + torch.arange(LENGTH)[:, None] % 4).sin().float()

    fit(model, lambda x: F.mse_loss(model(x[:, :8]), x[:, 8:]), waves)


@correct("reads-own-target")
def conditional_autoencoder_with_two_heads():
    def compute(m, x):
        code = m.encode(x).tanh()
        return m.first(code), m.second(code)

    model = Model(compute, encode=nn.Linear(8, 3), first=nn.Linear(3, 2), second=nn.Linear(3, 4))

    def loss_of(x):
        first, second = model(x)
        return F.mse_loss(first, x[:, :2]) + F.l1_loss(second, x[:, 2:6])

    fit(model, loss_of, lambda: torch.randn(16, 8))


@correct("reads-own-target")
def recurrent_autoencoder_with_bottleneck():
    rnn = nn.LSTM(FEATURES, 2, batch_first=True)
    model = Model(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=nn.Linear(2, FEATURES))
    fit(model, lambda x: F.mse_loss(model(x), x), series)


@correct("reads-own-target", "target-shift", "padding-is-scored", skipped="no term of the loss")
def critic_has_no_targets():
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1, bias=False))
    fit(model, lambda x: model(x).mean() - model(torch.randn_like(x)).mean(), series)


@correct("reads-own-target")
def diffusion_of_a_masked_part():
    def compute(m, x, hidden):
        noisy = x + torch.randn_like(x) * hidden
        return ((m.head(m.rnn(noisy)[0]) - x) * hidden).square().mean()

    model = Model(compute, rnn=lstm(FEATURES), head=nn.Linear(WIDTH, FEATURES))
    fit(model, lambda x: model(x, torch.rand(BATCH, LENGTH, 1) < 0.5), series)


@correct("reads-own-target", "target-shift")
def token_autoencoder():
    model = language_model(lambda m, ids: m.head(m.layer(m.embed(ids))), layer=encoder())
    fit(model, lambda ids: cross_entropy(model(ids), ids))


@correct("reads-own-target", "target-shift")
def sentence_vae():
    def compute(m, ids):
        x = m.embed(ids)
        mean = m.rnn(x)[1][0]
        latent = mean + 0.1 * torch.randn_like(mean)
        return m.head(m.decoder(x, (latent, torch.zeros_like(latent)))[0])

    fit_next_token(language_model(compute, rnn=lstm(), decoder=lstm()))


@correct("reads-own-target", "target-shift")
def convolution_shifts_by_its_padding():
    def compute(m, ids):
        x = F.pad(m.embed(ids).mT, (3, -1))
        return m.head(m.norm(m.conv(x)).mT)

    model = language_model(compute, conv=nn.Conv1d(WIDTH, WIDTH, 3), norm=nn.BatchNorm1d(WIDTH))
    fit(model, lambda ids: cross_entropy(model(ids), ids))


@correct("reads-own-target", "target-shift")
def causal_convolution_by_fft():
    def compute(m, ids):
        x = m.embed(ids).mT
        size = 2 * x.shape[-1]
        spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(m.filter.weight, size)
        return m.head(torch.fft.irfft(spectrum, size)[..., : size // 2].mT)

    fit_next_token(language_model(compute, filter=nn.Linear(LENGTH - 1, WIDTH, bias=False)))


@correct("reads-own-target", "target-shift")
def right_to_left_after_a_learned_prefix():
    def compute(m, ids):
        x = torch.cat([m.prefix.weight.expand(BATCH, -1, -1), m.embed(ids).flip(1)], dim=1)
        return m.head(m.rnn(x)[0][:, 3:].flip(1))

    model = language_model(compute, rnn=lstm(), prefix=nn.Embedding(3, WIDTH))
    fit(model, lambda ids: cross_entropy(model(ids)[:, 1:], ids[:, :-1]))


@correct("reads-own-target", "target-shift")
def recall_of_an_earlier_token():
    model = recurrent_language_model()
    fit(model, lambda ids: cross_entropy(model(ids)[:, 3:], ids[:, :-3]))


@faulty("reads-own-target", says="attention")
def recommender_scores_sampled_items_without_causal_mask():
    def compute(m, ids):
        state = m.layer(m.embed(ids[:, :-1]))  # culprit
        wanted, sampled = m.embed(ids[:, 1:]), m.embed(tokens(LENGTH - 1))
        return -F.logsigmoid((state * wanted).sum(-1) - (state * sampled).sum(-1)).mean()

    model = Model(compute, embed=nn.Embedding(VOCAB, WIDTH), layer=encoder())
    fit(model, model)


def pixel_cnn(sees_centre):
    mask = torch.tensor([[1, 1, 1], [1, sees_centre, 0], [0, 0, 0]])

    def compute(m, x):
        return m.head(F.conv2d(x, m.conv.weight * mask, padding=1).tanh())

    model = Model(compute, conv=nn.Conv2d(1, 8, 3, bias=False), head=nn.Conv2d(8, 4, 1))

    def loss_of(pixels):
        return F.cross_entropy(model(pixels[:, None] / 3), pixels)  # culprit

    fit(model, loss_of, lambda: torch.randint(4, (BATCH, 6, 6)))


@faulty("reads-own-target", says="not shifted")
def first_layer_of_a_pixel_cnn_sees_its_pixel():
    pixel_cnn(sees_centre=1)


@correct("reads-own-target")
def first_layer_of_a_pixel_cnn_is_masked():
    pixel_cnn(sees_centre=0)


@faulty("target-shift", says="2 positions")
def preferences_are_shifted_twice():
    model = recurrent_language_model()

    def loss_of(ids):
        logits, labels = model(ids[:, :-1])[:, :-1], ids[:, 1:][:, 1:]
        each = logits.gather(-1, labels[..., None])[..., 0] - logits.logsumexp(-1)  # culprit
        chosen, rejected = each.sum(1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    fit(model, loss_of)


@faulty("target-shift", says="another order")
def targets_are_flattened_by_time():
    model = recurrent_language_model()

    def loss_of(ids):
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].T.flatten())  # culprit

    fit(model, loss_of)


@faulty("target-shift", says="wrap")
def targets_are_rolled():
    model = recurrent_language_model()
    fit(model, lambda ids: F.cross_entropy(model(ids).mT, ids.roll(-1, 1)))  # culprit


def chunked_loss(model, ids, shift_first):
    x = model.rnn(model.embed(ids))[0]
    if shift_first:
        x, ids = x[:, :-1], ids[:, 1:]
    loss = 0
    for part, labels in zip(x.split(4, dim=1), ids.split(4, dim=1), strict=True):
        if not shift_first:
            part, labels = part[:, :-1], labels[:, 1:]
        loss = loss + F.cross_entropy(model.head(part).flatten(0, 1), labels.flatten())  # culprit
    return loss


@faulty("target-shift", says="no sample")
def loss_shifts_within_each_chunk():
    model = language_model(chunked_loss, rnn=lstm())
    fit(model, lambda ids: model(ids, False), lambda: tokens(12))


@correct("target-shift", "reads-own-target", "samples-mix")
def loss_shifts_before_it_is_chunked():
    model = language_model(chunked_loss, rnn=lstm())
    fit(model, lambda ids: model(ids, True), lambda: tokens(12))


@faulty("target-shift", says="2 positions")
def some_samples_are_shifted_twice():
    model = recurrent_language_model()

    def loss_of(ids):
        targets = torch.cat([ids[:3, 1:-1], ids[3:, 2:]])
        return F.cross_entropy(model(ids[:, :-2]).mT, targets)  # culprit

    fit(model, loss_of, lambda: tokens(14))


@correct("target-shift", "reads-own-target")
def second_head_looks_further_ahead():
    model = recurrent_language_model()
    model.second = nn.Linear(VOCAB, VOCAB)

    def loss_of(ids):
        logits = model(ids)
        further = cross_entropy(model.second(logits[:, :-2]), ids[:, 2:])
        return cross_entropy(logits[:, :-1], ids[:, 1:]) + further

    fit(model, loss_of)


@correct("target-shift", "reads-own-target")
def only_selected_rows_reach_the_head():
    def compute(m, ids):
        wanted = torch.arange(LENGTH - 1) >= torch.randint(1, 5, (BATCH, 1))
        logits = m.head(m.rnn(m.embed(ids))[0][:, :-1][wanted])
        return F.cross_entropy(logits, ids[:, 1:][wanted], label_smoothing=0.1)

    model = language_model(compute, rnn=lstm())
    fit(model, model)


main()
