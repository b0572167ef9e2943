from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind

from ..baseline.change import Change, rule_against
from ..baseline.pair import Pair
from ..baseline.side import Side
from ..finding import Category, site
from ..words import some_of


@rule_against("ties-changed", Category.UPDATE)
def check(pair: Pair) -> Iterator[Change]:
    """Weights that are one tensor in the good run are separate, or the reverse.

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
    optimizer = site(next(pair.ours.events(Kind.OPTIMIZER), None))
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


def _ties(side: Side) -> list[list[Key]]:
    return [
        [side.key((model.subject, name)) for name in names]
        for model in side.events(Kind.MODEL)
        for names in model.details["tied"]
    ]


def _separate_in(side: Side, ties: list[list[Key]]) -> list[Key]:
    """A tied tensor is read under its first name only."""
    separate = ([key for key in keys if key in side.weights] for keys in ties)
    return next((keys for keys in separate if len(keys) > 1), [])
