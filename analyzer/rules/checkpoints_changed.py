from collections.abc import Iterator

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, site
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_NOUNS = {"module": "weights", "optimizer": "optimizer state"}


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
    yield from _loads(pair)
    yield from _overwritten(pair)
    yield from _saves(pair)
    found = pair.runs.partings.get(pair.ours.rank.number)
    if found and found.load and found.stage != DivergenceStage.GIVEN:
        yield Change(
            topic="resume",
            step=found.event.step,
            tensors=found.tensors
            if found.stage not in (DivergenceStage.SAMPLES, DivergenceStage.INPUT)
            else [],
            message="Until this load the run is the same as the good run. After it, the first "
            f"thing to differ is the {found.stage}.",
            sites=site(found.load)
            + site(found.event)
            + pair.landmarks(found.event.step, Kind.BATCH),
            remedy="See that the checkpoint has it as it was, and that it is restored.",
            evidence=ChangeEvidence.LOCKSTEP,
        )


def _loaded(side: MatchedRank) -> dict[str, Event]:
    """Frameworks load an empty state into an optimizer to move it."""
    loads = [each for each in side.events(Kind.LOAD_STATE) if each.details.get("updates") != 0]
    return {load.details["of"]: load for load in reversed(loads)}


def _loads(pair: RankPair) -> Iterator[Change]:
    ours, theirs = _loaded(pair.ours), _loaded(pair.theirs)
    lost = {what: load for what, load in theirs.items() if what not in ours}
    if not ours:
        is_pretrained = not pair.theirs.is_resumed
        lost = {
            w: e for w, e in lost.items() if (is_pretrained if e.step == 0 else pair.runs.same_plan)
        }
    elif not pair.runs.same_plan:
        lost = {w: e for w, e in lost.items() if e.step in {each.step for each in ours.values()}}
    for load in list(lost.values())[:1]:
        nouns = [_NOUNS.get(what, f"{what} state") for what in lost]
        others = [each for own in ours.values() for each in site(own)]
        yield Change(
            topic="load",
            step=min(load.step, pair.runs.run.step_count),
            message=f"The good run loads {some_of(nouns)}{pair.place(load)}, but not this run.",
            sites=others[-2:] + pair.where_it_is_missing(load, load.step),
            remedy="Load all that the good run loads.",
        )
    missing = [_missing(side) for side in (pair.ours, pair.theirs)]
    if "module" in theirs and (names := [name for name in missing[0] if name not in missing[1]]):
        load = missing[0][names[0]]
        yield Change(
            topic="missing",
            step=load.step,
            tensors=names,
            message=f"This load leaves out {some_of(names)}, unlike those of the good run.",
            sites=site(load),
            remedy="Compare the keys of the file with those of the model.",
        )


def _missing(side: MatchedRank) -> dict[str, Event]:
    loads = side.events(Kind.LOAD_STATE)
    return {name: load for load in loads for name in load.details.get("missing", ())}


def _kept_and_loaded(side: MatchedRank) -> tuple[set[int], dict[str, tuple[int, Event]]]:
    """The weights that training starts from, and what loads had put there before."""
    first = next(side.events(Kind.BACKWARD), None)
    early = [e for e in side.events(Kind.LOAD_STATE) if first and e.seq < first.seq]
    loaded = {
        name: (value, load)
        for load in early
        for (_, name), value in load.column(Role.LOADED, "hash").items()
        if name not in load.details["missing"]
    }
    return {tensor.hash for tensor, _ in side.weights.values()}, loaded


def _overwritten(pair: RankPair) -> Iterator[Change]:
    (ours, own_loads), (theirs, their_loads) = map(_kept_and_loaded, (pair.ours, pair.theirs))
    kept = {name for name, (value, _) in their_loads.items() if value in theirs}
    names = [name for name, (value, _) in own_loads.items() if name in kept and value not in ours]
    layouts = [
        sorted(repr(tensor.layout) for tensor, _ in side.weights.values())
        for side in (pair.ours, pair.theirs)
    ]
    if names and layouts[0] == layouts[1]:  # a cast or a sharding changes the hashes too
        yield Change(
            topic="overwritten",
            step=pair.first_step,
            tensors=names,
            message=f"What this load puts into {some_of(names)} is gone when training begins. The "
            "good run trains from what it loads.",
            sites=site(own_loads[names[0]][1]) + pair.landmarks(0, Kind.FORWARD),
            remedy="Initialise first and load last, into the model that is trained.",
        )


def _saves(pair: RankPair) -> Iterator[Change]:
    ours, theirs = (side.rank.of_kind(Kind.SAVE_FILE) for side in (pair.ours, pair.theirs))
    if theirs and not ours and pair.runs.same_plan:
        yield Change(
            topic="save",
            step=theirs[0].step,
            message=f"Nothing is saved. The good run saves{pair.place(theirs[0])}.",
            sites=pair.where_it_is_missing(theirs[0], theirs[0].step),
            remedy="See why the condition for saving no longer holds.",
        )
    if not ours or not theirs or (len(ours) != len(theirs) and len({e.stack for e in theirs}) > 1):
        return  # the program saves several kinds of file, and one run has not written all
    saved = {key for save in ours for key in save.details["keys"]}
    lost = list(dict.fromkeys(k for e in theirs for k in e.details["keys"] if k not in saved))
    has_state = [any(e.details["optimizer_state"] for e in saves) for saves in (ours, theirs)]
    lost = lost or ["the optimizer's state"] * (has_state[1] and not has_state[0])
    if lost:
        yield Change(
            topic="keys",
            step=ours[0].step,
            message=f"What is saved here lacks {some_of(lost)}, which the good run saves.",
            sites=site(ours[0]) + site(ours[0].link),
            remedy="Save all that a resume needs, from the model inside any wrapper.",
        )
