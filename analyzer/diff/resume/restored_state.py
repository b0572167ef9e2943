"""Checks what a resumed run took over from the run that it continues, and what it began anew.

Each check returns None if the earlier run had no such state.
"""

import math
from collections.abc import Sequence
from itertools import product

from ranktrace._analyzer.compare.tolerance import SKETCH_RESOLUTION
from ranktrace._analyzer.compare.unsharded import joint_distance, tensor_gap
from ranktrace._analyzer.diff.layouts.global_batch import GlobalBatch, batch_mismatch, global_batch
from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.resume.resume_point import ResumePoint
from ranktrace._analyzer.diff.sections import RestoredState
from ranktrace._analyzer.trace.events import Event, KindDetails, KindOutcome, between, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import has_stateful_optimizer, state_loads
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._analyzer.training.rng import rng_draws, rng_state_at
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Role

# By whether a generator was restored, the worst first.
_GENERATOR_VERBS = {False: "does not go on", None: "may not go on", True: "goes on"}


def check_restored_state(
    point: ResumePoint, earlier: RunScope, later: RunScope, limit: float
) -> list[RestoredState]:
    """Check each part of a checkpoint. `limit` is how far rounding may take an input."""
    saver, resumer = earlier.ranks[0], later.ranks[0]
    next_step = saver.steps[min(point.step + 1, saver.step_count)]
    states = [
        _check_weights(point),
        _check_optimizer(saver.steps[point.step], later),
        _check_scheduler(saver, next_step, resumer),
        _check_scaler(saver, next_step, resumer),
        _check_generators(point.step, earlier, later),
        _check_data(point.step, earlier, later, limit),
    ]
    return [state for state in states if state]


def _check_weights(point: ResumePoint) -> RestoredState:
    if point.distance > SKETCH_RESOLUTION:
        names = [name for name, gap in point.gaps.items() if gap.bits_differ]
        apart = percent(point.distance, estimate=True)
        detail = f"{apart} from those that were saved, in {some_of(names)}"
        return RestoredState("weights", False, detail)

    # If replicas disagreed at the save, the checkpoint holds only one rank's weights.
    between_replicas = {}
    for name, versions in point.saved.versions.items():
        if len(versions) > 1 and versions[0].first_shard.is_declared:
            between_replicas[name] = tensor_gap(versions[0], versions[1])
    if not between_replicas:
        return RestoredState("weights", True, "as they were saved")
    saver = f"rank {point.save.rank.number}" if point.save else "one rank"
    apart = percent(joint_distance(between_replicas.values()), estimate=True)
    detail = (
        f"{saver} saved its own, which were not the other ranks': "
        f"{some_of(list(between_replicas))} differed by {apart}"
    )
    return RestoredState("weights", False, detail)


def _check_optimizer(saved_step: Step, later: RunScope) -> RestoredState | None:
    if not any(has_stateful_optimizer(update) for update in saved_step.updates):
        return None
    stateful: set[str] = set()
    for update in later.ranks[0].steps[0].updates:
        if has_stateful_optimizer(update):
            stateful.update(update.optimizers)
    empty_by_rank = {}
    for rank in later.ranks:
        for optimizer in rank.steps[0].of_kind(Kind.OPTIMIZER):
            if optimizer.subject in stateful and not optimizer.details["states"]:
                empty_by_rank[rank.number] = optimizer.subject

    if empty_by_rank:
        where = _on_ranks(list(empty_by_rank), len(later.ranks))
        name = empty_by_rank[min(empty_by_rank)]
        return RestoredState("optimizer", False, f"{name} begins empty{where}")
    if _was_loaded(later.ranks[0], "optimizer"):
        return RestoredState("optimizer", True, "its state was loaded")
    return RestoredState("optimizer", None, "no load of its state was seen")


def _check_scheduler(saver: Rank, next_step: Step, resumer: Rank) -> RestoredState | None:
    advances = _before_update(saver, Kind.SCHEDULER_STEP, next_step)
    if not advances:
        return None
    last = advances[-1]
    expected = last.outcome.get("position")
    if expected is None:
        return None
    position = _scheduler_position(resumer, last.subject)
    is_loaded = _was_loaded(resumer, "scheduler")
    if position is None:
        return RestoredState("scheduler", is_loaded or None, "it was not stepped after the resume")

    # A schedule may be shifted by hand. A loaded optimizer has the right rate either way.
    due_rates = last.outcome["lr"]
    rate = resumer.steps[0].learning_rate
    has_due_rate = rate == (due_rates[0] if due_rates else None)
    is_past_start = rate != saver.steps[0].learning_rate
    is_shifted = has_due_rate and is_past_start and not _was_loaded(resumer, "optimizer")
    # The earlier run may have ended between its save and the scheduler's step.
    is_one_ahead = is_loaded and not next_step.updates and position == expected + 1
    if position == expected or is_shifted or is_one_ahead:
        return RestoredState("scheduler", True, f"it goes on from position {expected:g}")
    detail = f"it is at position {position:g}, and was at {expected:g}"
    return RestoredState("scheduler", False, detail)


def _scheduler_position(rank: Rank, label: str) -> float | None:
    """Return the position of a scheduler at the rank's first update."""
    advances = _before_update(rank, Kind.SCHEDULER_STEP, rank.steps[0])
    positions = [e.outcome.get("position") for e in reversed(advances) if e.subject == label]
    positions += [e.details["position"] for e in rank.of_kind(Kind.SCHEDULER) if e.subject == label]
    return positions[0] if positions else None


def _check_scaler(saver: Rank, next_step: Step, resumer: Rank) -> RestoredState | None:
    updates = _before_update(saver, Kind.SCALER_UPDATE, next_step)
    expected = updates[-1].value(Role.LOSS_SCALE) if updates else None
    if expected is None:
        return None
    scalings = resumer.of_kind(Kind.SCALE_LOSS)
    scale = scalings[0].value(Role.LOSS_SCALE) if scalings else None
    if scale is None:
        return RestoredState("scaler", None, "the loss is no longer scaled")
    if scale == expected or _was_loaded(resumer, "scaler"):
        return RestoredState("scaler", True, f"the scale is {scale:g}")
    return RestoredState("scaler", False, f"the scale is {scale:g}, and was {expected:g}")


def _check_generators(step: int, earlier: RunScope, later: RunScope) -> RestoredState | None:
    """Check the generators that the saved step drew from, and report the one that fares worst."""
    if len(earlier.ranks) == len(later.ranks):
        pairs = list(zip(earlier.ranks, later.ranks, strict=True))
    else:
        pairs = [(earlier.ranks[0], later.ranks[0])]
    ranks_by_verdict: dict[bool | None, dict[str, list[int]]] = {}  # and then by generator
    for saver, resumer in pairs:
        if step >= saver.step_count:
            continue
        drawn: set[str] = set()
        for draw in rng_draws(saver, saver.steps[step]):
            drawn.update(draw.generators)
        for name in sorted(drawn):
            verdict = _generator_goes_on(name, saver, step, resumer)
            ranks_by_verdict.setdefault(verdict, {}).setdefault(name, []).append(resumer.number)

    for verdict, verb in _GENERATOR_VERBS.items():
        if verdict in ranks_by_verdict:
            name, ranks = next(iter(ranks_by_verdict[verdict].items()))
            detail = f"{name}'s generator {verb} from where it was{_on_ranks(ranks, len(pairs))}"
            return RestoredState("rng", verdict, detail)
    return None


def _generator_goes_on(name: str, saver: Rank, step: int, resumer: Rank) -> bool | None:
    """Whether a generator continues from its state after `step`. None if the traces cannot tell."""
    next_step, first_step = saver.steps[step + 1], resumer.steps[0]
    due = _rng_states(name, next_step.training_forwards, Role.RNG_BEFORE)
    actual = _rng_states(name, first_step.training_forwards, Role.RNG_BEFORE)
    if due and actual:
        return due[0] == actual[0]

    roles = (Role.RNG_BEFORE, Role.RNG_AFTER)
    around_save = _rng_states(name, saver.steps[step].events, *roles)[-1:]
    around_save += _rng_states(name, next_step.events, *roles)
    if set(around_save) & set(_rng_states(name, first_step.events, *roles)):
        return True

    # A saved state may be from after a last draw, and a new seed may come from the epoch. So it is
    # certainly not restored only if it is never seeded, or is seeded as before.
    new_seeds = _seeds(name, first_step.events)
    if not new_seeds:
        return False
    old_seeds = _seeds(name, saver.events)
    if old_seeds and new_seeds[-1] is not None and new_seeds[-1] == old_seeds[-1]:
        return False
    return None


def _rng_states(name: str, events: Sequence[Event], *roles: Role) -> list[int]:
    states = [rng_state_at(event, role).get(name) for event, role in product(events, roles)]
    return [state for state in states if state is not None]


def _seeds(name: str, events: Sequence[Event]) -> list[int | None]:
    return [e.details["seed"] for e in events if is_kind(e, Kind.SEED) and e.subject == name]


def _check_data(
    step: int, earlier: RunScope, later: RunScope, limit: float
) -> RestoredState | None:
    first_batch = global_batch(later.view(0))
    if first_batch is None:
        return None

    def is_first_batch(batch: GlobalBatch | None) -> bool:
        return batch is not None and batch_mismatch(batch, first_batch, limit) is None

    due = global_batch(earlier.view(step + 1)) if step + 1 < earlier.step_count else None
    if is_first_batch(due):
        return RestoredState("data", True, "the next batch follows")
    if is_first_batch(global_batch(earlier.view(0))):
        is_wrong = due is not None or _must_not_start_over(earlier.ranks[0], step)
        detail = "it begins again with the batch of step 0"
        return RestoredState("data", False if is_wrong else None, detail)
    if due:
        return RestoredState("data", False, f"its first batch is not that of step {step + 1}")
    return RestoredState("data", None, "the earlier run does not show which batch came next")


def _must_not_start_over(rank: Rank, step: int) -> bool:
    """The first batch rightly comes again only after a whole epoch of data that is not shuffled."""
    passes = [each for each in loader_passes(rank) if each.is_training and each.start.step <= step]
    if not passes:
        return False
    current = passes[-1]
    loader = current.start.details
    used = [batch.event for batch in current.batches if batch.event.step <= step]
    if loader.get("shuffle") or len(used) < len(current.batches):
        return True
    samples_used = sum(event.outcome.get("samples", 0) for event in used)
    samples_left = (loader.get("sampler_length") or 0) - samples_used
    batch_size = loader["batch_size"]
    return bool(batch_size and samples_left >= batch_size)


def _first_update_seq(step: Step) -> float:
    return step.updates[0].call.seq if step.updates else math.inf


def _before_update(
    rank: Rank, kind: Kind[KindDetails, KindOutcome], step: Step
) -> Sequence[Event[KindDetails, KindOutcome]]:
    """Return all of a rank's events of one kind that come before the update of a step."""
    return between(rank.of_kind(kind), before=_first_update_seq(step))


def _was_loaded(rank: Rank, what: str) -> bool:
    return bool(state_loads(rank, what, before=_first_update_seq(rank.steps[0])))


def _on_ranks(ranks: list[int], total: int) -> str:
    return f" on {span_of_ranks(ranks)}" if len(ranks) < total else ""
