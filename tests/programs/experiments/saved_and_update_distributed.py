"""Sharded optimizers and sharded saves on two ranks. Step 3 is all that follows three updates."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.programs.experiments.harness import correct, faulty, main
from tests.programs.experiments.update import AdamLike, Lion

RANKS = 2


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def train(model, optimizer=None, updates=3, seed=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    for _ in range(updates):
        inputs = torch.randn(16, 8, generator=data)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), inputs[:, :4].sin()).backward()
        optimizer.step()
    return model


def sharded():
    return fully_shard(mlp(), mesh=init_device_mesh("cpu", (RANKS,)))


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def adamw_on_dtensors():
    train(sharded(), updates=4)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lion_on_flat_shards():
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    train(model, Lion(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1), updates=4)


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def zero_redundancy():
    model = nn.parallel.DistributedDataParallel(mlp())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), updates=4)


@correct("wrong-update", skipped="communicates with other ranks")
def optimizer_that_reduces():
    class Reducing(AdamLike):
        def update(self, p, g, state, group):
            dist.all_reduce(g)
            super().update(p, g, state, group)

    model = mlp()
    train(model, Reducing(model.parameters()), updates=4)


@faulty("wrong-update", says="keeps 0.999 of the first moment")
def betas_swapped_on_dtensors():
    class Swapped(AdamLike):
        def direction(self, g, state, group):
            beta2, beta1 = group["betas"]
            m = state["m"].lerp_(g, 1 - beta1)  # culprit
            return m / (state["v"].lerp_(g * g, 1 - beta2).sqrt() + group["eps"])

    model = sharded()
    train(model, Swapped(model.parameters()), updates=4)


class Gated(nn.Module):
    def __init__(self, shards=1):
        super().__init__()
        self.shards = shards
        self.gate_up = nn.Linear(8, 32 // shards, bias=False)
        self.down = nn.Linear(16 // shards, 4, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        output = self.down(F.silu(gate) * up)
        return all_reduce(output) if self.shards > 1 else output


def joined(shard, dim):
    shards = [torch.empty_like(shard) for _ in range(RANKS)]
    dist.all_gather(shards, shard.detach().contiguous())
    return torch.cat(shards, dim)


def tensor_parallel_state(join_halves):
    torch.manual_seed(dist.get_rank())
    model = Gated(RANKS)
    train(model, torch.optim.AdamW(model.parameters(), lr=0.003), seed=0)
    pieces = model.gate_up.weight.chunk(2 if join_halves else 1)
    fused = torch.cat([joined(piece, 0) for piece in pieces])
    return {"gate_up.weight": fused, "down.weight": joined(model.down.weight, 1)}


@faulty("export-differs", says="another layout")
def fused_shards_joined_end_to_end():
    state = tensor_parallel_state(join_halves=False)
    if dist.get_rank() == 0:
        Gated().load_state_dict(state)  # culprit


@faulty("saved-conversion-wrong", says="joined end to end")
def fused_shards_saved_end_to_end():
    state = tensor_parallel_state(join_halves=False)
    if dist.get_rank() == 0:
        torch.save(state, "end_to_end.pt")  # culprit


@correct("export-differs", "saved-conversion-wrong")
def fused_shards_joined_by_halves():
    state = tensor_parallel_state(join_halves=True)
    if dist.get_rank() == 0:
        torch.save(state, "by_halves.pt")
        Gated().load_state_dict(state)


@correct("export-differs", "saved-weights-wrong")
def fsdp_state_gathered_and_loaded():
    state = get_model_state_dict(train(sharded()), options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(state, "gathered.pt")
        mlp().load_state_dict(state)


@faulty("saved-weights-wrong", says="another order")
def fsdp_shards_joined_in_reverse():
    state = {}
    for name, weight in train(sharded()).named_parameters():
        state[name] = torch.cat(weight.full_tensor().chunk(2)[:: -1 if name == "2.weight" else 1])
    if dist.get_rank() == 0:
        torch.save(state, "reversed.pt")  # culprit


@correct("saved-weights-wrong")
def shards_under_their_own_keys():
    torch.manual_seed(dist.get_rank())
    model = train(Gated(RANKS), seed=0)
    dcp.save({f"rank{dist.get_rank()}": model.state_dict()}, checkpoint_id="own_keys")


@correct("saved-weights-wrong")
def dtensors_in_a_distributed_checkpoint():
    dcp.save({"model": train(sharded()).state_dict()}, checkpoint_id="dtensors")


if __name__ == "__main__":
    main()
