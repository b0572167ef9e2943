import numpy as np
import pytest

from tests.fabricate import MODEL, bypassed, healthy, lines


def under_ddp(steps=3, wrap=None, **passes):
    """`passes` gives `ddp`, the details of the wrapper's forward, and `averaged`."""

    def program(rank):
        rank.wrap(**wrap or {})
        for number in range(steps):
            rank.forward((number, rank.number), ddp=passes.get("ddp", {}))
            rank.backward(number, averaged=passes.get("averaged", ()))
            rank.update()

    return program


def test_healthy_ddp_is_silent(findings):
    assert findings(healthy, 3) == []


def test_a_bypass_is_one_finding_with_its_consequences(findings):
    (finding,) = findings(bypassed, 2)
    assert (finding.rule, finding.step, finding.ranks) == ("ddp-wrapper-bypassed", 0, [0, 1])
    assert lines(finding) == [10, 5]
    assert "2 of 2 gradients differ from step 0" in finding.consequence
    assert "by step 3" in finding.consequence


def test_a_bypass_is_dated_by_the_steps_that_the_scaler_skipped(findings):
    def program(rank):
        rank.wrap()
        for number in range(4):
            rank.forward((number, rank.number))
            rank.backward(number)
            with rank.call("scaler_step", "GradScaler"):
                if number > 1 + rank.number:
                    rank.update()
            rank.gradients = {}

    assert [(f.rule, f.step) for f in findings(program, 2)] == [("ddp-wrapper-bypassed", 0)]


def test_a_bypass_with_updates_by_hand(findings):
    def program(rank):
        rank.wrap()
        for number in range(3):
            rank.forward((number, rank.number))
            rank.backward(number)
            rank.weights = {n: w - rank.gradients[n] for n, w in rank.weights.items()}
            rank.gradients = {}

    assert [(f.rule, f.step) for f in findings(program, 2)] == [("ddp-wrapper-bypassed", 0)]


def test_a_bypass_is_still_reported_after_resuming_from_rank_zero(findings):
    def program(rank):
        bypassed(rank)
        rank.collective("broadcast", elements=10**6)
        rank.weights = {name: np.ones(64, np.float32) for name in rank.weights}
        rank.wrap()
        rank.step(9)

    assert [finding.rule for finding in findings(program, 2)] == ["ddp-wrapper-bypassed"]


def test_a_saliency_map_after_training_is_no_bypass(findings):
    def program(rank):
        healthy(rank)
        rank.forward("probe")
        rank.backward("probe")

    assert findings(program, 2) == []


def test_a_bypass_with_an_all_reduce_by_hand_is_silent(findings):
    def program(rank):
        rank.wrap()
        for number in range(3):
            rank.forward((number, rank.number))
            rank.backward(number)
            rank.collective("all_reduce")
            rank.gradients = rank.local_gradients(number, 0)
            rank.update()

    assert findings(program, 2) == []


def test_frozen_after_wrap_names_the_line_that_froze(findings):
    def program(rank):
        rank.wrap()
        rank.event("parameters_changed", "Net", 7, change="frozen", names=["head.weight"])
        rank.forward(rank.number, ddp={"frozen": ["head.weight"]})
        rank.backward(0)

    (finding,) = findings(program, 2)
    assert (finding.rule, finding.step, lines(finding)[0]) == ("parameter-frozen-after-wrap", 0, 7)
    assert finding.message.startswith("head.weight was frozen")


def test_freezing_is_fine_while_gradients_are_averaged(findings):
    wrap = {"find_unused_parameters": True}
    assert findings(under_ddp(wrap=wrap, ddp={"frozen": ["head.weight"]}, averaged=True), 2) == []


def test_added_after_wrap_names_only_the_new_parameters(findings):
    program = under_ddp(ddp={"unknown": ["second.weight"]}, averaged=["first.weight"])
    (finding,) = findings(program, 2)
    assert (finding.rule, finding.tensors) == ("parameter-added-after-wrap", ["second.weight"])


def test_an_update_after_no_sync(findings):
    assert [f.rule for f in findings(under_ddp(ddp={"sync": False}), 2)] == ["update-after-no-sync"]


def test_local_sgd_is_silent_even_if_it_ends_between_two_averagings(findings):
    def program(rank):
        rank.wrap()
        for number in range(8):
            rank.forward((number, rank.number), ddp={"sync": False})
            rank.backward(number)
            rank.update()
            if number % 3 == 2:
                rank.collective("all_reduce", elements=128)
                rank.weights = {name: np.full(64, number, np.float32) for name in rank.weights}

    assert findings(program, 2) == []


def test_gradients_changed_on_one_rank_after_the_all_reduce(findings):
    def program(rank):
        rank.wrap()
        rank.forward(rank.number, ddp={})
        rank.backward(0, averaged=True)
        rank.gradients["first.weight"] *= 1 + (rank.number == 2)
        rank.update()

    (finding,) = findings(program, 3)
    assert (finding.rule, finding.blame, lines(finding)) == ("gradients-differ", [2], [12, 11])


def test_weights_changed_on_one_rank(findings):
    def program(rank):
        healthy(rank, 2)
        rank.weights["second.weight"] += rank.number == 1
        rank.step(2)

    (finding,) = findings(program, 3)
    assert (finding.rule, finding.step, finding.blame) == ("replicas-diverged", 2, [1])
    assert finding.tensors == ["second.weight"]


def test_one_rank_may_load_the_best_weights_after_training(findings):
    def program(rank):
        healthy(rank)
        rank.weights["second.weight"] += rank.number

    assert findings(program, 2) == []


def accumulating(forward_inside):
    def program(rank):
        rank.wrap()
        for number in range(2):
            if not forward_inside:
                rank.forward((number, rank.number), line=8, ddp={})
            with rank.call("no_sync", "DDP", 9):
                if forward_inside:
                    rank.forward((number, rank.number), ddp={"sync": False})
                rank.backward(-number, averaged=not forward_inside or ())
            rank.forward((number + 10, rank.number), ddp={})
            with rank.call("backward", line=11) as backward:
                ours = rank.local_gradients(number + 10)
                local = {name: rank.gradients[name] + ours[name] for name in ours}
                backward.read("carried_gradient", rank.gradients, MODEL, rank.replicas)
                backward.read("local_gradient", local, MODEL, rank.replicas)
                rank.collective("all_reduce", 11, op="sum")
                parts = [
                    rank.local_gradients(batch, peer)
                    for batch in (-number, number + 10)
                    for peer in rank.world
                ]
                rank.gradients = {n: sum(part[n] for part in parts) / len(rank.world) for n in ours}
                backward.read("gradient", rank.gradients, MODEL, rank.replicas)
            rank.update()

    return program


def test_no_sync_around_the_backward_alone(findings):
    (finding,) = findings(accumulating(forward_inside=False), 2)
    assert (finding.rule, finding.severity) == ("no-sync-ineffective", "warning")
    assert (finding.ranks, lines(finding)) == ([0, 1], [8, 9, 11])
    assert findings(accumulating(forward_inside=True), 2) == []


@pytest.mark.parametrize(("ranks", "blame"), [(2, []), (3, [1])])
@pytest.mark.parametrize(
    ("struck", "elements", "rule"),
    [
        ("weight", 128, "replicas-diverged"),
        ("gradient", 4096, "replicas-diverged"),
        ("gradient", 128, "gradients-differ"),  # a sum of just the gradients marks them as replicas
    ],
)
def test_undeclared_replicas_that_part_before_they_were_seen_to_agree(
    findings, struck, elements, rule, ranks, blame
):
    def program(rank):
        flip = (np.arange(64) == 7).astype("f4") * (rank.number == 1)
        rank.weights["first.weight"] += flip * (struck == "weight")
        for number in range(3):
            rank.forward((number, rank.number))
            rank.backward(number)
            rank.collective("all_reduce", op="sum", elements=elements)
            own = [rank.local_gradients(number, each) for each in rank.world]
            rank.gradients = {n: np.mean([each[n] for each in own], axis=0) for n in own[0]}
            rank.gradients["first.weight"] += flip * ((struck, number) == ("gradient", 0))
            rank.update()

    (finding,) = findings(program, ranks)
    assert (finding.rule, finding.step, finding.blame) == (rule, 0, blame)
    assert finding.tensors == ["first.weight"]
    assert ("never had the same" in finding.message) == (struck == "weight")


def test_a_wrapper_that_leaves_the_weights_unequal_is_shown_once(findings):
    def program(rank):
        rank.weights = {name: weight + rank.number for name, weight in rank.weights.items()}
        under_ddp(averaged=True)(rank)

    (finding,) = findings(program, 2)
    assert "initialised differently" in finding.message
    assert lines(finding) == [5, 10]
