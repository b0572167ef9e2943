"""Joins the two ranks of a test program, which under NCCL share one GPU."""

import datetime
import os

import torch
import torch.distributed as dist


def join(device_type, timeout=120):
    """Return this rank's device. The timeout is in seconds."""
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
        device, backend = torch.device("cuda", 0), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    return device
