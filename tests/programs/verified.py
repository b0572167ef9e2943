"""A small decoder for the tests of `trace verify`. It writes files, and never ends unless told."""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from decoder import VOCABULARY, Decoder

parser = argparse.ArgumentParser()
parser.add_argument("--leaks", action="store_true")
parser.add_argument("--compiles", action="store_true")
parser.add_argument("--steps", type=int)
parser.add_argument("--crashes-in", type=int)
parser.add_argument("--needs")
args = parser.parse_args()

if args.needs:
    Path(args.needs).read_text()
Path("log.txt").write_text("overwritten")
Path("old.pt").unlink(missing_ok=True)
print("the job says hello")

torch.manual_seed(0)
model = net = Decoder(is_causal=not args.leaks)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
    torch.manual_seed(1 + dist.get_rank())
if args.compiles:
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in itertools.islice(itertools.count(), args.steps):
    if step == args.crashes_in:
        raise RuntimeError("no more data")
    text = torch.randint(VOCABULARY, (12, 9))
    loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.save(net.state_dict(), "model.pt")
