from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import carries_tensors
from ranktrace._analyzer.distributed.data_parallel import minority_ranks
from ranktrace._analyzer.distributed.ddp.unsynchronised import unsynced_gradients
from ranktrace._analyzer.distributed.replicas.drift import ReplicaDrift, replica_drifts
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.distributed.replicas.unequal_weights import (
    UnequalWeights,
    first_averaging_of_unequal_weights,
    unequal_gradients_before,
)
from ranktrace._analyzer.distributed.unequal_gradients import replay_advice
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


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
    copies nothing between them.

    **Not reported.** Shards and pipeline stages, weights that are restored before the update, a
    change after training, and gaps that a later collective closes, as in local SGD and Join.
    """
    if (
        (blend := first_averaging_of_unequal_weights(run))
        and not blend.is_of_shards
        and not _has_parted(run, blend)
    ):
        before = unequal_gradients_before(run, blend)
        yield _parted_at_once(before) if before else _never_equal(run, blend)
    for drift in replica_drifts(run):
        if not (point := _first_without_a_cause(run, drift)):
            continue
        names = list(point.difference.tensors)
        loaders = _loads_before(point)
        changers = _changed_since_the_update(point)
        rank, event, reading = point.first
        wrap = site(rank.steps[event.step].last_before(event, Kind.DDP_WRAP), "the wrapper")
        sites = site(next(iter(loaders.values()), None))
        is_loaded = any(set(names) - set(e.details.get("missing", ())) for e in loaders.values())
        if is_loaded and point.role == Role.WEIGHT:
            message = (
                f"A load changed {some_of(names)} on {span_of_ranks(loaders)} and not alike on "
                "all replicas."
            )
            remedy = "Load the same state on every rank, or load it before the model is wrapped."
        elif _began_apart(drift, point):
            steps = {n: each.rank.steps[each.event.step] for n, each in point.by_rank.items()}
            message = (
                f"These replicas were initialised differently, and never had the same "
                f"{some_of(names)} in training."
            )
            remedy = _how_to_begin_alike(steps[rank.number], event)
            sites = _initialisation(rank, reading.owner, steps, event) + wrap
        elif point.role == Role.UPDATED_WEIGHT:
            message = (
                f"This update left {some_of(names)} different across replicas, from equal "
                "gradients."
            )
            remedy = "Give the optimizer the same state on every rank."
            if not loaders:
                remedy = (
                    "The trace does not show why. See whether the optimizer's state differs, or it "
                    f"draws random numbers. {replay_advice(point.step)}"
                )
        else:
            message = f"{some_of(names)} changed on some replicas only, before this forward pass."
            remedy = (
                "The trace does not show what changed them. If a line of yours does, run it on "
                f"every rank or broadcast afterwards. {replay_advice(point.step)}"
            )
        suspects = [
            each for each in (list(loaders), changers) if 0 < len(each) < len(point.by_rank)
        ]
        latest = drift.latest_weights or point
        yield Fault(
            step=point.step,
            ranks=list(point.by_rank),
            blame=suspects[0] if suspects else point.minority(),
            tensors=names,
            message=message,
            sites=sites + site(event, "they differ here") + wrap,
            consequence=f"The weights were last seen {percent(latest.difference.distance)} apart.",
            remedy=remedy,
        )


def _began_apart(drift: ReplicaDrift, point: SyncPoint) -> bool:
    """Whether the weights differed when they were first read."""
    if point is not next(each for each in drift.sync_points if each.is_of_weights):
        return False
    if point.role == Role.WEIGHT:
        return True
    # A compiled function hides its forward pass, and then backward reads them.
    seen = set()
    for rank, event, reading in point.by_rank.values():
        for backward in rank.steps[event.step].of_kind(Kind.BACKWARD)[:1]:
            seen.add(
                tuple(each.rollup for each in backward.readings_of(Role.WEIGHT, reading.owner))
            )
    return drift.replicas.inferred is None and len(seen) > 1


def _initialisation(rank: Rank, model: str, steps: dict[int, Step], before: Event) -> list[Site]:
    """The line that gives the model its weights, and a seeding that differs between ranks."""
    seeds = [step.of_kind(Kind.SEED) for step in steps.values()]
    unlike = None
    for calls in zip(*seeds, strict=False):
        if calls[0].seq < before.seq and len({call.details["seed"] for call in calls}) > 1:
            unlike = unlike or calls[0]
    optimizers = steps[rank.number].of_kind(Kind.OPTIMIZER)
    if unlike and optimizers and _is_written_after(unlike, optimizers[0]):
        unlike = None  # it is for the data and the dropout, which should differ
    made = next((each for each in rank.of_kind(Kind.MODEL) if each.subject == model), None)
    return site(made, "makes the weights") + site(unlike, "differs by rank")


def _is_written_after(event: Event, other: Event) -> bool:
    """An optimizer is introduced only when it first steps, so its line must tell the order."""
    for ours, theirs in zip(reversed(event.stack), reversed(other.stack), strict=False):
        if ours != theirs:
            return ours.file == theirs.file and ours.line > theirs.line
    return False


def _how_to_begin_alike(step: Step, before: Event) -> str:
    for call in step.of_kind(Kind.COLLECTIVE):
        is_of_values = "float" in call.details.get("dtype", "") and carries_tensors(call)
        if call.subject == "broadcast" and is_of_values and call.seq < before.seq:
            return (
                "Initialise them with one seed on all replicas. The broadcast in the trace leaves "
                "them out, works on a copy, or comes before they are initialised."
            )
    return "Initialise them with one seed on all replicas, or broadcast them before training."


def _has_parted(run: Run, blend: UnequalWeights) -> bool:
    """Whether the ranks were once seen to be replicas, so that their history says more."""
    return any(
        not blend.hashes.keys().isdisjoint(point.difference.tensors)
        for drift in replica_drifts(run)
        for point in drift.unexplained + drift.deliberate
    )


def _parted_at_once(blend: UnequalWeights) -> Fault:
    """Before the ranks were ever seen to agree on a gradient, and so were known as replicas."""
    names = list(blend.hashes)
    remedy = "Average the gradients in this step too."
    if blend.reduction and carries_tensors(blend.reduction):
        remedy = (
            "This step has an all-reduce too, and the trace does not show why they are "
            f"unequal. {replay_advice(blend.step.number)}"
        )
    return Fault(
        step=blend.step.number,
        ranks=list(blend.steps),
        blame=minority_ranks(blend.hashes[names[0]]),
        tensors=names,
        message=f"These ranks have the same {some_of(names)} and average gradients from the "
        "next step on, but this update applies different ones.",
        sites=site(blend.step.updates[0].call) + site(blend.reduction, "averages the gradients"),
        remedy=remedy,
    )


def _never_equal(run: Run, blend: UnequalWeights) -> Fault:
    names, forward = list(blend.hashes), blend.step.of_kind(Kind.FORWARD)[0]
    loaded = {
        number: found[-1]
        for number, step in blend.steps.items()
        if (found := state_loads(run.ranks[number], "module", before=step.updates[0].call.seq))
    }
    rank = run.ranks[next(iter(blend.steps))]
    is_partial = 0 < len(loaded) < len(blend.steps)
    return Fault(
        step=blend.step.number,
        ranks=list(blend.steps),
        blame=list(loaded) if is_partial else minority_ranks(blend.hashes[names[0]]),
        tensors=names,
        message=f"These ranks average the gradients of {some_of(names)}, but never had the same "
        "weights.",
        sites=site(next(iter(loaded.values()), None))
        + _initialisation(rank, forward.subject, blend.steps, forward)
        + site(blend.reduction, "averages the gradients")
        + site(forward, "they differ here"),
        remedy="Load the same state on every rank, or broadcast the weights afterwards."
        if is_partial
        else _how_to_begin_alike(blend.step, forward),
    )


def _first_without_a_cause(run: Run, drift: ReplicaDrift) -> SyncPoint | None:
    point = next((each for each in drift.unexplained if each.is_of_weights), None)
    # After training, one rank may well load the best checkpoint or swap in an average.
    if point is None or point.first.event.kind == Kind.EXIT:
        return None
    causes = [found.step for found in unsynced_gradients(run) if found.drift is drift]
    gradients_differed = not drift.unexplained[0].is_of_weights
    return None if gradients_differed or any(step <= point.step for step in causes) else point


def _loads_before(point: SyncPoint) -> dict[int, Event]:
    """Of weights since the wrap, which would have broadcast them; or of an optimizer's state."""
    found = {}
    for number, (rank, event, _) in point.by_rank.items():
        step = rank.steps[event.step]
        start = step.events[0].seq - 1
        if point.role == Role.UPDATED_WEIGHT:
            loaded = state_loads(rank, "optimizer", start, event.seq)
        else:
            wrap = step.last_before(event, Kind.DDP_WRAP)
            loaded = state_loads(rank, "module", wrap.seq if wrap else start, event.seq)
        if loaded:
            found[number] = loaded[-1]
    return found


def _changed_since_the_update(point: SyncPoint) -> list[int]:
    changers = []
    for number, (rank, event, reading) in point.by_rank.items():
        before: dict[TensorKey, int] = {}
        for update in rank.steps[event.step - 1].updates if event.step else ():
            before |= update.weights("hash")
        now = reading.column("hash")
        if point.role == Role.WEIGHT and any(before.get(key, now[key]) != now[key] for key in now):
            changers.append(number)
    return changers
