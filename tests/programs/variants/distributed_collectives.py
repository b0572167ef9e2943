"""Programs for the rules on collectives, and parallelism that is written by hand."""

import time

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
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
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.nn.parallel import DistributedDataParallel as DDP

RANKS = 3


def fit(loss_of, steps=3):
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(steps):
        optimizer.zero_grad()
        loss_of(model, x, y).backward()
        optimizer.step()


def contrast(queries, keys):
    return cross_entropy(queries @ keys.T, torch.arange(8) + 8 * RANK)


@torch.no_grad()
def gather_without_grad(tensor):
    parts = [torch.empty_like(tensor) for _ in range(WORLD)]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


@faulty("async-collective-not-awaited", step=0)
def drops_the_handle_of_a_metric():
    def loss_of(model, x, y):
        prediction = model(x)
        errors = (prediction.detach() - y).abs().sum(0)
        dist.all_reduce(errors, async_op=True)  # culprit
        return mse_loss(prediction, y)

    fit(loss_of, 4)


@correct("async-collective-not-awaited", "collective-wrong-result", "gradients-wrongly-scaled")
def overlaps_from_gradient_hooks():
    model, handles = mlp(), []
    optimizer = sgd(model)

    def reduce(parameter):
        parameter.grad /= WORLD
        handles.append(dist.all_reduce(parameter.grad, async_op=True))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(reduce)
    for x, y in batches(3):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        while handles:
            handles.pop().wait()
        optimizer.step()


@correct("async-collective-not-awaited")
def waits_for_its_metrics_after_training():
    handles = []

    def loss_of(model, x, y):
        loss = mse_loss(model(x), y)
        handles.append(dist.all_reduce(loss.detach().clone(), async_op=True))
        return loss

    fit(loss_of)
    for handle in handles:
        handle.wait()


@correct("async-collective-not-awaited", "gradients-differ")
def flushes_with_a_barrier():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(3):
        optimizer.zero_grad()
        (mse_loss(model(x), y) / WORLD).backward()
        for gradient in gradients(model):
            dist.all_reduce(gradient, async_op=True)
        dist.barrier()
        optimizer.step()


@faulty("backward-through-collective", step=0)
def shares_batch_statistics_in_place():
    def loss_of(model, x, y):
        prediction = model(x)
        mean = prediction.mean(0)
        dist.all_reduce(mean)  # culprit
        return mse_loss(prediction - mean / WORLD, y)

    fit(loss_of)


@correct("backward-through-collective", "gather-cuts-gradient")
def reduces_differentiably_and_logs_a_clone():
    def loss_of(model, x, y):
        prediction = model(x)
        loss = mse_loss(prediction - differentiable.all_reduce(prediction.mean(0)) / WORLD, y)
        dist.all_reduce(loss.clone())
        return loss

    fit(loss_of)


@faulty("gather-cuts-gradient", step=0)
def gathers_keys_from_the_same_forward():
    def loss_of(model, x, _):
        queries, keys = model(torch.cat([x, x.flip(1)])).chunk(2)
        parts = [torch.empty(8, 3) for _ in range(WORLD)]
        dist.all_gather(parts, normalize(keys))  # culprit
        return contrast(queries, torch.cat(parts))

    fit(loss_of)


@faulty("gather-cuts-gradient", step=0)
def gathers_keys_under_no_grad():
    fit(lambda model, x, _: contrast(model(x), gather_without_grad(model(x.flip(1)))))  # culprit


@correct("gather-cuts-gradient")
def gathers_for_the_log_after_the_update_and_in_validation():
    model = DDP(mlp())
    optimizer, parts = sgd(model), [torch.empty(8, 3) for _ in range(WORLD)]
    for x, y in batches(3):
        prediction = model.train()(x)
        mse_loss(prediction, y).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_gather(parts, prediction)
        dist.all_gather(parts, model.module.eval()(x.flip(0)))


@correct("gather-cuts-gradient")
def splices_its_own_keys_back():
    def loss_of(model, x, _):
        queries, keys = normalize(model(torch.cat([x, x.flip(1)]))).chunk(2)
        parts = [torch.empty_like(keys) for _ in range(WORLD)]
        dist.all_gather(parts, keys)
        parts[RANK] = keys
        return contrast(queries, torch.cat(parts))

    fit(loss_of)


@correct("gather-cuts-gradient")
def gathers_probabilities_for_a_metric():
    def loss_of(model, x, y):
        logits = model(x)
        parts = [torch.empty_like(logits) for _ in range(WORLD)]
        dist.all_gather(parts, logits.softmax(1))
        gather_without_grad(logits)
        return cross_entropy(logits, y.argmax(1))

    fit(loss_of)


@correct("collective-wrong-result", "collective-mismatch", "collective-hang")
def uses_every_kind_of_collective():
    pair = dist.new_group([0, 2])
    mine = torch.arange(6.0) + RANK
    dist.all_gather_object([None] * WORLD, "x" * 50 * RANK)
    dist.broadcast_object_list([{"rank": RANK}], src=1)
    dist.all_to_all_single(torch.empty(WORLD * (RANK + 1)), mine, [RANK + 1] * WORLD, [1, 2, 3])
    dist.reduce_scatter_tensor(torch.empty(2), mine)
    dist.all_gather_into_tensor(torch.empty(6 * WORLD), mine)
    dist.gather(mine, [torch.empty(6) for _ in range(WORLD)] if RANK == 1 else None, dst=1)
    dist.scatter(mine, list(torch.randn(WORLD, 6)) if RANK == 2 else None, src=2)
    dist.all_reduce(torch.randn(4, 5, dtype=torch.bfloat16))
    dist.all_reduce(torch.eye(3).to_sparse())
    if RANK != 1:
        dist.broadcast(mine, 2, group=pair)
    ring = [
        dist.P2POp(dist.isend, mine, (RANK + 1) % WORLD),
        dist.P2POp(dist.irecv, torch.empty(6), (RANK - 1) % WORLD),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.monitored_barrier()


@faulty("collective-wrong-result", step=0)
def refills_the_buffer_before_waiting():
    buffer = torch.arange(32.0) + RANK
    work = dist.all_reduce(buffer, async_op=True)  # culprit
    work.get_future().wait()
    buffer.zero_()
    work.wait()


@faulty("collective-mismatch", step=1, blame=[1])
def reduces_its_metrics_in_another_order():
    model = DDP(mlp())
    train(model, sgd(model), batches(1))
    operations = [dist.ReduceOp.MAX, dist.ReduceOp.SUM]
    for operation in reversed(operations) if RANK == 1 else operations:
        dist.all_reduce(torch.ones(4), operation)  # culprit


@faulty("slow-rank", step=1, blame=[1], severity="info")
def one_rank_reads_from_a_slow_disk():
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(13):
        time.sleep(0.3 * (RANK == 1))
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()


@correct("slow-rank", "collective-hang")
def waits_while_rank_zero_evaluates():
    model = DDP(mlp())
    optimizer = sgd(model)
    for epoch in range(2):
        train(model, optimizer, batches(3, RANK + 10 * epoch))
        if RANK == 0:
            with torch.no_grad():
                model.module(torch.ones(2, 6))
            time.sleep(0.2)
        dist.barrier()


@correct("same-data-on-all-ranks", "replicas-diverged", "update-skipped-on-some-ranks")
def pipeline_by_hand():
    stage = nn.Linear(6, 6)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1 / (RANK + 1))
    for x, _ in batches(3, seed=0):
        optimizer.zero_grad()
        inputs = torch.empty(8, 6) if RANK else x
        if RANK:
            dist.recv(inputs, RANK - 1)
        outputs = stage(inputs.requires_grad_())
        if RANK < WORLD - 1:
            dist.send(outputs, RANK + 1)
            dist.recv(gradient := torch.empty(8, 6), RANK + 1)
            outputs.backward(gradient)
        else:
            mse_loss(outputs, x).backward()
        if RANK:
            dist.send(inputs.grad, RANK - 1)
        optimizer.step()


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(_, partial):
        total = partial.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


@correct("same-data-on-all-ranks", "same-noise-on-all-ranks", "gradients-wrongly-scaled")
def tensor_parallel_sums_the_shared_layer():
    shared = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 6), nn.Dropout(0.1))
    torch.manual_seed(RANK)
    shard = nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Linear(2, 3, bias=False))
    torch.manual_seed(5)
    model = nn.Sequential(shared, shard)
    optimizer = sgd(model)
    for x, y in batches(4, seed=0):
        optimizer.zero_grad()
        mse_loss(SumOfShards.apply(model(x)), y).backward()
        for gradient in gradients(shared):
            dist.all_reduce(gradient)
        optimizer.step()


@correct("same-data-on-all-ranks", "gradients-differ", "backward-through-collective")
def dtensor_splits_the_layers():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    model = nn.Sequential(nn.LayerNorm(6), *mlp())
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
    train(model, sgd(model, foreach=False), batches(3, seed=0))


@faulty("gradients-averaged-across-models", step=0)
def tensor_parallel_averages_its_shards():
    torch.manual_seed(RANK)
    shard = mlp()
    optimizer = sgd(shard)
    for x, y in batches(3, seed=0):
        optimizer.zero_grad()
        mse_loss(SumOfShards.apply(shard(x)), y).backward()
        average(gradients(shard))  # culprit
        optimizer.step()


@correct("rank-crashed", "rank-died")
def recovers_from_a_bad_batch():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(3)):
        optimizer.zero_grad()
        try:
            prediction = model(x[:, : 6 - (step == RANK)])
        except RuntimeError:
            prediction = model(x)
        mse_loss(prediction, y).backward()
        average(gradients(model))
        optimizer.step()


freeze_imports()
main()
