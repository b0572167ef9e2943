"""Programs whose ops are fused kernels on a GPU, and whose float32 is TF32.

tests/gpu/test_experiments.py moves them there, and puts them beside experiments/harness.py.
"""

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

RANKS = 1
VOCABULARY, LENGTH, WIDTH, HEADS, BATCH = 64, 24, 128, 2, 6


class Decoder(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.RMSNorm(WIDTH)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(WIDTH, VOCABULARY)
        self.attend = attend

    def forward(self, ids):
        x = self.drop(self.tokens(ids) + self.places(torch.arange(LENGTH)))
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        return self.head(self.norm(x + self.attend(q, k, v).transpose(1, 2).flatten(2)))


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, **options)
        self.head = nn.Linear(WIDTH * (1 + self.lstm.bidirectional), VOCABULARY)

    def forward(self, ids):
        return self.head(self.lstm(self.tokens(ids))[0])  # culprit


def train(model, dtype=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=dtype is torch.float16)
    for _ in range(6):
        text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)


def masked(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(LENGTH, LENGTH).tril().bool())


def unmasked(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)  # culprit


@correct("reads-own-target", "samples-mix", "wrong-gradient", "wrong-update")
def flash_attention_with_fused_adam():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        train(Decoder(causal), torch.bfloat16, fused=True)


@faulty("reads-own-target")
def flash_attention_without_a_mask():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        train(Decoder(unmasked), torch.bfloat16)


@correct("reads-own-target", "samples-mix", "wrong-gradient", "precision-loses-information")
def cudnn_attention():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        train(Decoder(causal), torch.bfloat16)


@faulty("reads-own-target")
def cudnn_attention_without_a_mask():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        train(Decoder(unmasked), torch.bfloat16)


@correct("reads-own-target", "wrong-gradient", "wrong-update")
def efficient_attention_in_float16_with_a_scaler_inside_adam():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        train(Decoder(masked), torch.float16, fused=True)


@correct("reads-own-target", "wrong-gradient", "wrong-update")
def tf32_with_capturable_adam():
    torch.set_float32_matmul_precision("high")
    train(Decoder(causal), capturable=True)


@correct("reads-own-target", "samples-mix", "wrong-gradient")
def cudnn_lstm_with_dropout():
    train(Recurrent(dropout=0.2))


@correct("reads-own-target", "samples-mix", "wrong-gradient")
def cudnn_lstm_under_autocast():
    train(Recurrent(), torch.float16)


@faulty("reads-own-target")
def cudnn_lstm_in_both_directions():
    train(Recurrent(bidirectional=True))


@correct("samples-mix", "wrong-gradient", "input-ignored")
def cudnn_convolutions_with_batch_norm():
    layers = [nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32 * 25, 10)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(6):
        images, labels = torch.randn(16, 8, 12, 12), torch.randint(10, (16,))
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
