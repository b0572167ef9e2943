"""Programs for the experiments on padding, on the ends of sequences and on packed documents."""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

RANKS = 1
VOCAB, WIDTH, LENGTH, BATCH = 30, 8, 12, 6
PAD, END, NEWLINE, FIRST_WORD = 0, 1, 2, 3


class Model(nn.Module):
    """Embeds tokens, applies `compute` with the given layers in `m`, and gives logits."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        self.head = nn.Linear(WIDTH, VOCAB)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, ids, *others):
        return self.head(self.compute(self, self.embed(ids), *others))


def recurrent():
    return Model(lambda m, x, *_: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True))


def sentences(ending=(END,)):
    lengths = torch.tensor([LENGTH, 4, 6, 7, 9, 5])[torch.randperm(BATCH)] - len(ending)
    ending = torch.tensor(ending, dtype=torch.long)
    return [torch.cat([torch.randint(FIRST_WORD, VOCAB, (n,)), ending]) for n in lengths.tolist()]


def padded(pad=PAD, ending=(END,), side="right"):
    rows = sentences(ending)
    real = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side=side)
    return pad_sequence(rows, True, pad, side), real.bool()


def fit(model, loss_of, make_batch=padded):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in DataLoader(range(4 * BATCH), BATCH, collate_fn=lambda _: make_batch()):
        loss_of(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def classify(model, make_batch=padded):
    labels = torch.arange(BATCH)
    fit(model, lambda ids, real: F.cross_entropy(model(ids, real), labels), make_batch)


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])  # culprit


def attend(x, allowed):
    return x + F.scaled_dot_product_attention(x / 4, x, x, allowed)  # culprit


def causal():
    return torch.ones(LENGTH, LENGTH).tril().bool()


@faulty("padding-is-read")
def mean_includes_padding():
    def compute(m, x, real):
        x = attend(x, real[:, None])
        return x.mean(1)  # culprit

    classify(Model(compute))


@faulty("padding-is-read", says="rnn")
def last_state_comes_after_padding():
    def compute(m, x, lengths):
        _, state = m.rnn(x)  # culprit
        return state[0]

    def batch():
        ids, real = padded()
        return ids, real.sum(1)

    classify(Model(compute, rnn=nn.GRU(WIDTH, WIDTH, batch_first=True)), batch)


@faulty("padding-is-read")
def mask_of_left_padding_is_not_used():
    model = Model(lambda m, x: attend(x, causal()))

    def loss_of(ids, real):
        return next_token(model(ids), ids.masked_fill(~real, -100))

    fit(model, loss_of, lambda: padded(side="left"))


@correct("padding-is-read", "padding-is-scored", "reads-own-target", "end-not-scored")
def left_padding_with_an_additive_mask():
    def compute(m, x, real):
        return attend(x, (causal() & real[:, None]).float().sub(1).mul(1e9))

    model = Model(compute)

    def loss_of(ids, real):
        return next_token(model(ids, real), ids.masked_fill(~real, -100))

    fit(model, loss_of, lambda: padded(END, side="left"))


@faulty("padding-is-read")
def mask_multiplies_the_scores():
    def compute(m, x, real):
        scores = m.score(x)[..., 0] * real
        return (scores.softmax(1)[..., None] * x).sum(1)  # culprit

    classify(Model(compute, score=nn.Linear(WIDTH, 1)))


def frames():
    ids, real = padded()
    return torch.randn(*ids.shape, WIDTH) * real[..., None], real.sum(1)


@faulty("padding-is-read")
def speech_encoder_is_not_told_the_lengths():
    rnn, head = nn.LSTM(WIDTH, 4, batch_first=True, bidirectional=True), nn.Linear(8, 5)

    def loss_of(x, lengths):
        x, _ = rnn(x)  # culprit
        scores = head(x).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, torch.randint(1, 5, (BATCH, 2)), lengths, torch.full((BATCH,), 2))

    fit(nn.ModuleList([rnn, head]), loss_of, frames)


@correct("padding-is-read", "input-ignored")
def convolution_reads_the_edge_of_the_padding():
    conv = nn.Conv1d(WIDTH, 5, 5, padding=2)

    def loss_of(x, lengths):
        scores = conv(x.mT).permute(2, 0, 1).log_softmax(-1)
        return F.ctc_loss(scores, torch.randint(1, 5, (BATCH, 2)), lengths, torch.full((BATCH,), 2))

    fit(conv, loss_of, frames)


@correct("padding-is-read", "input-ignored")
def zero_vectors_are_summed():
    classify(Model(lambda m, x, real: x.sum(1) / real.sum(1, keepdim=True)))


@correct("padding-is-read", "input-ignored")
def padding_is_a_token_like_any_other():
    model = Model(lambda m, x: m.conv(x.mT).amax(-1), conv=nn.Conv1d(WIDTH, WIDTH, 3))
    fit(model, lambda ids: F.cross_entropy(model(ids), torch.arange(BATCH)), lambda: padded()[:1])


def tagger(ignore_padding):
    def compute(m, x, real):
        x = pack_padded_sequence(x, real.sum(1), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.rnn(x)[0], batch_first=True)[0]

    model = Model(compute, rnn=nn.LSTM(WIDTH, WIDTH // 2, bidirectional=True))

    def loss_of(ids, real):
        tags = torch.randint(5, ids.shape).masked_fill(~real, -100 if ignore_padding else 0)
        return F.cross_entropy(model(ids, real).flatten(0, 1), tags.flatten())  # culprit

    fit(model, loss_of)


@correct("padding-is-read", "padding-is-scored", "samples-mix")
def tagger_packs_its_sequences():
    tagger(ignore_padding=True)


@faulty("padding-is-scored")
def tags_are_padded_with_a_class():
    tagger(ignore_padding=False)


@faulty("input-ignored", says="padding")
def padding_mask_is_inverted():
    def compute(m, x, real):
        query = m.query.weight.expand(BATCH, -1, -1)
        x = m.project(x)
        return F.scaled_dot_product_attention(query, x, x, ~real[:, None])[:, 0]  # culprit

    classify(Model(compute, query=nn.Embedding(1, WIDTH), project=nn.Linear(WIDTH, WIDTH)))


@faulty("padding-is-scored")
def ignore_index_is_forgotten():
    model = recurrent()
    fit(model, lambda ids: next_token(model(ids), ids), lambda: padded()[:1])


@faulty("padding-is-scored")
def end_token_pads_the_labels():
    model = recurrent()
    fit(model, lambda ids, real: next_token(model(ids, real), ids), lambda: padded(END))


@faulty("padding-is-scored")
def log_probabilities_are_summed_without_the_mask():
    model = recurrent()

    def loss_of(ids, real):
        each = model(ids)[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])  # culprit
        return -each.sum() / real.sum()

    fit(model, loss_of)


def regress_frames(use_lengths):
    rnn, head = nn.LSTM(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, 3)

    def loss_of(x, lengths):
        real = torch.arange(LENGTH)[:, None] < lengths[:, None, None]
        targets = torch.randn(BATCH, LENGTH, 3) * real
        errors = F.l1_loss(head(rnn(x)[0]), targets, reduction="none")  # culprit
        return errors[real[..., 0]].mean() if use_lengths else errors.mean()

    fit(nn.ModuleList([rnn, head]), loss_of, frames)


@faulty("padding-is-scored")
def padded_frames_are_regressed():
    regress_frames(use_lengths=False)


@correct("padding-is-scored", "padding-is-read")
def real_frames_are_regressed():
    regress_frames(use_lengths=True)


@correct("padding-is-scored", "end-not-scored", "target-shift")
def end_token_is_scored_once():
    model = recurrent()

    def loss_of(ids, real):
        return next_token(model(ids, real), ids.masked_fill(~real, -100))

    fit(model, loss_of, lambda: padded(END))


@correct("padding-is-scored", "end-not-scored", "target-shift")
def inputs_and_targets_are_padded_apart():
    def batch():
        rows = sentences()
        return pad_sequence([r[:-1] for r in rows], True), pad_sequence([r[1:] for r in rows], True)

    model = recurrent()
    fit(model, lambda x, y: F.cross_entropy(model(x).mT, y, ignore_index=PAD), batch)


@correct("padding-is-scored", "end-not-scored")
def sequences_have_no_end_token():
    model = recurrent()

    def loss_of(ids, real):
        return next_token(model(ids), ids.masked_fill(ids == PAD, -100))

    fit(model, loss_of, lambda: padded(ending=()))


@correct("padding-is-scored", "end-not-scored")
def newline_after_the_end_is_not_scored():
    model = recurrent()

    def batch():
        ids, real = padded(ending=(END, NEWLINE))
        ids[:, 0] = NEWLINE
        return ids, real

    def loss_of(ids, real):
        return next_token(model(ids), ids.masked_fill(~real | (ids == NEWLINE), -100))

    fit(model, loss_of, batch)


def mask_labels_by_value(side):
    model = recurrent() if side == "right" else Model(lambda m, x, real: x)

    def loss_of(ids, real):
        return next_token(model(ids, real), ids.masked_fill(ids == END, -100))

    fit(model, loss_of, lambda: padded(END, side=side))


@faulty("end-not-scored", says="also the padding")
def end_token_is_ignored_as_right_padding():
    mask_labels_by_value("right")


@faulty("end-not-scored", says="also the padding")
def end_token_is_ignored_as_left_padding():
    mask_labels_by_value("left")


@faulty("end-not-scored")
def loss_mask_is_one_too_short():
    model = recurrent()

    def loss_of(ids, real):
        wanted = torch.arange(LENGTH) < real.sum(1, keepdim=True) - 1
        return next_token(model(ids), ids.masked_fill(~wanted, -100))

    fit(model, loss_of)


@faulty("end-not-scored")
def end_token_of_separate_targets_is_ignored():
    def batch():
        rows = sentences()
        inputs = pad_sequence([row[:-1] for row in rows], True)
        return inputs, pad_sequence([row[1:] for row in rows], True)

    model = recurrent()

    def loss_of(x, y):
        losses = F.cross_entropy(model(x).mT, y, reduction="none")  # culprit
        return losses[y > END].mean()

    fit(model, loss_of, batch)


def packed():
    ids = torch.randint(FIRST_WORD, VOCAB, (BATCH, LENGTH))
    splits = [[5, 3, 4], [4, 8], [3, 6, 3]] * (BATCH // 3)
    positions = torch.stack([torch.cat([torch.arange(n) for n in sizes]) for sizes in splits])
    return ids.masked_fill(positions.roll(-1, 1) == 0, END), positions


def same_document(positions):
    documents = (positions == 0).cumsum(1)
    return documents[:, :, None] == documents[:, None]


def fit_packed(compute, make_batch=packed, **layers):
    def with_positions(m, x, positions):
        return compute(m, x + m.positions(positions), positions)

    model = Model(with_positions, positions=nn.Embedding(LENGTH, WIDTH), **layers)

    def loss_of(ids, positions):
        return next_token(model(ids, positions), ids.masked_fill(positions == 0, -100))

    fit(model, loss_of, make_batch)


@faulty("documents-mix")
def packed_with_a_plain_causal_mask():
    fit_packed(lambda m, x, positions: attend(x, causal()))


@faulty("documents-mix")
def document_mask_is_one_off():
    fit_packed(lambda m, x, positions: attend(x, causal() & same_document(positions.roll(-1, 1))))


@faulty("documents-mix", says="conv")
def convolution_crosses_documents():
    def compute(m, x, positions):
        x = attend(x, causal() & same_document(positions))
        return m.conv(x.mT)[..., :LENGTH].mT  # culprit

    fit_packed(compute, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=2))


@faulty("documents-mix", says="rnn")
def recurrent_state_is_not_reset():
    def compute(m, x, positions):
        return m.rnn(x)[0]  # culprit

    fit_packed(compute, rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True))


@faulty("documents-mix")
def running_mean_crosses_documents():
    def compute(m, x, positions):
        return x.cumsum(1) / (1 + positions[..., None])  # culprit

    fit_packed(compute)


@correct("documents-mix", "padding-is-read", "end-not-scored")
def positions_start_after_left_padding():
    def compute(m, x, real, positions):
        allowed = causal() & real[:, None] | torch.eye(LENGTH).bool()
        return attend(x + m.positions(positions), allowed)

    model = Model(compute, positions=nn.Embedding(LENGTH, WIDTH))

    def loss_of(ids, real):
        positions = (real.cumsum(1) - 1).masked_fill(~real, 1)
        return next_token(model(ids, real, positions), ids.masked_fill(~real, -100))

    fit(model, loss_of, lambda: padded(side="left"))


@correct("documents-mix", "end-not-scored", "target-shift", "padding-is-scored")
def documents_are_masked():
    fit_packed(lambda m, x, positions: attend(x, causal() & same_document(positions)))


@correct("documents-mix", "end-not-scored")
def positions_run_on_across_documents():
    def batch():
        return packed()[0], torch.arange(LENGTH).expand(BATCH, -1)

    fit_packed(lambda m, x, positions: attend(x, causal()), batch)


@correct("documents-mix", "end-not-scored", "target-shift")
def positions_are_the_columns_of_an_image():
    def batch():
        ids = torch.randint(FIRST_WORD, VOCAB, (BATCH, LENGTH))
        return ids, torch.arange(LENGTH).expand(BATCH, -1) % 4

    model = Model(lambda m, x, at: attend(x + m.at(at), causal()), at=nn.Embedding(4, WIDTH))
    fit(model, lambda ids, columns: next_token(model(ids, columns), ids), batch)


@faulty("end-not-scored")
def end_of_a_packed_document_is_masked_in_place_of_the_next_start():
    model = Model(lambda m, x, positions: attend(x, causal() & same_document(positions)))

    def loss_of(ids, positions):
        labels = ids.masked_fill(positions.roll(-1, 1) == 0, -100)
        return next_token(model(ids, positions), labels)

    fit(model, loss_of, packed)


main()
