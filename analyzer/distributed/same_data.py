"""Why ranks were given the same batches: one seed, one share of a sampler, or no sharding."""

from ranktrace._analyzer.trace.events import Event, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.training.rng import rng_draws
from ranktrace._tracer.format.vocabulary import Kind

_STEPS_LOOKED_AT = 4
_SEED = "Once the model is built, seed each rank differently, as with seed + rank."


def remedy_for_same_data(ranks: list[Rank]) -> tuple[str, list[Site]]:
    """With the line that sets the seed, where that is the cause."""
    rank = ranks[0]
    generators = _drawn_for_data(rank)
    seeded = f"The data is drawn at random, from one seed on all ranks. {_SEED}"
    passes = [_training_pass(each) for each in ranks]
    facts = [each.details for each in passes if each]
    if len(facts) < len(ranks):
        if generators:
            return seeded, _seeding(rank, generators)
        return (
            "The trace does not show where the data comes from. If a generator draws it, seed that "
            "by rank. Otherwise give each rank its own slice."
        ), []
    ours = facts[0]
    if "rank" in ours and len({each.get("rank") for each in facts}) < len(facts):
        return "Give each rank's sampler its global rank and the number of all ranks.", []
    is_drawn = ours.get("replacement") or ours.get("sampler") == "WeightedRandomSampler"
    is_stream, is_sharded = ours.get("length") is None, "rank" in ours
    if is_drawn or (generators and (is_stream or is_sharded)):
        return seeded, _seeding(rank, generators or {"torch"})
    if is_sharded:
        return "The ranks' indices differ. See that the dataset returns the sample asked for.", []
    if is_stream:
        return "Split the dataset's stream by rank. If it is random, seed it by rank.", []
    remedy = "Give each rank its own share of the data, as a DistributedSampler does."
    if generators:
        # Augmentation draws as well, so the trace cannot tell.
        remedy = (
            "If the dataset draws its samples at random, seed each rank differently, as with "
            "seed + rank. Otherwise give each rank its own share of the indices."
        )
    return remedy, []


def _training_pass(rank: Rank) -> Event | None:
    """That of the last batch before the first backward."""
    step = rank.steps[0]
    backwards = step.of_kind(Kind.BACKWARD)
    batch = step.last_before(backwards[0], Kind.BATCH) if backwards else None
    if batch is None:
        return None
    passes = between(rank.of_kind(Kind.LOADER_PASS), before=batch.seq)
    return next((each for each in reversed(passes) if each.subject == batch.subject), None)


def _drawn_for_data(rank: Rank) -> set[str]:
    """The global generators that a loader draws from, or without one the loop before a forward."""
    generators: set[str] = set()
    for step in rank.steps[1 : min(rank.step_count, _STEPS_LOOKED_AT)]:
        has_loader = bool(rank.steps[0].of_kind(Kind.BATCH))
        for draw in rng_draws(rank, step):
            in_loader = draw.inside is not None and draw.inside.kind == Kind.BATCH
            in_loop = draw.inside is None and draw.seen_at in step.training_forwards[:1]
            if in_loader if has_loader else in_loop:
                generators |= draw.generators
    return generators


def _seeding(rank: Rank, generators: set[str]) -> list[Site]:
    subjects = {name if name in ("python", "numpy") else "torch" for name in generators}
    for seed in reversed(rank.steps[0].of_kind(Kind.SEED)):
        if seed.subject in subjects and seed.details["seed"] is not None:
            return site(seed, "the same on every rank")
    return []
