"""What the model and the loss compute, in which dtype and mode, and from which weights."""

import copy

import torch
import torch.nn.functional as F
from harness import changed, main, mlp
from torch import nn
from torch.optim import SGD, Adam

RANKS = 1


class Attention(nn.Module):
    def __init__(self, **faults):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.query, self.key = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.norm = nn.LayerNorm(16)
        self.register_buffer("frequencies", 1 / 100 ** torch.linspace(0, 1, 16))
        self.faults = {name for name, is_on in faults.items() if is_on}

    def forward(self, tokens, padding=None):
        positions = torch.arange(tokens.shape[1])[:, None]
        x = self.embed(tokens) + (positions * self.frequencies).sin().to(self.head.weight.dtype)
        scores = self.query(x) @ self.key(x).mT / (1 if "scale" in self.faults else 4)
        if "mask" not in self.faults:
            scores = scores.masked_fill(positions < positions.T, -1e4)
        if padding is not None:
            scores = scores.masked_fill(padding[:, None], -1e4)
        scores = scores if "upcast" in self.faults else scores.float()
        mixed = scores.softmax(1 if "axis" in self.faults else -1).to(x.dtype) @ x
        return self.head(self.norm(mixed if "residual" in self.faults else x + mixed))


def next_tokens(t, model):
    optimizer = SGD(model.parameters(), 0.5)
    for (tokens,) in t.batches(t.tokens()):
        optimizer.zero_grad()
        logits = model(tokens[:, :-1])  # culprit
        F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()


def classes(t, model):
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # culprit
        optimizer.step()


@changed("computation-changed")
def causal_mask_is_gone(t):
    next_tokens(t, Attention(mask=t.fault))


@changed("computation-changed")
def residual_is_gone(t):
    next_tokens(t, Attention(residual=t.fault))


@changed("computation-changed", same_seed=True)
def softmax_over_the_queries(t):
    next_tokens(t, Attention(axis=t.fault))


@changed("computation-changed", same_seed=True)
def scores_are_not_scaled(t):
    next_tokens(t, Attention(scale=t.fault))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * ctx.saved_tensors[0] * gradient, None


class Squared(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return Square.apply(x, self.factor)


@changed("computation-changed", same_seed=True)
def custom_backward_is_wrong(t):
    classes(t, mlp(Squared(1 if t.fault else 2)))


@changed("precision-changed")
def softmax_in_bfloat16(t):
    next_tokens(t, Attention(upcast=t.fault).bfloat16())


@changed("precision-changed")
def frequencies_cast_with_the_model(t):
    model = Attention()
    frequencies = model.frequencies
    model.to(torch.bfloat16)  # culprit
    if not t.fault:
        model.frequencies = frequencies
    next_tokens(t, model)


@changed("precision-changed")
def autocast_for_another_device(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        with torch.autocast("cuda" if t.fault else "cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x), y)  # culprit
        loss.backward()
        optimizer.step()


@changed("precision-changed")
def scaler_is_disabled(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=not t.fault)
    for x, y in t.batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()  # culprit
        scaler.step(optimizer)
        scaler.update()


@changed("loss-changed")
def loss_not_divided_for_accumulation(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for index, (x, y) in enumerate(t.batches(batch_size=4), start=1):
        loss = F.cross_entropy(model(x), y)
        (loss if t.fault else loss / 2).backward()  # culprit
        if index % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@changed("loss-changed")
def loss_is_summed(t):
    model, criterion = mlp(), nn.CrossEntropyLoss(reduction="sum" if t.fault else "mean")
    optimizer = Adam(model.parameters())
    for x, y in t.batches():
        optimizer.zero_grad()
        loss = criterion(model(x), y)  # culprit
        loss.backward()
        optimizer.step()


@changed("loss-changed")
def labels_are_not_shifted(t):
    model = Attention()
    optimizer = Adam(model.parameters())
    for (tokens,) in t.batches(t.tokens()):
        optimizer.zero_grad()
        logits = model(tokens)
        logits, labels = (logits, tokens) if t.fault else (logits[:, :-1], tokens[:, 1:])
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())  # culprit
        loss.backward()
        optimizer.step()


@changed("loss-changed", same_seed=True)
def padding_counts_in_the_loss(t):
    model = Attention()
    optimizer = Adam(model.parameters())
    for (tokens,) in t.batches(t.tokens()):
        labels = tokens.masked_fill(tokens < 6, 0).flatten()
        optimizer.zero_grad()
        logits = model(tokens).flatten(0, 1)
        loss = F.cross_entropy(logits, labels, ignore_index=-100 if t.fault else 0)  # culprit
        loss.backward()
        optimizer.step()


@changed("loss-changed")
def penalty_added_as_a_number(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        optimizer.zero_grad()
        penalty = model[0].weight.abs().sum()
        loss = F.cross_entropy(model(x), y) + 0.01 * (penalty.item() if t.fault else penalty)
        loss.backward()  # culprit
        optimizer.step()


@changed("mode-changed")
def target_is_not_detached(t):
    model = mlp()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in t.batches():
        with torch.set_grad_enabled(t.fault):
            target = y + 0.9 * model(x.flip(1)).amax(1)  # culprit
        optimizer.zero_grad()
        F.mse_loss(model(x)[:, 0], target).backward()
        optimizer.step()


@changed("mode-changed")
def teacher_left_in_train_mode(t):
    student, teacher = mlp(), mlp(nn.Dropout(0.3)).requires_grad_(False).train(t.fault)
    optimizer = SGD(student.parameters(), 0.1)
    for x, _ in t.batches():
        with torch.no_grad():
            target = teacher(x)  # culprit
        optimizer.zero_grad()
        F.mse_loss(student(x), target).backward()
        optimizer.step()


@changed("mode-changed", step=4)
def train_wakes_the_frozen_norms(t):
    model, loader = mlp(nn.BatchNorm1d(16)), t.loader()
    model[1].eval()
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(t.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()  # culprit
            optimizer.step()
        model.train()
        model[1].train(t.fault)


@changed("mode-changed")
def dropout_rate_is_not_passed(t):
    classes(t, mlp(nn.Dropout(0.0 if t.fault else 0.2)))


@changed("randomness-changed", step=1)
def noise_drawn_once(t):
    model = mlp()
    optimizer, noise = SGD(model.parameters(), 0.1), torch.randn(8, 8)
    for x, _ in t.batches():
        noise = noise if t.fault else torch.randn(8, 8)
        optimizer.zero_grad()
        F.mse_loss(model(x + noise[: len(x)]), noise[: len(x), :3]).backward()  # culprit
        optimizer.step()


@changed("magnitudes-changed")
def embedding_keeps_its_default_scale(t):
    model = Attention()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and not (t.fault and "embed" in name):
            nn.init.normal_(parameter, std=0.02)
    next_tokens(t, model)


@changed("magnitudes-changed")
def adapter_does_not_start_at_zero(t):
    model = mlp(nn.Linear(16, 4), nn.Linear(4, 16))
    if not t.fault:
        nn.init.zeros_(model[2].weight)
    classes(t, model)


@changed("checkpoints-changed")
def pretrained_weights_not_found(t):
    model, pretrained = mlp(), mlp().state_dict()
    if not t.fault:
        model.load_state_dict(pretrained)
    classes(t, model)


@changed("checkpoints-changed")
def initialised_after_the_load(t):
    model = mlp()
    model.load_state_dict(copy.deepcopy(mlp().state_dict()))  # culprit
    for layer in model[:: 2 if t.fault else 1][-2:]:
        getattr(layer, "reset_parameters", int)()
    classes(t, model)


@changed("checkpoints-changed", step=8)
def checkpoint_lacks_the_frozen_weights(t):
    model = mlp()
    model[0].requires_grad_(False)
    classes(t, model)
    kept = {n: p for n, p in model.named_parameters() if p.requires_grad or not t.fault}
    torch.save(kept, "weights.pt")  # culprit


@changed("inputs-changed")
def padding_mask_is_not_passed(t):
    model = Attention()
    optimizer = Adam(model.parameters())
    for (tokens,) in t.batches(t.tokens()):
        optimizer.zero_grad()
        logits = model(tokens, **({} if t.fault else {"padding": tokens < 3}))  # culprit
        F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()


main()
