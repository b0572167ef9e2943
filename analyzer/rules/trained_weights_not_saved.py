"""Finds trained parameters that no save of the run holds, although the run saves their model."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.first_fault import first_fault
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.own_parameters import own_parameters
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import Event, between, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site, site_and_caller
from ranktrace._analyzer.training.resumes import compared_ranks, nonzero_hashes
from ranktrace._analyzer.training.saved_weights import SavedWeights, saved_weights
from ranktrace._analyzer.words import some_of, span_of_ranks
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

# A checkpoint that has stopped following the model shows in any few saves.
_SAVES_COMPARED = 32


class _RankSaves(NamedTuple):
    """What one rank saves, and what it seems to leave out unless another rank saves that."""

    held: frozenset[TensorKey]
    last_step: int | None  # of a save that holds trained values exactly
    fault: Fault | None
    left_out: list[TensorKey]


@rule(
    "trained-weights-not-saved",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.saves, needs.optimizer],
    silence_needs=[needs.update_values],
    explained_by=["saved-state-aliases-weights", "replicas-diverged", "gradients-differ"],
)
def check(run: Run) -> Iterator[Fault]:
    """A parameter is trained, but no save holds its trained values.

    The fingerprints of all that torch.save, safetensors and distributed checkpoints write are
    compared with those of the weights. The parameter may be left out, be another rank's expert or
    shard, or be saved with its initial or an old value.

    **Why it matters.** Training looks fine, and the model that is loaded later is another one.

    ```python
    torch.save({k: v for k, v in model.state_dict().items() if "lora" in k}, path)  # and the head?
    ```

    **Fix.** Save all that an optimizer changes, from every rank that has values of its own, and
    take the state when you save it.

    **Not reported.** Frozen weights; an average, a cast, a merged or the best version of a weight;
    and a model with an optimizer of its own, such as a discriminator. It is info if a whole part of
    a model is saved without the optimizer, since the rest may serve only the training. What is
    written by pickle, NumPy or an exporter is not seen, and any plain float in a save may be the
    value of a learned scalar.
    """
    summaries = {number: _rank_saves(rank) for number, rank in run.ranks.items()}
    faults = []
    for number, summary in summaries.items():
        if summary.fault and not _is_saved_by_others(number, summary.left_out, summaries):
            faults.append(summary.fault)
    yield from first_fault([*faults, _other_ranks_left_out(run, summaries)])


def _is_saved_by_others(
    number: int, keys: list[TensorKey], summaries: dict[int, _RankSaves]
) -> bool:
    for other, summary in summaries.items():
        if other != number and not summary.held.isdisjoint(keys):
            return True
    return False


@rank_summary
def _rank_saves(rank: Rank) -> _RankSaves:
    saved = saved_weights(rank)
    left_out = _left_out(saved)
    fault = _left_out_fault(rank, saved, left_out) if left_out else None
    if fault is None or fault.severity == Severity.INFO:
        fault = _stale_checkpoint(rank) or fault
    last_step = max((save.step for save in saved.exact.values()), default=None)
    return _RankSaves(frozenset(saved.versions), last_step, fault, left_out)


def _left_out(saved: SavedWeights) -> list[TensorKey]:
    """Return the parameters that no save holds, of the models and optimizers that are saved."""
    # A model or an optimizer counts as saved up to the last save that has something of it.
    saved_until: dict[str, int] = {}
    for found in (saved.versions, saved.initial, saved.with_state):
        for key, save in found.items():
            if key in saved.trained and (saved.versions or saved.initial):
                for label in (key[0], saved.trained[key].optimizer):
                    saved_until[label] = max(saved_until.get(label, 0), save.seq)
    left_out = []
    for key, parameter in saved.trained.items():
        until = max(saved_until.get(key[0], 0), saved_until.get(parameter.optimizer, 0))
        is_due = parameter.since < until
        if is_due and key not in saved.versions and not saved.may_hold(parameter.tensor):
            left_out.append(key)
    return left_out


def _left_out_fault(rank: Rank, saved: SavedWeights, keys: list[TensorKey]) -> Fault:
    severity = None
    if stale := [key for key in keys if key in saved.initial]:
        save = saved.initial[stale[0]]
        keys = stale
        message = "This saves the values that {} had before training, and no save has later ones."
    elif with_state := [key for key in keys if key in saved.with_state]:
        save = _save_beside(saved, with_state)
        keys = with_state
        message = "No save holds {}, although the optimizer's state for that is saved."
    else:
        save = _save_beside(saved, keys)
        message = "No save holds {}, which the run has trained."
        optimizers = {saved.trained[key].optimizer for key in saved.versions}
        is_trained_apart = all(saved.trained[key].optimizer not in optimizers for key in keys)
        if is_trained_apart or not _leaves_out_frozen_weights(rank, saved, save):
            severity = Severity.INFO
    later_saves = between(rank.of_kind(Kind.SAVE_TENSORS), saved.trained[keys[0]].since)
    save = next((each for each in later_saves if each.stack == save.stack), save)
    return Fault(
        step=save.step,
        ranks=[rank.number],
        tensors=names_of(keys),
        message=message.format(some_of(_describe(keys, saved))),
        sites=_sites_of_save(rank, save),
        remedy="Save every parameter that an optimizer changes, as it is at that moment.",
        severity=severity,
    )


def _describe(keys: Iterable[TensorKey], saved: SavedWeights) -> list[str]:
    """Name some parameters, with their owners if several have trained ones."""
    owners = {owner for owner, _ in saved.trained}
    if len(owners) == 1:
        return names_of(keys)
    return [f"{owner}'s {name}" for owner, name in keys]


def _save_beside(saved: SavedWeights, keys: list[TensorKey]) -> Event:
    """Return the save that should hold some parameters: the first with weights of their model."""
    owner, optimizer = keys[0][0], saved.trained[keys[0]].optimizer
    saves = saved.versions | saved.initial
    related = []
    for key, save in saves.items():
        if key[0] == owner or saved.trained[key].optimizer == optimizer:
            related.append(save)
    return min(related or saves.values(), key=lambda save: save.seq)


def _leaves_out_frozen_weights(rank: Rank, saved: SavedWeights, save: Event) -> bool:
    """Return whether the save picks the trained weights out of a module, as for an adapter.

    It is then meant to hold all that was trained, and is no export of one part of the model.
    """
    for model in rank.of_kind(Kind.MODEL):
        held = [name for owner, name in saved.versions if owner == model.subject]
        if not held:
            continue
        prefix = _common_module(held)
        for event in rank.steps[max(save.step - 1, 0)].events:
            for key, value in event.hashes(Role.WEIGHT).items():
                owner, name = key
                is_inside = owner == model.subject and name.startswith(prefix)
                if is_inside and name in model.details["frozen"] and value not in saved.hashes:
                    return True
    return False


def _common_module(names: list[str]) -> str:
    """Return the prefix of the innermost module that has all these parameters, such as `layer.`."""
    prefix = ""
    for part in names[0].split(".")[:-1]:
        if not all(name.startswith(f"{prefix}{part}.") for name in names):
            break
        prefix += f"{part}."
    return prefix


def _sites_of_save(rank: Rank, save: Event) -> list[Site]:
    taken = save.link or rank.steps[save.step].last_before(save, Kind.TAKE_STATE)
    return site(save) + site(taken, "takes the state") + site_and_caller(save)[1:]


def _stale_checkpoint(rank: Rank) -> Fault | None:
    """Find a line that saves the same weights twice, beside an optimizer's state that moves on."""
    by_line: dict[object, list[Event]] = {}
    for save in rank.of_kind(Kind.SAVE_TENSORS)[-_SAVES_COMPARED:]:
        if save.readings_of(Role.OPTIMIZER_STATE) and save.details["complete"]:
            by_line.setdefault(save.stack, []).append(save)
    for saves in by_line.values():
        for earlier, later in pairwise(saves):
            if earlier.rollups(Role.OPTIMIZER_STATE) == later.rollups(Role.OPTIMIZER_STATE):
                continue
            if names := _old_weights_in(rank, earlier, later):
                return Fault(
                    step=later.step,
                    ranks=[rank.number],
                    tensors=names,
                    message=f"This saves {some_of(names)} as in step {earlier.step}, although "
                    "training and the saved optimizer state have moved on.",
                    sites=_sites_of_save(rank, later),
                    remedy="Take the model's state_dict() anew for each checkpoint.",
                )
    return None


def _old_weights_in(rank: Rank, earlier: Event, later: Event) -> list[str]:
    """Return the weights that were current at one save, if the next has no other matrices."""
    old = nonzero_hashes(earlier, Role.SAVED)
    for tensor in later.tensors(Role.SAVED).values():
        if len(tensor.layout["shape"]) > 1 and tensor.hash not in old and not tensor.is_zero:
            return []
    if not earlier.step or earlier.step == later.step:
        return []
    still_saved = old & nonzero_hashes(later, Role.SAVED)
    current: dict[TensorKey, int] = {}
    for update in rank.steps[later.step - 1].updates:
        current |= update.weights("hash")
    keys = []
    for update in rank.steps[earlier.step - 1].updates:
        for key, value in update.weights("hash").items():
            if value in still_saved and current.get(key, value) != value:
                keys.append(key)
    return names_of(keys)


def _other_ranks_left_out(run: Run, summaries: dict[int, _RankSaves]) -> Fault | None:
    """Find ranks with weights of their own that neither they nor the saving ranks have saved."""
    steps = {number: each.last_step for number, each in summaries.items() if each.last_step}
    if not steps or len(run.ranks) < 2 or run.missing_ranks:
        return None
    saver = run.ranks[max(steps, key=steps.__getitem__)]
    step = steps[saver.number]
    savers = [run.ranks[number] for number in steps]
    lost: dict[int, list[TensorKey]] = {}
    saved = None
    for rank in compared_ranks(run):
        if rank is saver or summaries[rank.number].held >= summaries[saver.number].held:
            continue
        own = own_parameters(rank, saver, step - 1)
        if not own:
            continue
        saved = saved or saved_weights(saver)
        savers_own = own_parameters(saver, rank, step - 1)
        if savers_own and savers_own.keys().isdisjoint(saved.exact):
            continue  # they are gathered into other tensors, or are left out on all ranks
        hashes = _saved_in_step(savers, step)
        for key, tensor in own.items():
            is_held = key in summaries[rank.number].held or tensor.hash in hashes
            if not (is_held or saved.may_hold(tensor) or saved.may_have_gathered(tensor)):
                lost.setdefault(rank.number, []).append(key)
    if not lost or saved is None:
        return None
    names = names_of(next(iter(lost.values())))
    save = min(saved.exact.values(), key=lambda each: each.seq)
    return Fault(
        step=save.step,
        ranks=sorted({saver.number, *lost}),
        tensors=names,
        message=f"Rank {saver.number} saves its own weights, but no save holds the values of "
        f"{some_of(names)} that only {span_of_ranks(lost)} trained.",
        sites=_sites_of_save(saver, save),
        remedy="Gather the ranks' weights before you save, or save a file for each rank.",
    )


def _saved_in_step(ranks: list[Rank], step: int) -> set[int]:
    hashes: set[int] = set()
    for rank in ranks:
        if step <= rank.step_count:
            for save in rank.steps[step].of_kind(Kind.SAVE_TENSORS):
                hashes.update(save.hashes(Role.SAVED).values())
    return hashes
