"""Compares the train, eval and grad modes of forward passes with those of a good run."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.invariants import ObservedValue, new_values
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import Event, ForwardEvent
from ranktrace._analyzer.trace.sites import site, site_of_last
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.forward_passes import ForwardPass
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind

# A call that has newly turned gradients on must show in each of this many first steps.
_STEPS_COMPARED = 3


class _CallSort(NamedTuple):
    callee: str
    has_grad: bool


class _ModuleMode(NamedTuple):
    """What the train and eval flags of a model amount to in one forward pass.

    Layers are counted, since a flag alone changes nothing unless the module reads it itself.
    """

    active_dropouts: int
    active_norms: int
    is_training: bool

    def __str__(self) -> str:
        mode = "train" if self.is_training else "eval"
        dropouts = counted(self.active_dropouts, "dropout layer")
        norms = counted(self.active_norms, "batch norm")
        return f"in {mode} mode with {dropouts} and {norms} active"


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
    good_calls = _first_calls(pair.good)
    yield from _changed_modes(pair, good_calls)
    yield from _gradients_turned_on(pair, good_calls)


def _modes(matched: MatchedRank) -> Iterator[ObservedValue[_CallSort, _ModuleMode]]:
    for event in matched.forwards:
        forward = ForwardPass(event)
        mode = _ModuleMode(
            active_dropouts=forward.dropout_layers_in_train_mode,
            active_norms=forward.norm_layers_in_train_mode,
            is_training=forward.in_train_mode,
        )
        yield ObservedValue(_CallSort(matched.callee(event), forward.grad_enabled), mode, event)


def _first_calls(matched: MatchedRank) -> dict[_CallSort, Event]:
    """Return the first forward pass of each module with gradients on, and with them off."""
    return {sort: forward for sort, _, forward in reversed(list(_modes(matched)))}


def _changed_modes(pair: RankPair, good_calls: dict[_CallSort, Event]) -> Iterator[Change]:
    """Find modules that run in a mode that they never have in the good run."""
    for (callee, has_grad), mode, forward, good_mode in new_values(pair, _modes):
        is_evaluation_with_gradients = (
            has_grad
            and not mode.is_training
            and good_mode.is_training
            and _CallSort(callee, has_grad=False) in good_calls
        )
        if is_evaluation_with_gradients:
            message = (
                f"{callee} runs here {mode}, and with gradients on. The good run evaluates "
                "without them."
            )
        else:
            message = f"{callee} runs here {mode}. In the good run it runs {good_mode}."
        switches = [each for each in pair.current.rank.of_kind(Kind.MODE) if each.seq < forward.seq]
        yield Change(
            topic=f"{callee} {has_grad}",
            step=forward.step,
            message=message,
            sites=site(forward)
            + site_of_last(switches, "the last switch")
            + pair.call_sites(forward.step, Kind.BACKWARD),
            remedy="Call train() and eval() on the same parts as the good run does.",
        )


def _gradients_turned_on(pair: RankPair, good_calls: dict[_CallSort, Event]) -> Iterator[Change]:
    """Find calls with gradients on that the good run makes without them."""
    for (callee, has_grad), first_call in _first_calls(pair.current).items():
        if not has_grad or _CallSort(callee, has_grad=False) not in good_calls:
            continue
        call: Event | None = first_call
        if _CallSort(callee, has_grad=True) in good_calls:
            call = _extra_call_with_gradients(pair, callee)
        if call and not _is_recomputed(pair.good, callee):
            yield Change(
                topic=f"{callee} grad",
                step=call.step,
                message=f"{callee} runs here with gradients on, and in the good run without.",
                sites=site(call) + pair.call_sites(call.step, Kind.BACKWARD),
                remedy="Call it under torch.no_grad().",
            )


def _calls_of(matched: MatchedRank, step: Step, callee: str) -> list[ForwardEvent]:
    return [call for call in step.of_kind(Kind.FORWARD) if matched.callee(call) == callee]


def _is_recomputed(matched: MatchedRank, callee: str) -> bool:
    """Return whether a module is called again inside the backward pass.

    Reentrant checkpointing turns gradients off for the first call, and calls again later.
    """
    return any(call.inside(Kind.BACKWARD) for call in _calls_of(matched, matched.steps[0], callee))


def _extra_call_with_gradients(pair: RankPair, callee: str) -> Event | None:
    """For a module that both runs call in both ways, return a call that now has gradients on.

    Each of the first steps must call it as often as in the good run, and more often with gradients.
    """
    turned_on = []
    for step, good_step in zip(pair.current.steps[:_STEPS_COMPARED], pair.good.steps, strict=False):
        calls = _calls_of(pair.current, step, callee)
        has_grad = [call.details["grad"] for call in calls]
        had_grad = [call.details["grad"] for call in _calls_of(pair.good, good_step, callee)]
        if len(has_grad) != len(had_grad) or sum(has_grad) <= sum(had_grad):
            return None
        for call, now, before in zip(calls, has_grad, had_grad, strict=True):
            if now and not before:
                turned_on.append(call)
    return turned_on[0]
