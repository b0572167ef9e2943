"""Compares which weights are tied, or start as copies, with a good run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind

# A tensor counts as filled with one number if its norm is this near to what that would give.
_CONSTANT_TOLERANCE = 1e-3


class _WeightCopy(NamedTuple):
    original: TensorKey
    copy: TensorKey


@baseline_rule(
    "ties-changed", Category.UPDATE, explained_by=[Category.CHECKPOINT, "checkpoints-changed"]
)
def check(pair: RankPair) -> Iterator[Change]:
    """Weights that are one tensor in the good run are separate, or the reverse.

    A weight that starts as a copy of another in only one of the runs counts too.

    **Why it matters.** Untied weights are trained apart, and one of them is lost when a checkpoint
    is loaded into a model that ties them. Layers that share a tensor by accident, as those of
    `[layer] * n` or of a shallow copy do, cannot learn different things.

    ```python
    model.to_empty(device="cuda")  # gives each name a tensor of its own
    ```

    **Fix.** Tie the weights again after `to_empty`, `load_state_dict(assign=True)` or resizing, and
    before the optimizer is built.

    **Not reported.** A tied weight whose second name the model does not have, as in a pipeline.
    """
    yield from filter(None, [_lost_tie(pair), _new_tie(pair), _changed_copy(pair)])


def _lost_tie(pair: RankPair) -> Change | None:
    keys = _tied_only_in(pair.good, other=pair.current)
    if not keys:
        return None
    names = [name for _, name in keys]
    return Change(
        topic="untied",
        step=max(pair.current.weights[key].event.step for key in keys),
        tensors=names,
        message=f"{some_of(names)} are separate tensors. In the good run they are one.",
        sites=_untying_site(pair.current.rank, names[0])
        + pair.first_site(Kind.OPTIMIZER)
        + pair.call_sites(0, Kind.BACKWARD, Kind.FORWARD),
        remedy="Tie them again after the model is moved, loaded or resized, and before the "
        "optimizer is built.",
    )


def _untying_site(rank: Rank, name: str) -> list[Site]:
    """Return the conversion that untied a weight, or else the first load, which may have."""
    for conversion in rank.of_kind(Kind.CONVERT):
        if any(name in names for names in conversion.details["untied"]):
            return site(conversion, "unties them")
    return site_of_first(state_loads(rank, "module"))


def _new_tie(pair: RankPair) -> Change | None:
    keys = _tied_only_in(pair.current, other=pair.good)
    if not keys:
        return None
    names = [name for _, name in keys]
    return Change(
        topic="tied",
        step=pair.first_step,
        tensors=names,
        message=f"{some_of(names)} are one tensor. In the good run they are separate.",
        sites=pair.call_sites(0, Kind.FORWARD)
        + pair.first_site(Kind.OPTIMIZER)
        + pair.call_sites(0, Kind.BACKWARD),
        remedy="Construct each layer anew, or copy it with copy.deepcopy.",
    )


def _tied_only_in(matched: MatchedRank, other: MatchedRank) -> list[TensorKey]:
    """Return the first weights that are one tensor in one run, and separate in the other."""
    for model in matched.rank.of_kind(Kind.MODEL):
        for names in model.details["tied"]:
            keys = [matched.key((model.subject, name)) for name in names]
            # A tied tensor is read under its first name only, so two names mean two tensors.
            separate = [key for key in keys if key in other.weights]
            if len(separate) > 1:
                return separate
    return []


def _changed_copy(pair: RankPair) -> Change | None:
    """Find a weight that starts equal to another in only one of the runs."""
    if not pair.runs.same_start:
        return None
    hashes = _random_initial_hashes(pair.current)
    good_hashes = _random_initial_hashes(pair.good)
    if weights := _copied_only_in(hashes, other=good_hashes):
        template = "{copy} starts as a copy of {original}. In the good run it does not."
        remedy = "Initialise each copy anew."
    elif weights := _copied_only_in(good_hashes, other=hashes):
        template = "{copy} does not start as a copy of {original}. In the good run it does."
        remedy = "Copy the weights before training."
    else:
        return None
    return Change(
        topic="copies",
        step=pair.first_step,
        tensors=names_of([weights.copy]),
        message=template.format(copy=".".join(weights.copy), original=".".join(weights.original)),
        sites=site(pair.current.weights[weights.copy].event)
        + pair.first_site(Kind.OPTIMIZER)
        + pair.call_sites(0, Kind.BACKWARD),
        remedy=remedy,
    )


def _copied_only_in(
    hashes: dict[TensorKey, int], other: dict[TensorKey, int]
) -> _WeightCopy | None:
    """Return two weights that are equal in `hashes` and unequal in `other`, if there are any."""
    first_with_hash: dict[int, TensorKey] = {}
    for key, value in hashes.items():
        if key not in other:
            continue
        original = first_with_hash.setdefault(value, key)
        if other[original] != other[key]:
            return _WeightCopy(original, copy=key)
    return None


def _random_initial_hashes(matched: MatchedRank) -> dict[TensorKey, int]:
    """Return the hashes of the initial weights, but for constant ones, which are equal anyway."""
    hashes = {}
    for key, (tensor, event) in matched.weights.items():
        if event.step == 0 and not _is_constant(tensor):
            hashes[key] = tensor.hash
    return hashes


def _is_constant(tensor: RecordedTensor) -> bool:
    size = math.prod(tensor.layout["shape"])
    norm_if_constant = float(tensor.fingerprint["max_abs"]) * math.sqrt(size)
    return math.isclose(tensor.norm, norm_if_constant, rel_tol=_CONSTANT_TOLERANCE)
