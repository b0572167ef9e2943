"""Trains while writes to the run's folder do not return, as on a hard NFS mount."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import ranktrace
from ranktrace._tracer.runtime.writing import disk_thread, tensor_file_writer

case = sys.argv[1]
answers, write = threading.Event(), os.pwrite
answers.set()


def stalling_write(descriptor, data, offset):
    if case != "tensors" or "/tensors/" in os.readlink(f"/proc/self/fd/{descriptor}"):
        answers.wait()
    return write(descriptor, data, offset)


def await_mark():
    while not list(Path("run").glob("live/*/*/stopped-*")):
        time.sleep(0.01)


os.pwrite = stalling_write
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with ranktrace.record("run", keep="weights"):
    for step in range(20):
        if step == 5:
            disk_thread.WAIT_SECONDS = tensor_file_writer.WAIT_SECONDS = 0.1
            if case == "overflows":
                disk_thread._MAX_QUEUED_BYTES = 50_000
            if case == "tensors":
                tensor_file_writer.STALL_SECONDS, tensor_file_writer._MAX_QUEUED_BYTES = 0.1, 0
            answers.clear()
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(json.dumps({"trained during the stall": not answers.is_set()}), flush=True)
    if case != "tensors":
        await_mark()
    if case == "killed":
        os._exit(0)
    tensor_file_writer.STALL_SECONDS = 60
    answers.set()
