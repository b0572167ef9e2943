"""DeepSpeed ZeRO at the stage given, or with `ddp` the same training without it."""

import hashlib
import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
deepspeed.init_distributed("gloo")
digest = hashlib.sha256()
for stage in [word for word in sys.argv[1:] if not word.startswith("--")]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if stage == "ddp":
        engine = nn.parallel.DistributedDataParallel(model)
    else:
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": int(stage), **sizes},
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2):
        loss = engine(torch.randn(4, 7)).square().mean()
        if stage == "ddp":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            engine.backward(loss)
            engine.step()
    with torch.no_grad():
        digest.update(engine(torch.ones(1, 7)).numpy().tobytes())
if dist.get_rank() == 0:
    print(f"evidence: outputs={digest.hexdigest()}")
dist.barrier()
dist.destroy_process_group()
