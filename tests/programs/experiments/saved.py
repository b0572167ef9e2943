"""Saves, conversions and exports of a trained model, for the experiments on a round trip.

Each program makes three updates, so that step 3 is all that follows them.
"""

import copy
import io

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.programs.experiments.harness import correct, faulty, main

RANKS = 1


def train(model, after_update=lambda: None):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(3):
        inputs = torch.randn(16, 8)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), inputs[:, :4].sin()).backward()
        optimizer.step()
        after_update()
    return model.eval()


@torch.no_grad()
def use(model, inputs=None):
    return model.eval()(torch.randn(16, 8) if inputs is None else inputs)  # the use


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def normed():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, 8) / 4)
        self.up = nn.Parameter(torch.zeros(8, 2))

    def forward(self, x):
        return self.base(x) + 4 * x @ self.down.T @ self.up.T


def adapted():
    return nn.Sequential(Adapted(), nn.Tanh(), nn.Linear(8, 4))


def merge(model, factor):
    layer = model[0]
    layer.base.weight.data += factor * (layer.up @ layer.down).data
    model[0] = layer.base
    return model


def fold(model, subtracts_mean):
    linear, norm, _, head = model
    folded = mlp()
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    shift = linear.bias - norm.running_mean if subtracts_mean else linear.bias
    first = {"0.weight": linear.weight * scale[:, None], "0.bias": shift * scale + norm.bias}
    return folded, {**first, "2.weight": head.weight, "2.bias": head.bias}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.down = nn.Linear(8, 4)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class FusedGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(8, 16, bias=False), nn.Linear(8, 4)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def fused_state(first, second, down):
    both = torch.cat([first.weight, second.weight])
    return {"both.weight": both, "down.weight": down.weight, "down.bias": down.bias}


# Exports that compute something else


@faulty("export-differs", says="another layout")
def halves_fused_in_the_wrong_order():
    model, fused = train(Gated()), FusedGated()
    fused.load_state_dict(fused_state(model.up, model.gate, model.down))  # culprit
    use(fused)


@faulty("export-differs", says="a factor of 1.")
def adapter_merged_in_place_without_its_scale():
    model = merge(train(adapted()), factor=1)
    model(torch.randn(16, 8))  # culprit


@faulty("export-differs", says="folded")
def norm_folded_without_its_mean():
    folded, state = fold(train(normed()), subtracts_mean=False)
    folded.load_state_dict(state)  # culprit


@faulty("export-differs", says="all the trained weights")
def random_features_are_no_buffer():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.frequencies, self.head = torch.randn(8, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.head((x @ self.frequencies).sin())

    save_file(train(Features()).state_dict(), "features.safetensors")  # culprit
    loaded = Features()
    loaded.load_state_dict(load_file("features.safetensors"))
    use(loaded)


@faulty("export-differs", says="In place of spread")
def normaliser_is_not_persistent():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(8, 4)
            self.register_buffer("spread", torch.ones(8), persistent=False)

        def forward(self, x):
            return super().forward(x / self.spread)

    model = Scaled()
    model.spread += torch.rand(8)
    Scaled().load_state_dict(train(model).state_dict())  # culprit


@faulty("export-differs", says="all the trained weights")
def traced_with_dropout_on():
    model = train(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 4))).train()
    torch.jit.trace(model, torch.randn(16, 8), check_trace=False).save("traced.pt")  # culprit


@faulty("export-differs", says="a new model")
def head_dropped_before_the_save():
    state = train(mlp()).state_dict()
    torch.save({key: state[key] for key in state if key.startswith("0.")}, "body.pt")  # culprit
    loaded = mlp()
    loaded.load_state_dict({**loaded.state_dict(), **torch.load("body.pt")})
    use(loaded)


# Files that hold something else.


@faulty("saved-weights-wrong", says="running statistics")
def parameters_without_buffers():
    torch.save(dict(train(normed()).named_parameters()), io.BytesIO())  # culprit


@faulty("saved-weights-wrong", says="another order")
def square_matrix_transposed():
    state = train(mlp()).state_dict()
    torch.save({**state, "0.weight": state["0.weight"].T.half()}, "transposed.pt")  # culprit


@faulty("saved-conversion-wrong", says="a factor of 8.")
def adapter_merged_twice_and_saved():
    torch.save(merge(train(adapted()), factor=8).state_dict(), "twice.pt")  # culprit


@faulty("saved-weights-wrong", says="before any batch")
def average_saved_without_statistics():
    model = normed()
    state = copy.deepcopy(model.state_dict())
    for name, weight in train(model).named_parameters():
        state[name].lerp_(weight.detach(), 0.9)
    torch.save(state, "unnormalised.pt")  # culprit


@faulty("saved-conversion-wrong", says="folded in")
def folded_without_its_mean_beside_the_checkpoint():
    model = train(normed())
    torch.save(model.state_dict(), "checkpoint.pt")
    state = fold(model, subtracts_mean=False)[1]
    save_file({key: state[key].detach() for key in state}, "folded.safetensors")  # culprit


@faulty("saved-weights-wrong", says="running statistics")
def parameters_alone_in_safetensors():
    weights = {name: weight.detach() for name, weight in train(normed()).named_parameters()}
    save_file(weights, "weights.safetensors")  # culprit


# Correct


@correct("export-differs", "saved-weights-wrong")
def saved_in_bfloat16_and_loaded():
    state = train(normed()).bfloat16().state_dict()
    save_file(state, "half.safetensors")
    loaded = normed()
    loaded.load_state_dict(load_file("half.safetensors"))
    use(loaded)


@correct("saved-conversion-wrong")
def merged_and_saved():
    torch.save(merge(train(adapted()), factor=4).state_dict(), "merged.pt")


@correct("export-differs")
def fused_in_the_right_order():
    model, fused = train(Gated()), FusedGated()
    fused.load_state_dict(fused_state(model.gate, model.up, model.down))
    use(fused)


@correct("export-differs", "saved-weights-wrong")
def adapter_saved_and_merged():
    model = train(adapted())
    torch.save({k: p for k, p in model.named_parameters() if p.requires_grad}, "delta.pt")
    use(merge(model, factor=4))


@correct("export-differs", "saved-weights-wrong", "saved-conversion-wrong")
def norm_folded():
    folded, state = fold(train(normed()), subtracts_mean=True)
    torch.save(state, "folded.pt")
    folded.load_state_dict(state)
    use(folded)


@correct("export-differs")
def served_with_scaling_and_softmax():
    class Served(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = copy.deepcopy(model)

        def forward(self, pixels):
            return self.model(pixels / 255).softmax(-1)

    use(Served(train(mlp())), torch.rand(16, 8) * 255)


@correct("export-differs")
def traced_in_eval_mode():
    torch.jit.save(torch.jit.trace(train(normed()), torch.randn(16, 8)), "evaluated.pt")


@correct("export-differs", "saved-weights-wrong", skipped="like an average")
def average_saved_and_loaded():
    model = normed()
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, lambda: average.update_parameters(model))
    torch.save(dict(average.module.named_parameters()), "average.pt")
    use(average)


@correct("export-differs", skipped="similar to the trained one")
def pruned_and_quantised():
    model = train(mlp())
    weight = model[0].weight.data
    weight.copy_((weight * 8).round() / 8 * (weight.abs() > 0.2))
    use(model)


@correct("export-differs", skipped="similar to the trained one")
def statistics_measured_again():
    recalibrated = copy.deepcopy(train(normed()))
    recalibrated[1].running_mean.add_(torch.randn(8))
    use(recalibrated)


@correct("export-differs", skipped="further training")
def new_head_for_fine_tuning():
    tuned = mlp()
    tuned[0].load_state_dict(train(mlp())[0].state_dict())
    torch.save(tuned.state_dict(), "start.pt")
    train(tuned)


@correct("saved-weights-wrong")
def only_the_encoder_is_kept():
    torch.save(train(nn.Sequential(normed(), nn.Linear(4, 4)))[0].state_dict(), "encoder.pt")


@correct("saved-weights-wrong")
def hidden_units_sorted():
    state = train(mlp()).state_dict()
    order = state["0.bias"].argsort()
    first = {"0.weight": state["0.weight"][order], "0.bias": state["0.bias"][order]}
    torch.save({**state, **first, "2.weight": state["2.weight"][:, order]}, "sorted.pt")


@correct("saved-weights-wrong")
def first_weights_kept_beside_the_trained():
    model = mlp()
    first = copy.deepcopy(model.state_dict())
    torch.save(first, "rewind.pt")
    torch.save({"first": first, "last": train(model).state_dict()}, "ticket.pt")


if __name__ == "__main__":
    main()
