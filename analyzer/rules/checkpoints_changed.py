"""Compares what a run loads and saves with what a good run does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.events import CheckpointFileEvent, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, sites_of
from ranktrace._analyzer.training.checkpoints import is_empty_optimizer_load, weight_loads
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind

_STATE_NOUNS = {"module": "weights", "optimizer": "optimizer state"}


@baseline_rule("checkpoints-changed", Category.CHECKPOINT, explained_by=["checkpoint", "replica"])
def check(pair: RankPair) -> Iterator[Change]:
    """Less is loaded or saved than in the good run, or loaded weights are overwritten.

    With the same seed and data, a load after which the runs part counts too.

    **Why it matters.** Fine-tuning from weights that were never loaded, or were initialised again,
    trains from scratch. What a checkpoint leaves out is found missing only at the resume.

    **Fix.** Load and save all that the good run does, and initialise before you load.

    **Not reported.** A fresh start beside a good run that was resumed, and loads and saves that a
    shorter run does not come to.
    """
    changes = [
        _lost_load(pair),
        _newly_missing_keys(pair),
        _overwritten_weights(pair),
        _lost_save(pair),
        _less_saved(pair),
        _divergence_after_load(pair),
    ]
    yield from filter(None, changes)


def _first_loads(rank: Rank) -> dict[str, Event]:
    """Return the first load of each sort of state, such as `module` or `optimizer`."""
    loads = [load for load in rank.of_kind(Kind.LOAD_STATE) if not is_empty_optimizer_load(load)]
    return {load.details["of"]: load for load in reversed(loads)}


def _lost_load(pair: RankPair) -> Change | None:
    """Find state that the good run loads, and that this run should load too but does not."""
    loads = _first_loads(pair.current.rank)
    lost = {}
    for sort, good_load in _first_loads(pair.good.rank).items():
        if sort not in loads and _is_load_due(pair, good_load, list(loads.values())):
            lost[sort] = good_load
    if not lost:
        return None
    good_load = next(iter(lost.values()))
    nouns = [_STATE_NOUNS.get(sort, f"{sort} state") for sort in lost]
    remaining_sites = sites_of(loads.values())
    return Change(
        topic="load",
        step=min(good_load.step, pair.runs.current.step_count),
        message=f"The good run loads {some_of(nouns)}{pair.good_location(good_load)}, but not "
        "this run.",
        sites=remaining_sites[-2:] + pair.sites_around_missing(good_load, good_load.step),
        remedy="Load all that the good run loads.",
    )


def _is_load_due(pair: RankPair, good_load: Event, current_loads: list[Event]) -> bool:
    if not current_loads and good_load.step == 0:
        # Pretrained weights are due in every run, but a fresh start has nothing to resume from.
        return not pair.good.is_resumed
    return pair.runs.same_plan or any(load.step == good_load.step for load in current_loads)


def _newly_missing_keys(pair: RankPair) -> Change | None:
    """Find parameters that a load leaves out, and that the good run's loads do not."""
    if "module" not in _first_loads(pair.good.rank):
        return None
    missing = _missing_keys(pair.current.rank)
    missing_in_good_run = _missing_keys(pair.good.rank)
    names = [name for name in missing if name not in missing_in_good_run]
    if not names:
        return None
    load = missing[names[0]]
    return Change(
        topic="missing",
        step=load.step,
        tensors=names,
        message=f"This load leaves out {some_of(names)}, unlike those of the good run.",
        sites=site(load),
        remedy="Compare the keys of the file with those of the model.",
    )


def _missing_keys(rank: Rank) -> dict[str, Event]:
    """Return each name that a loaded state_dict lacked, with the last load that lacked it."""
    missing = {}
    for load in rank.of_kind(Kind.LOAD_STATE):
        for name in load.details.get("missing", ()):
            missing[name] = load
    return missing


class _LoadedWeight(NamedTuple):
    load: Event
    is_trained_from: bool  # it still has the loaded value when training begins


def _overwritten_weights(pair: RankPair) -> Change | None:
    """Find loaded weights that are gone when training begins, and that the good run keeps."""
    loaded = _loaded_weights(pair.current)
    good_loaded = _loaded_weights(pair.good)
    kept = {name for name, weight in good_loaded.items() if weight.is_trained_from}
    names = [name for name, weight in loaded.items() if name in kept and not weight.is_trained_from]
    # A cast or a sharding changes the hashes too.
    if not names or _weight_layouts(pair.current) != _weight_layouts(pair.good):
        return None
    return Change(
        topic="overwritten",
        step=pair.first_step,
        tensors=names,
        message=f"What this load puts into {some_of(names)} is gone when training begins. The "
        "good run trains from what it loads.",
        sites=site(loaded[names[0]].load) + pair.call_sites(0, Kind.FORWARD),
        remedy="Initialise first and load last, into the model that is trained.",
    )


def _loaded_weights(matched: MatchedRank) -> dict[str, _LoadedWeight]:
    """Return the weights that were loaded before the first backward pass, by name."""
    backwards = matched.rank.of_kind(Kind.BACKWARD)
    if not backwards:
        return {}
    initial_hashes = {weight.tensor.hash for weight in matched.weights.values()}
    loaded = {}
    for load in weight_loads(matched.rank):
        if load.event.seq >= backwards[0].seq:
            break
        for name, value in load.restored.items():
            loaded[name] = _LoadedWeight(load.event, is_trained_from=value in initial_hashes)
    return loaded


def _weight_layouts(matched: MatchedRank) -> list[str]:
    return sorted(repr(weight.tensor.layout) for weight in matched.weights.values())


def _lost_save(pair: RankPair) -> Change | None:
    """Report a run that saves nothing, although it goes through the same steps as one that does."""
    good_saves = pair.good.rank.of_kind(Kind.SAVE_FILE)
    if not good_saves or pair.current.rank.of_kind(Kind.SAVE_FILE) or not pair.runs.same_plan:
        return None
    good_save = good_saves[0]
    return Change(
        topic="save",
        step=good_save.step,
        message=f"Nothing is saved. The good run saves{pair.good_location(good_save)}.",
        sites=pair.sites_around_missing(good_save, good_save.step),
        remedy="See why the condition for saving no longer holds.",
    )


def _less_saved(pair: RankPair) -> Change | None:
    """Find keys, or the optimizer's state, that only the good run's checkpoints have."""
    saves = pair.current.rank.of_kind(Kind.SAVE_FILE)
    good_saves = pair.good.rank.of_kind(Kind.SAVE_FILE)
    if not saves or not good_saves:
        return None
    if len(saves) != len(good_saves) and len({save.stack for save in good_saves}) > 1:
        return None  # the program saves several kinds of file, and one run has not written all
    saved = set(_saved_keys(saves))
    lost = [key for key in _saved_keys(good_saves) if key not in saved]
    if not lost and _has_optimizer_state(good_saves) and not _has_optimizer_state(saves):
        lost = ["the optimizer's state"]
    if not lost:
        return None
    return Change(
        topic="keys",
        step=saves[0].step,
        message=f"What is saved here lacks {some_of(lost)}, which the good run saves.",
        sites=site(saves[0]) + site(saves[0].link),
        remedy="Save all that a resume needs, from the model inside any wrapper.",
    )


def _saved_keys(saves: Sequence[CheckpointFileEvent]) -> list[str]:
    keys: list[str] = []
    for save in saves:
        keys += save.details["keys"]
    return list(dict.fromkeys(keys))


def _has_optimizer_state(saves: Sequence[CheckpointFileEvent]) -> bool:
    return any(save.details["optimizer_state"] for save in saves)


def _divergence_after_load(pair: RankPair) -> Change | None:
    """Report runs that are equal value by value until a load, and differ after it."""
    divergence = pair.divergence
    if not divergence or not divergence.load or divergence.stage == DivergenceStage.GIVEN:
        return None
    step = divergence.event.step
    is_about_data = divergence.stage in (DivergenceStage.SAMPLES, DivergenceStage.INPUT)
    return Change(
        topic="resume",
        step=step,
        tensors=[] if is_about_data else divergence.tensor_names,
        message="Until this load the run is the same as the good run. After it, the first "
        f"thing to differ is the {divergence.stage}.",
        sites=site(divergence.load) + site(divergence.event) + pair.call_sites(step, Kind.BATCH),
        remedy="See that the checkpoint has it as it was, and that it is restored.",
        evidence=ChangeEvidence.RESULT,
    )
