"""Programs for the rules on saving and loading, in one process."""

import copy
import io
from collections import OrderedDict

import torch
import torch.distributed.checkpoint as dcp
from harness import correct, faulty, main
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, StepLR

RANKS = 1


def network(classes=3, names=("stem", "body", "head")):
    layers = [nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, classes)]
    return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))


def train(model, optimizer=None, scheduler=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def job():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))


def saved_job(path):
    parts = job()
    train(*parts)
    torch.save([part.state_dict() for part in parts], path)
    return torch.load(path)


@faulty("weights-not-loaded", step=0)
def checkpoint_is_not_unpacked():
    saved, model = {"state_dict": network().state_dict(), "epoch": 3}, network()
    model.load_state_dict(saved, strict=False)  # culprit
    train(model)


@faulty("weights-not-loaded", step=0)
def filter_keeps_no_key():
    saved, model = nn.DataParallel(network()).state_dict(), network()
    known = {name: value for name, value in saved.items() if name in model.state_dict()}
    model.load_state_dict(known, strict=False)  # culprit
    train(model)


@faulty("weights-not-loaded", step=0)
def one_block_was_renamed():
    saved, model = network(names=("stem", "trunk", "head")).state_dict(), network()
    model.load_state_dict(saved, strict=False)  # culprit
    train(model)


@faulty("weights-not-loaded", step=0)
def teacher_loads_nothing_and_student_loads_well():
    saved, teacher, student = network().state_dict(), nn.Sequential(network()), network()
    teacher.load_state_dict(saved, strict=False)  # culprit
    student.load_state_dict(saved)
    train(student)


@faulty("weights-not-loaded", step=3)
def saves_parameters_without_running_statistics():
    model, served = (nn.Sequential(network(), nn.BatchNorm1d(3)) for _ in range(2))
    train(model)
    torch.save(dict(model.named_parameters()), "parameters.pt")
    served.load_state_dict(torch.load("parameters.pt"), strict=False)  # culprit
    served.eval()(torch.randn(8, 4))


@faulty("weights-not-loaded", step=3)
def adapter_file_lacks_the_trained_head():
    model = network()
    served = copy.deepcopy(model)
    model.stem.requires_grad_(False)
    train(model)
    torch.save({k: v for k, v in model.state_dict().items() if "body" in k}, "adapter.pt")
    served.load_state_dict(torch.load("adapter.pt"), strict=False)  # culprit
    served(torch.randn(8, 4))


@correct("weights-not-loaded", "resume-without-optimizer-state")
def fine_tunes_under_a_new_head():
    weights = saved_job("pretraining.pt")[0]
    for model in (network(names=("stem", "body", "classifier")), network()):
        kept = {k: v for k, v in weights.items() if "head" not in k or not hasattr(model, "head")}
        model.load_state_dict(kept, strict=False)
        train(model)


@correct("weights-not-loaded")
def encoder_of_an_autoencoder_gets_a_deep_head():
    first, second = (nn.Sequential(network(4), network(4)) for _ in range(2))
    train(first)
    encoder = {k: v for k, v in first.state_dict().items() if k.startswith("0.")}
    second.load_state_dict(encoder, strict=False)
    train(second, torch.optim.SGD(second.parameters(), lr=0.01))


@correct("weights-not-loaded", "resume-without-optimizer-state")
def resumes_from_trainable_weights_alone():
    base = network()
    base.stem.requires_grad_(False)
    first, second = copy.deepcopy(base), copy.deepcopy(base)
    old, new = (torch.optim.Adam(model.parameters()) for model in (first, second))
    train(first, old)
    trainable = {name: p for name, p in first.named_parameters() if p.requires_grad}
    second.load_state_dict(trainable, strict=False)
    new.load_state_dict(old.state_dict())
    train(second, new)


@faulty("resume-without-optimizer-state", step=3)
def momentum_is_lost_in_a_buffer():
    def build():
        model = nn.Sequential(network(), nn.BatchNorm1d(3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return model, optimizer, StepLR(optimizer, 2)

    model, optimizer, scheduler = build()
    train(model, optimizer, scheduler)
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "scheduler": scheduler.state_dict()}, file)
    model, optimizer, scheduler = build()
    saved = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(saved["model"])  # culprit
    scheduler.load_state_dict(saved["scheduler"])
    train(model, optimizer, scheduler)


@faulty("resume-without-optimizer-state", step=3)
def optimizer_is_rebuilt_after_its_state_was_loaded():
    weights, moments, _ = saved_job("rebuilt.pt")
    model, optimizer, _ = job()
    model.load_state_dict(weights)  # culprit
    optimizer.load_state_dict(moments)
    train(model, torch.optim.AdamW(model.parameters()))


@correct("resume-without-optimizer-state")
def second_stage_from_a_full_checkpoint():
    weights, model = saved_job("stage.pt")[0], network()
    model.load_state_dict(weights)
    train(model, torch.optim.AdamW(model.parameters(), lr=1e-5))


@correct("resume-without-optimizer-state", "saved-state-aliases-weights")
def federated_rounds():
    server = network()
    for _ in range(3):
        clients = [network(), network()]
        for client in clients:
            client.load_state_dict(server.state_dict())
            train(client, steps=2)
        states = [client.state_dict() for client in clients]
        server.load_state_dict({k: (states[0][k] + states[1][k]) / 2 for k in states[0]})


@correct("resume-without-optimizer-state", "resume-without-scheduler-state")
def federated_clients_take_turns():
    server = network()
    for _ in range(3):
        client, optimizer, scheduler = job()
        client.load_state_dict(server.state_dict())
        train(client, optimizer, scheduler)
        server.load_state_dict(client.state_dict())


@correct("resume-without-optimizer-state")
def federated_clients_are_copies_of_the_server():
    server = network()
    for _ in range(2):
        client = copy.deepcopy(server)
        train(client)
        server.load_state_dict(client.state_dict())


@correct("resume-without-optimizer-state")
def federated_server_sends_a_file():
    server, client = network(), network()
    for _ in range(3):
        torch.save(server.state_dict(), "server.pt")
        client.load_state_dict(torch.load("server.pt"))
        train(client)
        server.load_state_dict(client.state_dict())


@faulty("resume-without-optimizer-state", step=3)
def each_restart_loads_only_the_weights():
    for restart in range(3):
        model = network()
        if restart:
            model.load_state_dict(torch.load("restart.pt"))  # culprit
        train(model)
        torch.save(model.state_dict(), "restart.pt")


@correct("resume-without-optimizer-state")
def folds_start_from_the_same_pretrained_weights():
    model = network()
    train(model)
    pretrained = copy.deepcopy(model.state_dict())
    for _ in range(3):
        model.load_state_dict(pretrained)
        train(model)


@correct(
    "resume-without-optimizer-state",
    "resume-without-scheduler-state",
    "saved-state-aliases-weights",
)
def distributed_checkpoint():
    model, optimizer, scheduler = job()
    train(model, optimizer, scheduler)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.save({**state, "s": scheduler.state_dict()}, checkpoint_id="sharded")
    model, optimizer, scheduler = job()
    state = dict(
        zip("mos", [*get_state_dict(model, optimizer), scheduler.state_dict()], strict=True)
    )
    dcp.load(state, checkpoint_id="sharded")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    scheduler.load_state_dict(state["s"])
    train(model, optimizer, scheduler)


@faulty("resume-without-scheduler-state", step=3)
def warm_up_runs_again():
    weights, moments, _ = saved_job("warm.pt")
    model, optimizer, scheduler = job()
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)  # culprit
    train(model, optimizer, scheduler)


@correct("resume-without-scheduler-state")
def scheduler_is_told_or_wound_forward():
    weights, moments, _ = saved_job("told.pt")
    for is_told in (True, False):
        model, optimizer, scheduler = job()
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        if is_told:
            scheduler = CosineAnnealingLR(optimizer, 20, last_epoch=2)
        for _ in range(0 if is_told else 3):
            scheduler.step()
        train(model, optimizer, scheduler)


@correct("resume-without-scheduler-state")
def schedule_is_offset_by_the_restored_step():
    weights, moments, _ = saved_job("offset.pt")
    model, optimizer, _ = job()
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    train(model, optimizer, LambdaLR(optimizer, lambda step: min(1, (step + 4) / 5)))


@faulty("saved-state-aliases-weights", step=6)
def early_stopping_keeps_a_shallow_copy():
    model, optimizer, _ = job()
    train(model, optimizer)
    best = {k: v.detach().cpu() for k, v in model.state_dict().items()}  # culprit
    train(model, optimizer)
    torch.save(model.state_dict(), "last.pt")
    model.load_state_dict(best)


@faulty("saved-state-aliases-weights", step=3)
def initial_weights_are_kept_by_reference():
    model = network()
    initial = model.state_dict()  # culprit
    train(model)
    model.load_state_dict(initial)
    train(model)


@faulty("saved-state-aliases-weights", step=6)
def best_state_is_written_at_the_end():
    model, optimizer, _ = job()
    train(model, optimizer)
    best = {"model": model.state_dict(), "step": 3}  # culprit
    train(model, optimizer)
    torch.save(best, "best.pt")


@correct("saved-state-aliases-weights", "resume-without-optimizer-state")
def swaps_in_an_average_and_back():
    model, optimizer, _ = job()
    live, average = model.state_dict(), copy.deepcopy(model.state_dict())
    for _ in range(2):
        train(model, optimizer)
        for name, value in live.items():
            average[name].lerp_(value, 0.5)
        backup = copy.deepcopy(model.state_dict())
        model.load_state_dict(average)
        torch.save(model.state_dict(), "average.pt")
        model.load_state_dict(backup)


main()
