from collections.abc import Iterator

from ranktrace._analyzer import needs
from ranktrace._analyzer.collectives import carries_tensors
from ranktrace._analyzer.events import Event
from ranktrace._analyzer.finding import Category, Fault, Severity, Site, site
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.replicas.blending import Blend, blend_before, first_blend
from ranktrace._analyzer.replicas.drift import Drift, drifts
from ranktrace._analyzer.replicas.moments import Moment
from ranktrace._analyzer.replicas.partners import odd_ones_out
from ranktrace._analyzer.replicas.reductions import try_a_replay
from ranktrace._analyzer.replicas.unsynchronised import unsynchronised
from ranktrace._analyzer.restores import loads
from ranktrace._analyzer.rule import rule
from ranktrace._analyzer.run import Run
from ranktrace._analyzer.steps import Step
from ranktrace._analyzer.words import percent, some_of, span_of_ranks
from ranktrace._tracer.format.reader import Key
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
    if (blend := first_blend(run)) and not blend.is_of_shards and not _has_parted(run, blend):
        before = blend_before(run, blend)
        yield _parted_at_once(before) if before else _never_equal(run, blend)
    for drift in drifts(run):
        if not (moment := _first_without_a_cause(run, drift)):
            continue
        names = list(moment.difference.tensors)
        loaders = _loads_before(moment)
        changers = _changed_since_the_update(moment)
        rank, event, reading = moment.first
        wrap = site(rank.steps[event.step].last_before(event, Kind.DDP_WRAP), "the wrapper")
        sites = site(next(iter(loaders.values()), None))
        is_loaded = any(set(names) - set(e.details.get("missing", ())) for e in loaders.values())
        if is_loaded and moment.role == Role.WEIGHT:
            message = (
                f"A load changed {some_of(names)} on {span_of_ranks(loaders)} and not alike on "
                "all replicas."
            )
            remedy = "Load the same state on every rank, or load it before the model is wrapped."
        elif _began_apart(drift, moment):
            steps = {n: each.rank.steps[each.event.step] for n, each in moment.sightings.items()}
            message = (
                f"These replicas were initialised differently, and never had the same "
                f"{some_of(names)} in training."
            )
            remedy = _how_to_begin_alike(steps[rank.number], event)
            sites = _initialisation(rank, reading.owner, steps, event) + wrap
        elif moment.role == Role.UPDATED_WEIGHT:
            message = (
                f"This update left {some_of(names)} different across replicas, from equal "
                "gradients."
            )
            remedy = "Give the optimizer the same state on every rank."
            if not loaders:
                remedy = (
                    "The trace does not show why. See whether the optimizer's state differs, or it "
                    f"draws random numbers. {try_a_replay(moment.step)}"
                )
        else:
            message = f"{some_of(names)} changed on some replicas only, before this forward pass."
            remedy = (
                "The trace does not show what changed them. If a line of yours does, run it on "
                f"every rank or broadcast afterwards. {try_a_replay(moment.step)}"
            )
        suspects = [
            each for each in (list(loaders), changers) if 0 < len(each) < len(moment.sightings)
        ]
        latest = drift.latest_weights or moment
        yield Fault(
            step=moment.step,
            ranks=list(moment.sightings),
            blame=suspects[0] if suspects else moment.minority(),
            tensors=names,
            message=message,
            sites=sites + site(event, "they differ here") + wrap,
            consequence=f"The weights were last seen {percent(latest.difference.distance)} apart.",
            remedy=remedy,
        )


def _began_apart(drift: Drift, moment: Moment) -> bool:
    """Whether the weights differed when they were first read."""
    if moment is not next(each for each in drift.moments if each.is_of_weights):
        return False
    if moment.role == Role.WEIGHT:
        return True
    # A compiled function hides its forward pass, and then backward reads them.
    seen = set()
    for rank, event, reading in moment.sightings.values():
        for backward in rank.steps[event.step].of_kind(Kind.BACKWARD)[:1]:
            seen.add(tuple(each.rollup for each in backward.read_as(Role.WEIGHT, reading.owner)))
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


def _has_parted(run: Run, blend: Blend) -> bool:
    """Whether the ranks were once seen to be replicas, so that their history says more."""
    return any(
        not blend.hashes.keys().isdisjoint(moment.difference.tensors)
        for drift in drifts(run)
        for moment in drift.unexplained + drift.deliberate
    )


def _parted_at_once(blend: Blend) -> Fault:
    """Before the ranks were ever seen to agree on a gradient, and so were known as replicas."""
    names = list(blend.hashes)
    remedy = "Average the gradients in this step too."
    if blend.reduction and carries_tensors(blend.reduction):
        remedy = (
            "This step has an all-reduce too, and the trace does not show why they are "
            f"unequal. {try_a_replay(blend.step.number)}"
        )
    return Fault(
        step=blend.step.number,
        ranks=list(blend.steps),
        blame=odd_ones_out(blend.hashes[names[0]]),
        tensors=names,
        message=f"These ranks have the same {some_of(names)} and average gradients from the "
        "next step on, but this update applies different ones.",
        sites=site(blend.step.updates[0].call) + site(blend.reduction, "averages the gradients"),
        remedy=remedy,
    )


def _never_equal(run: Run, blend: Blend) -> Fault:
    names, forward = list(blend.hashes), blend.step.of_kind(Kind.FORWARD)[0]
    loaded = {
        number: found[-1]
        for number, step in blend.steps.items()
        if (found := loads(run.ranks[number], "module", before=step.updates[0].call.seq))
    }
    rank = run.ranks[next(iter(blend.steps))]
    is_partial = 0 < len(loaded) < len(blend.steps)
    return Fault(
        step=blend.step.number,
        ranks=list(blend.steps),
        blame=list(loaded) if is_partial else odd_ones_out(blend.hashes[names[0]]),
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


def _first_without_a_cause(run: Run, drift: Drift) -> Moment | None:
    moment = next((each for each in drift.unexplained if each.is_of_weights), None)
    # After training, one rank may well load the best checkpoint or swap in an average.
    if moment is None or moment.first.event.kind == Kind.EXIT:
        return None
    causes = [found.step for found in unsynchronised(run) if found.drift is drift]
    gradients_differed = not drift.unexplained[0].is_of_weights
    return None if gradients_differed or any(step <= moment.step for step in causes) else moment


def _loads_before(moment: Moment) -> dict[int, Event]:
    """Of weights since the wrap, which would have broadcast them; or of an optimizer's state."""
    found = {}
    for number, (rank, event, _) in moment.sightings.items():
        step = rank.steps[event.step]
        start = step.events[0].seq - 1
        if moment.role == Role.UPDATED_WEIGHT:
            loaded = loads(rank, "optimizer", start, event.seq)
        else:
            wrap = step.last_before(event, Kind.DDP_WRAP)
            loaded = loads(rank, "module", wrap.seq if wrap else start, event.seq)
        if loaded:
            found[number] = loaded[-1]
    return found


def _changed_since_the_update(moment: Moment) -> list[int]:
    changers = []
    for number, (rank, event, reading) in moment.sightings.items():
        before: dict[Key, int] = {}
        for update in rank.steps[event.step - 1].updates if event.step else ():
            before |= update.weights("hash")
        now = reading.column("hash")
        if moment.role == Role.WEIGHT and any(before.get(key, now[key]) != now[key] for key in now):
            changers.append(number)
    return changers
