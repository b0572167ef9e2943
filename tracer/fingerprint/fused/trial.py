"""Tries the kernel on each kind of GPU of this machine, for `trace doctor`, and prints JSON."""

import json

import torch

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.fused.choice import choice_for


def try_kernel(device: torch.device) -> str:
    """Return why the kernel cannot be used on a device, or an empty string. This waits for it."""
    choice = choice_for(device)
    accelerator.current_stream(device).synchronize()
    if choice.trusted_launcher():
        return ""
    return choice.obstacle


def print_trials() -> None:
    """Print the outcome of `try_kernel` for the first GPU of each name."""
    obstacles = {}
    for index in range(torch.cuda.device_count()):
        name = torch.cuda.get_device_name(index)
        if name not in obstacles:
            obstacles[name] = try_kernel(torch.device("cuda", index))
    print(json.dumps(obstacles))
