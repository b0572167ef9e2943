import math
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind


@baseline_rule("ties-changed", Category.UPDATE, explained_by=["checkpoint", "checkpoints-changed"])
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
    optimizer = pair.first_site(Kind.OPTIMIZER)
    if untied := _separate_in(pair.ours, _ties(pair.theirs)):
        names = [name for _, name in untied]
        causes = [
            event
            for event in pair.ours.rank.of_kind(Kind.CONVERT)
            if any(names[0] in each for each in event.details["untied"])
        ]
        loads = [e for e in pair.ours.events(Kind.LOAD_STATE) if e.details["of"] == "module"]
        suspect = site(causes[0], "unties them") if causes else site(next(iter(loads), None))
        yield Change(
            topic="untied",
            step=max(pair.ours.weights[key][1].step for key in untied),
            tensors=names,
            message=f"{some_of(names)} are separate tensors. In the good run they are one.",
            sites=suspect + optimizer + pair.landmarks(0, Kind.BACKWARD, Kind.FORWARD),
            remedy="Tie them again after the model is moved, loaded or resized, and before the "
            "optimizer is built.",
        )
    if tied := _separate_in(pair.theirs, _ties(pair.ours)):
        names = [name for _, name in tied]
        yield Change(
            topic="tied",
            step=pair.first_step,
            tensors=names,
            message=f"{some_of(names)} are one tensor. In the good run they are separate.",
            sites=pair.landmarks(0, Kind.FORWARD) + optimizer + pair.landmarks(0, Kind.BACKWARD),
            remedy="Construct each layer anew, or copy it with copy.deepcopy.",
        )
    for (one, other), is_copy in _copies(pair):
        yield Change(
            topic="copies",
            step=pair.first_step,
            tensors=[other[1]],
            message=f"{'.'.join(other)} {'starts' if is_copy else 'does not start'} as a copy of "
            f"{'.'.join(one)}. In the good run it does{' not' * is_copy}.",
            sites=site(pair.ours.weights[other][1]) + optimizer + pair.landmarks(0, Kind.BACKWARD),
            remedy="Initialise each copy anew." if is_copy else "Copy the weights before training.",
        )
        return


def _copies(pair: RankPair) -> Iterator[tuple[tuple[TensorKey, TensorKey], bool]]:
    """Pairs of weights that start equal in only one of the runs, and whether that is ours."""
    for side, other in ((pair.ours, pair.theirs), (pair.theirs, pair.ours)):
        first: dict[int, TensorKey] = {}
        own, others = _drawn_at_random(side), _drawn_at_random(other)
        for key in (each for each in own if each in others and pair.runs.same_start):
            original = first.setdefault(own[key], key)
            if others[original] != others[key]:
                yield (original, key), side is pair.ours


def _drawn_at_random(side: MatchedRank) -> dict[TensorKey, int]:
    """The hashes of the initial weights, but for those that are filled with one number."""
    found = {}
    for key, (tensor, event) in side.weights.items():
        filled = float(tensor.fingerprint["max_abs"]) * math.sqrt(math.prod(tensor.layout["shape"]))
        if event.step == 0 and not math.isclose(tensor.norm, filled, rel_tol=1e-3):
            found[key] = tensor.hash
    return found


def _ties(side: MatchedRank) -> list[list[TensorKey]]:
    return [
        [side.key((model.subject, name)) for name in names]
        for model in side.events(Kind.MODEL)
        for names in model.details["tied"]
    ]


def _separate_in(side: MatchedRank, ties: list[list[TensorKey]]) -> list[TensorKey]:
    """A tied tensor is read under its first name only."""
    separate = ([key for key in keys if key in side.weights] for keys in ties)
    return next((keys for keys in separate if len(keys) > 1), [])
