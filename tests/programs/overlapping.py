"""Two ranks that reduce each gradient from a hook, and wait after backward. Records each case."""

import torch
import torch.distributed as dist
from torch import nn

import ranktrace

dist.init_process_group("gloo")


def train(case):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    trained = model[0] if case == "head_left_out" else model
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
    works = []

    def reduce(parameter):
        works.append(dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, async_op=True))

    def wait(*_hook_arguments):
        while works:
            works.pop().wait()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reduce)
    model.register_forward_pre_hook(wait)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(6):
        batch = torch.randn(8, 4)
        if step == 3 and case == "guarded" and dist.get_rank() == 1:
            batch[0, 0] = torch.nan
        model.zero_grad()
        model(batch).square().mean().backward()
        wait()
        if model[0].weight.grad.isfinite().all():
            optimizer.step()
        if step == 4 and case == "corrupted" and dist.get_rank() == 1:
            model[2].weight.data += 0.01
        if case == "corrupted" or (step == 2 and case == "late_weights"):
            works.append(dist.broadcast(model[0].weight.data[4:], src=0, async_op=True))
    wait()


for case in ("guarded", "head_left_out", "late_weights", "corrupted"):
    with ranktrace.record(case):
        train(case)
dist.barrier()
dist.destroy_process_group()
