from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from ..drift import Drift, drifts
from ..finding import Category, Fault, Severity, site
from ..replicas import Moment
from ..rule import rule, two_replicas
from ..run import Run
from ..unsynchronised import unsynchronised
from ..words import percent, some_of


@rule("replicas-diverged", Category.REPLICA, Severity.ERROR, needs=[two_replicas])
def check(run: Run) -> Iterator[Fault]:
    """Weights that a framework keeps as replicas differ across ranks, though no gradient did.

    **Why it matters.** The ranks average gradients of different models, and a checkpoint holds
    only one of them.

    ```python
    if rank == 0:
        model.load_state_dict(torch.load(path))
    ```

    **Fix.** Change weights, hyperparameters and optimizer state in the same way on every rank, or
    broadcast them afterwards.

    **Not reported.** Shards and pipeline stages, weights that are restored before the update, and
    gaps that a later collective closes, as in local SGD and Join.
    """
    for drift in drifts(run):
        if drift.replicas.inferred is None and (moment := _first_without_a_cause(run, drift)):
            names = list(moment.difference.tensors)
            if moment.role == Role.UPDATED_WEIGHT:
                message = f"This update left {some_of(names)} different across replicas."
                remedy = "Give the optimizer the same hyperparameters and state on every rank."
            else:
                message = f"{some_of(names)} changed on some replicas only, before this line."
                remedy = "Load or change the weights on every rank, or broadcast them afterwards."
            latest = drift.latest_weights or moment
            yield Fault(
                step=moment.step,
                ranks=list(moment.sightings),
                blame=moment.minority(),
                tensors=names,
                message=message,
                sites=site(moment.first.event),
                consequence=f"The weights are {percent(latest.difference.distance)} apart when "
                "they were last seen.",
                remedy=remedy,
            )


def _first_without_a_cause(run: Run, drift: Drift) -> Moment | None:
    moment = next((each for each in drift.unexplained if each.is_of_weights), None)
    # After training, one rank may well load the best checkpoint or swap in an average.
    if moment is None or moment.first.event.kind == Kind.EXIT:
        return None
    if any(call.details["hook"] for call in moment.first.rank.of_kind(Kind.DDP_FORWARD)):
        gradients_differed = not drift.unexplained[0].is_of_weights
        return None if gradients_differed else moment
    causes = [found for found in unsynchronised(run) if found.drift is drift]
    return None if any(found.step <= moment.step for found in causes) else moment
