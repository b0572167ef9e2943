"""megatron-core's GPTModel, DDP, optimizers and schedules, in the loop of Megatron-LM's training.

It runs on a GPU, which all ranks share, or on a CPU. Uninitialised memory is filled with NaN, so
whoever reads a dummy gradient or a freed pipeline output reads NaN.
"""

# ruff: noqa: E402
import argparse
import hashlib
import os
import sys

import stubs
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("device", choices=["cpu", "cuda"])
parser.add_argument("--split", choices=["data", "tensor", "pipeline", "expert"], default="data")
parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
parser.add_argument("--whole", action="store_true", help="an optimizer that is not distributed")
parser.add_argument("--layer-wise", action="store_true", help="deals out whole parameters")
parser.add_argument("--overlap", action="store_true", help="of reductions and of gathers")
parser.add_argument("--fusion", action="store_true", help="gradient_accumulation_fusion")
parser.add_argument("--interleave", action="store_true", help="two model chunks on each stage")
parser.add_argument("--check-for-nan", action="store_true", help="raises before a reduction")
parser.add_argument("--rate", type=float, default=1e-2)
parser.add_argument("--fault")
options = parser.parse_args()

STEPS, FAULTY_STEP, MICRO_BATCHES, BATCH, LENGTH, VOCABULARY = 12, 6, 2, 4, 8, 64
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["NCCL_HOSTID"] = f"host{RANK}"  # NCCL refuses two ranks of one host on one GPU
stubs.install(options.device)

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    model_parallel_cuda_manual_seed,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

torch.use_deterministic_algorithms(True, warn_only=True)
torch.cuda.set_device(0)
backend = "nccl" if options.device == "cuda" else "gloo"
if RANKS == 1:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
else:
    dist.init_process_group(backend)

dtype = getattr(torch, options.dtype)
precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
sizes = {f"{options.split}_model_parallel_size": min(RANKS, 2)} if options.split != "data" else {}
if options.interleave:
    sizes["virtual_pipeline_model_parallel_size"] = 2
experts = 2 if options.split == "expert" else None
parallel_state.initialize_model_parallel(**sizes)
torch.manual_seed(0)
model_parallel_cuda_manual_seed(1 + 100 * parallel_state.get_pipeline_model_parallel_rank())
config = TransformerConfig(
    num_layers=4 if options.interleave else 2,
    hidden_size=32,
    num_attention_heads=2,
    pipeline_dtype=dtype,
    deallocate_pipeline_outputs=True,
    gradient_accumulation_fusion=options.fusion,
    finalize_model_grads_func=finalize_model_grads,
    num_moe_experts=experts,
    moe_token_dispatcher_type="alltoall",
    add_bias_linear=not experts,
    **precision,
    **sizes,
)


def build_chunk(stage):
    where = {"ignore_virtual": False, "vp_stage": stage}
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=experts),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(**where),
        post_process=parallel_state.is_pipeline_last_stage(**where),
        share_embeddings_and_output_weights=True,
        vp_stage=stage,
    ).cuda()
    for parameter in model.parameters():
        set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if dtype != torch.float32:
        model = Float16Module(config, model)
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=not options.whole,
        overlap_grad_reduce=options.overlap,
        overlap_param_gather=options.overlap and not options.whole,
        check_for_nan_in_grad=options.check_for_nan,
        bucket_size=8000,
    )
    return DistributedDataParallel(config, ddp_config, model)


chunks = [build_chunk(stage) for stage in ([0, 1] if options.interleave else [None])]
for chunk in chunks:
    chunk.broadcast_params()
optimizer_config = OptimizerConfig(
    lr=options.rate,
    min_lr=options.rate / 10,
    clip_grad=1.0,
    use_distributed_optimizer=not options.whole,
    overlap_param_gather=options.overlap and not options.whole,
    initial_loss_scale=2.0**19,  # which overflows in the first steps
    loss_scale_window=4,
    hysteresis=1,
    **precision,
)
optimizer = get_megatron_optimizer(optimizer_config, chunks)
if options.layer_wise:
    groups = ProcessGroupCollection.use_mpu_process_groups()
    optimizer = LayerWiseDistributedOptimizer(
        optimizer.chained_optimizers, optimizer_config, groups
    )
scheduler = OptimizerParamScheduler(
    optimizer,
    init_lr=options.rate / 10,
    max_lr=options.rate,
    min_lr=options.rate / 10,
    lr_warmup_steps=2,
    lr_decay_steps=STEPS,
    lr_decay_style="cosine",
    start_wd=0.01,
    end_wd=0.01,
    wd_incr_steps=STEPS,
    wd_incr_style="constant",
)
config.grad_scale_func = optimizer.scale_loss
if options.overlap:
    config.no_sync_func = [each.no_sync for each in chunks] if len(chunks) > 1 else chunk.no_sync
    if options.interleave:
        config.grad_sync_func = [each.start_grad_sync for each in chunks]
if options.fault == "not-reduced":
    config.finalize_model_grads_func = None
if options.fault == "untied":
    sys.modules[finalize_model_grads.__module__]._allreduce_word_embedding_grads = lambda *_: None


def batches():
    """Runs of consecutive tokens, which differ between data-parallel ranks."""
    seed = 0 if options.fault == "same-data" else parallel_state.get_data_parallel_rank()
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
        yield ((starts + torch.arange(LENGTH + 1)) % VOCABULARY).cuda()


def has_fault(name):
    return options.fault == name and step == FAULTY_STEP and RANK == RANKS - 1


def loss_of(token_losses):
    if has_fault("nan-gradient"):
        token_losses = token_losses + (token_losses * 0).sqrt()
    if has_fault("nan-loss"):
        token_losses = (-token_losses).log()
    loss = token_losses.mean()
    return loss, {"loss": loss.detach().clone()}


def forward_step(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH, device=tokens.device).expand(BATCH, LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous()), loss_of


data = [batches() for _ in chunks]
for step in range(STEPS):
    if options.fault != "not-cleared":
        for chunk in chunks:
            chunk.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=data,
        model=chunks,
        num_microbatches=MICRO_BATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    if has_fault("drift"):  # in the master weights, from which the update overwrites the model's
        norm = chunks[-1].module.module.decoder.final_layernorm
        norm.weight.main_param.data.mul_(1.5)
    was_updated, gradient_norm, _ = optimizer.step()
    if was_updated:
        scheduler.step(increment=1)
    if RANK == RANKS - 1:
        loss = sum(each["loss"].item() for each in losses) / MICRO_BATCHES
        print(f"step {step} loss {loss} norm {float(gradient_norm) if was_updated else None}")

if RANK == RANKS - 1:
    digest = hashlib.sha256()
    for group in optimizer.param_groups:
        for master in group["params"]:
            digest.update(master.detach().cpu().numpy().tobytes())
    print(f"evidence: weights={digest.hexdigest()}")
dist.barrier()
dist.destroy_process_group()
