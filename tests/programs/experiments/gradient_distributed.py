"""The Gradient experiments under DDP, FSDP and tensor parallelism."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from gradient_training import WIDTH, Lambda, around, train
from harness import correct, faulty, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANKS = 2


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, frequency, is_right):
        ctx.save_for_backward(x, frequency)
        ctx.is_right = is_right
        return (x * frequency).sin()

    @staticmethod
    def backward(ctx, grad):
        x, frequency = ctx.saved_tensors
        inner = grad * (x * frequency).cos()
        if ctx.is_right:
            return inner * frequency, (inner * x).sum(0), None
        return inner * frequency, (inner * x).mean(0), None  # culprit


class Block(nn.Module):
    def __init__(self, *, is_right=True, reentrant=False, counts=False):
        super().__init__()
        self.linear, self.frequency = (
            nn.Linear(WIDTH, WIDTH),
            nn.Parameter(torch.full((WIDTH,), 2.0)),
        )
        self.is_right, self.reentrant, self.counts, self.calls = is_right, reentrant, counts, 0

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)

    def inner(self, x):
        self.calls += self.counts
        hidden = self.linear(x) * (1 + self.calls % 2)  # culprit
        return Sine.apply(hidden, self.frequency, self.is_right)


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id="cpu", **options)


def fsdp2(model, **options):
    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard(model[1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@faulty("wrong-custom-backward", says="gradient of 1.frequency")
def wrong_function_under_fsdp1():
    train(fsdp1(around(Block(is_right=False))))


@faulty("wrong-gradient", says="`mul` in 1")
def changed_recomputation_under_fsdp2():
    train(fsdp2(around(Block(counts=True, reentrant=True))))


class BlockWithBank(Block):
    def __init__(self):
        super().__init__()
        self.bank = torch.eye(WIDTH)

    def forward(self, x):
        scores = self.inner(x.detach()) @ self.bank + x
        self.bank.data.neg_()  # culprit
        return scores


@faulty("wrong-gradient", says="and 2 other weights is up to 200% away")
def overwritten_bank_under_fsdp1():
    train(fsdp1(around(BlockWithBank())))


@faulty("wrong-gradient", says="and 2 other weights is up to 200% away")
def overwritten_bank_under_fsdp2():
    train(fsdp2(around(BlockWithBank())))


@correct("wrong-custom-backward", "wrong-gradient", "weights-hidden-from-autograd")
def right_under_ddp():
    train(DistributedDataParallel(around(Block()), find_unused_parameters=True))


@correct("wrong-custom-backward", "wrong-gradient", "weights-hidden-from-autograd")
def right_under_fsdp1_with_original_parameters():
    train(fsdp1(around(Block(reentrant=True)), use_orig_params=True))


@correct("wrong-custom-backward", "wrong-gradient", "weights-hidden-from-autograd")
def right_under_fsdp2_in_bfloat16():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    train(fsdp2(around(Block()), mp_policy=policy), loss_of=lambda p, y: F.mse_loss(p.float(), y))


class CopyToShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


class SumOverShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def train_on_one_batch_for_all(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    generator = torch.Generator().manual_seed(1)
    for _ in range(5):
        x = torch.randn(16, WIDTH, generator=generator)
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :3].tanh()).backward()
        optimizer.step()


@correct("wrong-custom-backward", "wrong-gradient")
def tensor_parallel_by_hand():
    up, down = nn.Linear(WIDTH, 12, bias=False), nn.Linear(12, WIDTH, bias=False)

    def sharded(x):
        hidden = F.linear(CopyToShards.apply(x), layer.up).tanh()
        return SumOverShards.apply(F.linear(hidden, layer.down))

    layer = Lambda(sharded)
    layer.up = nn.Parameter(up.weight.detach().chunk(RANKS, 0)[dist.get_rank()].clone())
    layer.down = nn.Parameter(down.weight.detach().chunk(RANKS, 1)[dist.get_rank()].clone())
    train_on_one_batch_for_all(around(layer))


@correct("wrong-custom-backward", "wrong-gradient")
def tensor_parallel_by_dtensor():
    layer = nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(layer, init_device_mesh("cpu", (RANKS,)), plan)
    train_on_one_batch_for_all(around(layer))


main()
