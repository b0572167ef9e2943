"""Finds data-parallel ranks that train on the same data, and why, for `same-data-on-all-ranks`.

Data is compared by hash. The loaded batch is preferred to the model's input, since noise that each
rank adds in between would hide that the batches are equal. The causes are one seed on all
ranks, one share of a sampler for all, or no sharding at all.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ranktrace._analyzer.trace.events import Event, ForwardEvent, LoaderPassEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import content_hashes
from ranktrace._analyzer.training.rng import rng_draws
from ranktrace._tracer.format.vocabulary import Kind, Role

# Ranks that are given the same data are so from the start, so the first steps are enough.
_STEPS_COMPARED = 8
# Draws are looked for from step 1 up to this one. Step 0 also draws the initial weights.
_LAST_STEP_FOR_DRAWS = 3
_SEED_BY_RANK = (
    "The data is drawn at random, from one seed on all ranks. "
    "Once the model is built, seed each rank differently, as with seed + rank."
)

_Hashes = tuple[int, ...]  # empty if unknown


def ranks_with_same_data(ranks: list[Rank]) -> list[list[Rank]]:
    """Return each set of two or more of these ranks that train on the same data."""
    step_count = min(_STEPS_COMPARED, *(rank.step_count for rank in ranks))
    groups = _group_by(_training_data, ranks, step_count)
    return groups or _group_by(_tensors_in_and_out, ranks, step_count)


def _group_by(
    hashes_of: Callable[[Step], _Hashes], ranks: list[Rank], step_count: int
) -> list[list[Rank]]:
    by_data: dict[object, list[Rank]] = defaultdict(list)
    for rank in ranks:
        steps = rank.steps[:step_count]
        data = tuple(hashes_of(step) for step in steps)
        if all(data) and _has_changing_data(steps):
            by_data[data].append(rank)
    return [group for group in by_data.values() if len(group) > 1 and not _have_own_targets(group)]


def _has_changing_data(steps: Sequence[Step]) -> bool:
    """Return whether the data is known, and is not the same in all steps.

    One fixed input, such as a graph, is rightly the same on all ranks.
    """
    distinct = {_training_data(step) for step in steps}
    return any(distinct) and (len(steps) == 1 or len(distinct) > 1)


def _training_data(step: Step) -> _Hashes:
    """Hash a step's last batch if it goes into the model whole, and else the model's inputs."""
    forwards = [forward for forward in step.training_forwards if _is_given_data(forward, step)]
    if not forwards:
        return ()
    batches = [batch for batch in step.of_kind(Kind.BATCH) if batch.seq < forwards[-1].seq]
    if batches and content_hashes(batches[-1]) and _is_passed_whole(batches[-1], forwards[-1]):
        return content_hashes(batches[-1])
    return content_hashes(forwards[0])


def _is_given_data(forward: ForwardEvent, step: Step) -> bool:
    """Return whether a forward pass has arguments that can be training data.

    Plain values alone may be a flag or the step's number, unless the loader gives such.
    """
    if forward.readings_of(Role.INPUT) or forward.outcome.get("unread"):
        return True
    batches = step.of_kind(Kind.BATCH)
    loads_plain_values = any(batch.readings_of(Role.PLAIN_BATCH) for batch in batches)
    return loads_plain_values and bool(forward.readings_of(Role.PLAIN_INPUT))


def _is_passed_whole(batch: Event, forward: ForwardEvent) -> bool:
    """Return whether an input has the shape of a part of the batch, and so is no slice of it."""
    input_shapes = [tensor.layout["shape"] for tensor in forward.tensors(Role.INPUT).values()]
    batch_shapes = [tensor.layout["shape"] for tensor in batch.tensors(Role.BATCH).values()]
    return any(len(shape) > 1 and shape in input_shapes for shape in batch_shapes)


def _tensors_in_and_out(step: Step) -> _Hashes:
    """Hash only tensors, including the outputs.

    A string or number that differs and changes no output, such as the rank, is not data.
    """
    hashes: _Hashes = ()
    for forward in step.training_forwards:
        if not forward.readings_of(Role.OUTPUT):
            return ()
        hashes += forward.rollups(Role.INPUT) + forward.rollups(Role.OUTPUT)
    if not hashes:
        return ()
    for batch in step.of_kind(Kind.BATCH):
        hashes += batch.rollups(Role.BATCH)
    return hashes


def _have_own_targets(ranks: list[Rank]) -> bool:
    """Return whether equal outputs give different losses, and no loader shows equal batches."""

    def agree_on(kind: Kind, hashes_of: Callable[[Event], _Hashes]) -> bool:
        variants = {tuple(map(hashes_of, rank.steps[0].of_kind(kind))) for rank in ranks}
        return len(variants) == 1 and any(variants.pop())

    same_outputs = agree_on(Kind.FORWARD, lambda forward: forward.rollups(Role.OUTPUT))
    same_losses = agree_on(Kind.BACKWARD, lambda backward: backward.rollups(Role.LOSS))
    return same_outputs and not same_losses and not agree_on(Kind.BATCH, content_hashes)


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
