"""Compares the samples of each evaluation with those that the model was trained on."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, rule
from ranktrace._analyzer.distributed.data_parallel import data_parallel_groups
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.evaluation_data import (
    EvaluationData,
    TrainingData,
    evaluated_trainings,
    unread_datasets,
)
from ranktrace._analyzer.training.evaluation_overlap import ComparedEvaluation, compare_evaluations
from ranktrace._analyzer.training.sample_overlap import all_hashes

# Up to this many samples are run to be looked at, as for a grid of pictures.
_MAX_SAMPLES_FOR_DISPLAY = 16
_MIN_SAMPLES_WITHOUT_LOADER = 32
# An evaluation with this share of the training set covers all of it, but for a dropped batch.
_SHARE_OF_ALL = 0.9
# If this many samples should have matched and none did, the first evaluation was held out.
_MIN_EXPECTED_MATCHES = 8
# A job that was stopped earlier than this may not have reached its real validation.
_STEPS_TO_REACH_A_VALIDATION = 1000
_MAX_RANKS_OF_A_GROUP = 8

_SPLIT_ONCE = "Split the data once, with a fixed seed, and before any copying or oversampling."


class _Circumstances(NamedTuple):
    """What else is known, besides the evaluations of one series."""

    training: TrainingData
    held_out: list[EvaluationData]  # the training's evaluations that are not known to overlap
    has_finished: bool
    unread_split: int | None  # the length of a dataset that nothing has read


class _Problem(NamedTuple):
    evaluation: EvaluationData
    message: str
    remedy: str
    severity: Severity = Severity.WARNING


@rule(
    "evaluation-on-training-data",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.forward, needs.samples],
    silence_needs=[needs.sample_hashes],
    explained_by=["same-batch-every-step"],
    also_reads=[Probe.CHECKPOINTS, Probe.EVALUATION],
)
def check(run: Run) -> Iterator[Fault]:
    """The model is validated or tested on samples that it was trained on.

    **Why it matters.** The result measures memorisation, so it hides overfitting and picks the
    wrong checkpoint. Samples are matched by content, as the model gets them and as their dataset
    stores them. That finds a wrong split, duplicates, and a split that is drawn again in each
    epoch, on each rank or after a resume, also under augmentation.

    ```python
    train_set, val_set = random_split(dataset, [0.9, 0.1])
    val_loader = DataLoader(train_set)
    ```

    **Fix.** Split the data once, with a fixed seed, and evaluate on the held-out part.

    **Not reported.** Training accuracy beside a real validation, a last pass over the training set
    or over all data, samples that repeat by chance, full-batch training, feature extraction,
    pseudo-labels, rollouts, recalibration, cross-validation, and a few samples for pictures. If the
    only recurring evaluation is on the training dataset itself, and no split is left unread, that
    may be a choice, and is `info`.
    """
    for ranks in _groups(run):
        examined = ranks[:_MAX_RANKS_OF_A_GROUP]
        problems = {}
        for rank in examined:
            if problem := _worst_problem(run, rank, examined):
                problems[rank.number] = problem
        if not problems:
            continue
        first = min(problems.values(), key=_urgency)
        affected = ranks if len(problems) == len(examined) else map(run.ranks.__getitem__, problems)
        yield Fault(
            step=first.evaluation.step,
            ranks=[rank.number for rank in affected],
            message=first.message,
            sites=first.evaluation.sites,
            remedy=first.remedy,
            severity=first.severity,
        )


def _groups(run: Run) -> list[list[Rank]]:
    """Return the sets of ranks that train one model, if any rank evaluates it."""
    if not any(evaluated_trainings(rank) for rank in run.ranks.values()):
        return []
    groups = [list(ranks) for ranks in data_parallel_groups(run)] if len(run.ranks) > 1 else []
    grouped = {rank.number for ranks in groups for rank in ranks}
    return groups + [[rank] for rank in run.ranks.values() if rank.number not in grouped]


@rank_summary
def _has_finished(rank: Rank) -> bool:
    return rank.ended_well or rank.step_count >= _STEPS_TO_REACH_A_VALIDATION


def _urgency(problem: _Problem) -> tuple[bool, int]:
    return problem.severity == Severity.INFO, problem.evaluation.step


def _worst_problem(run: Run, rank: Rank, group: Sequence[Rank]) -> _Problem | None:
    problems = []
    for training in evaluated_trainings(rank):
        compared = compare_evaluations(run, rank, training, group)
        held_out = [each.evaluation for each in compared if not each.overlaps]
        unread = unread_datasets(rank)
        # A dataset may also be read without a loader.
        direct_reads = {each.series for each in held_out if not each.loader}
        has_unread = _has_finished(rank) and len(unread) > len(direct_reads)
        known = _Circumstances(
            training, held_out, _has_finished(rank), unread[0] if has_unread else None
        )
        by_series: dict[Hashable, list[ComparedEvaluation]] = {}
        for each in compared:
            by_series.setdefault(each.evaluation.series, []).append(each)
        for series in by_series.values():
            overlapping = [each for each in series if each.overlaps]
            if not overlapping or overlapping[0].evaluation.size <= _MAX_SAMPLES_FOR_DISPLAY:
                continue
            problem = (
                _split_drawn_again(series[0], overlapping[0])
                or _partial_overlap(series, overlapping[0], known)
                or _full_overlap(series, overlapping[0], known)
            )
            if problem:
                problems.append(problem)
    return min(problems, key=_urgency, default=None)


def _split_drawn_again(first: ComparedEvaluation, later: ComparedEvaluation) -> _Problem | None:
    """Find an evaluation that was held out at first, and whose samples then changed sides."""
    overlap = first.overlap
    was_held_out = overlap.trained_before <= later.overlap.trained_before // _MIN_EXPECTED_MATCHES
    expected = overlap.trained * first.share_trained_before
    if first.overlaps or not was_held_out or expected < _MIN_EXPECTED_MATCHES:
        return None
    if later.overlap.leaked < _MIN_EXPECTED_MATCHES:
        return None
    return _Problem(
        later.evaluation,
        f"The data is split anew between evaluations: {_counted(later)}, and the samples that "
        f"were held out in step {first.evaluation.step} are trained on afterwards.",
        _SPLIT_ONCE,
    )


def _partial_overlap(
    series: list[ComparedEvaluation], first: ComparedEvaluation, known: _Circumstances
) -> _Problem | None:
    """Find a mixture of trained and other samples, which nobody evaluates on purpose."""
    evaluation = first.evaluation
    if not first.is_partial or first.share_of_training_set >= _SHARE_OF_ALL:
        return None
    if not evaluation.loader:
        is_only_test = len(series) == 1 and not _held_out_elsewhere(evaluation, known)
        if evaluation.size < _MIN_SAMPLES_WITHOUT_LOADER or not (_is_fixed(series) or is_only_test):
            return None
    remedy = _SPLIT_ONCE
    if first.is_trained_only_by_peers:
        remedy = "Only other ranks train on them. Split the data with the same seed on every rank."
    return _Problem(
        evaluation, f"The held-out data overlaps the training data: {_counted(first)}.", remedy
    )


def _full_overlap(
    series: list[ComparedEvaluation], first: ComparedEvaluation, known: _Circumstances
) -> _Problem | None:
    """Find an evaluation on training data that stands in the place of a validation."""
    evaluation = first.evaluation
    is_recurring = len(series) > 1
    if not evaluation.runs_whole_model:
        return None
    if any(each.step <= known.training.last_step or not is_recurring for each in known.held_out):
        return None
    is_meant_as_held_out = _is_meant_as_held_out(series, first, known)
    if not is_meant_as_held_out and not (is_recurring and evaluation.loader):
        return None

    message = f"The only {'recurring ' if is_recurring else ''}evaluation is on training data"
    message += f": {_counted(first)}." if first.overlap.trained_before else "."
    if known.unread_split:
        message += f" A dataset of {known.unread_split:,} samples is never read."
    problem = _Problem(evaluation, message, "Evaluate on samples that training leaves out.")
    return problem if is_meant_as_held_out else problem._replace(severity=Severity.INFO)


def _is_meant_as_held_out(
    series: list[ComparedEvaluation], first: ComparedEvaluation, known: _Circumstances
) -> bool:
    """Return whether the program has set the data apart, unlike that of a training accuracy."""
    evaluation = first.evaluation
    loader = evaluation.loader
    is_recurring = len(series) > 1
    if loader and loader.is_run_by_framework and is_recurring:
        return True
    if not known.has_finished:
        return False
    is_a_part = first.share_of_training_set < _SHARE_OF_ALL
    if not loader:
        is_large = evaluation.size >= _MIN_SAMPLES_WITHOUT_LOADER
        return is_large and is_a_part and _is_fixed(series) and not evaluation.is_start_of_tensor
    is_set_apart = loader.is_exhausted and not loader.has_training_dataset
    if not is_recurring:
        return is_set_apart and is_a_part
    if known.unread_split:
        return True
    return is_set_apart and (is_a_part or not known.training.may_use_evaluations)


def _held_out_elsewhere(evaluation: EvaluationData, known: _Circumstances) -> bool:
    """Return whether another line evaluates on held-out data. This one may take several calls."""
    return any(each.sites != evaluation.sites for each in known.held_out)


def _is_fixed(series: list[ComparedEvaluation]) -> bool:
    """Return whether an evaluation recurs with the same samples, unlike a rollout."""
    samples = {all_hashes(each.evaluation.inputs).tobytes() for each in series[:2]}
    return len(series) > 1 and len(samples) == 1


def _counted(compared: ComparedEvaluation) -> str:
    overlap = compared.overlap
    count = f"{overlap.trained_before:,}"
    if not compared.is_training_known:
        count = f"at least {count}"
    return (
        f"{compared.evaluation.model} has been trained on {count} of the {overlap.examined:,} "
        "samples that were compared"
    )
