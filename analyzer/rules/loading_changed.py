from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.source_hints import makes_its_own_data
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.training.data_loading import LoaderPass, loader_passes, sampler_declaration
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._tracer.format.vocabulary import Kind

Loader = list[LoaderPass]


def _loaders_in_both(pair: RankPair) -> str | None:
    has_loaders = all(loader_passes(side.rank) for side in (pair.ours, pair.theirs))
    return None if has_loaders else "the run or the good run uses no DataLoader"


@baseline_rule(
    "loading-changed",
    Category.DATA,
    needs=[_loaders_in_both],
    explained_by=["data", "calls-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """A loader samples, batches or augments in another way than in the good run.

    This covers shuffling, repeated samples, the batch size, the share of the dataset in an epoch,
    random transforms, and evaluation on the training set.

    **Why it matters.** Sorted batches, skipped samples and lost augmentation cost accuracy. A
    validation that is augmented, cut short or made on the training set reports the wrong one.

    **Fix.** Build the loader and its dataset as the good run does.

    **Not reported.** Another dataset or size of it, unless the program makes its data itself from
    the same seed and numbers. Another batch size on other ranks. Random transforms inside workers.
    """
    for purpose in ("training", "evaluation"):
        ours, theirs = (_loaders(side, purpose) for side in (pair.ours, pair.theirs))
        # Programs that build a loader for each epoch have more of them in a longer run.
        paired = (
            zip(ours, theirs, strict=False)
            if len(ours) == len(theirs)
            else zip(ours[:1], theirs[:1], strict=False)
        )
        for own, good in paired:
            for topic, message in _differences(pair, purpose, own, good):
                start, batch = own[0].start, own[0].batches[0].event
                step = own[0].start.step if topic != "share" else _end_of(own)
                yield Change(
                    topic=f"{purpose} {topic}",
                    step=step,
                    message=f"This {purpose} loader {message}.",
                    sites=site(sampler_declaration(pair.ours.rank, start.subject))
                    + site(batch)
                    + pair.landmarks(step, Kind.FORWARD),
                    remedy="Build the loader and its dataset, and use it, as the good run does.",
                )


def _loaders(side: MatchedRank, purpose: str) -> list[Loader]:
    found: dict[str, Loader] = {}
    for each in loader_passes(side.rank):
        is_used = each.is_training or any(batch.forwards for batch in each.batches)
        if is_used and each.is_training == (purpose == "training"):
            found.setdefault(each.start.subject, []).append(each)
    return list(found.values())


def _end_of(loader: Loader) -> int:
    return loader[0].batches[-1].event.step


def _differences(
    pair: RankPair, purpose: str, own: Loader, good: Loader
) -> Iterator[tuple[str, str]]:
    ours, theirs = _traits(pair.ours, own), _traits(pair.theirs, good)
    for trait in (each for each in ours if each in theirs):
        is_harmless = purpose == "evaluation" and trait == "shuffles"
        if ours[trait] != theirs[trait] and not is_harmless:
            yield (
                trait,
                (
                    f"{trait}, and that of the good run does not"
                    if ours[trait]
                    else f"no longer {trait}, as that of the good run does"
                ),
            )
    sizes = [
        max(b.event.outcome.get("samples", 0) for b in each[0].batches) for each in (own, good)
    ]
    is_whole = any(len(each[0].batches) == 1 for each in (own, good))
    if purpose == "training" and all(sizes) and not is_whole and pair.runs.same_layout:
        is_fixed = all(_has_one_size(each[0]) for each in (own, good))
        if is_fixed and sizes[0] != sizes[1]:
            yield "size", f"gives batches of {sizes[0]}, and that of the good run of {sizes[1]}"
    if pair.runs.same_layout and (message := _share(own, good, max(sizes))):
        yield "share", message
    facts, usual = own[0].start.details, good[0].start.details
    is_unasked = (
        pair.runs.same_layout
        and pair.ours.first_seed == pair.theirs.first_seed is not None
        and pair.runs.same_request
        and makes_its_own_data(pair.runs.run, facts["dataset"])
    )
    if is_unasked and facts["length"] and usual["length"] not in (None, facts["length"]):
        lengths = f"{facts['length']:,} samples, and that of the good run {usual['length']:,}"
        yield "length", f"has {lengths}, although the program makes them from the same numbers"


def _has_one_size(loader_pass: LoaderPass) -> bool:
    return len({batch.event.outcome.get("samples") for batch in loader_pass.batches[:-1]}) == 1


def _traits(side: MatchedRank, loader: Loader) -> dict[str, bool]:
    """Only those that the trace can tell."""
    first, traits = loader[0], {}
    facts = first.start.details
    indices = [index for batch in first.batches for index in batch.event.outcome.get("indices", ())]
    if "shuffle" in facts or facts["sampler"] == "SequentialSampler":
        traits["shuffles"] = bool(facts.get("shuffle"))
    elif len(indices) >= 8:
        traits["shuffles"] = indices != sorted(indices)
    if len(indices) >= 8 and len(indices) ** 2 >= 16 * (facts["length"] or 0):
        traits["repeats samples within an epoch"] = len(set(indices)) < 0.95 * len(indices) - 1
    later = [batch.event for each in loader for batch in each.batches[1:]][:16]
    if later and not facts["workers"] and not facts.get("replacement"):
        traits["transforms its samples at random"] = any(map(generators_drawn_in, later))
    trained = {
        p.start.details.get("dataset_number") for p in loader_passes(side.rank) if p.is_training
    }
    if not first.is_training and facts.get("dataset_number") and None not in trained:
        traits["reads the training set"] = facts["dataset_number"] in trained
    return traits


def _share(own: Loader, good: Loader, batch_size: int) -> str | None:
    """The last pass may be cut short by the end of the run."""
    ours, theirs = own[0], good[0]
    lengths = [each.start.details["length"] for each in (ours, theirs)]
    is_over = ours.is_exhausted or len(own) > 1
    is_whole = theirs.is_exhausted or theirs.samples == theirs.start.details["sampler_length"]
    if not (is_over and is_whole and all(lengths) and ours.samples and theirs.samples):
        return None
    slack = 0 if lengths[0] == lengths[1] else batch_size / min(lengths)
    if abs(ours.samples / lengths[0] - theirs.samples / lengths[1]) <= slack:
        return None
    return (
        f"gives {ours.samples:,} of {lengths[0]:,} samples in an epoch, and that of the good run "
        f"{theirs.samples:,} of {lengths[1]:,}"
    )
