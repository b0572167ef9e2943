"""Compares where random numbers are drawn, and which ranks share them, with a good run."""

from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.invariants import changed_rank_agreement, changed_step_facts
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_last
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.rng import RngDraw, generators_drawn_in, rng_draws, rng_state_at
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
    yield from _lost_or_new_draws(pair)
    yield from _changed_sharing_among_ranks(pair)


def _lost_or_new_draws(pair: RankPair) -> Iterator[Change]:
    for place, is_lost, step, event, is_in_every_step in changed_step_facts(pair, _places_of_draws):
        if not is_in_every_step:
            continue
        sites = pair.call_sites(step, Kind.FORWARD, Kind.BACKWARD)
        if is_lost:
            message = (
                f"No random number is drawn in {place}. In the good run some are, in every step."
            )
        else:
            message = f"Every step draws random numbers in {place}. In the good run none does."
            sites = site(event) + sites
        yield Change(
            topic=place,
            step=step,
            message=message,
            sites=sites,
            remedy="Draw noise and masks anew in each step, and check the rates of dropout.",
        )


def _places_of_draws(matched: MatchedRank, step: Step) -> dict[str, Event]:
    """Return where a step draws random numbers, with the first event that shows it."""
    places = {}
    for forward in step.training_forwards:
        if generators_drawn_in(forward):
            places["the forward pass"] = forward
            break
    if draws := _draws_of_the_loop(matched.rank, step):
        places["the loop's own code"] = draws[0].seen_at
    return places


def _draws_of_the_loop(rank: Rank, step: Step) -> list[RngDraw]:
    """Return a step's draws outside any forward pass, backward pass or fetch of a batch."""
    if step.number == 0:
        return []  # it includes the initialisation of the model
    return [draw for draw in rng_draws(rank, step) if draw.inside is None]


def _changed_sharing_among_ranks(pair: RankPair) -> Iterator[Change]:
    """Find generators whose state the ranks shared and no longer do, or the reverse."""
    seeds = pair.current.rank.of_kind(Kind.SEED)
    torch_seeds = [call for call in seeds if call.subject in ("torch", "cuda")]
    for generator, step, now_differs in changed_rank_agreement(pair, _states_in_use):
        numbers = "different" if now_differs else "the same"
        in_good_run = "do not" if now_differs else "never do"
        yield Change(
            topic="ranks",
            step=step,
            ranks=pair.all_ranks,
            message=f"The ranks draw {numbers} numbers from the {generator} generator. In the "
            f"good run they {in_good_run}.",
            sites=site_of_last(torch_seeds) + pair.call_sites(step, Kind.FORWARD),
            remedy="Seed the ranks as the good run does.",
        )


def _states_in_use(matched: MatchedRank, step: Step) -> dict[str, int]:
    """Return the states of the generators that the first forward pass or the loop draws from."""
    forwards = step.training_forwards
    if not forwards:
        return {}
    generators = generators_drawn_in(forwards[0])
    for draw in _draws_of_the_loop(matched.rank, step):
        generators |= draw.generators
    states = rng_state_at(forwards[0], Role.RNG_BEFORE)
    return {name: states[name] for name in generators}
