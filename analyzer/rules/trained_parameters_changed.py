from bisect import bisect
from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.trained_tensors import Learning, learning
from ranktrace._analyzer.check.finding import Category, Site, site
from ranktrace._analyzer.trace.events import names_of
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind

_REMEDIES = {
    "frozen": "See that only what should stay fixed has requires_grad=False.",
    "in no optimizer": "Build the optimizer from all that should train, after the model.",
    "given no gradient": "Look for a detach(), a no_grad(), or an output that misses the loss.",
    "given only zero gradients": "Look for a factor of zero or a mask between them and the loss.",
    "never changed": "See that the code which should update them runs, and writes in place.",
}


@baseline_rule(
    "trained-parameters-changed",
    Category.UPDATE,
    explained_by=[
        "update",
        "sync",
        "numerics",
        "updates-round-away",
        "gather-cuts-gradient",
        "training-in-eval-mode",
        "evaluation-in-train-mode",
        "ties-changed",
        "mode-changed",
    ],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Parameters that learn in the good run stay as they are, or fixed ones change.

    This covers what an optimizer trains, and what the program updates by hand: an averaged copy, a
    target network, a buffer.

    **Why it matters.** The rest of the model makes up for a part that does not learn, so the loss
    falls all the same. A teacher or a backbone that should be fixed loses what it knew.

    **Fix.** The finding says whether they are frozen, in no optimizer, or given no gradient.

    **Not reported.** Experts that the data happens not to reach, and a part that is unfrozen in a
    step that the other run never came to.
    """
    ours, theirs = learning(pair.ours), learning(pair.theirs)
    shared = [k for k in pair.ours.weights | pair.ours.buffers if k in ours.last_seen]
    shared = [key for key in shared if key in theirs.last_seen]
    is_routed = any(
        _is_sporadic(each, key) for each in (ours, theirs) for key in each.with_nonzero_gradient
    )
    idle: dict[tuple[str, int], list[TensorKey]] = {}
    for key in shared:
        if found := _stops(pair, key, ours, theirs, is_routed):
            idle.setdefault(found, []).append(key)
    for (reason, step), keys in idle.items():
        names, many = names_of(keys), len(keys) > 1
        yield Change(
            topic=reason,
            step=step,
            tensors=names,
            message=f"{some_of(names)} of {keys[0][0]} {'are' if many else 'is'} {reason}. In the "
            f"good run {'they' if many else 'it'} {'change' if many else 'changes'}.",
            sites=_sites(pair, step, reason, ours, keys[0]),
            remedy=_REMEDIES[reason],
        )
    woken = [key for key in shared if _stops(pair, key, theirs, ours, is_routed, never=True)]
    for key in woken[:1]:
        names, step = names_of(woken), min(_start(ours, each) for each in woken)
        yield Change(
            topic="not fixed",
            step=step,
            tensors=names,
            message=f"{some_of(names)} of {key[0]} {'change' if len(names) > 1 else 'changes'} in "
            f"training. In the good run {'they stay' if len(names) > 1 else 'it stays'} fixed.",
            sites=_sites(
                pair, step, "" if key in ours.with_nonzero_gradient else "never changed", ours, key
            ),
            remedy="Freeze what should stay fixed and leave it out of the optimizer, or detach it.",
        )


def _start(side: Learning, key: TensorKey) -> int:
    return min(side.with_nonzero_gradient.get(key) or [side.first_change.get(key, 0)])


def _is_sporadic(side: Learning, key: TensorKey) -> bool:
    steps = side.with_nonzero_gradient[key]
    return bisect(side.steps, max(steps)) - bisect(side.steps, min(steps)) >= len(steps)


def _stops(
    pair: RankPair,
    key: TensorKey,
    now: Learning,
    before: Learning,
    is_routed: bool,
    never: bool = False,
) -> tuple[str, int] | None:
    """Why, and from which step, a tensor that learned `before` does not `now`."""
    start = _start(before, key)
    if key not in before.first_change or start > now.last_seen[key]:
        return None
    if start > 1 and not (pair.runs.same_data_size and pair.runs.same_start):
        return None  # a stage that begins with an epoch, which is another step here
    if key in now.empty and key not in now.frozen:
        return None
    is_steady = set(before.steps) == before.with_nonzero_gradient.get(key)
    if with_nonzero_gradient := now.with_nonzero_gradient.get(key):
        rest = now.steps[bisect(now.steps, max(with_nonzero_gradient)) :]
        if never or not is_steady or len(rest) < 2 or is_routed:
            return None
        reason = _reason(key, now)
        return None if reason == "given only zero gradients" else (reason, rest[0])
    if key not in before.with_nonzero_gradient:
        is_frozen = key in now.frozen and key not in before.frozen
        reason = "frozen" if is_frozen else "never changed"
        return None if key in now.first_change else (reason, start)
    if key in now.first_change and key not in now.held:
        return None  # it is trained in some other way, as by another rank's share of an optimizer
    reason = _reason(key, now)
    is_certain = reason in ("frozen", "in no optimizer") or (is_steady and not is_routed)
    is_sliced = key in now.first_change and not pair.runs.same_layout
    return (reason, start) if is_certain and not is_sliced else None


def _reason(key: TensorKey, side: Learning) -> str:
    if key in side.frozen:
        return "frozen"
    if key not in side.held:
        return "in no optimizer"
    is_zero = key in side.with_gradient and key not in side.with_nonzero_gradient
    return "given only zero gradients" if is_zero else "given no gradient"


def _sites(pair: RankPair, step: int, reason: str, ours: Learning, key: TensorKey) -> list[Site]:
    if reason.startswith("given"):
        return pair.landmarks(step, Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)
    if reason == "never changed":
        uses = (each for each in pair.ours.forwards if pair.ours.model(each.subject) == key[0])
        update, backward = (pair.landmarks(step, k) for k in (Kind.OPTIMIZER_STEP, Kind.BACKWARD))
        return update + site(next(uses, None)) + backward
    freezing = ours.frozen.get(key) if reason == "frozen" else None
    cause = site(freezing, "freezes") if freezing and freezing.kind != Kind.MODEL else []
    optimizer = pair.first_site(Kind.OPTIMIZER)
    return cause + optimizer + pair.landmarks(step, Kind.OPTIMIZER_STEP, Kind.BACKWARD)
