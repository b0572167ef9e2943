from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.invariants import new_values
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind


class _Mode(NamedTuple):
    """What the flags come to. A flag alone changes nothing, unless a module reads it itself."""

    dropout: int
    norms: int
    training: bool

    def __str__(self) -> str:
        layers = f"{counted(self.dropout, 'dropout layer')} and {counted(self.norms, 'batch norm')}"
        return f"in {'train' if self.training else 'eval'} mode with {layers} active"


@baseline_rule("mode-changed", Category.MODE, explained_by=["mode", "parameters-changed"])
def check(pair: RankPair) -> Iterator[Change]:
    """A model is called with other layers in train mode than in the good run, or with gradients on.

    **Why it matters.** A teacher or a frozen backbone in train mode drops units and overwrites its
    statistics, and `model.train()` undoes an earlier `eval()` of any part. A target that is
    computed with gradients on is trained towards the prediction.

    **Fix.** Set the modes again after each `model.train()`, and keep targets under `no_grad()`.

    **Not reported.** Any mode that the good run has for the same model, with gradients likewise on
    or off.
    """
    for (callee, grad), mode, forward, usual in new_values(pair, _modes):
        switches = [each for each in pair.ours.events(Kind.MODE) if each.seq < forward.seq]
        is_eval_with_grad = grad and not mode.training and (callee, False) in _subjects(pair.theirs)
        yield Change(
            topic=f"{callee} {grad}",
            step=forward.step,
            message=f"{callee} runs here {mode}, and with gradients on. The good run evaluates "
            "without them."
            if is_eval_with_grad and usual.training
            else f"{callee} runs here {mode}. In the good run it runs {usual}.",
            sites=site(forward)
            + site(next(reversed(switches), None), "the last switch")
            + pair.landmarks(forward.step, Kind.BACKWARD),
            remedy="Call train() and eval() on the same parts as the good run does.",
        )
    ours, theirs = _subjects(pair.ours), _subjects(pair.theirs)
    for (callee, grad), forward in ours.items():
        if grad and (callee, False) in theirs:
            call = forward if (callee, True) not in theirs else _woken(pair, callee)
            if call and not _is_recomputed(pair.theirs, callee):
                yield Change(
                    topic=f"{callee} grad",
                    step=call.step,
                    message=f"{callee} runs here with gradients on, and in the good run without.",
                    sites=site(call) + pair.landmarks(call.step, Kind.BACKWARD),
                    remedy="Call it under torch.no_grad().",
                )


def _is_recomputed(side: MatchedRank, callee: str) -> bool:
    """Reentrant checkpointing turns gradients off for the first call."""
    forwards = side.steps[0].of_kind(Kind.FORWARD)
    return any(each.inside(Kind.BACKWARD) and side.callee(each) == callee for each in forwards)


def _woken(pair: RankPair, callee: str) -> Event | None:
    """Where the steps make the same calls of a model, the first that has newly turned them on."""
    ours, theirs = (
        [
            [f for f in step.of_kind(Kind.FORWARD) if side.callee(f) == callee]
            for step in side.steps[:3]
        ]
        for side in (pair.ours, pair.theirs)
    )
    woken = [
        [a for a, b in zip(own, good, strict=True) if a.details["grad"] > b.details["grad"]]
        if len(own) == len(good)
        and sum(a.details["grad"] for a in own) > sum(b.details["grad"] for b in good)
        else []
        for own, good in zip(ours, theirs, strict=False)
    ]
    return woken[0][0] if all(woken) else None


def _modes(side: MatchedRank) -> Iterator[tuple[tuple[str, bool], _Mode, Event]]:
    for forward in side.forwards:
        facts = forward.details
        mode = _Mode(facts["dropout"][0], facts["norm"][0], facts["training"])
        yield (side.callee(forward), facts["grad"]), mode, forward


def _subjects(side: MatchedRank) -> dict[tuple[str, bool], Event]:
    return {subject: forward for subject, _, forward in reversed(list(_modes(side)))}
