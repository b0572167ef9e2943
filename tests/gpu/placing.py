"""What a program that porting.py has rewritten calls on each thing that it makes."""

import os

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

DEVICE = "cpu" if os.environ.get("GPU_STAND_IN") == "1" else "cuda"


def placed(made):
    if isinstance(made, torch.Tensor):
        return _moved(made)
    if isinstance(made, torch.nn.Module):
        if not any(each.is_meta for each in (*made.parameters(), *made.buffers())):
            made.to(DEVICE)
    elif isinstance(made, DataLoader) and not made.num_workers:
        collate = made.collate_fn
        made.collate_fn = lambda samples: tree_map_only(torch.Tensor, _moved, collate(samples))
    return made


def _moved(tensor):
    if tensor.device.type in (DEVICE, "meta"):
        return tensor
    return tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad)
