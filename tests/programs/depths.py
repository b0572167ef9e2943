"""Records small programs with the options beyond the default, each into a run of its own."""

import contextlib
import copy
import json

import torch
from torch import nn
from torch.utils.data import DataLoader

import ranktrace

DTYPES = """float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8
complex64""".split()  # noqa: SIM905


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.encoder(x).tanh())  # the forward line


def train(steps, spoil=lambda step, x: x, after=lambda step: None):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.99)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    average = [parameter.detach().clone() for parameter in model.parameters()]
    history = []
    for step, x in enumerate(DataLoader(torch.randn(6 * steps, 4), batch_size=6)):
        optimizer.zero_grad()
        output = model(spoil(step, x))
        scaler.scale(output.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if steps < 100:
            history.append(
                {"x": x.tolist(), "output": output.tolist(), **describe(model, optimizer)}
            )
        scheduler.step()
        average[0].lerp_(model.encoder[0].weight.detach(), 0.5)
        after(step)
    return history


def describe(model, optimizer):
    weight = model.head.weight
    moment = optimizer.state[weight].get("exp_avg", weight)
    values = {"weight": weight, "gradient": weight.grad, "moment": moment}
    return copy.deepcopy({name: value.tolist() for name, value in values.items()})


def fail(step):
    if step == 2:
        raise ValueError("no such label")


truth = {}
with ranktrace.record("module", level="module", steps="1:3", match="encoder.*"):
    train(4)
with ranktrace.record("op", level="op", steps="1"):
    train(3)
with ranktrace.record("kept", keep="weights,grads,inputs,activations,optimizer", steps="2"):
    truth["kept"] = train(4)
with ranktrace.record("snapshots", snapshot_every=2):
    truth["snapshots"] = train(5)
with ranktrace.record("nan", snapshot_every=1):
    truth["nan"] = train(40, spoil=lambda step, x: x / (step != 11))
with contextlib.suppress(ValueError), ranktrace.record("raised"):
    train(5, after=fail)
with ranktrace.record("bounded", max_size="1MB", snapshot_every=100):
    train(400)
with ranktrace.record("no room", max_size="1MB"):
    big = nn.Linear(500, 500)
    sgd = torch.optim.SGD(big.parameters())
    for _ in range(3):
        sgd.step()
with ranktrace.record("dtypes", keep="activations"):
    bits = torch.arange(256, dtype=torch.uint8).repeat_interleave(8).roll(3)
    for name in DTYPES:
        ranktrace.log(name, bits.view(getattr(torch, name)).reshape(2, -1).T)
        ranktrace.log(f"tiny {name}", bits[-16:].clone().view(getattr(torch, name)))
    ranktrace.log("a/b", {"flag": torch.tensor(True), "none": torch.ones(0, 3)})
    ranktrace.log("sparse", torch.eye(2).to_sparse())
print(json.dumps(truth))
