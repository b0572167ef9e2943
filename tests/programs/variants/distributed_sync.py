"""Programs for the rules on the synchronisation of gradients."""

import contextlib

import torch
import torch.distributed as dist
from distributed_parts import (
    RANK,
    WORLD,
    average,
    batches,
    freeze_imports,
    gradients,
    mlp,
    sgd,
    train,
)
from harness import correct, faulty, main
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

RANKS = 3


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def loss(self, x, y):
        return mse_loss(self.forward(x), y)


@faulty("ddp-wrapper-bypassed", step=2)
def stays_unwrapped_after_validation():
    model = wrapper = DDP(Regressor())
    optimizer = sgd(wrapper)
    for epoch in range(2):
        for x, y in batches(2, RANK + 10 * epoch):
            mse_loss(model(x), y).backward()  # culprit
            optimizer.step()
            optimizer.zero_grad()
        model = getattr(model, "module", model)
        with torch.no_grad():
            model(torch.ones(2, 6))


@faulty("ddp-wrapper-bypassed", step=0)
def calls_a_method_under_amp():
    model = DDP(Regressor())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    for index, (x, y) in enumerate(batches(6)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.module.loss(x, y) / 2  # culprit
        scaler.scale(loss).backward()
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@correct("ddp-wrapper-bypassed", "gradients-differ")
def attacks_through_the_inner_module():
    model = DDP(Regressor())
    optimizer = sgd(model)
    for x, y in batches(3):
        x.requires_grad_()
        mse_loss(model.module(x), y).backward()
        train(model, optimizer, [((x + 0.1 * x.grad.sign()).detach(), y)])


@correct("ddp-wrapper-bypassed", "parameter-frozen-after-wrap", "gradients-differ")
def gan_freezes_its_critic():
    generator, critic = DDP(nn.Linear(6, 6)), DDP(mlp())
    optimizers = sgd(generator), sgd(critic)
    for x, _ in batches(3):
        critic.requires_grad_(False)
        optimizers[0].zero_grad()
        fake = generator(x.flip(1))
        critic.module(fake).square().mean().backward()
        optimizers[0].step()
        critic.requires_grad_(True)
        optimizers[1].zero_grad()
        ((critic(x).square().mean() + (critic(fake.detach()) - 1).square().mean()) / 2).backward()
        optimizers[1].step()


@faulty("update-after-no-sync", step=2)
def flushes_the_remainder_unsynchronised():
    model = DDP(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for index, (x, y) in enumerate(batches(7), start=1):
        with model.no_sync() if index % 3 else contextlib.nullcontext():  # culprit
            (mse_loss(model(x), y) / 3).backward()
        if index % 3 == 0 or index == 7:
            optimizer.step()
            optimizer.zero_grad()


@correct("update-after-no-sync", "no-sync-ineffective", "gradients-wrongly-scaled")
def toggles_the_flag_and_ends_mid_step():
    model = DDP(mlp(), gradient_as_bucket_view=True)
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(7), start=1):
        model.require_backward_grad_sync = index % 3 == 0
        mse_loss(model(x), y).backward()
        if index % 3 == 0:
            for gradient in gradients(model):
                gradient /= 3
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@correct("update-after-no-sync", "replicas-diverged")
def local_sgd_averages_once_at_the_end():
    model = DDP(mlp())
    with model.no_sync():
        train(model, sgd(model), batches(3))
    average(each.data for each in model.parameters())


@faulty("no-sync-ineffective", step=0)
def holds_back_only_the_backward():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(2):
        for index, (part, target) in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
            with torch.autocast("cpu", torch.bfloat16):
                loss = mse_loss(model(part), target)  # culprit
            with contextlib.nullcontext() if index else model.no_sync():
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@correct("no-sync-ineffective")
def holds_back_one_of_two_models():
    body, head = DDP(nn.Linear(6, 6)), DDP(mlp())
    optimizer = sgd(nn.ModuleList([body, head]))
    for index, (x, y) in enumerate(batches(4)):
        with contextlib.nullcontext() if index % 2 else body.no_sync():
            mse_loss(head(body(x)), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@faulty("parameter-added-after-wrap", step=2)
def unfreezes_the_body_later():
    model = Regressor()
    model.body.requires_grad_(False)
    wrapper, optimizer = DDP(model), sgd(model)
    train(wrapper, optimizer, batches(2))
    for parameter in model.body.parameters():
        parameter.requires_grad = True  # culprit
    train(wrapper, optimizer, batches(2, RANK + 10))


@faulty("parameter-added-after-wrap", step=0)
def adds_a_temperature_with_seeds_by_rank():
    torch.manual_seed(RANK)
    model = DDP(Regressor(), find_unused_parameters=True)
    model.module.temperature = nn.Parameter(torch.rand(3))  # culprit
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x) * model.module.temperature, y).backward()
        optimizer.step()


@correct("parameter-added-after-wrap", "parameter-frozen-after-wrap")
def wraps_again_after_each_change():
    model = Regressor()
    for phase in range(3):
        model.body.requires_grad_(phase == 1)
        train(DDP(model), sgd(model), batches(2, RANK + 10 * phase))


@faulty("parameter-frozen-after-wrap", step=2)
def freezes_the_body_for_the_last_step():
    model = DDP(Regressor())
    optimizer = sgd(model)
    train(model, optimizer, batches(2))
    model.module.body.requires_grad_(False)  # culprit
    train(model, optimizer, batches(1, RANK + 10))


@correct("parameter-frozen-after-wrap", "collective-wrong-result")
def freezes_with_unused_parameters_allowed():
    model = DDP(Regressor(), find_unused_parameters=True)
    optimizer = sgd(model)
    train(model, optimizer, batches(2))
    model.module.body.requires_grad_(False)
    train(model, optimizer, batches(2, RANK + 10))


@faulty("gradients-wrongly-scaled", step=0)
def sums_a_flat_buffer_and_clips():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        mse_loss(model(x), y).backward()
        flat = nn.utils.parameters_to_vector(gradients(model))
        dist.all_reduce(flat)  # culprit
        nn.utils.vector_to_parameters(flat, gradients(model))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


@faulty("gradients-wrongly-scaled", step=0)
def comm_hook_forgets_to_divide():
    def hook(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)  # culprit
        return work.get_future().then(lambda future: future.value()[0])

    model = DDP(mlp())
    model.register_comm_hook(None, hook)
    train(model, sgd(model), batches(3))


@faulty("gradients-wrongly-scaled", step=0)
def reduces_again_after_ddp():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient)  # culprit
        optimizer.step()


@correct("gradients-wrongly-scaled")
def divides_the_loss_beforehand():
    model = mlp()
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(6)):
        (mse_loss(model(x), y) / (2 * WORLD)).backward()
        if index % 2:
            for gradient in gradients(model):
                dist.all_reduce(gradient)
            optimizer.step()
            optimizer.zero_grad()


@correct("gradients-wrongly-scaled", "collective-wrong-result", "async-collective-not-awaited")
def compresses_with_a_hook_and_checkpoints():
    class Net(Regressor):
        def forward(self, x):
            return self.head(checkpoint(self.body, x, use_reentrant=False).tanh())

    model = DDP(Net())
    model.register_comm_hook(None, fp16_compress_hook)
    train(model, sgd(model), batches(3))


@correct("gradients-differ")
def static_graph_with_a_clamping_hook():
    def clamp(parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    model = DDP(mlp(), static_graph=True)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(clamp)
    train(model, sgd(model), batches(3))


@correct("gradients-averaged-across-models", "gradients-differ", "replicas-diverged")
def each_rank_keeps_a_head_of_its_own():
    model = Regressor()
    optimizer = sgd(model)
    for x, y in batches(4):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        average(gradients(model.body))
        optimizer.step()


freeze_imports()
main()
