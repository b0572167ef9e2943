"""Tapes one step of each of the small trainings named, and writes what the tape says as JSON."""

import hashlib
import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ranktrace
from ranktrace._replay.subjects.backward.observer import install
from ranktrace._replay.subjects.backward.tape import ops_leading_to
from ranktrace._replay.subjects.gradients.function_check import check_functions
from ranktrace._replay.subjects.gradients.whole_pass import compare_weights
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.attach import the_recorder
from ranktrace._tracer.torch_private.dispatcher import modes_and_autocast_off

STEP = 1
facts = {}


def train(model, loss_of, examine, steps=3):
    """`loss_of` is given the step's number. Without `examine`, nothing is taped."""
    recorder = the_recorder()

    def examine_as_an_experiment(backward):
        with torch.random.fork_rng([]), modes_and_autocast_off(), torch.enable_grad():
            try:
                examine(backward)
            except CannotRun as obstacle:
                facts["obstacle"] = str(obstacle)
            except Exception:
                facts["traceback"] = traceback.format_exc()

    observer = install(recorder, examine_as_an_experiment) if examine else None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if observer and step == STEP:
            recorder.guarded(observer.begin)
        optimizer.zero_grad()
        if (loss := loss_of(step)) is not None:
            loss.backward()
        optimizer.step()
        if observer and step == STEP:
            facts["reason"] = recorder.guarded(observer.close)


def note_errors(backward):
    comparison = compare_weights(backward)
    facts["errors"] = {weight.name: error for weight, error in comparison.errors.items()}
    facts["left_out"] = {
        why: sorted(w.name for w in each) for why, each in comparison.left_out.items()
    }


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


numpy_sine = NumpySine.apply


class Awkward(nn.Module):
    """Has the ops whose formulas change under a dispatch mode, and much that is hard to tape."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(8, 8, batch_first=True), nn.BatchNorm1d(5)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True)
        self.mix = nn.Parameter(torch.randn(1, 8, 8) / 3)
        self.spectrum = nn.Parameter(torch.randn(5, dtype=torch.cfloat))

    def forward(self, x):
        x = self.norm(numpy_sine(self.lstm(x)[0])) @ self.mix
        x = checkpoint(lambda y: self.attention(y, y, y)[0], x, use_reentrant=True)
        x = torch.fft.irfft(torch.fft.rfft(x) * self.spectrum.conj())
        heads = x[:, None].expand(-1, 2, -1, -1)
        x = F.scaled_dot_product_attention(heads, x[:, None], x[:, None], is_causal=True)
        x = x.sigmoid().cumprod(-1) + x
        x[:, 0] *= 2
        return x.max() + x.prod(-1).mean() + x.median()


def awkward(examine):
    model = Awkward()
    train(model, lambda _: model(torch.randn(4, 5, 8)), examine)
    state = [*model.state_dict().values(), torch.get_rng_state()]
    facts["bits"] = hashlib.sha256(b"".join(each.numpy().tobytes() for each in state)).hexdigest()


def untaped():
    awkward(None)


def taped():
    def examine(backward):
        note_errors(backward)
        facts["functions"] = [op.name for op in backward.ops if op.namespace == "function"]
        facts["judged"] = [sorted(each.agreeing) for each in backward.shared(check_functions)]

    awkward(examine)


def lineage():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11))
    ahead = []

    def loss_of(step):
        if step == 0:
            ahead.extend(DataLoader(torch.randint(11, (12, 7)), batch_size=4))
        ids = ahead[step]
        labels = ids.roll(-1, 1)
        facts["line"] = sys._getframe().f_lineno - 1
        return F.cross_entropy(model(ids).transpose(1, 2), labels)

    def examine(backward):
        (batch,), (call,) = backward.batches, backward.module_calls
        target = next(op for op in backward.ops if "nll_loss" in op.name).arguments["target"]
        (maker,) = ops_leading_to([target.value], through_stored=True)
        facts["labels"] = [maker.name, maker.stack[0][1]]
        facts["batch"] = [backward.batch_size, batch.tensors["0"].equal(ahead[STEP])]
        facts["input_is_batch"] = call.inputs["0"].value is batch.reads["0"].value
        facts["modules"] = {op.name: op.module for op in backward.ops if op.module}
        facts["weights"] = sorted(weight.name for weight in backward.weights)

    train(model, loss_of, examine)


def stops_and_replacements():
    model = nn.Linear(1, 1, bias=False)

    def loss_of(_):
        with torch.no_grad():
            model.weight.fill_(3.0)
        y = model(torch.ones(1, 1))
        return (y * y.detach()).sum()

    def examine(backward):
        loss, weight = backward.loss, backward.weights[0].versions[-1]
        for name, cut in (("cut", True), ("passed", False)):
            run = backward.run([loss], track=[weight], cut_stopped=cut)
            facts[name] = run.gradients({loss: backward.seed}, [weight])[0].item()
        replaced = backward.run([loss], replace={weight.value: torch.tensor([5.0])})
        facts["replaced"] = replaced[loss].item()

        def widen(op, arguments):
            return op.call(
                {k: v.double() if torch.is_tensor(v) else v for k, v in arguments.items()}
            )

        facts["widened"] = str(backward.run([loss], call=widen)[loss].dtype)

    train(model, loss_of, examine)


def memory():
    model, pins = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600)), []
    model[1].register_forward_hook(
        lambda *call: pins.append(StorageWeakRef(call[2].untyped_storage()))
    )

    def examine(backward):
        facts["activation_is_freed"] = pins[-1].expired()
        reads = [(weight.leaf, weight.versions[0]) for weight in backward.weights]
        facts["shared"] = [leaf.data_ptr() == read.contents().data_ptr() for leaf, read in reads]

    train(model, lambda _: model(torch.randn(600, 8)).square().mean(), examine)


def carried_history():
    model, state = nn.ModuleDict({"early": nn.Linear(4, 4), "late": nn.Linear(4, 4)}), []
    state.append(model["early"].bias + 1)

    def loss_of(_):
        return (model["late"](torch.randn(2, 4)) + model["early"].bias + state[0]).square().mean()

    train(model, loss_of, note_errors)


def unseen_change():
    model = nn.Linear(4, 4)

    def loss_of(_):
        hidden = model(torch.randn(2, 4))
        hidden.detach().numpy()[:] += 1
        return hidden.square().mean()

    train(model, loss_of, note_errors)


def per_sample_transform():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def sample_loss(weights, x):
        return torch.func.functional_call(model, weights, (x,)).square().sum()

    def loss_of(_):
        weights = {name: each.detach() for name, each in model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(sample_loss), (None, 0))
        gradients = per_sample(weights, torch.randn(6, 4))
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].sum(0)
        facts.setdefault("by_torch", []).append(model[0].weight.grad.flatten().tolist())

    def examine(backward):
        (first,) = (each for each in backward.weights if each.name == "0.weight")
        run = backward.run([backward.loss], track=first.versions, cut_stopped=True)
        (gradient,) = run.gradients({backward.loss: backward.seed}, first.versions)
        facts["by_tape"] = gradient.flatten().tolist()

    train(model, loss_of, examine)


def collectives():
    """Only rank 0 runs the tape, so a collective in a run would hang."""
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn import functional as differentiable

    model, world = nn.Linear(1, 4, bias=False), dist.group.WORLD
    places = torch.arange(1.0, 9.0)

    def loss_of(_):
        x = model(torch.ones(1))
        results = [
            differentiable.all_reduce(x),
            torch.cat(differentiable.all_gather(x)),
            differentiable.all_to_all_single(torch.empty(4), x),
            functional.all_reduce(x, "sum", world),
            functional.all_gather_tensor(x, 0, world),
        ]
        return sum((each * places[: len(each)]).sum() for each in results)

    def examine(backward):
        if dist.get_rank() == 0:
            (weight,) = backward.weights[0].versions
            run = backward.run([backward.loss], track=[weight])
            (gradient,) = run.gradients({backward.loss: backward.seed}, [weight])
            facts["gradient"] = gradient.flatten().tolist()

    train(model, loss_of, examine)
    dist.barrier()


def run_forked(name):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, name
        return
    try:
        rank = int(os.environ.get("RANK", "0"))
        if "RANK" in os.environ:
            dist.init_process_group(
                "gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2
            )
        torch.manual_seed(0)
        with ranktrace.record(name):
            globals()[name]()
        Path(f"{name}.{rank}.json").write_text(json.dumps(facts))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


for each in sys.argv[1:]:
    run_forked(each)
