"""Compares the weights and the optimizer state after a resume with those at its checkpoint."""

from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.compare.distance import compare_tensors
from ranktrace._analyzer.trace.events import Event, ForwardEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.resumes import Resume, compared_ranks
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# A checkpoint in bfloat16 or with 8-bit weights gives them back within this relative distance.
_ROUNDING_DISTANCE = 0.02
# A learned scalar moves too little for that. Beside weights that are exact, it must be within this.
_SCALAR_DISTANCE = 1e-4
# Independent random tensors are 1.4 apart. Pruning, noise or a few updates stay below this.
_UNRELATED_DISTANCE = 0.9


class StateSource(NamedTuple):
    """The parameter to which a tensor of optimizer state belonged at the checkpoint."""

    rank: int
    name: str
    weight_hash: int | None


def taken_on(rank: Rank, resume: Resume) -> Event | None:
    """Return a rank's `optimizer_state` event at the checkpoint. Often only rank 0 has one."""
    if resume.taken.step > rank.step_count:
        return None
    for event in reversed(rank.steps[resume.taken.step].of_kind(Kind.OPTIMIZER_STATE)):
        if event.subject == resume.taken.subject and not event.details["restored"]:
            return event
    return None


def weights_at_checkpoint(rank: Rank, resume: Resume) -> list[RecordedTensor]:
    """Return a rank's weights as the last update left them, and as they were when it saved.

    The two differ if the program clamps its weights, or swaps in an average to save it.
    """
    step = resume.before.updates[-1].step
    if step >= rank.step_count:
        return []
    weights: list[RecordedTensor] = []
    for update in rank.steps[step].updates[::-1]:
        if resume.before.optimizer in update.optimizers:
            weights += update.outermost_step.tensors(Role.UPDATED_WEIGHT).values()
            break
    if taken := taken_on(rank, resume):
        weights += taken.tensors(Role.OPTIMIZER_PARAMETER).values()
    return weights


def state_sources(resume: Resume) -> dict[int, list[StateSource]]:
    """Return where each tensor of optimizer state belonged at the checkpoint, by its hash."""
    sources: dict[int, list[StateSource]] = {}
    for rank in compared_ranks(resume.before.run):
        taken = taken_on(rank, resume)
        if taken is None:
            continue
        weights = taken.hashes(Role.OPTIMIZER_PARAMETER)
        states = taken.hashes(Role.OPTIMIZER_STATE)
        for key in sorted(taken.nonzero(Role.OPTIMIZER_STATE)):
            source = StateSource(rank.number, key[1], weights.get(key))
            sources.setdefault(states[key], []).append(source)
    return sources


def changed_parameters(resume: Resume) -> dict[TensorKey, RecordedTensor]:
    """Return the optimizer's parameters that do not have the values which they had before.

    A parameter that is new, or has another shape, has no earlier value and is not among them.
    """
    earlier = weights_at_checkpoint(resume.before.rank, resume)
    current = resume.restored.tensors(Role.OPTIMIZER_PARAMETER)
    by_name = _by_name(earlier)
    earlier_hashes = {tensor.hash for tensor in earlier}
    current_hashes = {tensor.hash for tensor in current.values()}
    initial = _initial_hashes(resume)
    loaded: set[int] = set()
    for load in resume.loads("module"):
        loaded.update(load.hashes(Role.LOADED).values())
    has_exact_weights = bool((earlier_hashes & current_hashes) - initial)

    changed = {}
    for key, tensor in current.items():
        candidates = [each for each in by_name.get(tensor.name, []) if each.layout == tensor.layout]
        if not candidates or any(each.hash == tensor.hash for each in candidates):
            continue
        if tensor.hash in earlier_hashes and not _is_in_a_model(key, resume):
            continue  # its name is only its position in the optimizer
        if all(each.hash in current_hashes for each in candidates) and (
            tensor.hash not in earlier_hashes
        ):
            continue  # its namesakes in other models are restored, so this one is new
        limit = _ROUNDING_DISTANCE
        if any(each.hash in loaded for each in candidates):
            limit = _UNRELATED_DISTANCE  # the program has changed it after loading it, as to prune
        elif tensor.value is not None and has_exact_weights:
            limit = _SCALAR_DISTANCE
        is_reset = tensor.hash in initial and has_exact_weights
        if is_reset or _distance(tensor, candidates) > limit:
            changed[key] = tensor
    return changed


def unrestored_companions(resume: Resume) -> dict[TensorKey, ForwardEvent]:
    """Return the untrained weights in the step, such as a target network's, that are not restored.

    They are recognised by their names and by the line that calls their model. They may have moved a
    little since they were last read, or be copies of the trained weights.
    """
    before = resume.before.rank.steps[resume.before.updates[-1].step]
    after = resume.after.rank.steps[resume.step]
    trained: set[TensorKey] = set()
    for step in (before, after):
        for update in step.updates:
            trained.update(update.outermost_step.hashes(Role.UPDATED_WEIGHT))
    known = set(resume.restored.hashes(Role.OPTIMIZER_PARAMETER).values())
    earlier: dict[object, list[RecordedTensor]] = {}
    for forward in before.of_kind(Kind.FORWARD):
        for key, tensor in forward.tensors(Role.WEIGHT).items():
            known.add(tensor.hash)
            if key not in trained:
                earlier.setdefault((forward.stack[:1], tensor.name), []).append(tensor)
    for load in resume.loads("module"):
        known.update(_hashes_set_by(load))

    initial = _initial_hashes(resume)
    unrestored = {}
    for forward in between(after.of_kind(Kind.FORWARD), _last_load_seq(resume)):
        for key, tensor in forward.tensors(Role.WEIGHT).items():
            if key in trained or tensor.hash in known or len(tensor.layout["shape"]) < 2:
                continue
            namesakes = earlier.get((forward.stack[:1], tensor.name), [])
            candidates = [each for each in namesakes if each.layout == tensor.layout]
            if not candidates:
                continue
            if tensor.hash in initial or _distance(tensor, candidates) > _UNRELATED_DISTANCE:
                unrestored[key] = forward
    return unrestored


def unrestored_buffers(resume: Resume) -> dict[TensorKey, ForwardEvent]:
    """Return the trained models' buffers that are back at their initial values, or drawn anew.

    Scalars and buffers with a row for each sample are left out: they count, or carry state.
    """
    before = resume.before.updates[-1].outermost_step.tensors(Role.UPDATED_BUFFER)
    by_name = _by_name(before.values())
    initial = _initial_hashes(resume, Role.BUFFER)
    models = {owner for owner, _ in resume.restored.hashes(Role.OPTIMIZER_PARAMETER)}
    unrestored = {}
    forwards = resume.after.rank.steps[resume.step].training_forwards
    for forward in between(forwards, _last_load_seq(resume)):
        sizes: set[int] = set()
        for tensor in forward.tensors(Role.INPUT).values():
            sizes.update(tensor.layout["shape"][:1])
        for key, tensor in forward.tensors(Role.BUFFER).items():
            shape = tensor.layout["shape"]
            is_carried = len(shape) > 1 and not sizes.isdisjoint(shape[:2])
            if key[0] not in models or tensor.value is not None or is_carried:
                continue
            namesakes = by_name.get(tensor.name, [])
            candidates = [each for each in namesakes if each.layout == tensor.layout]
            if not candidates or any(each.hash == tensor.hash for each in candidates):
                continue
            was_constant = all(each.hash in initial for each in candidates)
            is_redrawn = was_constant and _distance(tensor, candidates) > _UNRELATED_DISTANCE
            if tensor.hash in initial or is_redrawn:
                unrestored[key] = forward
    return unrestored


def unloaded_copy(resume: Resume) -> list[str]:
    """Return the saved names of a second copy of the model, such as an average, that is not loaded.

    It counts only if it is a module's state, and the resumed job saves it again.
    """
    rank = resume.before.rank
    trained = resume.taken.tensors(Role.OPTIMIZER_PARAMETER)
    step = rank.steps[min(resume.taken.step, rank.step_count)]
    owners = {owner for owner, _ in trained}
    if all(taken.subject in owners for taken in step.of_kind(Kind.TAKE_STATE)):
        return []
    restored = set(resume.restored.hashes(Role.OPTIMIZER_PARAMETER).values())
    for event in resume.after.rank.steps[resume.step].events:
        restored.update(event.hashes(Role.LOADED).values(), event.hashes(Role.WEIGHT).values())
    saved_again: dict[TensorKey, int] = {}
    for save in between(resume.after.rank.of_kind(Kind.SAVE_TENSORS), resume.restored.seq)[:1]:
        for each in resume.after.rank.steps[save.step].of_kind(Kind.SAVE_TENSORS):
            saved_again |= each.hashes(Role.SAVED)

    matrices = [tensor for tensor in trained.values() if len(tensor.layout["shape"]) > 1]
    names = []
    for save in step.of_kind(Kind.SAVE_TENSORS):
        for key, tensor in save.tensors(Role.SAVED).items():
            if tensor.hash in restored or saved_again.get(key, tensor.hash) == tensor.hash:
                continue
            if any(_is_copy_of(tensor, weight) for weight in matrices):
                names.append(tensor.name)
    return names


def _is_copy_of(saved: RecordedTensor, weight: RecordedTensor) -> bool:
    """Return whether a saved tensor has a weight's name, and is near it without being equal."""
    if not saved.name.endswith(f".{weight.name}") or saved.layout != weight.layout:
        return False
    return saved.hash != weight.hash and _distance(saved, [weight]) < _UNRELATED_DISTANCE


def _last_load_seq(resume: Resume) -> int:
    return max(
        (load.seq for load in resume.loads("module") + resume.loads("optimizer")), default=-1
    )


def _hashes_set_by(load: Event) -> Iterable[int]:
    """Return the hashes of a module's weights after a load that left none of them out."""
    return () if load.details["missing"] else load.hashes(Role.LOADED).values()


def _is_in_a_model(key: TensorKey, resume: Resume) -> bool:
    owner, _ = key
    return owner not in resume.after.updates[0].optimizers


def _by_name(tensors: Iterable[RecordedTensor]) -> dict[str, list[RecordedTensor]]:
    by_name: dict[str, list[RecordedTensor]] = {}
    for tensor in tensors:
        by_name.setdefault(tensor.name, []).append(tensor)
    return by_name


def _initial_hashes(resume: Resume, role: Role = Role.WEIGHT) -> set[int]:
    """Return the hashes of all weights or buffers before the first update of the old optimizer."""
    first = resume.before.updates[0]
    hashes: set[int] = set()
    for event in between(resume.before.rank.steps[first.step].events, before=first.call.last_seq):
        hashes.update(event.hashes(role).values())
    return hashes


def _distance(tensor: RecordedTensor, candidates: Iterable[RecordedTensor]) -> float:
    """Return the relative distance to the nearest candidate, or NaN if it is unknown."""
    return min(compare_tensors({"": tensor}, {"": each}).distance for each in candidates)
