"""torch's own stacks on real ranks: recording changes nothing, and the trace knows the layout."""

import json
import re
from collections import Counter

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.distributed.parameter_placement import parameter_placements
from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS

LISTING = (PROGRAMS / "stacks.py").read_text().partition("STACKS = {")[2].partition("\n}")[0]
STACKS = re.findall(r'^    "(\w+)":', LISTING, re.M)
LEVELS = ["step", "module", "op"]
NAMES = ["up.weight", "up.bias", "down.weight", "down.bias"]


@pytest.fixture
def folder(ran):
    return ran("stacks", ranks=2).folder


@pytest.mark.parametrize("name", STACKS)
def test_same_bits_same_graphs_and_no_new_break_or_warning_at_every_level(folder, name):
    for rank in (0, 1):
        outcomes = json.loads((folder / f"outcomes{rank}.json").read_text())[name]
        plain = outcomes["plain"]
        for level in LEVELS:
            assert outcomes[level]["weights"] == plain["weights"], level
            assert outcomes[level]["graphs"] == plain["graphs"], level
            for noise in ("graph breaks", "warnings"):
                assert Counter(outcomes[level][noise]) <= Counter(plain[noise]), level


@pytest.mark.parametrize("name", STACKS)
def test_whole_trace_right_steps_and_no_alarm(folder, name):
    for level in LEVELS:
        run = open_run(folder / f"{name}-{level}")
        assert (run.warnings, list(run.ranks), run.status) == ([], [0, 1], "complete"), level
        assert run.step_count == 3, level
        assert check(run).alarms == [], level


def test_the_recorder_says_nothing(ran):
    assert "trace:" not in ran("stacks", ranks=2).stderr


def layouts(folder, name, rank):
    run = open_run(folder / f"{name}-step")
    return {each.name: each for each in parameter_placements(run, run.rank(rank))}


@pytest.mark.parametrize("name", ["ddp", "compiled_inside_ddp", "compiled_around_ddp", "hsdp"])
def test_declared_replicas_go_by_the_users_names(folder, name):
    parameters = layouts(folder, name, 1)
    assert list(parameters) == NAMES
    assert {(tuple(p.replicas), p.is_inferred) for p in parameters.values()} == {((0, 1), False)}


def test_undeclared_replicas_are_inferred_and_stages_are_not_replicas(folder):
    by_hand, stages = (layouts(folder, name, 0) for name in ("all_reduce_by_hand", "pipeline"))
    assert {(tuple(p.replicas), p.is_inferred) for p in by_hand.values()} == {((0, 1), True)}
    assert {tuple(parameter.replicas) for parameter in stages.values()} == {(0,)}


def first_weights(run, rank):
    forward = run.rank(rank).of_kind("forward")[0]
    return {name: tensor for (_, name), tensor in forward.tensors("weight").items()}


def assert_shards_add_up(run, whole, ranks):
    shards = [first_weights(run, rank) for rank in ranks]
    for name, tensor in whole.items():
        pieces = [each[name] for each in shards]
        pieces = pieces if "whole_shape" in pieces[0].layout else pieces[:1]
        total = sum(piece.fingerprint["sketch"] for piece in pieces)
        np.testing.assert_allclose(total, tensor.fingerprint["sketch"], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1_original_parameters", "fsdp2", "tensor_parallel"])
def test_shards_know_their_place_so_that_their_sketches_add_up(folder, name):
    whole = first_weights(open_run(folder / "ddp-step"), 0)
    assert list(whole) == NAMES
    assert_shards_add_up(open_run(folder / f"{name}-step"), whole, [0, 1])
    assert layouts(folder, name, 1)["up.weight"].replicas == [1]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1_original_parameters", "fsdp2"])
def test_shards_of_gradients_add_up_to_those_of_ddp(folder, name):
    def applied(run, rank):
        (update,) = run.rank(rank).steps[0].updates
        return {key[1]: each for key, each in update.call.tensors("applied_gradient").items()}

    sharded = open_run(folder / f"{name}-step")
    for parameter, whole in applied(open_run(folder / "ddp-step"), 0).items():
        pieces = [applied(sharded, rank).get(parameter) for rank in (0, 1)]
        total = sum(piece.fingerprint["sketch"] for piece in pieces if piece)
        np.testing.assert_allclose(total, whole.fingerprint["sketch"], atol=1e-5)


@pytest.mark.matrix
def test_hybrid_sharding_on_four_ranks(ran, folder):
    hybrid = ran("stacks", "hsdp", ranks=4).folder
    assert [layouts(hybrid, "hsdp", rank)["up.weight"].replicas for rank in (0, 1)] == [
        [0, 2],
        [1, 3],
    ]
    whole = first_weights(open_run(folder / "ddp-step"), 0)
    assert_shards_add_up(open_run(hybrid / "hsdp-step"), whole, [2, 3])


def test_ddps_own_all_reduce_is_seen_between_local_and_reduced_gradients(folder):
    run = open_run(folder / "ddp-step")
    backwards = [rank.of_kind("backward")[1] for rank in run.ranks.values()]
    assert [call.subject for call in backwards[0].descendants("collective")] == ["all_reduce"]
    key = ("Net", "up.weight")
    local = [each.tensors("local_gradient")[key].fingerprint["sketch"] for each in backwards]
    reduced = backwards[0].tensors("gradient")[key].fingerprint["sketch"]
    assert not np.allclose(*local)
    np.testing.assert_allclose(np.mean(local, axis=0), reduced, atol=1e-6)
