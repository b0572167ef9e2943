"""Two fabricated runs: set-ups, tolerances, and runs that are cut short or unrelated."""

import json

import numpy as np
import pytest

from ranktrace._analyzer.compare.align import AS_TEXT_DIFF, align
from ranktrace._analyzer.diff.entry import diff
from ranktrace._analyzer.trace.events import Event
from ranktrace._tracer.format.errors import TraceError
from tests.fabricate import MODEL, SOURCE, fabricate, healthy, noise


def training(steps=4, torch="2.13.0", error=lambda step: 0.0, weights=None, exits=True):
    """The same on any number of ranks. `error` is that of one gradient, relative to its norm."""

    def program(rank):
        rank.writer.add_note("process", {"versions": {"torch": torch}})
        rank.weights = {
            name: noise(name, size=size) for name, size in (weights or {}).items()
        } or rank.weights
        rank.exits = exits
        if len(rank.world) > 1:
            rank.wrap()
        for step in range(steps):
            rank.forward(step)
            rank.backward(step)
            rank.gradients = {n: noise(n, step, size=w.size) for n, w in rank.weights.items()}
            last = list(rank.gradients)[-1]
            rank.gradients[last] += error(step) * noise("error", size=rank.gradients[last].size)
            rank.update()

    return program


def test_rounding_is_allowed_for_only_where_the_platform_differs(make_run, cli):
    good = make_run(training())
    alike, upgraded = (
        make_run(training(torch=v, error=lambda _: 1e-6)) for v in ("2.13.0", "2.14.0")
    )
    assert not diff(good, alike).equal
    assert not diff(good, upgraded, exact=True).equal
    result = cli("diff", good.path, upgraded.path, "--format", "json")
    answer = json.loads(result.out)
    assert (result.status, answer["tolerance"]["source"]) == (0, "default")
    assert answer["setup"] == [{"topic": "version", "name": "torch", "a": "2.13.0", "b": "2.14.0"}]
    assert "equal within the tolerance" in cli("diff", good.path, upgraded.path).out


def test_a_leap_is_told_from_a_gap_that_creeps(make_run):
    good = make_run(training(30))
    leaping = diff(good, make_run(training(30, "2.14.0", lambda step: 0.1 * (step == 9))))
    assert (leaping.first.step, leaping.first.name) == (9, "second.weight")
    assert leaping.explanation.origin == "computation"
    assert (
        diff(
            good, make_run(training(30, "2.14.0", lambda step: 1e-6 * 1.6**step))
        ).explanation.origin
        == "drift"
    )


def test_a_non_finite_gradient_is_beyond_any_tolerance(make_run):
    bad = make_run(training(error=lambda step: np.nan if step == 2 else 0))
    assert diff(make_run(training()), bad, rtol=0.9).first.step == 2


def test_an_edited_line_is_shown(make_run):
    edited = make_run(healthy, source=SOURCE.replace("statement_7()", "other()"))
    assert diff(make_run(healthy), edited).setup == [
        ("source", "train.py:7", "statement_7()", "other()")
    ]


def test_runs_of_other_sizes_and_lengths_are_compared_as_far_as_both_go(make_run):
    killed = make_run(training(2, exits=False), 2, exit_status=-9)
    comparison = diff(make_run(training()), killed)
    assert (comparison.first, comparison.compared["gradient"]) == (None, 4)
    assert comparison.notes[0].endswith("was killed in step 2.")
    assert "4 and 2 steps" in comparison.notes[1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_finished_no_step_is_refused(make_run, ranks):
    with pytest.raises(TraceError, match="finished no step"):
        diff(make_run(training()), make_run(training(0, exits=False), ranks, exit_status=-9))


@pytest.mark.parametrize("weights", [{"other": 64}, {"first.weight": 100, "second.weight": 7}])
def test_unrelated_models(make_run, weights):
    good = make_run(training())
    with pytest.raises(TraceError, match="unrelated models"):
        diff(good, make_run(training(weights=weights), 2))
    assert diff(good, make_run(training(weights=weights))).explanation.origin == "model"


def test_a_parameter_that_one_side_lacks(make_run):
    comparison = diff(make_run(training()), make_run(training(weights={"first.weight": 64}), 2))
    assert (comparison.first.name, comparison.first.values) == ("second.weight", ("[64]", "absent"))
    assert ("parameter", "only here", "second.weight", None) in comparison.setup


def test_shards_that_nothing_declares_are_left_out(make_run):
    def by_hand(rank):
        rank.wrap = rank.declare
        training(weights={"first.weight": 64, "second.weight": 32})(rank)

    comparison = diff(make_run(training()), make_run(by_hand, 2))
    assert (comparison.equal, comparison.compared["gradient"]) == (True, 4)
    assert "1 tensor (second.weight)" in comparison.notes[0]


def test_stages_that_keep_their_names_make_one_model(make_run):
    def stage(rank):
        name = list(rank.weights)[rank.number]
        rank.weights = {name: rank.weights[name]}
        for step in range(4):
            rank.forward(("activations", step) if rank.number else step)
            rank.backward(step)
            rank.gradients = {name: noise(name, step)}
            rank.update()

    comparison = diff(make_run(training()), make_run(stage, 2))
    assert (comparison.equal, comparison.compared["gradient"], comparison.notes) == (True, 8, [])


def test_a_model_inside_another_module_is_matched(make_run):
    def inside(rank):
        rank.wrap()
        rank.weights = {f"model.{name}": each for name, each in rank.weights.items()}
        for step in range(4):
            rank.forward(step)
            rank.backward(step)
            rank.gradients = {n: noise(n.removeprefix("model."), step) for n in rank.weights}
            rank.update()

    comparison = diff(make_run(training()), make_run(inside, 2))
    assert (comparison.equal, comparison.compared["gradient"]) == (True, 8)


def test_a_replica_that_strays_is_held_against_the_other_run(make_run):
    def program(rank):
        training(error=lambda step: 0.5 * ((step, rank.number) == (1, 2)))(rank)

    first = diff(make_run(training()), make_run(program, 3)).first
    assert (first.step, first.other.rank.number) == (1, 2)


def test_replicas_that_disagree_within_the_tolerance_are_mentioned(make_run):
    def program(rank):
        training(error=lambda step: 1e-6 * ((step, rank.number) == (1, 1)))(rank)

    comparison = diff(make_run(training()), make_run(program, 2))
    assert comparison.equal
    assert "disagree in step 1" in comparison.notes[0]


def test_a_generator_that_nothing_draws_from_does_not_count(make_run):
    def program(seed, draws):
        def train(rank):
            rank.declare()
            with rank.call("forward", MODEL) as call:
                call.read("rng_before", {"python": [seed]})
                call.read("rng_after", {"python": [seed + draws]})
            rank.backward(0)
            rank.update()

        return train

    assert diff(make_run(program(10, 0)), make_run(program(20, 0))).equal
    assert diff(make_run(program(10, 1)), make_run(program(20, 1))).explanation.origin == "rng"


def test_pickles_do_not_count_and_timings_do_not_hide_a_fault(make_run):
    def program(seed, dtype, rate):
        def train(rank):
            rank.collective("all_gather", 3, sent=[8], dtype="int64")
            rank.collective("all_gather", 3, sent=noise(seed), dtype=dtype)
            for step in range(4):
                rank.step(step, lr=rate if step == 3 else 0.1)

        return train

    def compare(dtype, rate):
        return diff(make_run(program(0, dtype, 0.1)), make_run(program(1, dtype, rate)))

    assert compare("uint8", 0.1).equal
    assert compare("float32", 0.1).first.kind == "collective"
    assert compare("float32", 0.2).first.name == "lr"


def test_a_restart_is_lined_up_with_the_attempt_before(tmp_path):
    saved = {}

    def first(rank):
        for step in range(4):
            rank.step(step)
            if step == 1:
                saved.update(rank.weights)
                rank.event("take_state", MODEL, of="module")

    def second(rank):
        rank.weights = dict(saved)
        for step in (2, 3):
            rank.step(step)

    run = fabricate(tmp_path, first).path
    fabricate(tmp_path, second, attempt=1)
    comparison = diff(run / "rank0.h5", run / "rank0.attempt1.h5")
    assert (comparison.equal, comparison.resume.step) == (True, 2)
    assert comparison.compared["gradient"] == 4


def test_long_streams_of_ops_are_aligned():
    def ops(names):
        return [Event(at, "op", name, {}, (), 0, 0, True, None) for at, name in enumerate(names)]

    names = [f"op{number}" for number in np.random.default_rng(0).integers(30, size=20_000)]
    edited = [*names[:500], "new", *names[500:15_000], *names[15_003:]]
    pairs = list(align(ops(names), ops(edited), AS_TEXT_DIFF))
    assert [b.subject for a, b in pairs if a is None] == ["new"]
    assert sum(b is None for _, b in pairs) == 3
    assert all(a.subject == b.subject for a, b in pairs if a and b)
