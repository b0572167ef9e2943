"""Its collectives return once queued, as NCCL's do, and its device gets stuck in one."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from ranktrace._tracer.format.run_folder import HEARTBEAT_FILE
from tests.devices import StandIn

device = StandIn()
sys.modules["ranktrace._tracer.probes.collectives"].queueing_device = lambda *_: device.device
results = []


def get_future_result(_work):
    results.append(torch.futures.Future())
    return results[-1]


def wait_for_the_watchdog():
    (heartbeat,) = Path().glob(f"run/live/*/*/{HEARTBEAT_FILE}")
    beats = set()
    while len(beats) < 3:
        beats.add(heartbeat.stat().st_mtime_ns)
        time.sleep(0.1)


dist.Work.get_future_result = get_future_result
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
dist.all_reduce(torch.ones(2))
results[0].set_result(0)  # late, and noticed at the next event
dist.all_reduce(torch.ones(3))
device.keep_busy()
dist.all_reduce(torch.ones(4))
results[1].set_result(0)  # only the watchdog can notice
results[2].set_result(1)  # a timeout
wait_for_the_watchdog()
device.finish()
