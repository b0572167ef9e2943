"""Finds where a trained model is run or saved with the weights that it had before its training.

That is how a moving average shows which was never updated, if it is only a list of tensors: the
program copies it into the model, or saves it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.trace.events import Event, between, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.averages import moved_alike, share_followed, survives_rounding
from ranktrace._analyzer.training.weight_history import is_constant, weight_readings
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

# After fewer updates, a return to the start is a dry run, a warm-up or an inner loop.
MIN_UPDATES = 5


class InitialWeightUses(NamedTuple):
    """What a program does with a model's initial weights, once it has trained the model."""

    model: str
    names: list[str]  # of the parameters that training changed
    runs: list[Event]  # forward passes of the model itself that find them again
    saves: list[Event]  # saves that hold them
    left_behind: tuple[Event, list[str]] | None  # a pass that finds them in an average's part
    trained_runs: list[Event]  # forward passes that learn nothing, with other weights
    trained_saves: list[Event]  # saves that hold the weights of the latest update
    was_run_before: bool  # they were evaluated before the training, so they can be the best
    restarts: bool  # training begins from them again, as for each fold or task


def initial_weight_uses(rank: Rank) -> Iterator[InitialWeightUses]:
    """Yield the uses for each model whose initial weights are run or saved after its training."""
    readings_by_model: dict[str, list[tuple[Event, Reading]]] = {}
    for event, reading in weight_readings(rank):
        if event.kind != Kind.EXIT:
            readings_by_model.setdefault(reading.owner, []).append((event, reading))
    for model, readings in readings_by_model.items():
        uses = _uses_of(rank, model, readings)
        if uses and (uses.runs or uses.saves or uses.left_behind):
            yield uses


def _uses_of(
    rank: Rank, model: str, readings: list[tuple[Event, Reading]]
) -> InitialWeightUses | None:
    first_event, first = readings[0]
    trained_from = first_event.step + MIN_UPDATES
    initial = _initial_hashes(rank, first, trained_from - 1)
    if not initial:
        return None

    runs, trained_runs = [], []
    left_behind = None
    was_run_before = restarts = has_moved = False
    for event, reading in readings:
        if reading.digest.contents is not first.digest.contents:
            continue
        is_initial = reading.rollup == first.rollup
        learns = _learns(rank, event)
        has_moved = has_moved or not is_initial
        if not has_moved:
            was_run_before = was_run_before or not learns
        elif is_initial and learns:
            restarts = True
        elif is_initial and event.step >= trained_from:
            runs.append(event)
        elif not is_initial and not learns:
            trained_runs.append(event)
            if runs and not _has_any(reading, _moved(rank, model, event.step - 1, initial)):
                runs = []  # an average that begins late has begun
            if left_behind is None and event.step >= trained_from:
                names = _left_behind_by_average(rank, event, reading, first, initial)
                left_behind = (event, names) if names else None
        elif left_behind and event.step == left_behind[0].step and _has_any(reading, initial):
            restarts = True  # as a lottery ticket does, whose biases are not masked

    saves: list[Event] = []
    trained_saves: list[Event] = []
    for save in rank.of_kind(Kind.SAVE_TENSORS):
        if save.step < trained_from:
            continue
        saved = set(save.hashes(Role.SAVED).values())
        if saved.issuperset(initial.values()):
            saves.append(save)
        else:
            saves = [earlier for earlier in saves if earlier.stack != save.stack]
        # The best weights so far were copied at the last `state_dict()`.
        takes = between(rank.of_kind(Kind.TAKE_STATE), before=save.seq)
        for event in [save, *takes[-1:]]:
            latest = updated_hashes(rank, model, event.step - 1)
            if latest and all(latest.get(name) in saved for name in initial):
                trained_saves.append(save)
                break
    return InitialWeightUses(
        model,
        list(initial),
        runs,
        saves,
        left_behind,
        trained_runs,
        trained_saves,
        was_run_before,
        restarts,
    )


def _moved(rank: Rank, model: str, step: int, initial: dict[str, int]) -> dict[str, int]:
    """Return the hashes that a step has left to those weights which training changes."""
    updated = updated_hashes(rank, model, step)
    return {name: value for name, value in updated.items() if name in initial}


def _has_any(reading: Reading, hashes: dict[str, int]) -> bool:
    return not set(hashes.values()).isdisjoint(reading.digest.hashes.tolist())


def _left_behind_by_average(
    rank: Rank, event: Event, reading: Reading, first: Reading, initial: dict[str, int]
) -> list[str]:
    """Return the weights that are initial again, if all the others are an average of their past."""
    updates = rank.steps[event.step - 1].updates
    if not updates or not _has_any(reading, initial):
        return []
    trained = updates[-1].outermost_step.tensors(Role.UPDATED_WEIGHT, first.owner)
    start, found = first.tensors(), reading.tensors()
    names = [name for name in initial if (first.owner, name) in trained]
    others = [name for name in names if found[name].hash != initial[name]]
    ours = [found[name] for name in others]
    theirs = [trained[first.owner, name] for name in others]
    if any(one.hash == other.hash for one, other in zip(ours, theirs, strict=True)):
        return []  # only some layers were put back, on purpose
    starts = [start[name] for name in others]
    if not moved_alike(starts, ours, theirs):
        return []
    share = share_followed(starts, ours, theirs) / event.step
    return [
        name
        for name in names
        if name not in others and survives_rounding(start[name], trained[first.owner, name], share)
    ]


def _learns(rank: Rank, event: Event) -> bool:
    """Return whether a reading of weights is that of a pass whose step ends in training."""
    if event.step >= rank.step_count:
        return False
    return not is_kind(event, Kind.FORWARD) or event.details["grad"]


def _initial_hashes(rank: Rank, first: Reading, step: int) -> dict[str, int]:
    """Return the first hash of each parameter that an update in `step` has left different."""
    updated = updated_hashes(rank, first.owner, step)
    if not updated:
        return {}
    initial = {}
    for name, tensor in first.tensors().items():
        if updated.get(name, tensor.hash) != tensor.hash and not is_constant(tensor):
            initial[name] = tensor.hash
    return initial


def updated_hashes(rank: Rank, model: str, step: int) -> dict[str, int]:
    """Return the hash of each of a model's weights that the updates of a step have left."""
    hashes = {}
    if 0 <= step < rank.step_count:
        for update in rank.steps[step].updates:
            for (owner, name), value in update.outermost_step.hashes(Role.UPDATED_WEIGHT).items():
                if owner == model:
                    hashes[name] = value
    return hashes
