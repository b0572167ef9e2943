"""Trains with tensors inside wrapper subclasses: `quantised.py DEVICE KIND [FLAG...]`."""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

STEPS, BAD_STEP, WIDTH = 8, 5, 64
device, kind, *flags = sys.argv[1:]


class Hidden(torch.Tensor):
    """A wrapper without `__tensor_flatten__`."""

    def __new__(cls, values):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=values.device)
        wrapper.inner = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        if func._schema.is_mutable:
            return args[0]
        return cls(result) if func is torch.ops.aten.detach.default else result


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, features):
        return self.head(self.base(features).tanh())


def freeze_base_as(weight):
    model.base.weight = nn.Parameter(weight, requires_grad=False)


if "RANK" in os.environ:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = Net().to(device)
weight = model.base.weight.detach()
make_optimizer = torch.optim.AdamW
if kind == "hidden":
    model.base.weight = nn.Parameter(Hidden(weight))
elif kind == "nf4":
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    freeze_base_as(to_nf4(weight, block_size=16, scaler_block_size=4))
elif kind in ("int8", "float8"):
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

    quantize_(model.base, Int8WeightOnlyConfig() if kind == "int8" else Float8WeightOnlyConfig())
elif kind == "float8-training":
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model, config=config)
elif kind == "int8-training":
    from torchao.optim import _AdamW as make_optimizer
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model, int8_weight_only_quantized_training())
elif kind == "8-bit-states":
    from torchao.optim import AdamW8bit as make_optimizer
torch.compiler.set_stance("force_eager")  # torchao's optimizers compile their step

if dist.is_initialized():
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),)))
    torch.manual_seed(1 + dist.get_rank())
optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad], lr=1e-2)
losses = []
for step in range(STEPS):
    features = torch.randn(16, WIDTH, device=device)
    loss = (model(features) - features.flip(1)).square().mean()
    loss.backward()
    if "--nan" in flags and step == BAD_STEP:
        model.base.weight.grad[0, 0] = torch.nan
    optimizer.step()
    optimizer.zero_grad()
    if kind == "float8-training" and dist.is_initialized():
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        precompute_float8_dynamic_scale_for_fsdp(model)
    losses.append(loss.item())

print("evidence:", hashlib.sha256(repr(losses).encode()).hexdigest())
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
