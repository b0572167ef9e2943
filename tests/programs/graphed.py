"""Trains with CUDA graphs, on a GPU or on a stand-in: `graphed.py DEVICE FORM [FLAG...]`.

FORM is what the graph holds: `passes` (forward and backward), `step` (the optimizer too),
`callables` (`make_graphed_callables`) or `compile` (`reduce-overhead`). `eager` has no graph.
"""

import contextlib
import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader, TensorDataset

import ranktrace
from tests.devices import Gpu, StandIn
from tests.stand_in import cuda_graph

device_type, form, *flags = sys.argv[1:]
STEPS, QUIET_STEP, BAD_STEP = 16, 7, 13
SCALE = 256.0
WARM_UP = 11 if "--ddp" in flags else 3  # DDP times its first ten steps, which no graph can
gpu = Gpu() if device_type == "cuda" else StandIn()
if device_type != "cuda":
    cuda_graph.install(gpu)
gpu.become_awkward()
device = gpu.device


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 1)
        self.dropout = nn.Dropout(0.1)

    def forward(self, features):
        return self.head(self.dropout(self.norm(self.hidden(features).tanh())))


if "RANK" in os.environ:
    dist.init_process_group(gpu.backend)
elif {"--reduce", "--ddp"} & set(flags):
    dist.init_process_group(gpu.backend, store=dist.HashStore(), rank=0, world_size=1)
if device_type == "cuda":  # a warm-up must not run on the default stream
    torch.cuda.set_stream(torch.cuda.Stream())
torch.manual_seed(0)
model = net = Net().to(device)
if "--ddp" in flags:
    model = nn.parallel.DistributedDataParallel(net)
torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
samples = torch.randn(8 * STEPS, 16)
answers = samples[:, :4].sum(1, keepdim=True)
if "--nan" in flags:
    samples[8 * BAD_STEP, 0] = torch.nan
if "--nan-target" in flags:
    answers[8 * BAD_STEP] = torch.nan
if "--nan-gradient" in flags:
    answers[8 * BAD_STEP] = 0
loader = DataLoader(TensorDataset(samples, answers), batch_size=8)
rate = torch.tensor(1e-2, device=device) if "--schedule" in flags else 1e-2
optimizer = torch.optim.AdamW(net.parameters(), rate, fused=True, capturable=device_type == "cuda")
scheduler = None
if "--schedule" in flags:
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
scaler = torch.amp.GradScaler(device_type, init_scale=SCALE, enabled="--scaler" in flags)
features, targets = torch.zeros(8, 16, device=device), torch.zeros(8, 1, device=device)
outputs = []


def passes():
    parts = 2 if "--accumulate" in flags else 1
    for part, target in zip(features.chunk(parts), targets.chunk(parts), strict=True):
        output = model(part if parts > 1 else features)
        loss = (output - target).square().mean() / parts
        if "--nan-gradient" in flags:  # the root has no derivative where the target is zero
            loss = loss + (output * target).abs().sqrt().mean()
        scaler.scale(loss).backward()
        outputs.append(StorageWeakRef(output.untyped_storage()))
    if "--reduce" in flags:
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def update():
    if "--unscale-by-hand" in flags:
        for parameter in net.parameters():
            parameter.grad /= SCALE
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        return
    if "--clip" in flags:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


def update_by_hand():
    with torch.no_grad():
        for parameter in net.parameters():
            parameter -= 0.01 * parameter.grad


def whole_step():
    if "--zero-inside" in flags:
        optimizer.zero_grad(set_to_none=False)
    passes()
    update_by_hand() if "--by-hand" in flags else update()
    if "--mark" in flags:
        ranktrace.mark_step()
    if "--free-gradients" in flags:
        optimizer.zero_grad()


if form == "callables":
    model = torch.cuda.make_graphed_callables(net, (torch.ones_like(features),))
elif form == "compile":
    model = torch.compile(net, mode="reduce-overhead")
# The graph then adds to gradients that exist, as torchtitan's does. Otherwise it makes its own.
keeps_gradients = bool({"--zero-outside", "--zero-inside", "--never-zero"} & set(flags))
graph = None
recording = contextlib.ExitStack()
for step, (batch, batch_targets) in enumerate(loader):
    if scheduler and step:
        scheduler.step()
    if "--failed-capture" in flags and step == WARM_UP - 1:
        with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(features).sum().item()
    if "--record-late" in flags and step == WARM_UP + 1:
        recording.enter_context(ranktrace.record("late"))
    if "--stale-input" not in flags or step < WARM_UP:
        features.copy_(batch)
        targets.copy_(batch_targets)
    if "--zero-outside" in flags or (graph is None and "--never-zero" not in flags):
        optimizer.zero_grad(set_to_none=not keeps_gradients)
    if form in ("passes", "step") and step == WARM_UP:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            whole_step() if form == "step" else passes()
        assert outputs[-1].expired(), "the recorder keeps an activation alive"
    if graph is None:
        whole_step()
        continue
    if "--leave" in flags and step == BAD_STEP and dist.get_rank() == 1:
        sys.exit()
    is_quiet = "--quiet" in flags and step == QUIET_STEP
    with gpu.never_waited_for() if is_quiet else contextlib.nullcontext():
        graph.replay()
    if is_quiet:
        gpu.finish()
    if form == "passes":
        update()

gpu.finish()
recording.close()
if "--save" in flags:
    torch.save(net.state_dict(), "model.pt")
if "--swap" in flags:  # as `Module.to` does with a DTensor
    torch.utils.swap_tensors(net.head.bias, nn.Parameter(net.head.bias.detach().clone()))
state = [each.tolist() for each in net.state_dict().values()]
print("evidence:", hashlib.sha256(repr(state).encode()).hexdigest())
if dist.is_initialized():
    del graph  # NCCL waits for the graphs that use a communicator
    dist.destroy_process_group()
