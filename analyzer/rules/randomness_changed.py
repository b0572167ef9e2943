from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.invariants import broken_habits, split_ranks
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.rng import generators_drawn_in, rng_draws, rng_state_at
from ranktrace._tracer.format.vocabulary import Kind, Role


@baseline_rule(
    "randomness-changed",
    Category.DETERMINISM,
    explained_by=["determinism", "mode", "data", "mode-changed", "calls-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """Random numbers are drawn elsewhere than in the good run, or ranks share them otherwise.

    **Why it matters.** Noise, masks or dropout that are drawn once and then reused, or not at all,
    regularise nothing. Tensor-parallel peers need the same draws, and data-parallel ones their own.

    **Fix.** Draw anew in each step, and seed the ranks as the good run does.

    **Not reported.** Other seeds, and generators of the program's own, which no trace shows.
    """
    for where, is_lost, step, event, is_regular in broken_habits(pair, _draws):
        if is_regular:
            yield Change(
                topic=where,
                step=step,
                message=f"No random number is drawn in {where}. In the good run some are, in every "
                "step."
                if is_lost
                else f"Every step draws random numbers in {where}. In the good run none does.",
                sites=([] if is_lost else site(event))
                + pair.landmarks(step, Kind.FORWARD, Kind.BACKWARD),
                remedy="Draw noise and masks anew in each step, and check the rates of dropout.",
            )
    seeds = [each for each in pair.ours.events(Kind.SEED) if each.subject in ("torch", "cuda")]
    for generator, step, is_apart in split_ranks(pair, _states):
        yield Change(
            topic="ranks",
            step=step,
            ranks=tuple(pair.runs.run.ranks),
            message=f"The ranks draw {'different' if is_apart else 'the same'} numbers from the "
            f"{generator} generator. In the good run they {'do not' if is_apart else 'never do'}.",
            sites=site(next(reversed(seeds), None)) + pair.landmarks(step, Kind.FORWARD),
            remedy="Seed the ranks as the good run does.",
        )


def _draws(side: MatchedRank, step: Step) -> dict[str, Event]:
    drawing = next(filter(generators_drawn_in, step.training_forwards), None)
    found = {"the forward pass": drawing} if drawing else {}
    if step.number:  # before the first, the model is built
        for _, inside, seen_at in rng_draws(side.rank, step):
            if inside is None:
                found.setdefault("the loop's own code", seen_at)
    return found


def _states(side: MatchedRank, step: Step) -> dict[str, int]:
    """Of the generators that a training forward, or the loop before it, draws from."""
    outside = [
        each.generators for each in rng_draws(side.rank, step) if step.number and not each.inside
    ]
    return {
        name: rng_state_at(forward, Role.RNG_BEFORE)[name]
        for forward in step.training_forwards[:1]
        for name in generators_drawn_in(forward).union(*outside)
    }
