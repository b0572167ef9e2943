"""Soft actor-critic on a pendulum with stable-baselines3. Its log is in output/progress.csv."""

import hashlib

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import LogEveryNTimesteps
from stable_baselines3.common.logger import configure

model = SAC(
    "MlpPolicy",
    "Pendulum-v1",
    learning_starts=100,
    batch_size=32,
    buffer_size=1000,
    policy_kwargs={"net_arch": [32, 32]},
    seed=0,
    device="cpu",
)
model.set_logger(configure("output", ["csv"]))


def log_gradient_norm(network, key):
    """The library logs no gradient norms by itself."""

    def record(*_):
        gradients = [parameter.grad for parameter in network.parameters()]
        model.logger.record(key, torch.nn.utils.get_total_norm(gradients).item())

    network.optimizer.register_step_pre_hook(record)


log_gradient_norm(model.critic, "train/critic_gradient_norm")
log_gradient_norm(model.actor, "train/actor_gradient_norm")
model.learn(total_timesteps=250, log_interval=None, callback=LogEveryNTimesteps(1))
model.dump_logs()  # the last update comes after the last callback
model.save("output/sac")

weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
print(f"evidence: weights={hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
