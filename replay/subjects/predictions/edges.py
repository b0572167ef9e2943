"""Finds targets that are wrong or lost at the edges of chunks and shards.

Tokens that are shifted after they were cut into parts have no target at the end of each part, or
with `roll` the part's first token.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist

from ranktrace._replay.subjects.backward.tape import Read
from ranktrace._replay.subjects.predictions.readings import AlignedTargets

_MIN_ROWS = 3  # that agree by chance in one vocabulary of ten only once in a thousand times
_COPYING_OPS = ("clone", "_to_copy")


class Edges(NamedTuple):
    """The last positions of a sequence's parts."""

    positions: list[int]
    part_length: int


class Shard(NamedTuple):
    """The place of a rank's part in the whole sequence."""

    start: int
    length: int
    whole_length: int


def wrapped_edges(aligned: AlignedTargets) -> Edges | None:
    """Return the positions whose target is the first token of their own part."""
    tokens, alignment = aligned.sequence.tokens, aligned.alignment
    scored, targets = aligned.prediction.scored, aligned.prediction.targets
    assert targets is not None
    length = tokens.shape[1]
    for part_length in _part_lengths(length):
        at_edges = scored & ((alignment.positions + 1) % part_length == 0)
        at_edges &= (alignment.positions >= 0) & (alignment.positions < length)
        samples, positions = alignment.samples[at_edges], alignment.positions[at_edges]
        wrapped = targets[at_edges]
        if len(wrapped) < _MIN_ROWS or len(wrapped.unique()) < 2:
            continue
        if not torch.equal(wrapped, tokens[samples, positions + 1 - part_length]):
            continue
        if not _are_usual_pairs(tokens, tokens[samples, positions], wrapped):
            return Edges(positions.unique().tolist(), part_length)
    return None


def _are_usual_pairs(tokens: torch.Tensor, firsts: torch.Tensor, seconds: torch.Tensor) -> bool:
    """In periodic data the first token does come next, as it does elsewhere in the batch."""
    base = int(tokens.max()) + 1
    known = tokens[:, :-1] * base + tokens[:, 1:]
    return bool(torch.isin(firsts * base + seconds, known).all())


def lost_edges(aligned: AlignedTargets) -> Edges | None:
    """Return evenly spaced positions within the sequence that no sample scores."""
    tokens = aligned.sequence.tokens
    is_scored = _scored_positions(aligned)
    length = tokens.shape[1]
    for part_length in _part_lengths(length)[:-1]:
        edges = torch.arange(part_length - 1, length - 2, part_length)
        if not len(edges) or is_scored[edges].any():
            continue
        between = is_scored[edges - 1] & is_scored[edges + 1]
        lost = tokens[:, edges + 1]
        starts_documents = aligned.sequence.documents is not None and bool(
            (aligned.sequence.documents.positions[:, edges + 1] == 0).all()
        )
        # A separator or the start of a document is left out on purpose.
        if starts_documents or len(lost.unique()) < 2 or not between.any():
            continue
        first, last = is_scored.nonzero()[[0, -1], 0].tolist()
        if (~is_scored[first:last]).sum() == between.sum() and _are_edges(length, edges[between]):
            return Edges(edges[between].tolist(), part_length)
    return None


def _are_edges(length: int, positions: torch.Tensor) -> bool:
    """A single position is taken for an edge only in the middle."""
    return len(positions) > 1 or 2 * (int(positions[0]) + 1) == length


def _part_lengths(length: int) -> list[int]:
    """Parts of two tokens would lose every other target, which is rather a choice."""
    return [*range(3, length // 2 + 1), length]


def _scored_positions(aligned: AlignedTargets) -> torch.Tensor:
    length = aligned.sequence.tokens.shape[1]
    positions = aligned.alignment.positions[aligned.prediction.scored]
    return positions.clamp(0, length - 1).bincount(minlength=length) > 0


def shard_with_lost_edge(aligned: AlignedTargets) -> Shard | None:
    """Return this rank's shard, if the sequence goes on and its last position is not scored."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    sequence, is_scored = aligned.sequence, _scored_positions(aligned)
    first, last = is_scored.nonzero()[[0, -1], 0].tolist()
    length = len(is_scored)
    if last == length - 2 and sequence.input.ids is not None:
        shard = _cut_from(sequence.input.ids, sequence.time_axis)
    elif sequence.padding is None:  # the hidden states were sharded, and the tokens were not
        shard = Shard(first, last + 2 - first, length)
    else:
        return None
    if shard is None or shard.whole_length % shard.length or shard.start % shard.length:
        return None
    count, number = shard.whole_length // shard.length, shard.start // shard.length
    if ranks % count or number >= count - 1:
        return None
    is_own = number in (dist.get_rank() % count, dist.get_rank() * count // ranks)
    return shard if is_own else None


def _cut_from(ids: Read, time_axis: int) -> Shard | None:
    """The strides of a slice tell how long the rows are that it was cut from."""
    length = ids.shape[time_axis]
    while ids.covers_value and (op := ids.value.producer) and op.name in _COPYING_OPS:
        if op.reads[0].shape != ids.shape:
            return None
        ids = op.reads[0]
    if len(ids.shape) == 2 and time_axis == 1 and len(ids.contents()) > 1:
        whole = ids.strides[0]
    else:
        whole = ids.value.length // ids.strides[time_axis]
    if whole <= length:
        return None
    return Shard(ids.offset // ids.strides[time_axis] % whole, length, whole)
