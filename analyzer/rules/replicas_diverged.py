"""Reports unequal weights of replicas that no other rule explains, with the likely cause."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import carries_tensors
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.distributed.ddp.unsynchronised import unsynced_gradients
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift, replica_drifts
from ranktrace._analyzer.distributed.replicas.fixed_state import (
    UnequalFixedState,
    unequal_fixed_state,
)
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.distributed.replicas.unequal_weights import (
    UnequalWeights,
    first_averaging_of_unequal_weights,
    unequal_gradients_before,
)
from ranktrace._analyzer.distributed.unequal_gradients import replay_advice
from ranktrace._analyzer.trace.events import Event, LoadStateEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


class _WeightsExplanation(NamedTuple):
    message: str
    remedy: str
    sites: list[Site]


@rule(
    "replicas-diverged",
    Category.REPLICA,
    Severity.ERROR,
    needs=[needs.two_ranks],
    explained_by=[
        "hyperparameters-differ",
        "update-skipped-on-some-ranks",
        "gradients-differ",
        "async-collective-not-awaited",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """Weights that should be equal differ across ranks, for no reason that another rule names.

    **Why it matters.** The ranks average gradients of different models, and a checkpoint holds
    only one of them. Without DDP, nothing broadcasts the initial weights. If no line of the program
    changed them, suspect that rank's memory.

    ```python
    if rank == 0:
        model.load_state_dict(torch.load(path))
    ```

    **Fix.** Change weights and optimizer state in the same way on every rank, or broadcast them
    afterwards. Replicas that were never equal need one seed for their initialisation: `fully_shard`
    copies nothing between them. That holds for random buffers and frozen parameters too.

    **Not reported.** Shards and pipeline stages, weights that are restored before the update, a
    change after training, and gaps that a later collective closes, as in local SGD and Join. Nor
    buffers that are alike without being equal, such as statistics of each rank's own data.
    """
    # Unless a framework declares them, replicas are recognised by their equal weights. Ranks that
    # differ from the very start then show only by averaging the gradients of unequal weights.
    averaging = first_averaging_of_unequal_weights(run)
    if averaging and not averaging.is_of_shards and not _shows_as_drift(run, averaging):
        if unaveraged := unequal_gradients_before(run, averaging):
            yield _report_unaveraged_first_step(unaveraged)
        else:
            yield _report_never_equal(run, averaging)
    for drift in replica_drifts(run):
        if _weights_differ_without_known_cause(run, drift):
            yield _report_drift(drift)
    if fixed := next(unequal_fixed_state(run), None):
        yield _report_fixed_state(fixed)


def _shows_as_drift(run: Run, averaging: UnequalWeights) -> bool:
    """Return whether these weights also show in the drift of replicas, which says more."""
    for drift in replica_drifts(run):
        for point in drift.unexplained + drift.deliberate:
            if not averaging.hashes.keys().isdisjoint(point.difference.tensors):
                return True
    return False


def _report_unaveraged_first_step(unequal: UnequalWeights) -> Fault:
    """Report ranks that went apart before they ever agreed on a gradient."""
    names = list(unequal.hashes)
    step = unequal.step
    remedy = "Average the gradients in this step too."
    if unequal.reduction and carries_tensors(unequal.reduction):
        remedy = (
            "This step has an all-reduce too, and the trace does not show why they are "
            f"unequal. {replay_advice(step.number)}"
        )
    return Fault(
        step=step.number,
        ranks=list(unequal.steps),
        blame=minority_ranks(unequal.hashes[names[0]]),
        tensors=names,
        message=f"These ranks have the same {some_of(names)} and average gradients from the "
        "next step on, but this update applies different ones.",
        sites=site(step.updates[0].call) + site(unequal.reduction, "averages the gradients"),
        remedy=remedy,
    )


def _report_never_equal(run: Run, unequal: UnequalWeights) -> Fault:
    names = list(unequal.hashes)
    forward = unequal.step.of_kind(Kind.FORWARD)[0]
    loads = {}
    for number, step in unequal.steps.items():
        if found := state_loads(run.ranks[number], "module", before=step.updates[0].call.seq):
            loads[number] = found[-1]
    if 0 < len(loads) < len(unequal.steps):
        blame = list(loads)
        remedy = "Load the same state on every rank, or broadcast the weights afterwards."
    else:
        blame = minority_ranks(unequal.hashes[names[0]])
        remedy = _initialisation_remedy(unequal.step, forward)
    first_rank = run.ranks[next(iter(unequal.steps))]
    return Fault(
        step=unequal.step.number,
        ranks=list(unequal.steps),
        blame=blame,
        tensors=names,
        message=f"These ranks average the gradients of {some_of(names)}, but never had the same "
        "weights.",
        sites=[
            *site_of_first(list(loads.values())),
            *_initialisation_sites(first_rank, forward.subject, unequal.steps, forward),
            *site(unequal.reduction, "averages the gradients"),
            *site(forward, "they differ here"),
        ],
        remedy=remedy,
    )


def _report_fixed_state(fixed: UnequalFixedState) -> Fault:
    point = fixed.point
    rank, forward, reading = point.first
    steps = {number: each.rank.steps[each.event.step] for number, each in point.by_rank.items()}
    return Fault(
        step=point.step,
        ranks=point.ranks,
        tensors=fixed.names,
        message=f"These replicas train the same weights, but with unrelated values of "
        f"{some_of(fixed.names)}, which nothing trains or makes equal.",
        sites=[
            *_initialisation_sites(rank, reading.owner, steps, forward),
            *_wrap_site(point),
            *site(forward, "they differ here"),
        ],
        remedy="Give buffers and frozen parameters one seed everywhere, or broadcast them too.",
        severity=Severity.WARNING,
    )


def _weights_differ_without_known_cause(run: Run, drift: ReplicaDrift) -> bool:
    """Return whether weights are the first thing to differ, with no unsynced gradients before."""
    if not drift.unexplained or not drift.unexplained[0].is_of_weights:
        return False
    point = drift.unexplained[0]
    if point.first.event.kind == Kind.EXIT:
        return False  # after training, one rank may load the best checkpoint or swap in an average
    causes = [unsynced for unsynced in unsynced_gradients(run) if unsynced.drift is drift]
    return not any(cause.step <= point.step for cause in causes)


def _report_drift(drift: ReplicaDrift) -> Fault:
    point = drift.unexplained[0]
    loads = _loads_before(point)
    explanation = _explain(drift, point, loads)
    latest = drift.latest_weights or point
    return Fault(
        step=point.step,
        ranks=point.ranks,
        blame=_blame(point, loads),
        tensors=list(point.difference.tensors),
        message=explanation.message,
        sites=explanation.sites + site(point.first.event, "they differ here") + _wrap_site(point),
        consequence=f"The weights were last seen {percent(latest.difference.distance)} apart.",
        remedy=explanation.remedy,
    )


def _wrap_site(point: SyncPoint) -> list[Site]:
    rank, event, _ = point.first
    return site(rank.steps[event.step].last_before(event, Kind.DDP_WRAP), "the wrapper")


def _explain(
    drift: ReplicaDrift, point: SyncPoint, loads: dict[int, LoadStateEvent]
) -> _WeightsExplanation:
    """Say what made the weights differ: a load, their initialisation, an update, or unknown."""
    names = set(point.difference.tensors)
    listed = some_of(list(point.difference.tensors))
    load_site = site_of_first(list(loads.values()))

    were_loaded = any(names - set(load.details.get("missing", ())) for load in loads.values())
    if were_loaded and point.role == Role.WEIGHT:
        return _WeightsExplanation(
            f"A load changed {listed} on {span_of_ranks(loads)} and not alike on all replicas.",
            "Load the same state on every rank, or load it before the model is wrapped.",
            load_site,
        )

    if _differed_when_first_read(drift, point):
        rank, event, reading = point.first
        steps = {number: each.rank.steps[each.event.step] for number, each in point.by_rank.items()}
        return _WeightsExplanation(
            f"These replicas were initialised differently, and never had the same {listed} in "
            "training.",
            _initialisation_remedy(steps[rank.number], event),
            _initialisation_sites(rank, reading.owner, steps, event) + _wrap_site(point),
        )

    if point.role == Role.UPDATED_WEIGHT:
        remedy = "Give the optimizer the same state on every rank."
        if not loads:
            remedy = (
                "The trace does not show why. See whether the optimizer's state differs, or it "
                f"draws random numbers. {replay_advice(point.step)}"
            )
        message = f"This update left {listed} different across replicas, from equal gradients."
        return _WeightsExplanation(message, remedy, load_site)

    return _WeightsExplanation(
        f"{listed} changed on some replicas only, before this forward pass.",
        "The trace does not show what changed them. If a line of yours does, run it on every rank "
        f"or broadcast afterwards. {replay_advice(point.step)}",
        load_site,
    )


def _blame(point: SyncPoint, loads: dict[int, LoadStateEvent]) -> list[int]:
    """Blame the only ranks that loaded, or else that changed the weights, or else the minority."""
    for ranks in (list(loads), _ranks_that_changed_weights(point)):
        if 0 < len(ranks) < len(point.ranks):
            return ranks
    return point.minority()


def _loads_before(point: SyncPoint) -> dict[int, LoadStateEvent]:
    """Return each rank's last load in this step that can have made the weights differ."""
    last_loads = {}
    for number, (rank, event, _) in point.by_rank.items():
        step = rank.steps[event.step]
        step_start = step.events[0].seq - 1
        if point.role == Role.UPDATED_WEIGHT:
            loads = state_loads(rank, "optimizer", step_start, event.seq)
        else:
            wrap = step.last_before(event, Kind.DDP_WRAP)  # it broadcasts what was loaded before
            loads = state_loads(rank, "module", wrap.seq if wrap else step_start, event.seq)
        if loads:
            last_loads[number] = loads[-1]
    return last_loads


def _ranks_that_changed_weights(point: SyncPoint) -> list[int]:
    """Return the ranks whose forward pass starts from other weights than their last update left."""
    if point.role != Role.WEIGHT:
        return []
    ranks = []
    for number, (rank, event, reading) in point.by_rank.items():
        if event.step == 0:
            continue
        updated: dict[TensorKey, int] = {}
        for update in rank.steps[event.step - 1].updates:
            updated |= update.weights("hash")
        current = reading.column("hash")
        if any(key in updated and updated[key] != value for key, value in current.items()):
            ranks.append(number)
    return ranks


def _differed_when_first_read(drift: ReplicaDrift, point: SyncPoint) -> bool:
    """Return whether the replicas' weights were unequal from the start, before any update."""
    of_weights = [each for each in drift.sync_points if each.is_of_weights]
    if point is not of_weights[0]:
        return False
    if point.role == Role.WEIGHT:
        return True
    # A compiled function hides its forward pass, and then the backward pass reads the weights.
    distinct_weights = set()
    for rank, event, reading in point.by_rank.values():
        if backwards := rank.steps[event.step].of_kind(Kind.BACKWARD):
            weights = backwards[0].readings_of(Role.WEIGHT, reading.owner)
            distinct_weights.add(tuple(each.rollup for each in weights))
    are_declared = drift.replicas.inferred is None  # inferred replicas are equal at first
    return are_declared and len(distinct_weights) > 1


def _initialisation_sites(
    rank: Rank, model: str, steps: dict[int, Step], before: Event
) -> list[Site]:
    """Return the line that makes the model's weights, and a seeding that differs between ranks."""
    seeding = _first_unequal_seeding(steps, before)
    optimizers = steps[rank.number].of_kind(Kind.OPTIMIZER)
    if seeding and optimizers and _is_later_in_source(seeding, optimizers[0]):
        seeding = None  # it is for the data and the dropout, which should differ
    declarations = [event for event in rank.of_kind(Kind.MODEL) if event.subject == model]
    return [
        *site_of_first(declarations, "makes the weights"),
        *site(seeding, "differs by rank"),
        *site_of_first(rank.of_kind(Kind.SHARD), "makes replicas, and copies nothing to them"),
    ]


def _first_unequal_seeding(steps: dict[int, Step], before: Event) -> Event | None:
    seedings_by_rank = [step.of_kind(Kind.SEED) for step in steps.values()]
    for calls in zip(*seedings_by_rank, strict=False):
        if calls[0].seq < before.seq and len({call.details["seed"] for call in calls}) > 1:
            first: Event = calls[0]
            return first
    return None


def _is_later_in_source(event: Event, other: Event) -> bool:
    """Return whether an event's line comes after another's, where their stacks part.

    An optimizer is recorded only when it first steps, so its line must tell the order.
    """
    for frame, other_frame in zip(reversed(event.stack), reversed(other.stack), strict=False):
        if frame != other_frame:
            return frame.file == other_frame.file and frame.line > other_frame.line
    return False


def _initialisation_remedy(step: Step, before: Event) -> str:
    for call in step.of_kind(Kind.COLLECTIVE):
        may_carry_weights = "float" in call.details.get("dtype", "") and carries_tensors(call)
        if call.subject == "broadcast" and may_carry_weights and call.seq < before.seq:
            return (
                "Initialise them with one seed on all replicas. The broadcast in the trace leaves "
                "them out, works on a copy, or comes before they are initialised."
            )
    return "Initialise them with one seed on all replicas, or broadcast them before training."
