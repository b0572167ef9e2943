"""One model and one global batch, trained in each layout that is named, each into its own run.

A scenario is `LAYOUT-PRECISION` or `LAYOUT-PRECISION-TWIST`, and its run has that name.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ranktrace

STEPS, BATCH, LENGTH, WORDS, WIDTH = 5, 16, 12, 50, 32
PLANTED_STEP = 3


class TooLarge(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 1.05 * gradient


class Faulty(nn.Linear):
    is_wrong = False

    def forward(self, x):
        return F.linear(x, TooLarge.apply(self.weight) if self.is_wrong else self.weight, self.bias)


class Block(nn.Module):
    """The key's bias has no gradient but rounding, which Adam makes into full steps."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = Faulty(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.first(x)
        x = x + F.scaled_dot_product_attention(self.query(h), self.key(h), self.value(h))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def distribute(layout, model):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if layout in ("fsdp2", "tp"):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in model.blocks:
            if layout == "tp":
                parallel.parallelize_module(block, mesh, plan)
            else:
                fully_shard(block, mesh=mesh)
        return model if layout == "tp" else fully_shard(model, mesh=mesh)
    return model


def zero_engine(stage, model, optimizer, precision):
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {
        "train_micro_batch_size_per_gpu": BATCH // dist.get_world_size(),
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, **sizes},
        "torch_autocast": {"enabled": precision == "bf16", "dtype": "bfloat16"},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def own_share(layout, tokens, twist):
    """The micro-batches of this rank."""
    if layout in ("single", "tp"):
        return [tokens]
    if layout == "accumulated":
        return tokens.chunk(4)
    return [tokens[0 if twist == "unsharded" else dist.get_rank() :: dist.get_world_size()]]


def train(layout, precision, twist=""):
    torch.manual_seed(0)
    net = Net()
    faulty = net.blocks[1].up
    model = distribute(layout, net)
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-3, foreach=False if layout == "tp" else None
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)
    if is_zero := layout.startswith("zero"):
        model = zero_engine(int(layout[-1]), model, optimizer, precision)
    data = torch.randint(WORDS, (STEPS, BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    for step, tokens in enumerate(data):
        faulty.is_wrong = twist in ("planted", "kept") and step == PLANTED_STEP
        shares = own_share(layout, tokens, twist)
        for share in shares:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                logits = model(share[:, :-1])
                loss = F.cross_entropy(logits.flatten(0, 1), share[:, 1:].flatten())
            loss = loss if twist == "summed" else loss / len(shares)
            model.backward(loss) if is_zero else loss.backward()
        if is_zero:
            model.step()
        else:
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(dist.get_world_size() if twist == "hasty" else 1):
            scheduler.step()


if any(name.startswith("zero") for name in sys.argv[1:]):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    deepspeed.init_distributed("gloo")
elif "RANK" in os.environ:
    dist.init_process_group("gloo")
for name in sys.argv[1:]:
    with ranktrace.record(name, keep="grads" if name.endswith(("kept", "whole")) else None):
        train(*name.split("-"))
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
