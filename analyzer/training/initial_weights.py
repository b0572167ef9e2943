"""Finds where a trained model is run or saved with the weights that it had before its training.

That is how a moving average shows which was never updated, if it is only a list of tensors: the
program copies it into the model, or saves it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ranktrace._analyzer.trace.events import Event, between, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.averages import moved_alike, share_followed, survives_rounding
from ranktrace._analyzer.training.weight_history import is_constant, weight_readings
from ranktrace._tracer.format.reading.reader import Reading
from ranktrace._tracer.format.vocabulary import Kind, Role

# After fewer updates, a return to the start is a dry run, a warm-up or an inner loop.
MIN_UPDATES = 5


@dataclass
class InitialWeightUses:
    """What a program does with a model's initial weights, once it has trained the model."""

    model: str
    first_step: int  # in which the model was first used
    hashes: dict[str, int]  # the initial one of each parameter that training changes

    runs: list[Event] = field(default_factory=list)  # its own forward passes that find them again
    saves: list[Event] = field(default_factory=list)  # that hold them
    # A pass that finds only these of them again, and an average in place of the others.
    left_behind: tuple[Event, list[str]] | None = None

    trained_runs: list[Event] = field(default_factory=list)  # that learn nothing, on other weights
    trained_saves: list[Event] = field(default_factory=list)  # that hold the latest update's
    was_run_before: bool = False  # they were evaluated before training, so they can be the best
    restarts: bool = False  # training begins from them again, as for each fold or task


def initial_weight_uses(rank: Rank) -> Iterator[InitialWeightUses]:
    """Yield the uses for each model whose initial weights are run or saved after its training."""
    readings_by_model: dict[str, list[tuple[Event, Reading]]] = {}
    for event, reading in weight_readings(rank):
        if event.kind != Kind.EXIT:
            readings_by_model.setdefault(reading.owner, []).append((event, reading))
    for model, readings in readings_by_model.items():
        event, first = readings[0]
        hashes = _initial_hashes(rank, first, event.step + MIN_UPDATES - 1)
        if not hashes:
            continue
        uses = InitialWeightUses(model, event.step, hashes)
        _add_runs(rank, uses, readings)
        _add_saves(rank, uses)
        if uses.runs or uses.saves or uses.left_behind:
            yield uses


def _add_runs(rank: Rank, uses: InitialWeightUses, readings: list[tuple[Event, Reading]]) -> None:
    _, first = readings[0]
    has_moved = False
    for event, reading in readings:
        if reading.digest.contents is not first.digest.contents:
            continue
        is_initial = reading.rollup == first.rollup
        is_late = event.step >= uses.first_step + MIN_UPDATES
        has_moved = has_moved or not is_initial
        if _learns(rank, event):
            # A lottery ticket has the initial biases, beside masked matrices.
            is_ticket = uses.left_behind is not None and uses.left_behind[0].step == event.step
            if (has_moved and is_initial) or (is_ticket and _has_any(reading, uses.hashes)):
                uses.restarts = True
        elif not has_moved:
            uses.was_run_before = True
        elif not is_initial:
            uses.trained_runs.append(event)
            if uses.runs and not _has_any(reading, _latest(rank, uses, event)):
                uses.runs.clear()  # an average that begins late has begun
            if is_late and uses.left_behind is None:
                names = _left_behind_by_average(rank, event, reading, first, uses.hashes)
                uses.left_behind = (event, names) if names else None
        elif is_late:
            uses.runs.append(event)


def _add_saves(rank: Rank, uses: InitialWeightUses) -> None:
    for save in rank.of_kind(Kind.SAVE_TENSORS):
        if save.step < uses.first_step + MIN_UPDATES:
            continue
        # A model that appears later may be a clone of a trained one, which is rightly saved.
        is_of_model = save.link is not None and save.link.subject == uses.model
        if uses.first_step > 0 and not is_of_model:
            continue
        saved = set(save.hashes(Role.SAVED).values())
        if saved.issuperset(uses.hashes.values()):
            uses.saves.append(save)
        else:  # an average that begins late has begun
            uses.saves = [earlier for earlier in uses.saves if earlier.stack != save.stack]
        # The best weights so far were copied at the last `state_dict()`.
        takes = between(rank.of_kind(Kind.TAKE_STATE), before=save.seq)
        for event in [save, *takes[-1:]]:
            latest = _latest(rank, uses, event)
            if latest and saved.issuperset(latest.values()):
                uses.trained_saves.append(save)
                break


def _latest(rank: Rank, uses: InitialWeightUses, event: Event) -> dict[str, int]:
    """Return the hashes of the changing weights, as the step before an event has left them."""
    updated = updated_hashes(rank, uses.model, event.step - 1)
    return {name: value for name, value in updated.items() if name in uses.hashes}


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
    left_behind = []
    for name in names:
        if name not in others and survives_rounding(start[name], trained[first.owner, name], share):
            left_behind.append(name)
    return left_behind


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
