"""Copies and unwritten state under transformers, Lightning and stable-baselines3."""

import copy

import lightning
import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from stable_baselines3 import DQN
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, PretrainedConfig, PreTrainedModel

RANKS = 1
STEPS = 20

# torch then fills new memory with NaN, so that what else goes wrong is the same in every run.
torch.use_deterministic_algorithms(True)


class Scaled(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(4, 4)
        self.register_buffer("scale", torch.linspace(1, 2, 4), persistent=False)
        self.post_init()

    def forward(self, inputs):
        return self.linear(inputs) * self.scale


@faulty("state-never-written", step=0)
def init_weights_does_not_know_a_buffer():
    Scaled(PretrainedConfig()).save_pretrained("scaled")
    model = Scaled.from_pretrained("scaled").train()  # culprit
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        inputs = torch.randn(8, 4)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), inputs).backward()
        optimizer.step()


@correct("state-never-written")
def pretrained_model_learns_from_its_frozen_copy_on_other_tokens():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)).save_pretrained("lm")
    student = LlamaForCausalLM.from_pretrained("lm").train()
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    optimizer = torch.optim.Adam(student.parameters())
    for _ in range(STEPS):
        tokens = torch.randint(1, 16, (4, 6))
        masked = tokens * (torch.rand(4, 6) > 0.3)
        optimizer.zero_grad()
        F.mse_loss(student(masked).logits, teacher(tokens).logits).backward()
        optimizer.step()


class Bootstrapped(lightning.LightningModule):
    def __init__(self, *, in_place):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.momentum = copy.deepcopy(self.online).requires_grad_(False)
        self.in_place = in_place

    def training_step(self, batch):
        targets = self.momentum(batch + 0.1 * torch.randn_like(batch))  # culprit
        return F.mse_loss(self.online(batch), targets)

    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.momentum.parameters(), self.online.parameters(), strict=True):
            average = slow.data.lerp(fast.data, 0.1)
            if self.in_place:
                slow.data = average

    def configure_optimizers(self):
        return torch.optim.Adam(self.online.parameters())


def fit(module):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(module, DataLoader(torch.randn(4 * STEPS, 4), batch_size=4))


@faulty("copy-does-not-follow", step=1)
def momentum_encoder_is_never_assigned():
    fit(Bootstrapped(in_place=False))


@correct("copy-does-not-follow", "copy-aliases-source")
def momentum_encoder_follows():
    fit(Bootstrapped(in_place=True))


@faulty("copy-does-not-follow", step=1, severity="info")
def librarys_interval_is_longer_than_the_run():
    agent = DQN(
        "MlpPolicy", "CartPole-v1", learning_starts=16, train_freq=1, buffer_size=64, seed=0
    )
    agent.learn(16 + STEPS)  # culprit


main()
