"""Finds a resume that gives a parameter or a rank other values than it had at the checkpoint."""

from collections.abc import Iterator, Sequence

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.first_fault import first_fault
from ranktrace._analyzer.check.resumed_state import (
    changed_parameters,
    state_sources,
    taken_on,
    unloaded_copy,
    unrestored_buffers,
    unrestored_companions,
    weights_at_checkpoint,
)
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.own_parameters import (
    differing_weights,
    own_parameters,
    unshared_weights,
)
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.training.optimizers import optimizer_declaration
from ranktrace._analyzer.training.resumes import (
    Resume,
    compared_ranks,
    needs_a_resume,
    nonzero_hashes,
    resumes,
)
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


@rule(
    "resume-with-wrong-state",
    Category.CHECKPOINT,
    Severity.WARNING,
    needs=[needs.load, needs_a_resume],
    explained_by=[
        "ranks-overwrite-checkpoint",
        "saved-state-aliases-weights",
        "trained-weights-not-saved",
        "weights-not-loaded",
    ],
)
def check(run: Run) -> Iterator[Fault]:
    """After a resume, a weight or its optimizer state is not the one that it was at the checkpoint.

    A resume is a new optimizer whose state is loaded. It is compared with the step, in this or an
    earlier attempt, at which that state was taken.

    **Why it matters.** Shapes match, so nothing fails. But every rank has rank 0's shard, Adam's
    moments belong to other parameters, or a layer, a buffer or an average starts again.

    ```python
    state = torch.load("rank0.pt")  # on every rank
    ```

    **Fix.** Load each rank's own file, restore all that the step reads, and build the optimizer
    with its parameters in the same order as before.

    **Not reported.** A new optimizer, a rollback of the same optimizer, new parameters, rounding to
    16 bits, weights that are pruned or perturbed after the load, replicas that were averaged now
    and then, trials that go on from the best of them, shards for another world size, and a
    target network that is copied from the model.
    """
    yield from first_fault(map(_judge, resumes(run)))


def _judge(resume: Resume) -> Fault | None:
    if not resume.has_same_world_size and _is_sharded(resume):
        return None
    for find in (_wrong_weights, _wrong_optimizer_state, _wrong_untrained_state, _lost_average):
        if fault := find(resume):
            return fault
    return None


def _is_sharded(resume: Resume) -> bool:
    """Return whether the ranks hold different weights, before or after the resume."""
    before, after = resume.before, resume.after
    for training, step in (before, before.updates[-1].step), (after, resume.step):
        for other in compared_ranks(training.run):
            if other is not training.rank and differing_weights(training.rank, other, step):
                return True
    return False


def _wrong_weights(resume: Resume) -> Fault | None:
    changed = changed_parameters(resume)
    if not changed:
        return None
    rank = resume.before.rank
    is_unshared = taken_on(rank, resume) is not None
    for other in compared_ranks(resume.before.run):
        if other is rank:
            continue
        own = _own_names(resume, other)
        theirs = {tensor.hash for tensor in weights_at_checkpoint(other, resume)}
        borrowed = [key for key, tensor in changed.items() if tensor.hash in theirs]
        if keys := [key for key in borrowed if key[1] in own]:
            message = (
                f"Rank {resume.after.rank.number} resumes with rank {other.number}'s values of "
                f"{some_of(names_of(keys))}, and not with its own from {resume.origin}."
            )
            sites = site(resume.file_load) + _load_sites(resume, keys)
            return _fault(resume, keys, message, sites, "Load each rank's own weights.")
        for key in borrowed:  # replicas go on from one copy
            del changed[key]
        is_unshared = is_unshared or bool(own)
    # A replica that has not saved is judged on the rank that has, whose weights were read then.
    if not changed or not is_unshared:
        return None
    keys = list(changed)
    message = (
        f"The optimizer goes on from {resume.origin}, but with other values of "
        f"{some_of(names_of(keys))} than it had then."
    )
    sites = _load_sites(resume, keys) + site(resume.taken, "takes the state")
    sites += site(resume.file_load) + site(resume.last_load("optimizer"))
    remedy = "Save and load every trained weight with its optimizer, and initialise before loading."
    return _fault(resume, keys, message, sites, remedy)


def _own_names(resume: Resume, other: Rank) -> set[str]:
    """Return the parameters for which the other rank's values are no substitute."""
    rank, update = resume.before.rank, resume.before.updates[-1]
    own = set(names_of(own_parameters(rank, other, update.step)))
    # Ranks need not exchange anything to own a part each: it is enough that each saves its part.
    # But trials with different settings may all go on from the best.
    if update.step >= other.step_count:
        return own
    settings = [each.hyperparameters for each in other.steps[update.step].updates]
    if update.hyperparameters in settings:
        saved = _saved_hashes(resume, Role.SAVED)
        for (_, name), tensor in unshared_weights(rank, other, update.step).items():
            if tensor.hash in saved:
                own.add(name)
    return own


def _saved_hashes(resume: Resume, role: Role) -> set[int]:
    """Return the hashes of what the rank itself saved at the checkpoint."""
    rank = resume.before.rank
    hashes: set[int] = set()
    for save in rank.steps[min(resume.taken.step, rank.step_count)].of_kind(Kind.SAVE_TENSORS):
        hashes |= nonzero_hashes(save, role)
    return hashes


def _load_sites(resume: Resume, keys: Sequence[TensorKey]) -> list[Site]:
    """Return the line of the load that should have set a parameter."""
    _, name = keys[0]
    loads = resume.loads("module")
    for load in reversed(loads):
        if name in names_of(load.hashes(Role.LOADED)):
            return site(load)
    return site(resume.last_load("module") or resume.last_load("optimizer"))


def _wrong_optimizer_state(resume: Resume) -> Fault | None:
    sources = state_sources(resume)
    number = resume.before.rank.number
    weights = resume.restored.hashes(Role.OPTIMIZER_PARAMETER)
    restored_weights = {each.hash for each in weights_at_checkpoint(resume.before.rank, resume)}
    has_saved_its_own = _has_saved_its_own_state(resume)
    wrong = {}
    for key, state in resume.restored.hashes(Role.OPTIMIZER_STATE).items():
        if state not in sources or weights.get(key) not in restored_weights:
            continue
        fitting = [each for each in sources[state] if each.weight_hash == weights[key]]
        if not fitting:
            is_own = any((each.rank, each.name) == (number, key[1]) for each in sources[state])
            if not is_own or key[0] == resume.after.optimizer:  # whose names are positions
                wrong[key] = min(sources[state], key=lambda each: each.rank != number)
        elif has_saved_its_own and all(each.rank != number for each in fitting):
            wrong[key] = fitting[0]
    if not wrong:
        return None
    (_, name), source = next(iter(wrong.items()))
    load = site(resume.last_load("optimizer"))
    if source.rank == number:
        message = f"{name} gets the optimizer state that {source.name} had in {resume.origin}."
        declaration = optimizer_declaration(resume.after.rank, resume.after.updates[0])
        sites = load + site(declaration, "lists the parameters in another order")
        remedy = "Give the optimizer its parameters in the same order as before the checkpoint."
    else:
        message = (
            f"Rank {resume.after.rank.number} resumes with the optimizer state that rank "
            f"{source.rank} had for {source.name} in {resume.origin}, and not with its own."
        )
        sites = site(resume.file_load) + load + site(resume.taken, "takes the state")
        remedy = "Save and load each rank's own optimizer state."
    return _fault(resume, list(wrong), message, sites, remedy)


def _has_saved_its_own_state(resume: Resume) -> bool:
    rank = resume.before.rank
    taken = taken_on(rank, resume)
    if taken is None or not resume.has_same_world_size:
        return False
    states = nonzero_hashes(taken, Role.OPTIMIZER_STATE)
    return not states.isdisjoint(_saved_hashes(resume, Role.OPTIMIZER_STATE))


def _wrong_untrained_state(resume: Resume) -> Fault | None:
    unrestored = unrestored_companions(resume) or unrestored_buffers(resume)
    if not unrestored:
        return None
    keys = list(unrestored)
    owner, _ = keys[0]
    message = (
        f"Training goes on from {resume.origin}, but {owner} has other values of "
        f"{some_of(names_of(keys))} than it had then. No optimizer trains them."
    )
    models = [each for each in resume.after.rank.of_kind(Kind.MODEL) if each.subject == owner]
    sites = site(resume.last_load("module")) + site(resume.taken, "takes the state")
    sites += site(models[0] if models else unrestored[keys[0]], "is not restored")
    return _fault(resume, keys, message, sites, "Save and load these tensors too.")


def _lost_average(resume: Resume) -> Fault | None:
    names = unloaded_copy(resume)
    if not names:
        return None
    message = (
        f"The checkpoint of {resume.origin} has a second copy of the weights, with "
        f"{some_of(names)}. It is not loaded, although the resumed job keeps such a copy too."
    )
    sites = site(resume.last_load("module")) + site(resume.last_load("optimizer"))
    keys = [("", name) for name in names]
    remedy = "Load the average's state too, or it begins again."
    return _fault(resume, keys, message, sites + site(resume.file_load), remedy)


def _fault(
    resume: Resume, keys: Sequence[TensorKey], message: str, sites: list[Site], remedy: str
) -> Fault:
    return Fault(
        step=resume.step,
        ranks=[resume.after.rank.number],
        tensors=names_of(keys),
        message=message,
        sites=sites,
        remedy=remedy,
    )
