"""The step of torchtitan's trainer, with its own optimizers, schedulers, EMA and chunked loss.

--nan      the last rank's gradient is NaN in step 5, at which torchtitan stops before the update
--save     saves a checkpoint after step 3
--resume   goes on from the checkpoint in the folder that follows
"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchtitan.components.loss import ChunkedLossWrapper
from torchtitan.components.optim import (
    EMA,
    AdamW,
    LRSchedulersContainer,
    Optim,
    OptimizersContainer,
)
from torchtitan.distributed import ParallelismContext, parallelism_context

STEPS, TOKENS, VOCABULARY = 12, 32, 24


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.layer = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))
        self.lm_head = nn.Linear(16, VOCABULARY, bias=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return hidden + self.layer(hidden)


parallelism_context.device_type = "cpu"  # without an accelerator, torchtitan assumes CUDA
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
context = ParallelismContext(
    dp_replicate=1,
    dp_shard=ranks,
    cp=1,
    tp=1,
    pp=1,
    ep=1,
    world_size=ranks,
    enable_sequence_parallel=False,
)
torch.manual_seed(0)
model = Decoder()
for part in (model.layer, model.lm_head, model):
    fully_shard(part)
loss_function = ChunkedLossWrapper.Config(num_chunks=4).build()
loss_function.set_lm_head(model.lm_head)
optimizers = [AdamW.Config(pattern="lm_head", lr=0.02), AdamW.Config(pattern=".*", lr=0.01)]
optim = Optim.Config(
    optimizer=OptimizersContainer.Config(optimizers=optimizers),
    lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
    ema=EMA.Config(decays=[0.9]),
).build(
    model_parts=[model], parallelism_context=context, training_steps=STEPS, pp_has_last_stage=True
)


def state():
    return {"model": model.state_dict(), "optimizer": optim.optimizers, "lr": optim.lr_schedulers}


first_step = 0
if "--resume" in sys.argv:
    loaded = state()
    dcp.load(loaded, checkpoint_id=sys.argv[-1])
    model.load_state_dict(loaded["model"])
    first_step = 4

torch.manual_seed(1 + rank + 100 * first_step)
for step in range(first_step, STEPS):
    tokens = torch.randint(VOCABULARY, (TOKENS,))
    optim.zero_grad()
    hidden = model(tokens)
    if "--nan" in sys.argv and step == 5 and rank == ranks - 1:
        hidden = hidden + (hidden * 0).sqrt()
    loss, _ = loss_function(hidden, (tokens + 1) % VOCABULARY, torch.tensor(ranks * TOKENS))
    loss.backward()
    rate = optim.lr_schedulers.get_host_lrs_per_scheduler()[0][0]
    norm = optim.step(loss.detach(), current_step=step + 1)
    if rank == 0:
        print(f"step {step} loss {loss.item()} norm {norm.item()} rate {rate}")
    if "--save" in sys.argv and step == 3:
        dcp.save(state(), checkpoint_id="checkpoint")
dist.barrier()
dist.destroy_process_group()
