"""Judges the models of ranks that train nothing, and are sent the weights of one that does."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.finding import Fault
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import CollectiveEvent, Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site, site_and_caller, site_of_last
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.copy_uses import update_of
from ranktrace._analyzer.training.initial_weights import updated_hashes
from ranktrace._analyzer.training.model_copies import ModelCopy, find_copies
from ranktrace._analyzer.training.partial_copies import parameters_left_behind
from ranktrace._analyzer.training.weight_history import ModelHistory, is_constant, model_histories
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import Kind, Role

# The first transfer sets a model up, and a second may be on its way before the first update.
_MIN_REFRESHES = 3


class _Follower(NamedTuple):
    """A model of a rank that trains nothing."""

    history: ModelHistory
    refreshes: int  # how often it was given the values that it had at first
    refresh_sites: list[Site]
    use_sites: list[Site]


def stale_copies_on_other_ranks(run: Run) -> Iterator[Fault]:
    """Yield a fault for each rank whose model does not follow the one that another rank trains."""
    if len(run.ranks) < 2:
        return
    followers = {number: _followers(rank) for number, rank in run.ranks.items()}
    if not any(followers.values()):
        return
    trainer = next((rank for rank in run.ranks.values() if _trains(rank)), None)
    if trainer is None:
        return
    sources = [model for model in model_histories(trainer).values() if model.is_trained]
    for number, of_rank in followers.items():
        for follower in of_rank:
            for copy in find_copies([follower.history], sources)[:1]:
                fault = _judge(trainer, number, follower, copy)
                if fault is None and not any(_has_changed(each.history) for each in of_rank):
                    fault = _sent_in_vain(trainer, number, follower, copy)
                if fault:
                    yield fault


def _judge(trainer: Rank, number: int, follower: _Follower, copy: ModelCopy) -> Fault | None:
    source = trainer.shared_name(copy.source.model.label)
    send = _repeated_send(trainer, copy)
    names = parameters_left_behind(copy)
    if names:
        message = (
            f"A copy on another rank follows {source} only in part: it keeps the first values of "
            f"{some_of(names)}, which training changes."
        )
    elif copy.last_change is None and _is_refreshed(follower, copy):
        names = [name for name, tensor in copy.source.tensors.items() if tensor.has_changed]
        message = (
            f"A copy of {source} on another rank is sent the same weights again and again, while "
            f"training changes {some_of(names)}."
        )
    else:
        return None
    return Fault(
        step=send.step if send else copy.source_changes.start,
        ranks=[trainer.number, number],
        tensors=names,
        message=message,
        sites=[
            *site(send, "sends the same values"),
            *follower.refresh_sites,
            *site_and_caller(send)[1:],
            *follower.use_sites,
            *site(update_of(trainer, copy.source.model.label), "changes the source"),
        ],
        remedy="Send every weight that is trained, as it is now. Merge adapters into the weights "
        "that they adapt, or send them too.",
    )


def _sent_in_vain(trainer: Rank, number: int, follower: _Follower, copy: ModelCopy) -> Fault | None:
    """Report trained weights that reach a rank again and again, and none of its models."""
    label = copy.source.model.label
    names = [pair.source.first.name for pair in copy.pairs if pair.source.has_changed]
    sends: dict[int, Event] = {}  # by step
    for call in trainer.of_kind(Kind.COLLECTIVE):
        if len(sends) == _MIN_REFRESHES:
            break
        if call.step in sends or not _reaches(trainer, call, number):
            continue
        sent = set(call.hashes(Role.SENT).values())
        weights = updated_hashes(trainer, label, call.step - 1)
        if any(weights.get(name) in sent for name in names):
            sends[call.step] = call
    if len(sends) < _MIN_REFRESHES:
        return None
    send = sends[min(sends)]
    return Fault(
        step=send.step,
        ranks=[trainer.number, number],
        message=f"The trained weights of {trainer.shared_name(label)} are sent again and again, "
        "but the copy on the other rank keeps its first ones.",
        sites=[*follower.refresh_sites, *site(send, "sends them"), *follower.use_sites],
        remedy="Receive them into the copy's own tensors, or copy them there afterwards.",
    )


def _reaches(trainer: Rank, call: CollectiveEvent, number: int) -> bool:
    group = trainer.group_of(call)
    if call.subject == "send":
        return list(group[call.details.get("peer", 0) :][:1]) == [number]
    return call.subject == "broadcast" and number in group


def _has_changed(model: ModelHistory) -> bool:
    return any(tensor.has_changed for tensor in model.tensors.values())


def _is_refreshed(follower: _Follower, copy: ModelCopy) -> bool:
    return follower.refreshes >= _MIN_REFRESHES and len(copy.source_changes) >= _MIN_REFRESHES


def _repeated_send(trainer: Rank, copy: ModelCopy) -> Event | None:
    """Return the first call that sends the copy's initial values once its source has changed."""
    initial = _initial_hashes(copy.copy.model)
    for call in trainer.of_kind(Kind.COLLECTIVE):
        is_late = call.step >= copy.source_changes.start
        if is_late and not initial.isdisjoint(call.hashes(Role.SENT).values()):
            return call
    return None


@cross_rank_summary
def _trains(rank: Rank) -> bool:
    return bool(rank.of_kind(Kind.BACKWARD))


@cross_rank_summary
def _followers(rank: Rank) -> list[_Follower]:
    if _trains(rank):
        return []
    followers = []
    for label, history in model_histories(rank).items():
        calls = [call for call in rank.of_kind(Kind.FORWARD) if call.subject == label]
        refreshes, last = _refreshes(rank, history)
        use_sites = site_of_last(calls, "uses the copy")
        followers.append(_Follower(history, refreshes, site(last, "receives them"), use_sites))
    return followers


def _refreshes(rank: Rank, model: ModelHistory) -> tuple[int, Event | None]:
    """Return how often a model is known to have been written, and the last call that did so."""
    initial = _initial_hashes(model)
    receipts: dict[int, list[Event]] = {value: [] for value in initial}
    for call in rank.of_kind(Kind.COLLECTIVE):
        # A model that is itself sharded gathers its weights in every forward pass.
        if call.subject in ("broadcast", "recv") and not call.inside(Kind.FORWARD):
            for value in initial.intersection(call.hashes(Role.RECEIVED).values()):
                receipts[value].append(call)
    loads = [load for load in state_loads(rank, "module") if load.subject in (model.label, "")]
    loads = [load for load in loads if not initial.isdisjoint(load.hashes(Role.LOADED).values())]
    calls = max([list[Event](loads), *receipts.values()], key=len)
    looks = [look for look in rank.of_kind(Kind.UNTRAINED) if look.subject == model.label]
    written = sum(1 for look in looks if look.details["written"])
    return max(len(calls), written), calls[-1] if calls else None


def _initial_hashes(model: ModelHistory) -> set[int]:
    return {each.first.hash for each in model.tensors.values() if not is_constant(each.first)}
