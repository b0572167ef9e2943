"""Records each named case twice on two ranks: into CASE, and with a fault into CASE-wrong.

The fault is that rank 1's input changes after the call was made and before it is sent. With `cpu`
in place of `cuda`, gloo stands in for NCCL.
"""

import functools
import sys

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

import ranktrace
from tests.stand_in.nccl import disguise_gloo_as_nccl
from tests.stand_in.nccl_reductions import NcclReductions
from tests.two_ranks import join

device = join(sys.argv[1])
RANK = dist.get_rank()
FACTOR = (0.25, 1.5)[RANK]
AVG, PREMUL = dist.ReduceOp.AVG, dist._make_nccl_premul_sum(FACTOR)
spoiled = []  # the tensors that the next call changes


def spoil_and_call(redispatch, *args):
    while spoiled:
        spoiled.pop().mul_(-2)
    return redispatch(*args)


def numbers(dtype=torch.float32, size=1.0):
    tensor = (size * torch.randn(4096, device=device)).to(dtype)
    if is_wrong and RANK == 1:
        spoiled.append(tensor)
    return tensor


def all_reduce(op=dist.ReduceOp.SUM, **kind):
    dist.all_reduce(numbers(**kind), op)


def reduce_scatter(op=dist.ReduceOp.SUM, **kind):
    whole = numbers(**kind)
    dist.reduce_scatter_tensor(whole.new_empty(2048), whole, op)


def all_gather():
    share = numbers()
    dist.all_gather_into_tensor(share.new_empty(8192), share)


def coalesced(call, async_ops=False):
    with _coalescing_manager(device=device, async_ops=async_ops) as manager:
        call()
    manager.wait()


def coalesced_broadcasts(async_op):
    for _ in range(2):
        dist.broadcast(numbers(), src=1, async_op=async_op)


def coalesced_sums():
    tensors = [numbers(), torch.randn(7, device=device)]
    for tensor in tensors:
        dist.all_reduce(tensor)


CASES = {
    "sum": all_reduce,
    "asynchronous": lambda: dist.all_reduce(numbers(), async_op=True).wait(),
    "avg": lambda: all_reduce(AVG),
    "premul": lambda: all_reduce(PREMUL),
    "bfloat16": lambda: all_reduce(dtype=torch.bfloat16),
    "float16": lambda: all_reduce(AVG, dtype=torch.float16),
    "subnormal": lambda: all_reduce(AVG, dtype=torch.float16, size=4e-7),
    "gather": all_gather,
    "scatter": reduce_scatter,
    "scatter_avg": lambda: reduce_scatter(AVG, dtype=torch.bfloat16),
    "scatter_premul": lambda: reduce_scatter(PREMUL),
    "coalesced_sums": lambda: coalesced(coalesced_sums),
    "coalesced_async_sums": lambda: coalesced(coalesced_sums, async_ops=True),
    "coalesced_broadcasts": lambda: coalesced(lambda: coalesced_broadcasts(False)),
    "coalesced_async_broadcasts": lambda: coalesced(lambda: coalesced_broadcasts(True), True),
}

if device.type == "cpu":
    disguise_gloo_as_nccl(setattr)
    NcclReductions(FACTOR)
for name in (
    *("allreduce_", "allreduce_coalesced_", "broadcast_"),
    *("_allgather_base_", "_reduce_scatter_base_"),
):
    operator = getattr(torch.ops.c10d, name).default
    operator.redispatch = functools.partial(spoil_and_call, operator.redispatch)

torch.manual_seed(RANK)
for case in sys.argv[2:]:
    for is_wrong in (False, True):
        with ranktrace.record(f"{case}-wrong" if is_wrong else case):
            CASES[case]()
            dist.all_reduce(torch.ones(1, device=device), async_op=True).wait()
dist.barrier()
dist.destroy_process_group()
