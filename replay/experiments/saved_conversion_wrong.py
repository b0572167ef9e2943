"""Finds files whose weights were merged, folded or joined into a model that computes otherwise."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ranktrace._analyzer.words import some_of
from ranktrace._replay.subjects.saved.contents import FileContents, FileEntry
from ranktrace._replay.subjects.saved.module_copies import copy_module, run_copy
from ranktrace._replay.subjects.saved.observed import ModelTensor, SavedFile, SavedInStep
from ranktrace._replay.subjects.saved.origin import find_merge
from ranktrace._replay.subjects.saved.outputs import nearest_pair
from ranktrace._replay.subjects.saved.values import is_scaled_by_row, share_found
from ranktrace._replay.verify.experiment import CannotRun, SourceLine, Violation, experiment

_FUSED_COUNTS = (2, 3)  # gate and up; query, key and value
# Joined shards are held against an output that is one update old. An order gives that output if it
# comes this near, and the file's own order is wrong if it is several times further away.
_NEAR = 0.25
_TIMES_FURTHER = 3


class _Conversion(NamedTuple):
    """A conversion that was recognised in a file, and tried."""

    file: SavedFile
    names: list[str]
    distance: float  # of the output; 0 if it is the trained model's
    description: str = ""  # a sentence with the distance
    remedy: str = ""


@experiment(
    "saved-conversion-wrong",
    group="round-trip",
    subject="saved",
    category="checkpoint",
    severity="error",
    explained_by=["ranks-overwrite-checkpoint"],
    explains=["trained-weights-not-saved"],
)
def run(saved: SavedInStep) -> Iterator[Violation]:
    """A file holds weights that were converted wrongly, so they give another output.

    The conversion is recognised by its values: an adapter merged into its base, a norm layer
    folded into the layer before, or tensor-parallel shards joined. The converted weights are put
    into a copy of the trained model, which is run on a real input. The job need not load the file.

    **Why it matters.** The file has the right keys and shapes, and is another model.

    ```python
    merged = base.weight + up @ down  # the forward pass scales this by alpha / r
    ```

    **Fix.** After converting, compare the outputs of both models on one batch.

    **Not reported.** Any other conversion, unless the job loads the result: see `export-differs`.
    Joined shards count as wrong only if another way of joining them gives the trained output.
    """
    conversions = []
    for parts in saved.models if saved.files else ():
        contents = FileContents(parts, saved)
        tried = (_merged(contents), _folded(contents), _joined(contents, saved))
        conversions += [conversion for conversion in tried if conversion]
    if not conversions:
        raise CannotRun("this step saves no merged, folded or joined weights that can be tried")
    for conversion in conversions:
        if conversion.distance:
            lines = [SourceLine(conversion.file.stack, "saves")]
            lines += [SourceLine(export.load, "loads") for export in saved.exports if export.load]
            yield Violation(
                message=f"{conversion.file.path} {conversion.description}",
                remedy=conversion.remedy,
                lines=lines,
                tensors=conversion.names,
            )


def _merged(contents: FileContents) -> _Conversion | None:
    """With the merged weights in place of the base, and without adapters, the output must stay."""
    stored = {}
    merges = {}
    for base in contents.model.tensors:
        for entry in contents.unexplained:
            if merge := find_merge(base, entry.tensor, contents.model.tensors):
                merges[base.name] = (entry.file, merge.factor)
                stored[base] = entry.tensor
                stored |= {half: torch.zeros_like(half.value) for half in merge.adapter}
                break
    distance = contents.distance_with(stored) if merges else None
    if distance is None:
        return None
    name, (file, factor) = next(iter(merges.items()))
    description = (
        f"holds {name} with its adapter merged in, with a factor of {factor:.4g}. In place of base "
        f"and adapter, the merged weights change the output of {contents.model.name} by "
        f"{distance:.1%}."
    )
    remedy = "Merge the adapter once, with the factor and layout that its forward pass uses."
    return _Conversion(file, list(merges), distance, description, remedy)


def _folded(contents: FileContents) -> _Conversion | None:
    """With the folded weight, and a norm layer that only adds its bias, the output must stay."""
    stored: dict[ModelTensor, torch.Tensor] = {}
    folds = {}
    for weight in contents.trained:
        norm = _norm_after(weight, contents)
        for entry in contents.unexplained if norm else ():
            if is_scaled_by_row(weight.value, entry.tensor) and not _has_statistics(entry, norm):
                stored |= _with_fold(weight, entry, norm, contents)
                folds[weight.name] = entry.file
                break
    distance = contents.distance_with(stored) if folds else None
    if distance is None:
        return None
    description = (
        f"holds {some_of(list(folds))} with the norm layer after it folded in. In place of both, "
        f"the folded layer changes the output of {contents.model.name} by {distance:.1%}."
    )
    remedy = "Fold the norm layer's mean, variance, epsilon, weight and bias, and the bias before."
    return _Conversion(next(iter(folds.values())), list(folds), distance, description, remedy)


def _norm_after(weight: ModelTensor, contents: FileContents) -> dict[str, ModelTensor]:
    """Return the tensors of the next layer by attribute, if that is an affine norm layer."""
    tensors = contents.model.tensors
    later = [each for each in tensors[tensors.index(weight) :] if each.owner != weight.owner]
    if weight.value.dim() < 2 or not later or later[0].value.shape != weight.value.shape[:1]:
        return {}
    layer = {each.name.rpartition(".")[2]: each for each in later if each.owner == later[0].owner}
    return layer if set(layer) == {"weight", "bias", "running_mean", "running_var"} else {}


def _has_statistics(entry: FileEntry, norm: dict[str, ModelTensor]) -> bool:
    """Return whether the state that has this entry still has the norm layer too."""
    prefix = entry.key.rpartition(".")[0].rpartition(".")[0]
    keys = [key for key in entry.file.tensors if key.startswith(prefix)]
    return any(map(norm["running_var"].is_named_by, keys))


def _with_fold(
    weight: ModelTensor, entry: FileEntry, norm: dict[str, ModelTensor], contents: FileContents
) -> dict[ModelTensor, torch.Tensor]:
    zeros = torch.zeros_like(norm["bias"].value)
    stored = {weight: entry.tensor, norm["weight"]: zeros + 1, norm["running_mean"]: zeros}
    # The layer adds its epsilon to the variance.
    module = contents.model.module
    epsilon = getattr(module.get_submodule(norm["bias"].owner), "eps", 0) if module else 0
    stored[norm["running_var"]] = zeros + (1 - epsilon)
    for tensor in contents.model.tensors:
        if tensor.owner == weight.owner and tensor.value.shape == zeros.shape:
            stored[tensor] = zeros
    # The folded bias is the next vector of its size in the same layer, or else the nearest.
    keys = list(entry.file.tensors)
    layer, place = entry.key.rpartition(".")[0], keys.index(entry.key)

    def remoteness(key: str) -> tuple[bool, int, bool]:
        return (
            key.rpartition(".")[0] != layer,
            abs(keys.index(key) - place),
            keys.index(key) < place,
        )

    vectors = [key for key in keys if entry.file.tensors[key].shape == zeros.shape]
    stored[norm["bias"]] = entry.file.tensors[min(vectors, key=remoteness)] if vectors else zeros
    return stored


def _joined(contents: FileContents, saved: SavedInStep) -> _Conversion | None:
    """Run this rank's code on the whole weights, as if it were the only rank."""
    wholes = {}
    for tensor in contents.trained:
        for entry in contents.unexplained:
            is_larger = entry.tensor.dim() == tensor.value.dim() and _joined_dim(tensor, entry) >= 0
            is_whole = is_larger and tensor.is_named_by(entry.key)
            if is_whole and share_found(tensor.value, [entry.tensor]) == 1:
                wholes[tensor] = entry
    if not wholes:
        return None
    file = next(iter(wholes.values())).file
    as_saved = {tensor: entry.tensor for tensor, entry in wholes.items()}
    distance = _distance_on_one_rank(as_saved, contents, saved)
    best, best_names = distance, []
    # The same layer of every block is fused in the same way.
    for layer in sorted({tensor.owner.rpartition(".")[2] for tensor in wholes}):
        fused = [tensor for tensor in wholes if tensor.owner.rpartition(".")[2] == layer]
        for count in _FUSED_COUNTS:
            others = {tensor: _by_part(tensor, wholes[tensor], count) for tensor in fused}
            other = _distance_on_one_rank(as_saved | others, contents, saved)
            if other < best:
                best, best_names = other, [tensor.name for tensor in fused]
    if best > _NEAR:
        return None
    if distance <= max(_TIMES_FURTHER * best, _NEAR / _TIMES_FURTHER):
        return _Conversion(file, [], 0.0)
    description = (
        f"holds the shards of {some_of(best_names)} joined end to end. The output is then "
        f"{distance:.0%} away from the last one of {contents.model.name}, and {best:.0%} if each "
        "fused part of the shards is joined by itself."
    )
    remedy = "Split each shard into its parts, such as gate and up, and join each across the ranks."
    return _Conversion(file, best_names, distance, description, remedy)


def _joined_dim(shard: ModelTensor, entry: FileEntry) -> int:
    """Return the one dimension in which an entry is several shards long, or -1."""
    sizes = list(zip(shard.value.shape, entry.tensor.shape, strict=True))
    dims = [dim for dim, (size, whole) in enumerate(sizes) if size != whole]
    return dims[0] if len(dims) == 1 and sizes[dims[0]][1] % sizes[dims[0]][0] == 0 else -1


def _by_part(shard: ModelTensor, entry: FileEntry, count: int) -> torch.Tensor:
    """Return the whole with the first parts of all shards first, then the second parts."""
    dim = _joined_dim(shard, entry)
    if shard.value.shape[dim] % count:
        return entry.tensor
    shards = entry.tensor.split(shard.value.shape[dim], dim)
    parts = [each.chunk(count, dim)[part] for part in range(count) for each in shards]
    return torch.cat(parts, dim)


def _distance_on_one_rank(
    wholes: dict[ModelTensor, torch.Tensor], contents: FileContents, saved: SavedInStep
) -> float:
    """Return the distance from the last real output, which is infinite if the code cannot run."""
    by_address = {old.value.data_ptr(): new.to(old.value) for old, new in wholes.items()}
    distances = []
    for part in contents.parts:
        calls = [call for call in part.calls if call.communicates and call.is_repeatable]
        if part.module is None or not calls:
            continue
        whole = copy_module(part.module, lambda it: by_address.get(it.data_ptr(), it))
        with contextlib.suppress(CannotRun), _as_only_rank():
            pair = nearest_pair(run_copy(whole, calls[-1].inputs, saved.live), calls[-1].outputs)
            distances += [pair.distance] if pair else []
    return max(distances, default=float("inf"))


@contextlib.contextmanager
def _as_only_rank() -> Iterator[None]:
    """A sum over one rank changes nothing. Any other collective still ends the run of a copy."""
    functions = vars(torch.distributed)
    all_reduce = functions["all_reduce"]
    functions["all_reduce"] = lambda *_args, **_kwargs: None
    try:
        yield
    finally:
        functions["all_reduce"] = all_reduce
