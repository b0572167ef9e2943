"""Works out why data-parallel ranks got the same batches, for the rule `same-data-on-all-ranks`.

The causes are one seed on all ranks, one share of a sampler for all, or no sharding at all.
"""

from collections.abc import Sequence

from ranktrace._analyzer.trace.events import LoaderPassEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.training.rng import rng_draws
from ranktrace._tracer.format.vocabulary import Kind

# Draws are looked for from step 1 up to this one. Step 0 also draws the initial weights.
_LAST_STEP_FOR_DRAWS = 3
_SEED_BY_RANK = (
    "The data is drawn at random, from one seed on all ranks. "
    "Once the model is built, seed each rank differently, as with seed + rank."
)


def remedy_for_same_data(ranks: list[Rank]) -> tuple[str, list[Site]]:
    """Return the advice for these ranks, and the line that sets the seed if that is the cause."""
    rank = ranks[0]
    generators = _generators_drawn_for_data(rank)
    passes = [_training_loader_pass(each) for each in ranks]
    loaders = [loader_pass.details for loader_pass in passes if loader_pass is not None]
    if len(loaders) < len(ranks):
        if generators:
            return _SEED_BY_RANK, _seeding_site(rank, generators)
        return (
            "The trace does not show where the data comes from. If a generator draws it, seed that "
            "by rank. Otherwise give each rank its own slice."
        ), []

    loader = loaders[0]
    is_sharded = "rank" in loader
    if is_sharded and len({each.get("rank") for each in loaders}) < len(loaders):
        return "Give each rank's sampler its global rank and the number of all ranks.", []
    is_stream = loader.get("length") is None
    sampler_draws = loader.get("replacement") or loader.get("sampler") == "WeightedRandomSampler"
    if sampler_draws or (generators and (is_stream or is_sharded)):
        return _SEED_BY_RANK, _seeding_site(rank, generators or {"torch"})
    if is_sharded:
        return "The ranks' indices differ. See that the dataset returns the sample asked for.", []
    if is_stream:
        return "Split the dataset's stream by rank. If it is random, seed it by rank.", []
    if generators:
        # Augmentation draws random numbers as well, so the trace cannot tell which it is.
        return (
            "If the dataset draws its samples at random, seed each rank differently, as with "
            "seed + rank. Otherwise give each rank its own share of the indices."
        ), []
    return "Give each rank its own share of the data, as a DistributedSampler does.", []


def _training_loader_pass(rank: Rank) -> LoaderPassEvent | None:
    """Return the pass over a DataLoader that gave the last batch before the first backward."""
    step = rank.steps[0]
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards:
        return None
    batch = step.last_before(backwards[0], Kind.BATCH)
    if batch is None:
        return None
    passes: Sequence[LoaderPassEvent] = between(rank.of_kind(Kind.LOADER_PASS), before=batch.seq)
    for loader_pass in reversed(passes):
        if loader_pass.subject == batch.subject:
            return loader_pass
    return None


def _generators_drawn_for_data(rank: Rank) -> set[str]:
    """Return the global generators that the loader draws from.

    Without a loader, they are those that the loop draws from before its first forward pass.
    """
    has_loader = bool(rank.steps[0].of_kind(Kind.BATCH))
    generators: set[str] = set()
    for step in rank.steps[1 : min(rank.step_count, _LAST_STEP_FOR_DRAWS + 1)]:
        for draw in rng_draws(rank, step):
            if has_loader:
                is_for_data = draw.inside is not None and draw.inside.kind == Kind.BATCH
            else:
                is_for_data = draw.inside is None and draw.seen_at in step.training_forwards[:1]
            if is_for_data:
                generators |= draw.generators
    return generators


def _seeding_site(rank: Rank, generators: set[str]) -> list[Site]:
    """Return the last line before training that gave one of these generators a fixed seed."""
    libraries = {name if name in ("python", "numpy") else "torch" for name in generators}
    for seeding in reversed(rank.steps[0].of_kind(Kind.SEED)):
        if seeding.subject in libraries and seeding.details["seed"] is not None:
            return site(seeding, "the same on every rank")
    return []
