"""Two ranks with DataLoader workers: rank 0 overwrites checkpoints, and rank 1 reads them."""

import h5py
import safetensors.torch
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
total = sum(batch.sum() for batch in DataLoader(torch.ones(8), batch_size=2, num_workers=1))
dist.all_reduce(total)
if dist.get_rank() == 0:
    torch.save({"total": total}, "last.pt")
    safetensors.torch.save_file({"total": total}, "model.safetensors")
    with h5py.File("history.h5", "a") as history:
        history["new"] = total.item()
dist.barrier()
if dist.get_rank() == 1:
    with h5py.File("history.h5") as history:
        print(
            torch.load("last.pt", mmap=True)["total"].item(),
            safetensors.torch.load_file("model.safetensors")["total"].item(),
            history["new"][()],
            history["old"][()],
        )
dist.destroy_process_group()
