"""Finds a loss that has lost most of its progress at a resume."""

import math
import statistics
from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.first_fault import first_fault
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.changed_datasets import goes_on_with_a_second_dataset
from ranktrace._analyzer.training.resumed_rates import ResumedRates
from ranktrace._analyzer.training.resumes import Resume, Training, needs_a_resume, resumes
from ranktrace._analyzer.training.step_metrics import MeasuredUpdate, measure_updates
from ranktrace._tracer.format.vocabulary import Kind, Role

# The level before the checkpoint is that of the last third of the updates, within these bounds.
_MIN_RECENT_UPDATES = 3
_MAX_RECENT_UPDATES = 50
# One high loss may be a hard batch, or a recurrent state that begins empty.
_UPDATES_AFTER = 2
# The loss must have lost this share of all its progress,
_LOST_PROGRESS = 0.5
# and be above the recent losses by this many times their variation from one update to the next.
_NOISE_FACTOR = 4


@rule(
    "loss-jumps-on-resume",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs_a_resume],
    silence_needs=[needs.loss_values],
    explained_by=[
        "ranks-overwrite-checkpoint",
        "resume-with-wrong-state",
        "trained-weights-not-saved",
        "weights-not-loaded",
    ],
    also_reads=[Probe.DATA],
)
def check(run: Run) -> Iterator[Fault]:
    """After a resume, the loss is back near where training began.

    **Why it matters.** The weights were restored, but something that they depend on was made anew:
    a vocabulary, the order of the classes, normalisation statistics or a random projection.

    ```python
    vocabulary = list(set(words))  # another order in each process
    ```

    **Fix.** Save whatever turns samples into inputs and targets with the checkpoint, or make it the
    same way at every start.

    **Not reported.** A new optimizer; another dataset, loss function, batch size or world size; and
    a loss that is noisy or had not fallen. It is info for what looks like a new stage: the rate
    was changed too, or a second dataset of the same class and length takes over.
    """
    yield from first_fault(map(_judge, resumes(run)))


def _judge(resume: Resume) -> Fault | None:
    before, after = resume.before, resume.after
    count = min(len(before.updates) // 3, _MAX_RECENT_UPDATES)
    if count < _MIN_RECENT_UPDATES or not resume.has_same_world_size or resume.has_other_dataset:
        return None
    first = _measure(before.rank, before.updates[:_UPDATES_AFTER])
    recent = _measure(before.rank, before.updates[-count:])
    resumed = _measure(after.rank, after.updates[:_UPDATES_AFTER])
    first_losses, recent_losses, resumed_losses = map(_losses, (first, recent, resumed))
    if not first_losses or not recent_losses or not resumed_losses:
        return None
    initial = statistics.mean(first_losses)
    level = statistics.median(recent_losses)
    lowest = min(resumed_losses)
    if initial <= max(recent_losses) or lowest - level < _LOST_PROGRESS * (initial - level):
        return None
    if lowest - max(recent_losses) < _NOISE_FACTOR * _noise(recent_losses):
        return None
    if not _is_the_same_loss(resume, recent, resumed[0]):
        return None
    rates = ResumedRates(resume)
    is_new_stage = rates.is_a_new_schedule or rates.jumps() or goes_on_with_a_second_dataset(resume)
    sites = site(resume.last_load("module") or resume.last_load("optimizer"))
    forwards = after.rank.steps[resume.step].training_forwards
    sites += site(forwards[-1] if forwards else resumed[0].backwards[0])
    if after.passes:
        sites += site(after.passes[0].start, "reads the data")
    return Fault(
        step=resume.step,
        ranks=[after.rank.number],
        message=f"The loss had fallen from {first_losses[0]:.3g} to about {level:.3g} by "
        f"{resume.origin}. Training goes on from there with a loss of {resumed_losses[0]:.3g}.",
        sites=sites + site(resume.file_load),
        remedy="Save all that the weights depend on with them, such as the vocabulary, the order "
        "of the classes, normalisation statistics and buffers.",
        severity=Severity.INFO if is_new_stage else None,
    )


def _measure(rank: Rank, updates: Sequence[Update]) -> list[MeasuredUpdate]:
    measured = []
    for update in updates:
        for each in measure_updates(rank, rank.steps[update.step]):
            if any(other.call.seq == update.call.seq for other in each.updates):
                measured.append(each)
    return measured


def _losses(measured: Sequence[MeasuredUpdate]) -> list[float]:
    """Return the loss of each update, or nothing if one is unknown or not finite."""
    losses = []
    for each in measured:
        if each.metrics.loss is None or not math.isfinite(each.metrics.loss):
            return []
        losses.append(each.metrics.loss)
    return losses


def _noise(losses: Sequence[float]) -> float:
    """Return the standard deviation of some losses around their trend."""
    trend = statistics.linear_regression(range(len(losses)), losses)
    residuals = [loss - trend.slope * index for index, loss in enumerate(losses)]
    return statistics.stdev(residuals)


def _is_the_same_loss(
    resume: Resume, recent: Sequence[MeasuredUpdate], resumed: MeasuredUpdate
) -> bool:
    """Return whether the loss has the same operations, and is summed over as many samples."""
    old_graph, new_graph = _operations(resume.before), _operations(resume.after)
    if old_graph and new_graph and old_graph != new_graph:
        return False
    sizes = {_batch_size(resume.before.rank, each) for each in recent}
    return _batch_size(resume.after.rank, resumed) in sizes


def _operations(training: Training) -> set[str]:
    names = set()
    for graph in training.rank.steps[training.updates[0].step].of_kind(Kind.GRAPH):
        for node in graph.details["nodes"]:
            names.add(node["name"])
    return names


def _batch_size(rank: Rank, measured: MeasuredUpdate) -> tuple[int, int | None]:
    """Return the number of backward passes, and the rows of the model's first input."""
    for forward in rank.steps[measured.metrics.step].training_forwards[-1:]:
        for tensor in forward.tensors(Role.INPUT).values():
            if tensor.layout["shape"]:
                return len(measured.backwards), tensor.layout["shape"][0]
    return len(measured.backwards), None
