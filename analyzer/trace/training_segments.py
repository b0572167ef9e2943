"""Finds where a new model with a new optimizer starts to train: a fold, a trial or a phase."""

from collections.abc import Sequence

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def first_updates_of_segments(updates: Sequence[Update], lookup: EventLookup) -> list[Update]:
    """The updates that share no optimizer with any earlier one, and train a new model.

    The first update of all is not among them.
    """
    last_use: dict[str, int] = {}
    for index, update in enumerate(updates):
        last_use.update(dict.fromkeys(update.optimizers, index))

    firsts = []
    in_use_until = 0
    latest_by_model: dict[str, Update] = {}
    for index, update in enumerate(updates):
        if index > in_use_until and not _goes_on_training(update, latest_by_model, lookup):
            firsts.append(update)
        in_use_until = max(in_use_until, *(last_use[name] for name in update.optimizers))
        latest_by_model.update(dict.fromkeys(_models_of(update), update))
    return firsts


def _models_of(update: Update) -> set[str]:
    return {reading.owner for reading in update.outermost_step.readings_of(Role.UPDATED_WEIGHT)}


def _goes_on_training(
    update: Update, latest_by_model: dict[str, Update], lookup: EventLookup
) -> bool:
    """Whether a new optimizer takes up a model where another left it.

    A model that was initialised again, as between folds, counts as a new one. So does a trained
    encoder with a new head.
    """
    # Tensors of no model are named after their optimizer, so they always look new.
    if _models_of(update) - update.optimizers - latest_by_model.keys():
        return False
    for model in _models_of(update) & latest_by_model.keys():
        earlier = latest_by_model[model]
        left = earlier.weights("hash")
        found: dict[TensorKey, int] = {}
        for forward in lookup.between(Kind.FORWARD, earlier.call.last_seq, update.call.last_seq):
            if forward.details["grad"]:
                found = forward.hashes(Role.WEIGHT) | found
        trained = earlier.gradients("hash") or left  # an optimizer may hold frozen weights too
        common = [key for key in left if key[0] == model and key in found and key in trained]
        if not common or any(left[key] == found[key] for key in common):
            return True
    return False
