"""Programs for the law that what was trained is saved, in one process."""

import copy
import io

import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from safetensors.torch import save_file
from torch import nn

RANKS = 1


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def classifier():
    return nn.Sequential(Adapted(), nn.Tanh(), nn.Linear(6, 3))


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def train(model, optimizer=None, scale=1.0, steps=3):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        F.cross_entropy(scale * model(torch.randn(8, 6)), torch.arange(8) % 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def trainable(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


@faulty("trained-weights-not-saved", step=3)
def head_is_left_out_beside_an_adapter():
    model = classifier()
    train(model)
    adapter = {k: v for k, v in trainable(model).items() if k.startswith("0.")}
    save_file(adapter, "adapter.safetensors")  # culprit


@faulty("trained-weights-not-saved", step=3)
def temperature_has_optimizer_state_but_no_value():
    model, temperature = network(), nn.Parameter(torch.tensor(2.0))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    train(model, optimizer, temperature)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 7}
    torch.save({**state, "rng": torch.get_rng_state()}, "clip.pt")  # culprit


@faulty("trained-weights-not-saved", step=3)
def copy_is_trained_and_the_original_saved():
    original = network()
    train(copy.deepcopy(original))
    torch.save(original, "original.pt")  # culprit


@faulty("trained-weights-not-saved", step=6)
def checkpoint_keeps_its_first_weights():
    model, checkpoint = network(), {}
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        train(model, optimizer)
        checkpoint.setdefault("model", copy.deepcopy(model.state_dict()))
        checkpoint["optimizer"] = optimizer.state_dict()
        torch.save(checkpoint, io.BytesIO())  # culprit


@faulty("trained-weights-not-saved", step=3)
def layers_in_a_plain_list_are_not_in_the_state():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = [nn.Linear(6, 6)], nn.Linear(6, 3)

        def forward(self, x):
            return self.head(self.hidden[0](x))

    model = Stack()
    optimizer = torch.optim.Adam([*model.parameters(), *model.hidden[0].parameters()])
    train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], "stack.pt")  # culprit


@faulty("trained-weights-not-saved", step=3, severity="info")
def encoder_is_exported_without_its_projection():
    model = nn.Sequential(nn.Linear(6, 6), network())
    train(model)
    torch.save(model[0].state_dict(), "encoder.pt")  # culprit


@faulty("trained-weights-not-saved", step=3, severity="info")
def part_with_its_own_optimizer_is_left_out():
    model = classifier()
    optimizers = [torch.optim.Adam(model[index].parameters()) for index in (0, 2)]
    for _ in range(3):
        train(model, optimizers[0], steps=1)
        optimizers[1].step()
        optimizers[1].zero_grad()
    torch.save(trainable(model[0]), "apart.pt")  # culprit


@correct("trained-weights-not-saved")
def adapter_and_head_are_saved_to_two_files():
    model = classifier()
    train(model)
    save_file(trainable(model[0]), "two.safetensors")
    torch.save(model[2].state_dict(), "head.pt")


@correct("trained-weights-not-saved")
def adapter_is_merged():
    model = classifier()
    train(model)
    layer = model[0]
    merged = layer.base.weight + layer.up.weight @ layer.down.weight
    torch.save({"w": merged, "b": layer.base.bias, **model[2].state_dict()}, "merged.pt")


@correct("trained-weights-not-saved")
def weights_are_renamed_cast_and_turned_into_arrays():
    model = network()
    train(model)
    first, *others = (p.detach() for p in model.parameters())
    torch.save([first.numpy(), *[p.bfloat16() for p in others]], "cast.pt")


@correct("trained-weights-not-saved")
def only_the_average_is_saved():
    model = network()
    average, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    for _ in range(2):
        train(model, optimizer)
        for name, value in trainable(model).items():
            average[name].lerp_(value, 0.5)
        torch.save({"ema": average, "optimizer": optimizer.state_dict()}, "average.pt")


@correct("trained-weights-not-saved")
def best_epoch_is_saved_again_and_again():
    model = network()
    initial = copy.deepcopy(model.state_dict())
    optimizer = train(model)
    best = copy.deepcopy(model.state_dict())
    for _ in range(2):
        train(model, optimizer)
        torch.save(best, "best.pt")
    torch.save(initial, "initial.pt")


@correct("trained-weights-not-saved")
def temperature_is_saved_as_a_number():
    model, log_scale = network(), nn.Parameter(torch.tensor(0.5))
    optimizer = torch.optim.Adam([*model.parameters(), log_scale])
    for _ in range(2):
        train(model, optimizer, log_scale.exp(), steps=1)
    scale = log_scale.exp().item()
    torch.save([model.state_dict(), optimizer.state_dict(), scale], "number.pt")


@correct("trained-weights-not-saved")
def gan_saves_its_generator():
    generator, critic = nn.Linear(6, 6), nn.Linear(6, 1)
    ours, theirs = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for _ in range(3):
        fake = generator(torch.randn(8, 6))
        theirs.zero_grad()
        (critic(fake.detach()) - critic(torch.randn(8, 6))).tanh().mean().backward()
        theirs.step()
        ours.zero_grad()
        (-critic(fake)).mean().backward()
        ours.step()
    torch.save({"generator": generator.state_dict(), "optimizer": ours.state_dict()}, "gan.pt")


@correct("trained-weights-not-saved")
def backbone_is_unfrozen_after_the_last_save():
    model = classifier()
    optimizer = train(model)
    torch.save(trainable(model), "probe.pt")
    model.requires_grad_(True)
    train(model, optimizer)


@correct("trained-weights-not-saved")
def only_predictions_are_saved():
    model = network()
    train(model)
    torch.save(model.eval()(torch.randn(2, 6)).detach(), "predictions.pt")


main()
