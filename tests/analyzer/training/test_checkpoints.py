"""The life of a checkpoint, on real torch."""

from ranktrace._analyzer.training.checkpoints import (
    live_state_uses,
    saves_optimizer_after,
    weight_loads,
)


def test_a_load_knows_where_its_weights_came_from_and_what_goes_on_with_them(rank_of):
    (load,) = weight_loads(rank_of("resumes"))
    assert load.file.details["path"].endswith("checkpoint.pt")
    assert load.saved_after.update.step == 1
    assert load.next_update.update.step == 3
    assert load.new_optimizer.subject == "Adam#2"
    assert load.covers(load.next_update.update)
    assert load.use_without_training is None


def test_a_missing_key_is_not_restored(rank_of):
    (load,) = weight_loads(rank_of("resumes"))
    assert (load.missing, load.unexpected) == (["3.bias"], [])
    assert list(load.restored) == ["0.weight", "0.bias", "1.weight", "1.bias", "3.weight"]
    assert not load.is_followed_up


def test_whether_the_optimizer_is_saved_after_an_update(rank_of):
    rank = rank_of("resumes")
    saved = [saves_optimizer_after(rank, update.call) for update in rank.updates]
    assert saved == [True, True, False, False, False]


def test_a_copy_brings_back_earlier_weights(rank_of):
    rank = rank_of("goes_back_to_a_copy")
    (load,) = weight_loads(rank)
    assert load.saved_after.update.step == 0
    assert load.use_without_training.step == rank.step_count
    assert list(live_state_uses(rank)) == []


def test_a_state_that_is_no_copy_follows_the_updates(rank_of):
    rank = rank_of("goes_back_to_a_reference")
    (use,) = live_state_uses(rank)
    assert use.is_load
    assert [effect.update.step for effect in use.updates_between(rank)] == [1, 2]
