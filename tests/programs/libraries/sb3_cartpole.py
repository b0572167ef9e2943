"""PPO or DQN on a cart pole with stable-baselines3: `sb3_cartpole.py ppo|dqn`."""

import sys

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

options = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 32, "seed": 0, "device": "cpu"}
if sys.argv[1] == "ppo":
    environments = VecNormalize(make_vec_env("CartPole-v1", n_envs=2, seed=0))
    model = PPO("MlpPolicy", environments, n_steps=64, n_epochs=2, **options)
    model.learn(total_timesteps=768)  # 6 rollouts of 8 steps each
else:
    # With the default buffer of a million transitions, and in no variable.
    DQN("MlpPolicy", "CartPole-v1", target_update_interval=40, **options).learn(292)  # 48 steps
