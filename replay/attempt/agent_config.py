"""Works out each rank's orders from the recording."""

from collections.abc import Iterable
from typing import Any

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.wrapper_names import names_wrappers
from ranktrace._replay.mailbox import DRY, Moment, Orders, Shortcut, Watch
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import Start, Taken
from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role, forward_key, loader_key

# The recorder's count may go up before a step's last update.
_SPARE_STEPS = 1
_MOST_SETTINGS = 64


def orders_for(plan: ReplayPlan, start: Start, rank: Rank, watch: Watch) -> Orders:
    boundary, last = start.boundary(rank.number), plan.last_calls.get(rank.number)
    before = rank.steps[min(plan.step, rank.step_count) - 1].last if plan.step else None
    settings = rank.of_kind(Kind.SETTINGS)
    is_changed = plan.changed_sources and not plan.is_as_recorded
    shortcut = _shortcut(start, rank, last) if start.snapshots else None
    return Orders(
        end=moment_of(rank, last, boundary) if last else None,
        last_step=(max(last.step, last.predicted_step) if last else 0) + 1 + _SPARE_STEPS,
        pauses=plan.step < rank.step_count,
        begin=moment_of(rank, before, boundary) if before and before.last_seq > boundary else None,
        shortcut=shortcut,
        watch=watch,
        is_grouped=rank.is_grouped,
        is_of_first_release=names_wrappers(rank),
        seeds={} if is_changed else _early_seeds(rank),
        threads=settings[0].details.get("threads") if settings else None,
        settings={} if is_changed else _settings(settings, shortcut, plan.step),
    )


def moment_of(rank: Rank, call: Event, boundary: int) -> Moment:
    alike = [each for each in rank.of_kind(Kind(call.kind)) if each.end_seq is not None]
    count = sum(boundary < each.last_seq <= call.last_seq for each in alike)
    return Moment(call.kind, Phase.INSTANT if call.is_instant else Phase.END, count)


def _shortcut(start: Start, rank: Rank, last: Event | None) -> Shortcut:
    snapshot = start.snapshots[rank.number]
    step = snapshot.predicted_step
    known = start.method, str(snapshot.path.absolute()), step, min(FIRST_USABLE_SNAPSHOT, step)
    if start.method == DRY:
        # The count leaps over a step whose gradients were dropped, and dry steps have none.
        passed_over = sorted(set(range(step)) - {event.predicted_step for event in rank.events})
        return Shortcut(*known, shapes=_changing_shapes(rank, step), passed_over=passed_over)
    updates = [
        call
        for call in rank.of_kind(Kind.OPTIMIZER_STEP)
        if snapshot.seq < call.seq <= (last or call).last_seq and not call.details["wrapper"]
    ]
    rates = [[group.get("lr") for group in call.details["groups"]] for call in updates]
    return Shortcut(*known, passes=_courses(rank, snapshot), rates=rates)


def _changing_shapes(rank: Rank, until: int) -> dict[str, dict[str, list[int]]]:
    """Of the outputs that differ from the same model's last ones."""
    changes, latest = {}, dict[Any, dict[str, list[int]]]()
    step = index = 0
    for call in rank.of_kind(Kind.FORWARD):
        if call.predicted_step >= until:
            break
        if call.inside(Kind.BACKWARD):
            continue
        step, index = call.predicted_step, index + 1 if call.predicted_step == step else 1
        key = call.subject, *(call.details[name] for name in ("module", "grad", "training"))
        readings = call.readings_of(Role.OUTPUT) if call.subject else []
        shapes = {name: shape for each in readings for name, shape in each.shapes().items()}
        if shapes and latest.setdefault(key, shapes) != shapes:
            changes[forward_key(step, index)] = latest[key] = shapes
    return changes


def _courses(rank: Rank, snapshot: Taken) -> dict[str, dict[str, Any]]:
    """Where each stream must be entered, so as to stand at the snapshot after the warm-up."""
    streams: dict[str, list[tuple[Event, list[Event]]]] = {}
    current: dict[str, list[Event]] = {}
    for event in rank.events:
        if event.kind == Kind.LOADER_PASS:
            batches = current[event.subject] = list[Event]()
            streams.setdefault(loader_key(event.details), []).append((event, batches))
        elif event.kind == Kind.BATCH and event.succeeded and event.seq < snapshot.seq:
            current.get(event.subject, []).append(event)
    courses = {stream: _course(passes) for stream, passes in streams.items()}
    return {stream: course for stream, course in courses.items() if course}


def _course(passes: list[tuple[Event, list[Event]]]) -> dict[str, Any] | None:
    early = [
        [b for b in batches if b.predicted_step < FIRST_USABLE_SNAPSHOT] for _, batches in passes
    ]
    # Not a pass that only peeks at a batch, or validates, before the first step.
    trained = [at for at, batches in enumerate(early) if any(b.predicted_step for b in batches)]
    if not trained:
        return None
    first = max(at for at, (_, batches) in enumerate(passes) if batches)
    skip = len(passes[first][1]) - sum(map(len, early[trained[0] :]))
    while skip < 0 and first > 0:
        first -= 1
        skip += len(passes[first][1])
    epochs = [each.details.get("epoch") for each, _ in passes[first:]]
    return {"at": trained[0], "first": first, "skip": skip, "epochs": epochs}


def _settings(recorded: Iterable[Event], shortcut: Shortcut | None, step: int) -> dict[str, Any]:
    """The first, those in force at the snapshot, and the latest changes up to the step."""
    events = [each for each in recorded if each.step <= step]
    chosen = events[:1] + events[-_MOST_SETTINGS:]
    by_step = {str(each.predicted_step): each.details for each in chosen}
    for each in events:
        if shortcut and each.predicted_step <= shortcut.step:
            by_step[str(shortcut.step)] = each.details
    return by_step


def _early_seeds(rank: Rank) -> dict[str, list[int]]:
    seeds: dict[str, list[int]] = {}
    for event in rank.events:
        if event.kind in (Kind.LOADER_PASS, Kind.BATCH, Kind.FORWARD):
            break
        if event.details.get("seed_hidden"):  # by `trace pack`
            break
        if event.kind == Kind.SEED and event.details["seed"] is not None:
            seeds.setdefault(event.subject, []).append(event.details["seed"])
    return seeds
