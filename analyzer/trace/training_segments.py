"""Finds where a new model with a new optimizer starts to train: a fold, a trial or a phase.

The steps from there on are a *segment* of the run. Rules that follow a trend, such as a loss
spike, start afresh in each.
"""

from collections.abc import Sequence

from ranktrace._analyzer.trace.event_lookup import EventLookup
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


def first_updates_of_segments(updates: Sequence[Update], lookup: EventLookup) -> list[Update]:
    """Return the updates that train a new model, once all earlier optimizers are out of use.

    The first update of all is not among them.
    """
    last_use: dict[str, int] = {}
    for index, update in enumerate(updates):
        last_use.update(dict.fromkeys(update.optimizers, index))

    firsts = []
    in_use_until = 0  # the last update by any optimizer so far
    latest_by_model: dict[str, Update] = {}
    for index, update in enumerate(updates):
        if index > in_use_until and not _continues_a_model(update, latest_by_model, lookup):
            firsts.append(update)
        in_use_until = max(in_use_until, *(last_use[name] for name in update.optimizers))
        latest_by_model.update(dict.fromkeys(_models_of(update), update))
    return firsts


def _models_of(update: Update) -> set[str]:
    return {reading.owner for reading in update.outermost_step.readings_of(Role.UPDATED_WEIGHT)}


def _continues_a_model(
    update: Update, latest_by_model: dict[str, Update], lookup: EventLookup
) -> bool:
    """Return whether a new optimizer takes up a model where another left it.

    A model that was initialised again, as between folds, counts as a new one. So does a trained
    encoder with a new head.
    """
    models = _models_of(update)
    # Tensors of no model are named after their optimizer, so they always look new.
    new_models = models - update.optimizers - latest_by_model.keys()
    if new_models:
        return False
    for model in models & latest_by_model.keys():
        if _kept_its_weights(model, latest_by_model[model], update, lookup):
            return True
    return False


def _kept_its_weights(model: str, earlier: Update, later: Update, lookup: EventLookup) -> bool:
    """Return whether some trained weight is as `earlier` left it, or the trace cannot tell."""
    left = earlier.weights("hash")
    found: dict[TensorKey, int] = {}  # as the first training forward pass afterwards saw them
    for forward in lookup.between(Kind.FORWARD, earlier.call.last_seq, later.call.last_seq):
        if forward.details["grad"]:
            found = forward.hashes(Role.WEIGHT) | found
    trained = earlier.gradients("hash") or left  # an optimizer may hold frozen weights too
    common = [key for key in left if key[0] == model and key in found and key in trained]
    return not common or any(left[key] == found[key] for key in common)
