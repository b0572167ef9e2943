"""A job on which something goes wrong that its script does not show."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist
from torch import nn


@torch.library.custom_op("mine::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    """Stands for a kernel that adds in whichever order its threads arrive."""
    return x * (1 + int.from_bytes(os.urandom(2)) * 1e-9)


blur.register_autograd(lambda _context, gradient: gradient)


class Blur(nn.Module):
    def forward(self, x):
        if step == 4 and "--sqrt" in sys.argv and dist.get_rank() == 1:
            x = x + (x * 0).sqrt()
        x.register_hook(flip)
        return blur(x) if "--nondeterministic" in sys.argv else x


def flip(gradient):
    """Stands for faulty hardware, so it is set off in native code, where no replay looks."""
    if step == 5 and ctypes.CDLL(None).getenv(f"FAULTY_RANK_{os.environ.get('RANK', 0)}".encode()):
        gradient = gradient.clone()
        gradient.view(torch.int32)[0, 0] ^= 1 << 18
    return gradient


log = open("log.txt", "a")  # noqa: SIM115
torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(4, 8), Blur(), nn.Linear(8, 1))

if "RANK" in os.environ:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    if "--sharded" in sys.argv:
        from torch.distributed.fsdp import fully_shard

        fully_shard(net[0])
        fully_shard(net)
    else:
        model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(8):
    if step == 3 and "--stray" in sys.argv and dist.get_rank() == 1:
        net[2].weight.data.clamp_(-0.1, 0.1)
    x = torch.randn(8, 4)
    if step == 2 and "--clock" in sys.argv:
        for _ in range(3):  # one such factor has only 550 values in float32, and may come again
            x = x * (1 + int.from_bytes(os.urandom(2)) * 1e-9)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    if step == 6 and "--nan" in sys.argv:
        loss = loss + (x - 100).log().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), file=log, flush=True)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
