"""`trace check --against`, as a user meets it."""

import json

import numpy as np
import pytest

from ranktrace._analyzer.check.engine import check
from tests.fabricate import SOURCE, bypassed, healthy, noise


def training(steps=6, limit=1.0, clipped=None):
    """`clipped` is the number of steps that clip, if not all do."""

    def program(rank):
        for number in range(steps):
            rank.forward((number, rank.number))
            rank.backward(number)
            if limit and number < (clipped or steps):
                with rank.call("clip", "clip_grad_norm_", 20, limit=limit):
                    pass
            rank.update()

    return program


def rules_of(run, *good):
    return [(each.rule, str(each.severity)) for each in check(run, against=good).findings]


def test_a_change_is_an_ordinary_finding(cli, make_run):
    run, good = make_run(training(limit=None)), make_run(training())
    assert cli("check", run.path).status == 0
    done = cli("check", run.path, "--against", good.path, "--format", "json")
    (finding,) = json.loads(done.out)["findings"]
    assert done.status == 1
    assert (finding["rule"], finding["category"], finding["step"]) == ("calls-changed", "update", 0)
    assert [at["line"] for at in finding["locations"]] == [12, 11, 20]
    assert "train.py:20" in finding["message"]
    assert "with --against" in cli("rules", "calls-changed").out


def test_silence_says_what_the_run_was_held_against(cli, make_run):
    run, good = make_run(training()), make_run(training())
    alone, beside = (cli("check", run.path, *more) for more in ([], ["--against", good.path]))
    assert "no good run was given" in " ".join(alone.out.split())
    assert beside.status == 0
    assert f"against {good.path}" in beside.out
    assert "calls-changed" in check(run, against=[good]).applied


def test_only_what_held_in_all_good_runs_counts(make_run):
    run, one = make_run(training(limit=3.0)), make_run(training(limit=1.0))
    assert rules_of(run, one, make_run(training(limit=1.0))) == [("calls-changed", "warning")]
    assert rules_of(run, one, make_run(training(limit=3.0))) == []
    assert rules_of(run, one, make_run(training(limit=2.0))) == []


def test_what_comes_after_the_good_runs_end_is_a_note(make_run):
    run = make_run(training(steps=12, clipped=8), source=f"{SOURCE}STEPS = 12\n")
    assert rules_of(run, make_run(training(steps=6))) == [("calls-changed", "info")]
    assert rules_of(run, make_run(training(steps=12))) == [("calls-changed", "warning")]


@pytest.mark.parametrize(
    ("ours", "theirs", "severities"),
    [
        ("", "", ["warning"]),
        ("manual_seed(1)", "manual_seed(2)", ["warning"]),
        ("EPOCHS = 2", "EPOCHS = 3", []),
        ("steps = os.environ['STEPS']", "steps = os.environ['STEPS']", ["info"]),
        ("config = yaml.safe_load(file)", "config = yaml.safe_load(file)", ["info"]),
    ],
)
def test_another_length_is_a_fault_only_if_nothing_asks_for_it(make_run, ours, theirs, severities):
    run = make_run(training(steps=4), source=SOURCE + ours)
    good = make_run(training(steps=6), source=SOURCE + theirs)
    assert rules_of(run, good) == [("length-changed", each) for each in severities]


def test_a_killed_run_is_judged_as_far_as_it_came(make_run):
    def killed(rank):
        training(steps=3, limit=None)(rank)
        rank.exits = False

    verdict = check(make_run(killed, exit_status=-9), against=[make_run(training())])
    assert [each.rule for each in verdict.findings] == ["calls-changed"]
    assert "not complete" in dict(verdict.skipped)["length-changed"]


def test_what_an_ordinary_rule_explains_is_not_repeated(make_run):
    (finding,) = check(make_run(bypassed, 2), against=[make_run(healthy, 2)]).findings
    assert (finding.rule, finding.effects) == ("ddp-wrapper-bypassed", [])


def test_a_fault_that_the_good_run_has_too_explains_nothing(make_run):
    def clipped(rank):
        rank.wrap()
        training()(rank)

    found = rules_of(make_run(lambda rank: bypassed(rank, 6), 2), make_run(clipped, 2))
    assert [rule for rule, _ in found] == ["ddp-wrapper-bypassed", "calls-changed"]


def test_the_number_of_ranks_may_differ(make_run):
    one, four = make_run(healthy), make_run(healthy, 4)
    assert rules_of(four, one) == rules_of(one, four) == []
    (finding,) = check(four, against=[make_run(training(steps=4))]).findings
    assert (finding.rule, finding.ranks) == ("calls-changed", (0, 1, 2, 3))


def test_settings_apply_to_changes_too(cli, make_run, tmp_path):
    run, good = make_run(training(limit=None)), make_run(training())
    (tmp_path / "trace.toml").write_text('ignore = ["calls-changed"]')
    done = cli("check", run.path, "--against", good.path)
    assert (done.status, "1 finding ignored" in done.out) == (0, True)


def test_a_finished_run_can_be_followed_against_a_good_one(cli, make_run):
    run, good = make_run(training(limit=None)), make_run(training())
    done = cli("check", "--follow", run.path, "--against", good.path)
    assert (done.status, done.out.count("warning[calls-changed]")) == (1, 1)


def test_doubts_about_a_good_run_are_said(cli, make_run):
    def killed(rank):
        training()(rank)
        rank.exits = False

    run, good = make_run(training()), make_run(killed, source="other()\n" * 30, exit_status=-9)
    notes = json.loads(cli("check", run.path, "--against", good.path, "--format", "json").out)[
        "notes"
    ]
    assert ["was killed" in notes[0], "another program" in notes[1]] == [True, True]
    assert "was killed" in " ".join(cli("check", run.path, "--against", good.path).out.split())


def unrelated(rank):
    rank.weights = {"embedding": np.stack([noise("a"), noise("b")])}
    rank.local_gradients = lambda *_: {"embedding": rank.weights["embedding"]}
    healthy(rank)


@pytest.mark.parametrize(
    ("program", "cause"),
    [(unrelated, "unrelated to Net"), (lambda rank: rank.forward(0), "no training step")],
)
def test_a_run_that_can_teach_nothing_is_refused(cli, make_run, program, cause):
    done = cli("check", make_run(healthy).path, "--against", make_run(program).path)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_a_good_run_that_does_not_exist(cli, make_run):
    done = cli("check", make_run(healthy).path, "--against", "nowhere")
    assert (done.status, done.err) == (2, "trace: nowhere does not exist\n")
