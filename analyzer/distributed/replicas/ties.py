"""Finds a weight that several ranks train under different names, and where its copies part.

The first and the last stage of a pipeline tie their embeddings in this way. No framework declares
it, so the evidence is that a collective gave all of them the same values before the first update.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.distributed.collectives import carries_tensors
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import between, keys_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.weight_history import is_constant
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


class TiedWeight(NamedTuple):
    """One rank's side of a tie."""

    rank: int
    key: TensorKey
    initial_hash: int
    transfer: int  # the sequence number of the collective in step 0 that carried it


class BrokenTie(NamedTuple):
    """Weights that a collective made equal, and that differ for good after an update."""

    weights: list[TiedWeight]
    step: int


def broken_ties(run: Run) -> Iterator[BrokenTie]:
    """Yield the ties whose weights part. Replicas of one name have sync points instead."""
    by_hash: dict[int, list[TiedWeight]] = defaultdict(list)
    for rank in run.ranks.values():
        for weight in _transferred_weights(rank):
            by_hash[weight.initial_hash].append(weight)
    for weights in by_hash.values():
        names = {(run.ranks[each.rank].shared_name(each.key[0]), each.key[1]) for each in weights}
        is_one_on_each_rank = len({each.rank for each in weights}) == len(weights)
        if len(names) > 1 and is_one_on_each_rank:
            step = _step_of_parting(run, weights)
            if step is not None:
                yield BrokenTie(weights, step)


def _step_of_parting(run: Run, weights: list[TiedWeight]) -> int | None:
    """Return the step whose update leaves the weights unequal in all later forward passes."""
    last_equal = 0
    has_parted = False
    for step in range(1, min(run.ranks[each.rank].step_count for each in weights)):
        hashes = [_hash_in(run.ranks[each.rank], step, each.key) for each in weights]
        if None in hashes:
            continue
        if len(set(hashes)) > 1:
            has_parted = True
        elif has_parted:
            return None  # the program makes them equal again from time to time
        else:
            last_equal = step
    return last_equal if has_parted else None


def _hash_in(rank: Rank, step: int, key: TensorKey) -> int | None:
    for forward in rank.steps[step].training_forwards:
        if value := forward.hashes(Role.WEIGHT).get(key):
            return value
    return None


@cross_rank_summary
def _transferred_weights(rank: Rank) -> list[TiedWeight]:
    """Return the trained weights that a collective carried, if the rank holds part of a model."""
    step = rank.steps[0]
    forwards = step.training_forwards
    if not forwards or not step.updates:
        return []
    calls = step.of_kind(Kind.COLLECTIVE)
    # The members of an ensemble may start from one set of weights, but then work on their own.
    if not any(map(carries_tensors, between(calls, forwards[0].seq, step.updates[-1].call.seq))):
        return []
    carried: dict[int, int] = {}
    for call in between(calls, before=forwards[0].seq):
        # An all-reduce ties them too, if all but one side sends zeros.
        for value in (call.hashes(Role.RECEIVED) or call.hashes(Role.SENT)).values():
            carried[value] = call.seq
    if not carried:
        return []
    trained = set().union(*[keys_of(update.applied, "keys") for update in step.updates])
    found: dict[TensorKey, TiedWeight] = {}
    for forward in forwards:
        for key, tensor in forward.tensors(Role.WEIGHT).items():
            if key in trained and tensor.hash in carried and not is_constant(tensor):
                found.setdefault(
                    key, TiedWeight(rank.number, key, tensor.hash, carried[tensor.hash])
                )
    return list(found.values())
