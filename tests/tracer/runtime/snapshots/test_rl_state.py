"""Environments and buffers go through a snapshot's file into objects that took other actions."""

import time
from collections import deque

import gymnasium
import numpy as np
import pytest

from ranktrace._replay.agent.rl_state import RlStateDecoder
from ranktrace._replay.agent.snapshot import SnapshotReader
from ranktrace._tracer.format.tensor_files import TensorFilePurpose, write_tensor_file
from ranktrace._tracer.runtime.snapshots import rl_state
from ranktrace._tracer.runtime.snapshots.rl_state import RlStateEncoder
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

START = np.ones(2)


class Maze(gymnasium.Env):
    def __init__(self, gravity=1.0):
        self.gravity = gravity
        self.position = START
        self.reward = None
        self.history = deque(maxlen=3)
        self.buffer = np.zeros((1000, 4), np.float32)
        self.steps = 0
        self.began = time.time()
        self.api_key = "hf_" + "abcdefghijklmnopqrstuvwxyzABCDEFGH"

    def move(self):
        self.position = self.position + self.gravity
        self.reward = np.float32(0.1)
        self.history.append((self.steps, {"reward": self.reward}))
        self.buffer[self.steps] = -0.0
        self.steps += 1


@pytest.fixture
def restore(tmp_path):
    def store_and_restore(source, target, *, constants=None, room=1e9, is_edited=False):
        bundle = TensorBundle()
        encoder = RlStateEncoder(bundle, constants or {}, room)
        index = {"rl": encoder.encode_all({("main", "env"): source})}
        bundle.copy()
        write_tensor_file(tmp_path, TensorFilePurpose.SNAPSHOT, 0, index, bundle.contents())
        snapshot = SnapshotReader(tmp_path / "snapshot-000000.h5")
        RlStateDecoder(snapshot, is_edited).decode(snapshot.index["rl"][0][2], target)
        return encoder, bundle

    return store_and_restore


def play(env, steps):
    results = []
    for _ in range(steps):
        observation, reward, is_over, is_cut, _ = env.step(env.action_space.sample())
        results.append((observation.tobytes(), reward, is_over, is_cut))
        if is_over or is_cut:
            env.reset()
    return results


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0", "Pendulum-v1"])
def test_a_restored_environment_goes_on_as_the_recorded_one_does(restore, name):
    recorded, replayed = (gymnasium.make(name, max_episode_steps=15) for _ in range(2))
    recorded.reset(seed=0)
    replayed.reset(seed=1)
    play(recorded, 23)
    restore(recorded, replayed)
    assert play(replayed, 40) == play(recorded, 40)


def test_types_are_exact_and_what_the_old_value_shared_is_not_overwritten(restore):
    recorded, replayed = Maze(), Maze()
    replayed.began += 1
    for _ in range(5):
        recorded.move()
    restore(recorded, replayed)
    assert repr(replayed.history) == repr(recorded.history)
    assert type(replayed.reward) is np.float32
    assert replayed.buffer.tobytes() == recorded.buffer.tobytes()
    assert (replayed.position.tolist(), START.tolist()) == ([6, 6], [1, 1])
    assert replayed.began != recorded.began


def test_the_unused_part_of_a_buffer_and_secrets_are_not_stored(restore, monkeypatch, tmp_path):
    monkeypatch.setattr(rl_state, "_BLOCK_BYTES", 1600)
    recorded, replayed = Maze(), Maze()
    recorded.move()
    replayed.buffer[900] = 1
    _, bundle = restore(recorded, replayed)
    assert bundle.size == 1600 + recorded.position.nbytes
    assert replayed.buffer.tobytes() == recorded.buffer.tobytes()
    assert recorded.api_key.encode() not in (tmp_path / "snapshot-000000.h5").read_bytes()


def test_a_buffer_without_room_is_listed_as_omitted(restore):
    recorded = Maze()
    recorded.move()
    encoder, _ = restore(recorded, Maze(), room=1000)
    assert encoder.omitted == [["main", "env.buffer"]]


def test_an_edited_script_keeps_its_constants(restore):
    recorded, edited = Maze(), Maze(gravity=2.0)
    first = RlStateEncoder(TensorBundle(), {}, room=0)
    first.encode_all({("main", "env"): recorded})
    recorded.move()
    restore(recorded, edited, constants=first.numbers, is_edited=True)
    assert (edited.gravity, edited.steps) == (2.0, 1)
