"""Judges a program that runs or saves a model's initial weights after it has trained the model."""

from collections.abc import Iterator

from ranktrace._analyzer.check.finding import Fault, Severity
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller
from ranktrace._analyzer.training.copy_uses import CopyUse, copy_calls, update_of
from ranktrace._analyzer.training.initial_weights import (
    MIN_UPDATES,
    InitialWeightUses,
    initial_weight_uses,
)
from ranktrace._analyzer.training.model_copies import model_copies
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

# A range test raises the learning rate through several powers of ten, and then undoes its steps.
_RANGE_TEST_GROWTH = 100
_EVALUATIONS = (CopyUse.EVALUATED_BESIDE, CopyUse.EVALUATED_INSTEAD)


def restored_initial_weights(rank: Rank) -> Iterator[Fault]:
    """Yield a fault for each model whose initial weights take the place of its trained ones."""
    for uses in initial_weight_uses(rank):
        if uses.restarts or _is_range_test(rank):
            continue
        yield from filter(None, [_saved(rank, uses), _run(rank, uses), _run_in_part(rank, uses)])


def _saved(rank: Rank, uses: InitialWeightUses) -> Fault | None:
    if not uses.saves:
        return None
    save = uses.saves[-1]
    copies = [copy for copy in model_copies(rank) if copy.source.model.label == uses.model]
    copies = [copy for copy in copies if copy.last_change is None]
    is_only_evaluated = all(copy_calls(rank, copy).use in _EVALUATIONS for copy in copies)
    if _holds_unstepped_average(save):
        is_sure = True
    elif not is_only_evaluated and uses.trained_saves:
        return None  # a checkpoint holds a reference or a target network too
    elif save in uses.trained_saves:
        # Plain tensors may be an anchor, or kept to rewind to. A module is kept to be updated.
        is_sure = bool(copies) or _saves_uncalled_module(rank, save)
    else:
        # Unless the model itself was given them, they may be an anchor in a file of its own.
        is_in_model = save.link is not None and save.link.subject == uses.model
        replaces_trained = is_in_model or bool(copies) or not uses.trained_saves
        is_sure = replaces_trained and not _may_be_the_best(uses)
    return _fault(rank, uses, save, "saves", is_sure=is_sure)


def _run(rank: Rank, uses: InitialWeightUses) -> Fault | None:
    if not uses.runs or 2 * len(uses.runs) > rank.step_count - MIN_UPDATES:
        return None  # in most steps, they stand in for a reference model
    inputs = {run.rollups(Role.INPUT) for run in uses.runs}
    is_repeated = len(inputs) < len(uses.runs)  # which gives the same result again
    is_sure = (is_repeated or not uses.trained_runs) and not _may_be_the_best(uses)
    return _fault(rank, uses, uses.runs[0], "runs the model with", is_sure=is_sure)


def _run_in_part(rank: Rank, uses: InitialWeightUses) -> Fault | None:
    if uses.left_behind is None:
        return None
    run, names = uses.left_behind
    return Fault(
        step=run.step,
        ranks=[rank.number],
        tensors=names,
        message=f"This runs {rank.shared_name(uses.model)} with a copy of its weights that follows "
        f"only in part: it keeps the first values of {some_of(names)}, which training changes.",
        sites=site_and_caller(run) + site(update_of(rank, uses.model), "changes them"),
        remedy="Update the copy from every parameter that is trained.",
    )


def _saves_uncalled_module(rank: Rank, save: Event) -> bool:
    """Return whether a save follows the `state_dict()` of a module that has never been called."""
    takes = rank.steps[save.step].of_kind(Kind.TAKE_STATE)
    classes = {model.details["class"] for model in rank.of_kind(Kind.MODEL)}
    return any(not take.subject and take.details["class"] in classes for take in takes)


def _may_be_the_best(uses: InitialWeightUses) -> bool:
    """Return whether early stopping may have found that training only made the model worse."""
    return uses.was_run_before and bool(uses.trained_runs) and len(uses.runs) < 2


def _holds_unstepped_average(save: Event) -> bool:
    """Return whether a save holds a torch `AveragedModel` whose count of updates is 0."""
    for (_, name), tensor in save.tensors(Role.SAVED).items():
        if name.rpartition(".")[2] == "n_averaged" and tensor.is_zero:
            return True
    return False


def _is_range_test(rank: Rank) -> bool:
    rates = [rate for step in rank.steps if (rate := step.learning_rate)]
    return bool(rates) and rates == sorted(set(rates)) and rates[-1] > _RANGE_TEST_GROWTH * rates[0]


def _fault(rank: Rank, uses: InitialWeightUses, use: Event, verb: str, *, is_sure: bool) -> Fault:
    load = rank.steps[use.step].last_before(use, Kind.LOAD_STATE)
    return Fault(
        step=use.step,
        ranks=[rank.number],
        tensors=list(uses.hashes),
        message=f"After {counted(use.step, 'step')}, this {verb} the very weights that "
        f"{rank.shared_name(uses.model)} had before it was trained.",
        sites=[
            *site(use),
            *site(load, "loads them"),
            *site(update_of(rank, uses.model), "changes the model, and not its copy"),
            *site_and_caller(use)[1:],
        ],
        remedy="If they come from a moving average or a best checkpoint, update that during "
        "training.",
        # A run that was stopped may not have reached the first update of an average.
        severity=None if is_sure and rank.ended_well else Severity.INFO,
    )
