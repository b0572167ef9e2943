"""Saves a checkpoint every five steps, in the framework or loop that the argument names."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS = 14


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 5))


def between_micro_batches():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for number, batch in enumerate(DataLoader(torch.randn(8 * STEPS, 5), batch_size=4)):
        (model(batch) - batch).square().mean().backward()
        if number % 10 == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], f"{number}.pt")
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()


def trainer(has_adapters=False):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)
    if has_adapters:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"]))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
    options = TrainingArguments(
        "saved",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=5,
        report_to="none",
        use_cpu=True,
    )
    Trainer(model, options, train_dataset=texts).train()


def trainer_with_adapters():
    trainer(has_adapters=True)


def lightning():
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Task(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return (self.network(batch) - batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saver = ModelCheckpoint("saved", every_n_train_steps=5, save_top_k=-1)
    loader = DataLoader(torch.randn(32, 5), batch_size=4, shuffle=True)
    Trainer(accelerator="cpu", max_steps=STEPS, callbacks=saver, logger=False).fit(Task(), loader)


def zero(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, no C++ build
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = network()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(1 + engine.global_rank)
    for step, batch in enumerate(DataLoader(torch.randn(4 * STEPS, 5), batch_size=4), start=1):
        engine.backward((engine(batch) - batch).square().mean())
        engine.step()
        if step % 5 == 0:
            engine.save_checkpoint("saved")
    torch.distributed.destroy_process_group()


def zero_2():
    zero(2)


def zero_3():
    zero(3)


torch.manual_seed(0)
globals()[sys.argv[1]]()
