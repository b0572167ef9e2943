"""A small bfloat16 transformer, with the nondeterministic kernels that a GPU uses by default.

    nondeterministic.py cuda|cpu [--nan] [--float32]

Where a CPU stands in for the device, one backward op adds its parts in no fixed order. The loop
never waits for the device.
"""

import contextlib
import os
import sys

import torch
from torch import nn
from torch.nn import functional

from tests.devices import Gpu, StandIn

STEPS, NAN_STEP = int(os.environ.get("STEPS", "16")), 13
is_gpu, flags = sys.argv[1] == "cuda", sys.argv[2:]
gpu = Gpu() if is_gpu else StandIn()
device = gpu.device
VOCABULARY, WIDTH, HEADS, LENGTH, LAYERS = (256, 128, 2, 1024, 2) if is_gpu else (32, 32, 2, 16, 2)


@torch.library.custom_op("attention::backward", mutates_args=())
def add_in_any_order(gradient: torch.Tensor) -> torch.Tensor:
    parts = [gradient * share for share in (0.3, 0.23, 0.17, 0.13, 0.11, 0.05, 0.01)]
    return sum(sorted(parts, key=lambda _: os.urandom(4)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        qkv = self.qkv(self.norm(x))
        if not is_gpu and not torch.are_deterministic_algorithms_enabled():
            qkv.register_hook(add_in_any_order)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.dropout(self.mlp(mixed.transpose(1, 2).flatten(2)))


def checksum_of(model):
    return sum(each.detach().view(torch.int32).sum() for each in model.parameters())


def nan_if_weights_are_as_recorded(checksum):
    """Stands for an overflow that the least change of the weights avoids.

    The recording prints its checksum, and a replay is given that in the variable CHECKSUM.
    """
    recorded = int(os.environ["CHECKSUM"]) if "CHECKSUM" in os.environ else checksum
    return 0 * (checksum != recorded).float().log()


torch.manual_seed(0)
blocks = [Block() for _ in range(LAYERS)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
checksum = None


def train(step):
    global checksum
    tokens = torch.randint(4, (8, LENGTH + 1), device=device).cumsum(1) % VOCABULARY
    with torch.autocast(device.type, torch.bfloat16, enabled="--float32" not in flags):
        logits = model(tokens[:, :-1])
    loss = functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
    if "--nan" in flags:  # every step runs these ops, as loading a kernel may wait for the device
        current = checksum_of(model)
        factor = 1 + nan_if_weights_are_as_recorded(current)
        loss = loss * (factor if step == NAN_STEP else torch.ones_like(factor))
        if step == NAN_STEP:
            checksum = current
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(STEPS):
    # The host learns of the NaN only when it has queued the update that spoils the weights.
    is_late = step == NAN_STEP and "LATE" in os.environ
    with gpu.never_waited_for() if is_late else contextlib.nullcontext():
        train(step)
    if is_late:
        gpu.finish()
if checksum is not None:
    print("evidence:", checksum.item())
