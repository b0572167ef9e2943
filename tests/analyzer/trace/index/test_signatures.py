"""Steady steps share a signature, and each kind of news gives a new one."""

import numpy as np
import pytest

from ranktrace._analyzer.trace.index.rank_index import index_of
from tests.fabricate import MODEL, noise

STEPS, ODD = 12, 7
WARM_UP = 2  # the first step declares the model, and the second is the first to follow an update


def train(rank, step, *, gradient=None, line=12, lr=None, batch=None, frozen=()):
    """One step, with a new batch, loss, learning rate and gradients."""
    with rank.call("batch", "loader", 9) as call:
        call.outcome = {"position": step, "indices": [2 * step, 2 * step + 1]}
    rank.forward(step if batch is None else batch)
    rank.gradients = rank.local_gradients(step)
    if gradient is not None:
        rank.gradients["first.weight"] = np.full(64, gradient, "f4")
    with rank.call("backward", line=11) as call:
        call.read("loss", {"0": 1 / (step + 1)})
        call.read("gradient", rank.gradients, MODEL)
    with rank.call(
        "optimizer_step", "SGD", line, groups=[{"lr": 0.1**step if lr is None else lr}]
    ) as call:
        call.read("applied_gradient", rank.gradients, MODEL)
        for name in rank.weights.keys() - frozen:
            rank.weights[name] = noise(name, step)
        call.read("updated_weight", rank.weights, MODEL)


def signatures(rank):
    return index_of(rank).step_signatures.tolist()


def steady(rank):
    for step in range(STEPS):
        train(rank, step)


def test_steady_steps_share_a_signature_on_all_ranks(make_run):
    ours, theirs = map(signatures, make_run(steady, 2).ranks.values())
    assert len(ours) == STEPS + 1
    assert len(set(ours[WARM_UP:STEPS])) == 1
    assert ours == theirs


def with_a_further_call(rank):
    rank.event("seed", "torch", 8, seed=0)
    train(rank, ODD)


def with_a_weight_overwritten(rank):
    rank.weights["first.weight"] = noise("overwritten")
    train(rank, ODD)


NEWS = {
    "a further call": with_a_further_call,
    "a call from another line": lambda rank: train(rank, ODD, line=13),
    "a rate of zero": lambda rank: train(rank, ODD, lr=0.0),
    "a reading that no longer equals another": with_a_weight_overwritten,
    "a reading that now equals another": lambda rank: train(rank, ODD, batch=ODD - 1),
    "a tensor that is zero": lambda rank: train(rank, ODD, gradient=0),
    "a tensor that is not finite": lambda rank: train(rank, ODD, gradient=np.nan),
    "a tensor that is unchanged": lambda rank: train(rank, ODD, frozen={"first.weight"}),
}


@pytest.mark.parametrize("news", NEWS)
def test_news_gives_a_new_signature(make_run, news):
    def program(rank):
        for step in range(STEPS):
            if step == ODD:
                NEWS[news](rank)
            else:
                train(rank, step)

    found = signatures(make_run(program).rank(0))
    assert found[ODD] not in found[:ODD]
    assert set(found[WARM_UP:ODD]) == set(found[ODD + 2 : STEPS]) == {found[WARM_UP]}


def test_when_a_collective_ends_and_its_result_arrives_is_no_news(make_run):
    def program(rank):
        for step in range(STEPS):
            call = rank.begin("collective", "all_reduce", 8)

            def finish(call=call, step=step):
                rank.end(call, "collective")
                call.read("received", {"0": noise("sum", step)})

            if step != ODD:
                finish()
            train(rank, step)
            if step == ODD:
                finish()

    assert len(set(signatures(make_run(program).rank(0))[WARM_UP:STEPS])) == 1
