"""Saves a checkpoint every five steps, in the way that the first argument chooses.

It saves after its scheduler, its average of the weights and its count have moved on. With
`--resumes` it must not find a checkpoint as it starts, like a script that resumes by itself.
"""

import argparse
import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

WAY = sys.argv[1]
DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"
RANK = int(os.environ.get("RANK", "0"))
FOLDER = Path("saved")


def torch_save(state, step):
    if RANK == 0:
        torch.save(state | {"options": argparse.Namespace(step=step)}, FOLDER / f"{step}.pt")


def to_one_file(state, _step):
    torch.save(state, FOLDER / "last.pt")


def by_renaming(state, step):
    torch.save(state, FOLDER / "draft")
    os.replace(FOLDER / "draft", FOLDER / f"step-{step}.pt")


def weights_alone(state, step):
    torch.save(state["model"], FOLDER / f"{step}.pt")


def safetensors(state, step):
    from safetensors.torch import save_file

    moments = {}
    for number, entry in state["optimizer"]["state"].items():
        moments |= {f"{number}.{name}": value for name, value in entry.items()}
    for name, tensors in ("a", state["model"]), ("b", state["average"]), ("c", moments):
        save_file(tensors, FOLDER / f"{step}{name}.safetensors")


def distributed(state, step):
    import torch.distributed.checkpoint as dcp

    dcp.save(state, checkpoint_id=FOLDER / str(step))


def in_the_background(state, step):
    import torch.distributed.checkpoint as dcp

    dcp.async_save(state, checkpoint_id=FOLDER / str(step)).result()


def gathered(state, step):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    torch_save(whole(state), step)


def main():
    if "--resumes" in sys.argv and list(FOLDER.glob("*")):
        sys.exit("the script would have resumed")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        dist.barrier()
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4)]
    model = net = nn.Sequential(*layers).to(DEVICE)
    net[0].bias.requires_grad_(False)
    average = copy.deepcopy(net).requires_grad_(False).eval()
    if "--fsdp" in sys.argv:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(net, mesh=mesh)
        fully_shard(average, mesh=mesh, reshard_after_forward=True)
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(net)
    torch.manual_seed(1 + RANK)
    loader = DataLoader(torch.randn(30, 4), batch_size=4, shuffle=True)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0, growth_interval=4)
    step = 0
    own = {"noise": torch.Generator(), "carried": torch.zeros(())}
    for _ in range(3):
        for batch in loader:
            batch = batch.to(DEVICE)
            loss = (model(batch) - batch).square().mean() * (1 + step / 10)
            if "--own-state" in sys.argv:  # dry steps get both wrong, and no checkpoint has them
                loss = loss * (1 + own["carried"] + torch.rand((), generator=own["noise"]))
                own["carried"] = loss.detach().cos() / 10
                torch.rand(int(1000 * loss.item()), generator=own["noise"])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for ours, theirs in zip(average.parameters(), net.parameters(), strict=True):
                    ours.lerp_(theirs, 0.1)
            step += 1
            if step % 8 == 2:
                with torch.no_grad():
                    average(torch.ones(2, 4, device=DEVICE))
            if step % 5 == 0:
                state = {"model": net.state_dict(), "average": average.state_dict()}
                globals()[WAY](state | {"optimizer": optimizer.state_dict()}, step)
    if dist.is_initialized():
        dist.destroy_process_group()


main()
