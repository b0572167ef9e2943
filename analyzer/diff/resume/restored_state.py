"""What a resumed run took over from the run that it continues, and what it began anew."""

from collections.abc import Iterator

from ranktrace._analyzer.compare.unsharded import RESOLUTION, gap, joint_distance
from ranktrace._analyzer.diff.layouts.global_batch import GlobalBatch, global_batch, mismatch
from ranktrace._analyzer.diff.layouts.step_view import RunScope
from ranktrace._analyzer.diff.resume.resume_point import ResumePoint
from ranktrace._analyzer.diff.sections import RestoredState
from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import has_stateful_optimizer, state_loads
from ranktrace._analyzer.training.data_loading import loader_passes
from ranktrace._analyzer.training.rng import rng_draws, rng_state_at
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._tracer.format.vocabulary import Kind, Role


def restoration(
    link: ResumePoint, earlier: RunScope, later: RunScope, limit: float
) -> list[RestoredState]:
    """Only what the earlier run had. `limit` is how far rounding may take an input."""
    a, b = earlier.ranks[0], later.ranks[0]
    following = a.steps[min(link.step + 1, a.step_count)]
    return [
        *_weights(link),
        *_optimizer(a.steps[link.step], later),
        *_scheduler(a, following, b),
        *_scaler(a, following, b),
        *_generators(link, earlier, later),
        *_data(link, earlier, later, limit),
    ]


def _weights(link: ResumePoint) -> Iterator[RestoredState]:
    if link.distance > RESOLUTION:
        names = [name for name, each in link.gaps.items() if each.is_certain]
        apart = percent(link.distance, estimate=True)
        yield RestoredState(
            "weights", False, f"{apart} from those that were saved, in {some_of(names)}"
        )
        return
    parted = {
        name: copies
        for name, copies in link.saved.wholes.items()
        if len(copies) > 1 and copies[0].pieces[0].is_declared
    }
    if not parted:
        yield RestoredState("weights", True, "as they were saved")
        return
    saver = f"rank {link.save.rank.number}" if link.save else "one rank"
    apart = percent(joint_distance(gap(a, b) for a, b, *_ in parted.values()), estimate=True)
    yield RestoredState(
        "weights",
        False,
        f"{saver} saved its own, which were not the other ranks': {some_of(list(parted))} "
        f"differed by {apart}",
    )


def _optimizer(saved: Step, later: RunScope) -> Iterator[RestoredState]:
    if not any(map(has_stateful_optimizer, saved.updates)):
        return
    stateful = {
        name
        for update in later.ranks[0].steps[0].updates
        if has_stateful_optimizer(update)
        for name in update.optimizers
    }
    empty = {
        rank.number: event.subject
        for rank in later.ranks
        for event in rank.steps[0].of_kind(Kind.OPTIMIZER)
        if event.subject in stateful and not event.details["states"]
    }
    if empty:
        where = f" on {span_of_ranks(empty)}" if len(empty) < len(later.ranks) else ""
        yield RestoredState("optimizer", False, f"{next(iter(empty.values()))} begins empty{where}")
    elif _loaded(later.ranks[0], "optimizer"):
        yield RestoredState("optimizer", True, "its state was loaded")
    else:
        yield RestoredState("optimizer", None, "no load of its state was seen")


def _scheduler(a: Rank, following: Step, b: Rank) -> Iterator[RestoredState]:
    before = between(a.of_kind(Kind.SCHEDULER_STEP), before=_update_in(following))
    if not before or (expected := before[-1].outcome.get("position")) is None:
        return
    steps = between(b.of_kind(Kind.SCHEDULER_STEP), before=_update_in(b.steps[0]))
    label = before[-1].subject
    positions = [e.outcome.get("position") for e in reversed(steps) if e.subject == label]
    positions += [e.details["position"] for e in b.of_kind(Kind.SCHEDULER) if e.subject == label]
    position, is_loaded = next(iter(positions), None), _loaded(b, "scheduler")
    due, rate = next(iter(before[-1].outcome["lr"]), None), b.steps[0].learning_rate
    # A schedule may be shifted by hand. A loaded optimizer has the right rate either way.
    is_shifted = due == rate != a.steps[0].learning_rate and not _loaded(b, "optimizer")
    # The earlier run may have ended between its save and the scheduler's step.
    is_ahead = is_loaded and not following.updates and position == expected + 1
    if position is None:
        yield RestoredState("scheduler", is_loaded or None, "it was not stepped after the resume")
    elif position == expected or is_shifted or is_ahead:
        yield RestoredState("scheduler", True, f"it goes on from position {expected:g}")
    else:
        yield RestoredState(
            "scheduler", False, f"it is at position {position:g}, and was at {expected:g}"
        )


def _scaler(a: Rank, following: Step, b: Rank) -> Iterator[RestoredState]:
    updates = between(a.of_kind(Kind.SCALER_UPDATE), before=_update_in(following))
    if not updates or (expected := updates[-1].value(Role.LOSS_SCALE)) is None:
        return
    scale = next((event.value(Role.LOSS_SCALE) for event in b.of_kind(Kind.SCALE_LOSS)), None)
    if scale is None:
        yield RestoredState("scaler", None, "the loss is no longer scaled")
    elif scale == expected or _loaded(b, "scaler"):
        yield RestoredState("scaler", True, f"the scale is {scale:g}")
    else:
        yield RestoredState("scaler", False, f"the scale is {scale:g}, and was {expected:g}")


def _generators(link: ResumePoint, earlier: RunScope, later: RunScope) -> Iterator[RestoredState]:
    if len(earlier.ranks) != len(later.ranks):
        pairs = [(earlier.ranks[0], later.ranks[0])]
    else:
        pairs = list(zip(earlier.ranks, later.ranks, strict=True))
    verdicts: dict[bool | None, dict[str, list[int]]] = {}
    for a, b in (pair for pair in pairs if link.step < pair[0].step_count):
        found = rng_draws(a, a.steps[link.step])
        for name in sorted({name for draw in found for name in draw.generators}):
            verdict = _goes_on(name, a, link.step, b)
            verdicts.setdefault(verdict, {}).setdefault(name, []).append(b.number)
    wording = {False: "does not go on", None: "may not go on", True: "goes on"}
    for verdict in [each for each in wording if each in verdicts][:1]:
        name, ranks = next(iter(verdicts[verdict].items()))
        where = f" on {span_of_ranks(ranks)}" if len(ranks) < len(pairs) else ""
        detail = f"{name}'s generator {wording[verdict]} from where it was{where}"
        yield RestoredState("rng", verdict, detail)


def _goes_on(name: str, a: Rank, step: int, b: Rank) -> bool | None:
    def states(events: list[Event], *roles: Role) -> list[int]:
        found = (rng_state_at(event, role).get(name) for event in events for role in roles)
        return [state for state in found if state is not None]

    due, begun = (
        states(s.training_forwards, Role.RNG_BEFORE) for s in (a.steps[step + 1], b.steps[0])
    )
    if due and begun:
        return due[0] == begun[0]
    both = (Role.RNG_BEFORE, Role.RNG_AFTER)
    last = states(a.steps[step].events, *both)[-1:] + states(a.steps[step + 1].events, *both)
    if set(last) & set(states(b.steps[0].events, *both)):
        return True
    seeds = [
        [e.details["seed"] for e in events if e.kind == Kind.SEED and e.subject == name][-1:]
        for events in (a.events, b.steps[0].events)
    ]
    # A saved state may be from after a last draw, and a new seed may come from the epoch.
    return False if seeds[0] == seeds[1] != [None] or not seeds[1] else None


def _data(
    link: ResumePoint, earlier: RunScope, later: RunScope, limit: float
) -> Iterator[RestoredState]:
    if not (begun := global_batch(later.view(0))):
        return

    def is_begun(batch: GlobalBatch | None) -> bool:
        return batch is not None and mismatch(batch, begun, limit) is None

    due = global_batch(earlier.view(link.step + 1)) if link.step + 1 < earlier.step_count else None
    starts_over = is_begun(global_batch(earlier.view(0)))
    again = "it begins again with the batch of step 0"
    if due:
        wrong = again if starts_over else f"its first batch is not that of step {link.step + 1}"
        yield RestoredState(
            "data", is_begun(due), "the next batch follows" if is_begun(due) else wrong
        )
    elif not starts_over:
        yield RestoredState("data", None, "the earlier run does not show which batch came next")
    else:
        yield RestoredState(
            "data", False if _may_not_start_over(earlier.ranks[0], link) else None, again
        )


def _may_not_start_over(rank: Rank, link: ResumePoint) -> bool:
    """It may where a pass has ended, over data that is not shuffled."""
    passes = [p for p in loader_passes(rank) if p.is_training and p.start.step <= link.step]
    if not passes:
        return False
    facts, last = passes[-1].start.details, passes[-1]
    used = [batch.event for batch in last.batches if batch.event.step <= link.step]
    samples = sum(event.outcome.get("samples", 0) for event in used)
    left = (facts.get("sampler_length") or 0) - samples
    is_midway = len(used) < len(last.batches) or left >= (facts["batch_size"] or left + 1)
    return bool(facts.get("shuffle")) or is_midway


def _update_in(step: Step) -> float:
    return step.updates[0].call.seq if step.updates else float("inf")


def _loaded(rank: Rank, of: str) -> bool:
    return bool(state_loads(rank, of, before=_update_in(rank.steps[0])))
