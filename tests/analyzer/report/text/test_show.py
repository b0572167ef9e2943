"""`show` folds what repeats, and gives models and tensors the program's own names."""

import json
import re

import pytest

from ranktrace._analyzer.diff.runs.diff_runs import diff_runs
from ranktrace._analyzer.export import tables
from ranktrace._analyzer.export.selection import select
from ranktrace._analyzer.trace.opening import open_run
from tests.fabricate import MODEL, healthy, noise


@pytest.fixture
def folder(ran):
    names = ("nested_wrappers", "users_wrapper", "rollout", "recomputation")
    return ran("figures/names", *names).folder


def calls(cli, run, *options):
    """The column of calls, with its indentation."""
    lines = cli("show", run, "--step", 1, *options).out.splitlines()[1:]
    return [re.match(r" *[\d,.]+ ms  ( *\S+(?: \S+)*)", line)[1] for line in lines]


def parameters(cli, run):
    shown = json.loads(cli("show", run, "--parameters", "--format", "json").out)
    return [(each["model"], each["name"]) for each in shown["parameters"]]


def test_a_repeated_call_has_one_line(make_run, cli):
    def program(rank):
        for step in range(2):
            for number in range(200):
                rank.forward(number, line=5, grad=False)
            rank.step(step)

    run = make_run(program).path
    assert calls(cli, run) == ["forward Net x 200", "forward Net", "backward", "optimizer_step SGD"]
    assert len(calls(cli, run, "--unfold")) == 203
    assert len(json.loads(cli("show", run, "--step", 1, "--format", "json").out)["events"]) == 203


def test_unfolding_needs_a_step(make_run, cli):
    shown = cli("show", make_run(healthy).path, "--unfold")
    assert (shown.status, "--unfold needs --step" in shown.err) == (2, True)


@pytest.mark.parametrize(("micro_batches", "lines"), [(4, 9), (64, 4)])
def test_a_few_micro_batches_keep_their_own_lines(make_run, cli, micro_batches, lines):
    def program(rank):
        for step in range(2):
            for number in range(micro_batches):
                rank.forward((step, number))
                rank.backward((step, number), loss=number)
            rank.update()

    run = make_run(program).path
    assert len(calls(cli, run)) == lines
    assert f"loss {micro_batches - 1}" in cli("show", run, "--step", 1).out


def test_a_call_that_never_finished_is_not_folded(make_run, cli):
    def program(rank):
        rank.step(0)
        for _ in range(50):
            rank.collective("all_reduce", 7)
        rank.begin("collective", "all_reduce", 7)
        rank.exits = False

    run = make_run(program).path
    assert calls(cli, run) == ["all_reduce x 50", "all_reduce"]
    assert "never finished" in cli("show", run, "--step", 1).out.splitlines()[-1]


def test_a_sequence_folds_around_the_repeat_that_is_not_finite(folder, cli):
    actor, critic = "forward actor (Sequential)", "forward critic (Sequential#2)"
    sequence = [f"  {actor} x 5", f"  {critic}"]
    assert calls(cli, folder / "rollout") == [
        "zero_grad SGD",
        *("repeated x 20:", *sequence),
        *(f"{actor} x 5", critic),
        *("repeated x 9:", *sequence),
        *(actor, "backward", "optimizer_step SGD"),
    ]


def test_recomputation_is_one_line_and_no_exception(folder, cli):
    run = folder / "recomputation"
    assert any("raised" in event.outcome for event in open_run(run).rank(0).events)
    assert calls(cli, run).count("  forward x 6") == 2
    for options in ((), ("--unfold",), ("--format", "json")):
        assert "raised" not in cli("show", run, "--step", 1, *options).out
    (events,) = tables.table_batches("events", select(open_run(run)), list)
    assert set(events["raised"].to_pylist()) == {None}


def test_nested_wrappers_leave_no_prefix(folder, cli):
    names = ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert parameters(cli, folder / "nested_wrappers") == [("Sequential", name) for name in names]
    assert "student (Sequential): 40 parameters" in cli("show", folder / "nested_wrappers").out


def test_the_users_own_attribute_stays(folder, cli):
    assert parameters(cli, folder / "users_wrapper")[0] == ("UsersWrapper", "module.weight")


@pytest.mark.matrix
def test_fabric_around_a_compiled_model(ran, cli):
    run = ran("figures/names", "fabric").folder / "fabric"
    assert parameters(cli, run) == [("Linear", "weight"), ("Linear", "bias")]


def test_a_variables_name_changes_no_comparison(make_run):
    def named(variable):
        def program(rank):
            rank.event("model", MODEL, variable=variable)
            rank._has_model = True
            healthy(rank)

        return make_run(program)

    assert diff_runs(named("student"), named("net")).first is None
    assert diff_runs(make_run(healthy), named("net")).first is None


@pytest.mark.parametrize(("lr", "step"), [(0.1, None), (0.1001, 1)])
def test_a_trace_that_names_a_wrapper_pairs_with_one_that_does_not(make_run, lr, step):
    def trained(prefix, lr, **details):
        def program(rank):
            rank.event("model", MODEL, **details)
            rank._has_model = True
            rank.weights = {name.format(prefix): noise(name) for name in ("a.{}w", "b.{}w")}
            rank.local_gradients = lambda *_: dict.fromkeys(rank.weights, noise("gradient"))
            for number in range(3):
                rank.step(number, lr=lr if number else 0.1)

        return make_run(program)

    first = diff_runs(trained("_module.", 0.1), trained("", lr, variable="net")).first
    assert (first and first.step) == step
