"""A gated block is trained tensor-parallel and exported as one ordinary model.
Each rank's fused weight holds its gate rows and then its up rows; the export joins the shards end
to end, so the saved model has the right shapes, mixes the two halves and computes something else."""

# /// case
# ranks = 2
# expect = ["checkpoint"]
# step = 20
# experiment = true
# source = "https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/2013"
# ///

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce

FIXED = "--fixed" in sys.argv
HIDDEN = 32


class Gated(nn.Module):
    def __init__(self, shards=1):
        super().__init__()
        self.shards = shards
        self.gate_up = nn.Linear(8, 2 * HIDDEN // shards, bias=False)
        self.down = nn.Linear(HIDDEN // shards, 2, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        y = self.down(F.silu(gate) * up)
        return all_reduce(y) if self.shards > 1 else y


def join(shard, dim):
    parts = [torch.empty_like(shard) for _ in range(world)]
    dist.all_gather(parts, shard.detach().contiguous())  # culprit
    return torch.cat(parts, dim)  # culprit


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(1 + rank)
model = Gated(shards=world).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
torch.manual_seed(0)
for _ in range(20):
    x = torch.randn(64, 8)
    y = x[:, :2] * x[:, 2:4]
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    (loss / world).backward()
    optimizer.step()

fused = model.gate_up.weight
fused = torch.cat([join(half, 0) for half in fused.chunk(2)]) if FIXED else join(fused, 0)  # culprit
state = {"gate_up.weight": fused, "down.weight": join(model.down.weight, 1)}
if rank == 0:
    torch.save(state, "export.pt")  # culprit
    exported = Gated().eval()
    exported.load_state_dict(torch.load("export.pt"))  # culprit
    with torch.no_grad():
        print(f"evidence: exported_loss={F.mse_loss(exported(x), y):.4f},trained={loss.item():.4f}")
dist.barrier()
dist.destroy_process_group()
