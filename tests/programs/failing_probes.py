"""Makes each function of the probes and adapters raise in turn, and prints what came of it."""

import contextlib
import gc
import hashlib
import importlib
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

warnings.simplefilter("always")
# It stands for a library that moves tensors without torch.distributed.
Path("deep_ep.py").write_text("class Buffer:\n    def __init__(self):\n        pass\n")
sys.path.append(".")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 1)).double().float()
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for x in DataLoader(torch.randn(4, 3), batch_size=2, shuffle=True):
        optimizer.zero_grad()
        with ddp.no_sync(), torch.autocast("cpu"):
            scaler.scale(ddp(x).float().mean()).backward()
        scaler.scale(ddp(x).mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    model[0].requires_grad_(False)
    with tempfile.NamedTemporaryFile() as file:
        torch.save(model.state_dict(), file.name)
        model.load_state_dict(torch.load(file.name))
    optimizer.load_state_dict(optimizer.state_dict())
    warnings.warn("something", stacklevel=1)
    model.eval()(x)
    state = [*model.parameters(), torch.get_rng_state()]
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in state)).hexdigest()


def recorded(name, on_entry, *, has_other_transport):
    """Call `on_entry(place)` whenever a probe's function is entered or resumed."""

    def tracer(frame, _event, _argument):
        folder, _, file = frame.f_code.co_filename.rpartition("/")
        if folder.endswith("/runtime/checkpoints") and file == "marks.py":
            folder, file = "/_tracer/probes", "checkpoint_marks.py"  # which only installs this
        if folder.endswith(("/_tracer/probes", "/_tracer/adapters")) and recorder.thread.busy:
            on_entry(f"{file}:{frame.f_code.co_qualname}:{frame.f_lineno}")

    options = {"level": "op", "steps": "1", "keep": "weights", "snapshot_every": 1}
    with contextlib.redirect_stderr(io.StringIO()) as said, ranktrace.record(name, **options):
        recorder = sys.modules["ranktrace._tracer.runtime.attach"].the_recorder()
        sys.settrace(tracer)
        if has_other_transport:  # which leaves a gap of its own
            importlib.import_module("deep_ep").Buffer()
        weights = train()
        sys.settrace(None)
    warned = [line for line in said.getvalue().splitlines() if line.startswith("trace:")]
    return {"weights": weights, "warnings": warned}


plain = train()
gc.freeze()  # or each recording would search all that the imports have made
recorded("warm-up", bool, has_other_transport=True)  # after which cached functions no longer run
places = {}
# Comprehensions are left out.
recorded("survey", lambda at: ">:" in at or places.setdefault(at), has_other_transport=True)
results = {}
for number, place in enumerate(places):

    def fail(here, place=place):
        if here == place:
            raise RuntimeError("injected")

    result = recorded(f"run{number}", fail, has_other_transport=place.startswith("other_trans"))
    results[place] = {"run": f"run{number}", **result}
print(json.dumps({"plain": plain, "results": results}))
