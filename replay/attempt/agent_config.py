"""Works out from the recording what one rank's agent must do in an attempt."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from ranktrace._analyzer.trace.events import Event, LoaderPassEvent, is_kind
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.wrapper_names import names_wrappers
from ranktrace._replay.mailbox import (
    AgentConfig,
    EventOrdinal,
    ForwardShapes,
    LoaderPosition,
    SnapshotRoute,
    WatchOptions,
)
from ranktrace._replay.planning.estimates import warm_up_steps
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import RankSnapshot, ReplayStart, seconds_allowed
from ranktrace._replay.result import ReplayMethod
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role, forward_key, loader_key

# The recorder's count of steps may go up before a step's last update.
_SPARE_STEPS = 1
# A script may change torch's settings in every step, and only the latest changes matter.
_MAX_SETTINGS_EVENTS = 64


class _PassBatches(NamedTuple):
    """One iteration over a DataLoader, with the batches that it gave before the snapshot."""

    event: LoaderPassEvent
    batches: list[Event]


def make_agent_config(
    plan: ReplayPlan, start: ReplayStart, rank: Rank, watch: WatchOptions
) -> AgentConfig:
    """Return the configuration that takes a rank from `start` to the end of the plan's step."""
    skipped_until = start.last_skipped_seq(rank.number)
    last_call = plan.last_calls.get(rank.number)
    end = None
    last_step = 0
    if last_call:
        end = _ordinal_of(rank, last_call, skipped_until)
        last_step = max(last_call.step, last_call.predicted_step)

    begin = None
    previous_call = rank.steps[min(plan.step, rank.step_count) - 1].last if plan.step else None
    if previous_call and previous_call.last_seq > skipped_until:
        begin = _ordinal_of(rank, previous_call, skipped_until)

    route = _snapshot_route(plan, start, rank) if start.snapshots else None
    settings_events = rank.of_kind(Kind.SETTINGS)
    # A script whose source has changed keeps its own seeds and settings.
    runs_changed_source = plan.changed_sources and not plan.is_as_recorded
    return AgentConfig(
        end=end,
        last_step=last_step + 1 + _SPARE_STEPS,
        pauses=plan.step < rank.step_count,
        begin=begin,
        shortcut=route,
        watch=watch,
        is_grouped=rank.is_grouped,
        is_of_first_release=names_wrappers(rank),
        seeds={} if runs_changed_source else _seeds_before_training(rank),
        threads=settings_events[0].details.get("threads") if settings_events else None,
        settings={} if runs_changed_source else _settings_by_step(rank, route, plan.step),
    )


def _ordinal_of(rank: Rank, call: Event, skipped_until: int) -> EventOrdinal:
    """Name the end of a call by counting those of its kind that the replay makes up to it."""
    finished = [each for each in rank.of_kind(Kind(call.kind)) if each.end_seq is not None]
    count = sum(skipped_until < each.last_seq <= call.last_seq for each in finished)
    return EventOrdinal(call.kind, Phase.INSTANT if call.is_instant else Phase.END, count)


def _snapshot_route(plan: ReplayPlan, start: ReplayStart, rank: Rank) -> SnapshotRoute:
    snapshot = start.snapshots[rank.number]
    step = snapshot.predicted_step
    warm_up = min(warm_up_steps(rank, snapshot.seq), step)
    path = str(snapshot.path.absolute())
    route = SnapshotRoute(start.method, path, step, warm_up, snapshot.checkpoint)
    if start.method == ReplayMethod.DRY_STEPS:
        # The count jumps over a step whose gradients were dropped, which dry steps cannot notice.
        jumped = set(range(step)) - {event.predicted_step for event in rank.events}
        return replace(
            route,
            shapes=_changed_shapes(rank, warm_up, step),
            passed_over=sorted(jumped),
            seconds_allowed=seconds_allowed(plan),
        )
    rates = _learning_rates(rank, snapshot, plan.last_calls.get(rank.number))
    return replace(route, passes=_loader_positions(rank, snapshot, warm_up), rates=rates)


def _learning_rates(rank: Rank, snapshot: RankSnapshot, last_call: Event | None) -> list[list[Any]]:
    """Return each parameter group's learning rate, for each update that is replayed."""
    last_seq = last_call.last_seq if last_call else math.inf
    rates = []
    for call in rank.of_kind(Kind.OPTIMIZER_STEP):
        if snapshot.seq < call.seq <= last_seq and not call.details["wrapper"]:
            rates.append([group.get("lr") for group in call.details["groups"]])
    return rates


def _changed_shapes(rank: Rank, warm_up: int, until_step: int) -> dict[str, ForwardShapes]:
    """Return the shapes of each forward pass that differs from the last one of its module."""
    changes = {}
    latest: dict[tuple[Any, ...], ForwardShapes] = {}
    step = 0
    number_in_step = 0
    for call in rank.of_kind(Kind.FORWARD):
        if call.predicted_step >= until_step:
            break
        if call.inside(Kind.BACKWARD):
            continue
        number_in_step = number_in_step + 1 if call.predicted_step == step else 1
        step = call.predicted_step
        if not call.subject or step < warm_up:
            continue
        shapes = ForwardShapes(_shapes_of(call, Role.INPUT), _shapes_of(call, Role.OUTPUT))
        details = call.details
        key = (call.subject, details["module"], details["grad"], details["training"])
        if shapes.outputs and latest.get(key) != shapes:
            latest[key] = shapes
            changes[forward_key(step, number_in_step)] = shapes
    return changes


def _shapes_of(call: Event, role: Role) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for reading in call.readings_of(role):
        shapes |= reading.shapes()
    return shapes


def _loader_positions(
    rank: Rank, snapshot: RankSnapshot, warm_up: int
) -> dict[str, LoaderPosition]:
    """Return, for each loader that feeds training, how a splice must fast-forward it."""
    passes: dict[str, list[_PassBatches]] = defaultdict(list)
    current: dict[str, _PassBatches] = {}  # by the loader's label
    for event in rank.events:
        is_batch = event.kind == Kind.BATCH and event.succeeded
        if is_kind(event, Kind.LOADER_PASS):
            current[event.subject] = _PassBatches(event, [])
            passes[loader_key(event.details)].append(current[event.subject])
        elif is_batch and event.seq < snapshot.seq and event.subject in current:
            current[event.subject].batches.append(event)
    positions = {key: _loader_position(each, warm_up) for key, each in passes.items()}
    return {key: position for key, position in positions.items() if position}


def _loader_position(passes: list[_PassBatches], warm_up: int) -> LoaderPosition | None:
    """Return where to begin, so that the warm-up steps end just at the snapshot's position."""
    warm_up_batches = []  # how many each pass gave
    training_passes = []
    for number, each in enumerate(passes):
        steps = [b.predicted_step for b in each.batches if b.predicted_step < warm_up]
        warm_up_batches.append(len(steps))
        # A pass with batches only in step 0 may just peek at a batch, or validate.
        if any(step > 0 for step in steps):
            training_passes.append(number)
    if not training_passes:
        return None
    redirected = training_passes[0]

    # Go back from the snapshot by as many batches as the warm-up takes.
    first = max(number for number, each in enumerate(passes) if each.batches)
    skip = len(passes[first].batches) - sum(warm_up_batches[redirected:])
    while skip < 0 and first > 0:
        first -= 1
        skip += len(passes[first].batches)
    epochs = [each.event.details.get("epoch") for each in passes[first:]]
    return LoaderPosition(at=redirected, first=first, skip=skip, epochs=epochs)


def _settings_by_step(rank: Rank, route: SnapshotRoute | None, until_step: int) -> dict[str, Any]:
    """Return torch's first settings, their latest changes, and those in force at the snapshot."""
    events = [each for each in rank.of_kind(Kind.SETTINGS) if each.step <= until_step]
    chosen = events[:1] + events[-_MAX_SETTINGS_EVENTS:]
    by_step = {str(each.predicted_step): each.details for each in chosen}
    for each in events:
        if route and each.predicted_step <= route.step:
            by_step[str(route.step)] = each.details
    return by_step


def _seeds_before_training(rank: Rank) -> dict[str, list[int]]:
    """Return the seeds that the script gave each global generator during its set-up."""
    seeds: dict[str, list[int]] = {}
    for event in rank.events:
        if event.kind in (Kind.LOADER_PASS, Kind.BATCH, Kind.FORWARD):
            break
        if event.details.get("seed_hidden"):  # by `trace pack`
            break
        if is_kind(event, Kind.SEED) and event.details["seed"] is not None:
            seeds.setdefault(event.subject, []).append(event.details["seed"])
    return seeds
