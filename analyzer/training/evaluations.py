"""Finds where a trained model is evaluated on held-out data, whatever mode it is in.

`model.eval()` cannot be the sign of an evaluation, since forgetting it is the fault to be found.
The sign is the data: a loader that is not trained on, or fixed inputs that are never learned from.
"""

from collections.abc import Callable
from itertools import chain

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import LoaderPass, loader_passes, training_passes
from ranktrace._analyzer.training.forward_passes import (
    ForwardPass,
    forward_passes,
    forward_passes_in,
)
from ranktrace._analyzer.training.update_effects import trained_models, trained_models_by_segment
from ranktrace._tracer.format.vocabulary import Role

# An input that is run this often within one step is being sampled, as in Monte Carlo dropout.
_MIN_MONTE_CARLO_SAMPLES = 3
# A held-out loader is compared with this many training loaders. Some programs make one per epoch.
_MAX_TRAINING_LOADERS = 4

ForwardFilter = Callable[[ForwardPass], bool]


def first_evaluation(rank: Rank, where: ForwardFilter) -> ForwardPass | None:
    """Return the first forward pass of the earliest held-out evaluation for which `where` holds.

    Passes over the training data, Monte Carlo dropout and recalibrations are no evaluations.
    """
    candidates = [_first_on_a_loader(rank, where), _first_on_fixed_inputs(rank, where)]
    found = [forward for forward in candidates if forward]
    return min(found, key=lambda forward: forward.event.seq, default=None)


def is_monte_carlo_dropout(rank: Rank, first: ForwardPass) -> bool:
    """Return whether the rest of the step runs this input several times, to sample the dropout."""
    if first.norm_layers_in_train_mode:
        return False
    data = first.data_hashes
    samples = sum(forward.data_hashes == data for forward in _calls_from(rank, first))
    return samples >= _MIN_MONTE_CARLO_SAMPLES


def is_recalibration(rank: Rank, first: ForwardPass) -> bool:
    """Return whether a forward pass is meant to recompute the normalisation statistics.

    The signs are that the statistics were reset, are plain averages, or are used in eval mode
    before training goes on.
    """
    if not first.norm_layers_in_train_mode:
        return False
    if first.averages_statistics or _has_reset_statistics(first):
        return True
    return any(not forward.in_train_mode for forward in _calls_from(rank, first))


def _first_on_a_loader(rank: Rank, where: ForwardFilter) -> ForwardPass | None:
    trained = trained_models(rank)
    training = {loader_pass.loader: loader_pass for loader_pass in training_passes(rank)}
    compared = list(training.values())[:_MAX_TRAINING_LOADERS]
    starts = {(loader_pass.loader, loader_pass.start.step) for loader_pass in loader_passes(rank)}
    judged = set()
    for loader_pass in loader_passes(rank):
        loader = loader_pass.loader
        step = loader_pass.start.step
        if loader in training or (loader, step) in judged:
            continue
        first = _first_forward_of(loader_pass, trained)
        if first is None or not where(first):
            continue
        # With gradients on, a loader that is run through in every step may be part of the loss.
        if first.grad_enabled and (step == 0 or (loader, step - 1) in starts):
            continue
        judged.add((loader, step))
        is_after_training = step == rank.step_count
        if any(_has_same_data(loader_pass, other, is_after_training) for other in compared):
            continue
        if not is_monte_carlo_dropout(rank, first) and not is_recalibration(rank, first):
            return first
    return None


def _first_forward_of(loader_pass: LoaderPass, models: set[str]) -> ForwardPass | None:
    for batch in loader_pass.batches:
        for forward in batch.forwards:
            if forward.subject in models:
                return ForwardPass(forward)
    return None


def _has_same_data(one: LoaderPass, other: LoaderPass, is_after_training: bool) -> bool:
    if one.dataset_number is not None and other.dataset_number is not None:
        if one.dataset_number == other.dataset_number:
            return True
        # Another object of the same size is usually held out. After training it may be the
        # training data again, for a recalibration.
        if not is_after_training:
            return False
    return one.start.details["length"] is not None and one.has_similar_dataset(other)


def _first_on_fixed_inputs(rank: Rank, where: ForwardFilter) -> ForwardPass | None:
    """Find inputs that are never learned from, and that a model gets in two steps under no_grad.

    Rollouts and targets get new inputs in each step. Only a model that is trained alone counts,
    since a GAN samples from a fixed input.
    """
    models = _models_trained_alone(rank)
    if not models:
        return None
    learned_from: set[int] = set()
    candidates_by_step: dict[int, list[ForwardPass]] = {}
    for forward in forward_passes(rank):
        if forward.model not in models:
            continue
        if forward.grad_enabled:
            learned_from.update(forward.data_hashes)
        elif where(forward):
            candidates_by_step.setdefault(forward.event.step, []).append(forward)

    fed_by_loaders = _fed_by_untrained_batches(rank)
    first_use: dict[tuple[str, tuple[int, ...]], ForwardPass] = {}
    for forwards in candidates_by_step.values():
        inputs = tuple(chain.from_iterable(forward.data_hashes for forward in forwards))
        if not inputs or not learned_from.isdisjoint(inputs):
            continue
        if any(forward.event in fed_by_loaders for forward in forwards):
            continue
        first = first_use.setdefault((forwards[0].model, inputs), forwards[0])
        if first is forwards[0] or first.event.step == 0 or not _has_several_rows(first):
            continue
        if not is_monte_carlo_dropout(rank, first) and not is_recalibration(rank, first):
            return first
    return None


def _models_trained_alone(rank: Rank) -> set[str]:
    """Return the models that are the only trained one of some segment."""
    alone: set[str] = set()
    for models in trained_models_by_segment(rank).values():
        if len(models) == 1:
            alone |= models
    return alone


def _fed_by_untrained_batches(rank: Rank) -> set[Event]:
    """Return the first forward pass after each batch that is not trained on.

    Only the first counts, since passes on other data are still listed under a loader's last batch.
    """
    forwards = set()
    for loader_pass in loader_passes(rank):
        for batch in loader_pass.batches:
            if batch.forwards and not batch.is_trained_on:
                forwards.add(batch.forwards[0])
    return forwards


def _has_several_rows(forward: ForwardPass) -> bool:
    """Return whether the input is a batch, unlike the first observation of an episode."""
    # A model that is given strings has a row of output for each.
    tensors = forward.event.tensors(Role.INPUT) or forward.event.tensors(Role.OUTPUT)
    shapes = [tensor.layout["shape"] for tensor in tensors.values()]
    return any(len(shape) > 1 and shape[0] > 1 for shape in shapes)


def _has_reset_statistics(forward: ForwardPass) -> bool:
    """Return whether all running means are zero, although training has begun."""
    norms = forward.event.column(Role.BUFFER, "norm")
    means = [norm for (_, name), norm in norms.items() if name.endswith("running_mean")]
    return forward.event.step > 0 and bool(means) and not any(means)


def _calls_from(rank: Rank, first: ForwardPass) -> list[ForwardPass]:
    """Return a forward pass, and the later ones of the same model in its step."""
    calls = []
    for forward in forward_passes_in(rank.steps[first.event.step]):
        if forward.model == first.model and forward.event.seq >= first.event.seq:
            calls.append(forward)
    return calls
