"""Picks the collectives and gradient averages whose results may be wrong.

Nearly all results are right, and the sums in the ranks' indexes prove that without reading an
event. The rule `collective-wrong-result` audits the remaining suspects tensor by tensor.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ranktrace._analyzer.distributed.collectives import CollectiveSequence, MatchedCollective
from ranktrace._analyzer.distributed.replicas.sync_points import SyncPoint
from ranktrace._analyzer.trace.index.collectives import CollectiveSignature
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._analyzer.trace.index.sums import SUM_ROW, joint_hash
from ranktrace._analyzer.trace.run import Run

_AUDITED_OPERATIONS = ("broadcast", "all_reduce", "reduce_scatter", "all_gather")
# The index's sketches are random projections onto 32 numbers, and the chance that one shows less
# than a quarter of an error is 2e-14. So a sum passes here only within a quarter of the tolerance.
_SAFETY_FACTOR = 4


def suspect_collectives(run: Run, sequence: CollectiveSequence) -> Iterator[MatchedCollective]:
    """Yield the collectives that all members called, and whose results are not proven right."""
    if any(number not in sequence.rows for number in sequence.members):
        return
    length = min(len(sequence.rows[number]) for number in sequence.members)
    tables = [index_of(run.ranks[number]).collective_sums for number in sequence.members]
    # For each member and each collective: the row of the member's table, or -1.
    rows = np.empty((len(tables), length), np.intp)
    for member, (number, table) in enumerate(zip(sequence.members, tables, strict=True)):
        rows[member] = _find_rows(table.collective_rows, sequence.rows[number][:length])

    for index in np.flatnonzero((rows >= 0).any(axis=0)).tolist():
        signature = sequence.signature(index)
        if signature.operation not in _AUDITED_OPERATIONS:
            continue
        if rows[:, index].min() < 0:
            yield sequence[index]
            continue
        sums = _stack([table.rows[row] for table, row in zip(tables, rows[:, index], strict=True)])
        sent = sums["input"]
        if signature.reduce_op == "premul_sum":
            factors = sequence.input_factors(index)
            if None in factors:
                continue
            sent = _multiplied(sent, np.array(factors))
        if not _is_right(signature, sent, sums["result"]):
            yield sequence[index]


def is_suspect_mean(run: Run, point: SyncPoint) -> bool:
    """Return whether DDP's mean of the gradients applied at `point` is not proven right.

    `point` must have all ranks of a declared replica group.
    """
    sums = _stack([index_of(run.ranks[rank]).gradient_sums[at] for rank, at in point.ordinals()])
    local = sums["input"]
    means = sums["result"]
    if not (local["tensor_count"].all() and means["tensor_count"].all()):
        return False
    names = {*local["names_hash"].tolist(), *means["names_hash"].tolist()}
    return len(names) > 1 or not _is_sum(means, local, divisor=len(sums))


def _is_right(signature: CollectiveSignature, sent: np.ndarray, received: np.ndarray) -> bool:
    """Return whether a full audit would certainly pass. The arrays have a row for each member."""
    results = received[received["tensor_count"] > 0]
    if not len(results):
        return True
    if np.isnan(sent["norm"]).any() or np.isnan(results["norm"]).any():
        return False

    operation = signature.operation
    if operation == "broadcast":
        if signature.root is None or not 0 <= signature.root < len(sent):
            return False
        return bool((results["values_hash"] == sent["values_hash"][signature.root]).all())
    if operation == "all_gather" and not sent["is_placed"].all():
        return bool((results["values_hash"] == joint_hash(sent["values_hash"])).all())

    divisor = len(sent) if signature.reduce_op == "avg" else 1
    if operation == "reduce_scatter":
        has_all_shares = len(results) == len(sent) and bool(results["is_placed"].all())
        return has_all_shares and _is_sum(_added_up(results), sent, divisor)
    # Shares that are placed within the whole payload add up to it, so that gather is a sum too.
    if operation == "all_gather" or signature.reduce_op in ("sum", "avg", "premul_sum"):
        return _is_sum(results, sent, divisor)
    return True  # a maximum or a product cannot be audited


def _is_sum(results: np.ndarray, terms: np.ndarray, divisor: int) -> bool:
    """Return whether each of `results` is, within tolerance, the sum of `terms` over `divisor`."""
    tolerances = np.maximum(results["tolerance"], terms["tolerance"].max())
    with np.errstate(all="ignore"):
        errors = results["sketch"] - terms["sketch"].sum(axis=0, dtype=np.float64) / divisor
        scale = math.sqrt(len(terms)) * terms["norm"].sum() / divisor
        is_small = np.sqrt((errors * errors).sum(axis=1)) <= tolerances * (scale / _SAFETY_FACTOR)
    return bool((is_small | (tolerances == math.inf)).all())


def _multiplied(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the rows as they would be if each one's tensors were multiplied by its factor."""
    scaled = terms.copy()
    with np.errstate(all="ignore"):
        scaled["norm"] *= np.abs(factors)
        scaled["sketch"] *= factors[:, np.newaxis]
    return scaled


def _added_up(shares: np.ndarray) -> np.ndarray:
    """Return one row with the sum of the shares' sketches, and the loosest of their tolerances."""
    total = shares[:1].copy()
    with np.errstate(all="ignore"):
        total["tolerance"] = shares["tolerance"].max()
        total["sketch"] = shares["sketch"].sum(axis=0)
    return total


def _find_rows(available: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each wanted value among the sorted available ones, or -1."""
    return np.where(np.isin(wanted, available), np.searchsorted(available, wanted), -1)


def _stack(rows: Sequence[np.void]) -> np.ndarray:
    """Join `SUM_ROW`s into an array, by their bytes since NumPy is slow to join records."""
    return np.frombuffer(b"".join([row.tobytes() for row in rows]), SUM_ROW)
