"""Finds files that hold a trained model with some values untrained, misordered or missing."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._analyzer.words import some_of
from ranktrace._replay.subjects.saved.module_copies import copy_module, run_copy
from ranktrace._replay.subjects.saved.observed import (
    ModelTensor,
    SavedFile,
    SavedInStep,
    TrainedPart,
)
from ranktrace._replay.subjects.saved.outputs import nearest_pair, tolerance_for
from ranktrace._replay.subjects.saved.values import (
    has_same_elements,
    is_stored_in,
    precision_of,
    share_found,
)
from ranktrace._replay.verify.experiment import (
    CannotRun,
    SourceLine,
    Unexamined,
    Violation,
    experiment,
)


class _Entry(NamedTuple):
    file: SavedFile
    key: str
    tensor: torch.Tensor


class _Contents:
    """What the files of a step hold of one model."""

    def __init__(self, model: TrainedPart, saved: SavedInStep) -> None:
        self.model = model
        self.entries = [
            _Entry(file, key, tensor)
            for file in saved.files
            for key, tensor in file.tensors.items()
        ]
        self.held: dict[ModelTensor, list[_Entry]] = {}  # where each is stored as it is now
        self.namesakes: dict[ModelTensor, list[_Entry]] = {}  # other values under its name
        for tensor in model.tensors:
            for entry in self.entries:
                part = tensor.part_of(entry.tensor)
                if part is not None and is_stored_in(tensor.value, part):
                    self.held.setdefault(tensor, []).append(entry)
                elif part is not None and tensor.is_named_by(entry.key):
                    self.namesakes.setdefault(tensor, []).append(entry)
        self.trained = [t for t in model.tensors if t.is_trained and t.is_parameter]
        self.unsaved = [tensor for tensor in self.trained if tensor not in self.held]


@experiment(
    "saved-weights-wrong",
    group="round-trip",
    subject="saved",
    category="checkpoint",
    severity="error",
)
def run(saved: SavedInStep) -> Iterator[Violation | Unexamined]:
    """A file holds the trained model, but with values that are untrained, misordered or missing.

    All tensors that a rank writes in the step, with `torch.save`, safetensors or a distributed
    checkpoint, are compared with the model as the last update left it.

    **Why it matters.** The file loads, perhaps with `strict=False`, and gives another model. This
    shows only after the job has ended and the trained weights are gone.

    ```python
    torch.save(dict(model.named_parameters()), path)  # without BatchNorm's statistics
    ```

    **Fix.** Save `state_dict()` of the model that was trained, at the time of the save. Give each
    rank's own experts or shards keys of their own.

    **Not reported.** Lower precision, averaged or best-epoch weights, an adapter without its frozen
    base, whole submodules without the rest, one file for each rank, and another order that gives
    the same output or is stored under other keys.
    """
    if not saved.files:
        raise CannotRun("this step writes no tensors to a file")
    is_any_saved = False
    for whole, *parts in saved.models:
        contents = _Contents(whole, saved)
        if len(contents.unsaved) < len(contents.trained):
            is_any_saved = True
        violation = (
            _replaced(contents)
            or _untrained(contents)
            or _misordered(contents, [whole, *parts], saved)
            or _statistics_missing(contents)
            or _weights_missing(contents, saved)
        )
        if violation:
            is_any_saved = True
            yield violation
    if not is_any_saved:
        raise CannotRun(
            "its files hold none of the latest trained weights, like an average or an earlier epoch"
        )
    for obstacle in saved.obstacles:
        yield Unexamined(f"{obstacle[0].upper()}{obstacle[1:]}.")


def _replaced(contents: _Contents) -> Violation | None:
    lost = {}
    for tensor in contents.trained:
        entries = contents.held.get(tensor, [])
        if entries and all(entry.key in entry.file.replaced for entry in entries):
            lost[tensor.name] = entries[0]
    if not lost:
        return None
    file = next(iter(lost.values())).file
    return Violation(
        message=f"When {file.path} is read back, it holds another rank's values for "
        f"{some_of(list(lost))}. A distributed checkpoint stores a plain tensor once for each key.",
        remedy="Give each rank's own weights keys of their own, or wrap them as DTensors.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(lost),
    )


def _untrained(contents: _Contents) -> Violation | None:
    """A best epoch may precede the unfreezing of some layers, but then the others differ too."""
    stale = {}
    for tensor in contents.unsaved:
        for entry in contents.namesakes.get(tensor, []):
            part = tensor.part_of(entry.tensor)
            if part is None or not tensor.was_at_first(part):
                return None
            stale[tensor.name] = entry
    if not any(entry.tensor.std() > 0 for entry in stale.values() if entry.tensor.numel() > 1):
        return None  # any model may begin with zeros and ones
    file = next(iter(stale.values())).file
    return Violation(
        message=f"{file.path} holds {some_of(list(stale))} with the values from before training, "
        f"and no file of this step has the trained ones of {contents.model.name}.",
        remedy="Take the state from the model that the optimizer updates, at the time of the save.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(stale),
    )


def _misordered(
    contents: _Contents, parts: list[TrainedPart], saved: SavedInStep
) -> Violation | None:
    reordered = {}
    for tensor in contents.unsaved:
        for entry in contents.namesakes.get(tensor, []):
            if tensor.placement is None:
                has_values = has_same_elements(tensor.value, entry.tensor)
            else:
                has_values = share_found(tensor.value, [entry.tensor]) == 1
            if has_values:
                reordered[tensor] = entry
    if not reordered or len(reordered) < len(contents.unsaved):
        return None
    first = next(iter(reordered.values()))
    # The job may load the file into code that expects this order. `export-differs` judges that.
    for export in saved.exports:
        if any(is_stored_in(first.tensor, weight) for weight in export.module.parameters()):
            return None
    distance = _distance_when_loaded(reordered, parts, saved)
    if distance == 0:
        return None
    effect = f" Loaded into it, they change its output by {distance:.0%}." if distance else ""
    names = [tensor.name for tensor in reordered]
    return Violation(
        message=f"{first.file.path} holds the trained values of {some_of(names)} in another order, "
        f"under the keys and with the shapes of {contents.model.name}.{effect}",
        remedy="Check how these weights are joined, permuted or transposed before the save.",
        lines=[SourceLine(first.file.stack, "saves")],
        tensors=names,
        severity="warning",
    )


def _distance_when_loaded(
    stored: dict[ModelTensor, _Entry], parts: list[TrainedPart], saved: SavedInStep
) -> float | None:
    """Return how far the output moves: 0 if within rounding, and None if the model cannot run."""
    by_address = {t.value.data_ptr(): entry.tensor.to(t.value) for t, entry in stored.items()}
    is_rounded = any(precision_of(entry.tensor).itemsize == 2 for entry in stored.values())
    distances = []
    for part in parts:
        if part.module is None or not part.calls:
            continue
        loaded = copy_module(part.module, lambda it: by_address.get(it.data_ptr(), it))
        try:
            trained = run_copy(part.module, part.calls[-1].inputs, saved.live)
            pair = nearest_pair(run_copy(loaded, part.calls[-1].inputs, saved.live), trained)
        except CannotRun:
            continue
        if pair is not None:
            is_close = pair.distance <= tolerance_for(trained, is_rounded=is_rounded)
            distances.append(0.0 if is_close else pair.distance)
    return max(distances, default=None)


def _statistics_missing(contents: _Contents) -> Violation | None:
    """A norm layer's weights are of no use without its running statistics."""
    saved_layers = {_owner(t): contents.held[t][0] for t in contents.trained if t in contents.held}
    missing = {}
    for tensor in contents.model.tensors:
        if not tensor.is_statistic or not tensor.is_trained or _owner(tensor) not in saved_layers:
            continue
        # Forward passes since the last update have changed the statistics, but not their keys.
        attribute = tensor.name.rpartition(".")[2]
        has_key = any(entry.key.endswith(attribute) for entry in contents.entries)
        if tensor not in contents.held and not has_key:
            missing[tensor.name] = saved_layers[_owner(tensor)].file
    if not missing:
        return None
    file = next(iter(missing.values()))
    return Violation(
        message=f"{file.path} holds the weights of norm layers of {contents.model.name}, but no "
        f"file of this step has their running statistics: {some_of(list(missing))}.",
        remedy="Save `state_dict()`, which has the buffers too.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(missing),
    )


def _weights_missing(contents: _Contents, saved: SavedInStep) -> Violation | None:
    """A file that leaves out the frozen weights must hold all that were trained."""
    held = [tensor for tensor in contents.trained if tensor in contents.held]
    # Another rank may write the rest, and a file with other values may be a conversion.
    if not held or not contents.unsaved or saved.is_distributed:
        return None
    known = {id(entry.tensor) for entries in contents.held.values() for entry in entries}
    others = [entry.tensor for entry in contents.entries if id(entry.tensor) not in known]
    missing = []
    for tensor in contents.unsaved:
        if tensor in contents.namesakes or any(o.numel() == tensor.value.numel() for o in others):
            return None
        if share_found(tensor.value, others) == 0:
            missing.append(tensor.name)
    common = posixpath.commonpath([_owner(t).replace(".", "/") for t in held]).replace("/", ".")
    frozen = [t for t in contents.model.tensors if t.is_parameter and not t.is_trained]
    is_adapter = any(t not in contents.held and t.name.startswith(common) for t in frozen)
    if not missing or not is_adapter or any(other.dim() > 1 for other in others):
        return None
    file = contents.held[held[0]][0].file
    return Violation(
        message=f"{file.path} holds trained weights of {contents.model.name} without the frozen "
        f"ones, but {some_of(missing)}, trained too, is in no file of this step.",
        remedy="Save every parameter that requires a gradient. With PEFT, name the others in "
        "`modules_to_save`.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=missing,
        severity="warning",
    )


def _owner(tensor: ModelTensor) -> str:
    return tensor.name.rpartition(".")[0]
