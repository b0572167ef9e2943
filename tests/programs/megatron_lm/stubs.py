"""Stands in for what megatron-core lacks here: Apex, and on a CPU also CUDA."""

import contextlib
import functools
import logging
import os
import sys
import types
import warnings

import torch
import torch.distributed as dist


class _Stream:
    """Also plays the events that it records."""

    def __init__(self, *_args, **_kwargs):
        pass

    def __getattr__(self, _name):
        return _Stream


def _on_the_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type_as_on_cuda(tensor, *args, **kwargs):
    """Megatron's optimizers tell parameters' dtypes by names such as `torch.cuda.FloatTensor`."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _move_to_the_cpu(tensor, as_numpy=False, **_kwargs):
    """Megatron's own converts only tensors on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _gather_unequal_sizes(outputs, tensor, group=None):
    """NCCL's `all_gather` can, and gloo's cannot."""
    outputs[dist.get_rank(group)].copy_(tensor)
    for index, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=index)


def _add_to_main_grad(inputs, output_gradient, main_grad):
    """What Apex's kernel does for `gradient_accumulation_fusion`."""
    main_grad += output_gradient.flatten(0, -2).T.float() @ inputs.flatten(0, -2).float()


@functools.cache
def install(device):
    """Call this before anything else imports megatron."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling its small fusions would take minutes
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    kernels = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_to_main_grad)
    sys.modules["fused_weight_gradient_mlp_cuda"] = kernels
    if device == "cpu":
        _answer_calls_to_cuda()
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 defines it only with that package


def _answer_calls_to_cuda():
    for name in ("zeros", "empty", "tensor", "full", "ones", "arange"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_args, **_kwargs: tensor
    dist.all_gather = _gather_unequal_sizes
    torch.Tensor.type = _type_as_on_cuda
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = _Stream
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.stream = lambda _stream: contextlib.nullcontext()
    for name in ("synchronize", "empty_cache", "set_device"):
        setattr(torch.cuda, name, lambda *_args, **_kwargs: None)

    # The CPU's generator plays the GPU's, so Megatron's tracker swaps its states in and out of it.
    generator = torch.default_generator
    torch.cuda.manual_seed = generator.manual_seed
    torch.cuda.get_rng_state = lambda *_args, **_kwargs: generator.get_state()
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    random._set_cuda_rng_state = lambda state, *_args, **_kwargs: generator.set_state(state)
    token_dispatcher.maybe_move_tensor_to_cpu = _move_to_the_cpu
