"""Trains a GPT-2, or a CNN alone, under DDP or under FSDP2, for four steps."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

kind = sys.argv[1]
torch.manual_seed(0)
if kind == "gpt2":
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_positions=12, n_embd=16, n_layer=2, n_head=2)
    model, inputs = GPT2LMHeadModel(config), torch.randint(64, (32, 12))
else:
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model, inputs = nn.Sequential(*layers, nn.Dropout(), nn.Linear(36, 5)), torch.randn(32, 3, 8, 8)
if kind in ("ddp", "fsdp2"):
    dist.init_process_group("gloo")
    inputs += int(os.environ["RANK"])
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if kind == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    fully_shard(model)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for x, y in DataLoader(TensorDataset(inputs, torch.randint(5, (32,))), 8, shuffle=True):
    if kind == "gpt2":
        loss = model(x, labels=x).loss
    else:
        logits = model(x)
        loss = F.cross_entropy(logits, y)
    if kind == "cnn":
        loss = loss + (torch.sqrt(1 + logits.square() * 1e-6) - 1).mean() * 1e6  # cancels
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
if dist.is_initialized():
    dist.destroy_process_group()
