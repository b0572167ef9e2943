"""Programs for the rules on updates, with DeepSpeed and FullyShardedDataParallel."""

import functools
import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from harness import correct, faulty, main
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.functional import mse_loss

RANKS = 2


def mlp():
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    torch.manual_seed(1 + int(os.environ["RANK"]))
    return model


def batches(count):
    return [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(count)]


def flattened(**options):
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), **options)
    return model, torch.optim.AdamW(model.parameters())


@faulty("gradients-not-cleared", step=1)
def flat_gradients_pile_up():
    model, optimizer = flattened()
    for x, y in batches(3):
        mse_loss(model(x), y).backward()  # culprit
        optimizer.step()


@faulty("gradients-discarded", step=0)
def flat_gradients_are_cleared_for_each_micro_batch():
    model, optimizer = flattened(use_orig_params=True)
    for index, (x, y) in enumerate(batches(6)):
        optimizer.zero_grad()  # culprit
        mse_loss(model(x), y).backward()
        if index % 2:
            optimizer.step()


@correct("gradients-discarded", "gradients-still-scaled", "shards-scaled-differently")
def flat_gradients_accumulate_under_a_sharded_scaler():
    model, optimizer = flattened(use_orig_params=True)
    scaler = ShardedGradScaler("cpu")
    for index, (x, y) in enumerate(batches(6)):
        scaler.scale(mse_loss(model(x), y) / 2).backward()
        if index % 2:
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@functools.cache
def only_accelerator():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would spend minutes compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 4096},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 8,
    }
    return Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    )


def deepspeed_accelerator():
    accelerator, model = only_accelerator(), mlp()
    accelerator.free_memory()
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


@faulty("hyperparameter-set-after-update", step=0)
def weight_decay_is_set_after_backward():
    accelerator, model, optimizer = deepspeed_accelerator()
    for index, (x, y) in enumerate(batches(6)):
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))  # culprit
            if accelerator.sync_gradients:
                optimizer.param_groups[0]["weight_decay"] = 0.1 * index
            optimizer.step()
            optimizer.zero_grad()


@correct("hyperparameter-set-after-update", "clip-before-backward", "gradients-discarded")
def rate_is_set_before_backward_and_the_engine_clips():
    accelerator, model, optimizer = deepspeed_accelerator()
    for index, (x, y) in enumerate(batches(6)):
        with accelerator.accumulate(model):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + index // 2)
            accelerator.backward(mse_loss(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


main()
